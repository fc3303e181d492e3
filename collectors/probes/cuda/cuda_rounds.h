/* Estimates the time of the launches that were not timed, and moves what the hooks have counted to the file. */
#pragma once

#include <stdbool.h>

/* Only the probe's thread calls this. In the last round, nothing is left for later. */
void publish_round(bool is_last);
