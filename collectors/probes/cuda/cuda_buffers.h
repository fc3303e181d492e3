/* The buffers that we lend CUPTI for its records. */
#pragma once

#include "cuda_cupti.h"

buffer_request lend_buffer;
buffer_return take_buffer_back;

/* Flushes, and throws away what comes back. */
void discard_buffers(void);

/* Flushes, and hands every record that is new or still unfinished to cuda_tally.h. */
void read_buffers(bool forced);
