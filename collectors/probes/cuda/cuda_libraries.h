/* Finds NVIDIA's libraries from inside the job. */
#pragma once

#include "../shared/driver.h"
#include "../shared/probe_file.h"

int driver_major_version(void);

/* The CUPTI that the job uses, or else one of at most the `newest` major version: a later one than the driver's
 * refuses to start. `extra` is the path of the one in nvtop-py's own environment, or NULL. `doctor` calls it too. */
PROBE_EXPORT void *nvtop_py_open_cupti(const char *extra, int newest);

/* Makes a loaded library's calls of `symbol` reach `replacement`, provided that they now reach `original`. */
void redirect_calls(const char *library_name, const char *symbol, void *original, void *replacement);
