/* The buffers that we lend CUPTI for its records. */
#pragma once

#include "cuda_cupti.h"

buffer_request lend_buffer;
buffer_return take_buffer_back;

/* For how many launches each record stands, in the buffers lent from now on. */
void weigh_buffers(uint32_t weight);

/* Whether a graph has been launched since the last reading. Far cheaper than another. */
bool has_new_graph_records(void);

/* Flushes, and hands every record that is new or still unfinished to cuda_tally.h. */
void read_buffers(bool forced);
