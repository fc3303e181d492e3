/* A probe's own thread. */
#pragma once

#include <stdbool.h>

/* Starts a detached thread that is named "nvtop-py" and takes none of the job's signals. */
bool probe_start_thread(void (*run)(void));
