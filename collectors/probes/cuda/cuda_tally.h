/* Turns CUPTI's records into counts, those of a kernel that is still running included. */
#pragma once

#include "cuda_cupti.h"

/* A round of reading: begin, any number of records, and then end. */
void tally_begin(size_t dropped_records);
void tally_finished(const struct kernel_record *record);
void tally_unfinished(const struct kernel_record *record);
void tally_end(void);

/* Forgets the kernels that are running, whose records will not be read. */
void tally_stop(void);

/* Whether CUPTI has run out of buffers on the GPU, so that its records come without times. */
bool has_lost_times(void);

/* Whether a long kernel runs on this record's GPU, on another stream. */
bool is_held_back(const struct kernel_record *record);
