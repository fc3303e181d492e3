/* Finds NVIDIA's libraries from inside the job. */
#pragma once

#include "../shared/driver.h"

/* The CUPTI that the job uses, or else one that the driver can work with. `extra` is the path of the one in
 * nvtop-py's own environment, or NULL. */
void *open_cupti(const char *extra);

/* Makes a loaded library's calls of `symbol` reach `replacement`, provided that they now reach `original`. */
void redirect_calls(const char *library_name, const char *symbol, void *original, void *replacement);
