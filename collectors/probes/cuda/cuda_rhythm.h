/* How a process launches, as far as its records show. The pace of sampling is chosen from this. */
#pragma once

#include "cuda_cupti.h"

/* Notes a finished kernel that was traced with a chance of one in `weight`.
 * Gives the number of launches that it stands for. */
uint32_t rhythm_note(const struct kernel_record *record, uint32_t weight);

/* Ends a round of reading, which came `span_ns` after the one before. */
void rhythm_advance(uint64_t span_ns);

double launches_per_s(void);
bool uses_nccl(void);
bool uses_graphs(void);
