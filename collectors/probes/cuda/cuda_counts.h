/* The table of launch shapes in the probe's file. Only the probe's thread calls these. */
#pragma once

#include "cuda_body.h"
#include "cuda_cupti.h"

extern struct cuda_body *body;

bool is_nccl(const char *name);

/* The counts of a record's shape, made if new; NULL if there is no room for its name. */
struct cuda_count *count_of(const struct kernel_record *record);

/* Adds to a record's shape and to its device. `count` may be NULL: the shape then stays unlisted. */
void count_add(struct cuda_count *count, const struct kernel_record *record, uint64_t calls,
               uint64_t time_ns);
