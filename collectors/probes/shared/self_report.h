/* What a process says of itself at the end of its probe's file, for a collector that may not read its
 * /proc: that of a user whose container runs as root. collectors/processes/self_report.py reads it. */
#pragma once

#include <stddef.h>

/* Entries of the form KIND:TEXT that each end with a zero byte, and then a trailer that gives their length.
 * The caller frees it. NULL, with a size of 0, if there is no memory. */
char *self_report(size_t *bytes);
