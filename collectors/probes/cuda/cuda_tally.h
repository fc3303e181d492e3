/* Turns CUPTI's records into counts, those of a kernel that is still running included. */
#pragma once

#include "cuda_cupti.h"

/* A round of reading: begin, any number of records, and then end. `weight` is 1 while all is traced. */
void tally_begin(size_t dropped_records);
void tally_finished(const struct kernel_record *record, uint32_t weight);
void tally_unfinished(const struct kernel_record *record, uint32_t weight);
void tally_end(uint64_t clock_ns);

/* Launches are about to go unseen. */
void tally_pause(void);

/* Whether a long kernel runs on this record's GPU, on another stream. */
bool is_held_back(const struct kernel_record *record);
