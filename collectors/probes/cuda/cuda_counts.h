/* The table of launch shapes in the probe's file. Only the probe's thread writes it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "cuda_body.h"

#define MS 1000000ull
/* A kernel shows as running, and a GPU as quiet, after this long. */
#define LONG_NS (1000 * MS)

extern struct cuda_body *body;

uint64_t hash_of(const void *data, size_t bytes);
bool is_nccl(const char *name);

/* Readers try again if they come between these two. */
void counts_begin(void);
void counts_end(void);

/* The file's clock runs only while something is counted. `clock_advance` gives the time that it has added. */
void clock_resume(void);
uint64_t clock_advance(void);

/* Finds or writes a kernel's name in the file. False if there is no room. */
bool place_name(const char *name, uint32_t *offset);

/* The counts of a shape, made if it is new. */
struct cuda_count *count_of(const struct cuda_shape *shape);

/* Adds to a shape and to its device. `count` may be NULL: the shape then stays unlisted. */
void count_add(struct cuda_count *count, const struct cuda_shape *shape, bool of_nccl, uint64_t calls,
               uint64_t time_ns);
void count_longest(struct cuda_count *count, uint64_t time_ns);
