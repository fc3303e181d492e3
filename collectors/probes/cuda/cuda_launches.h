/* The job's launches, counted by shape in the probe's own memory. Each round moves the counts to the file.
 *
 * The driver's own work pushes our code and data out of the CPU's caches between two launches, so each line that a
 * launch touches costs. A shape is therefore granted a number of launches that need not be timed, and one of those
 * only finds its shape and counts down, without a lock. */
#pragma once

#include <pthread.h>

#include "cuda_hooks.h"
#include "cuda_kernels.h"

#define BUCKET_BITS 12
#define GOLDEN_RATIO 0x9e3779b97f4a7c15

struct dimensions {
    uint32_t grid[3], block[3], shared_bytes;
};

/* All that a launch has at hand. For a graph and its kernels, `function` is the kernel and `generation` the kind. */
struct launch_key {
    void *function, *context;
    struct dimensions dimensions;
    uint32_t generation;
};

/* What a shape has gained since the last round. */
struct gains {
    int64_t calls;
    uint64_t time_ns, longest_ns;
    uint64_t running_ns; /* the age of a launch that has not ended */
};

/* The launches of one shape. */
struct launches {
    _Alignas(64) struct launch_key key;
    struct launches *_Atomic next; /* in its bucket */
    _Atomic int32_t left;          /* of the launches that were granted */
    uint32_t device;

    struct kernel *kernel; /* NULL while the entry is free */
    enum cuda_kind kind;
    int32_t granted;
    bool is_due_as_new; /* its next launch is to be timed only because it has few samples */
    struct gains gains;
    double untimed; /* launches whose time has yet to be estimated */
    float mean_ns;
    uint32_t samples, timers; /* that have ended, and that have not */
    uint32_t graph_nodes;     /* that refer to it */

    /* These are the probe's thread's. */
    int64_t unended; /* the calls that the last round left in `gains` */
    uint64_t active_ns;
    struct gains published;
    struct launches *next_published;
};

/* The launches on one GPU. */
struct launch_queue {
    _Alignas(64) atomic_bool is_last_untimed;
    uint64_t launched, ended; /* how many, and how many of them are known to have ended */
    uint64_t streams;         /* a bit for each that has been seen lately, as far as a hash tells */
    uint32_t timers;
};

#pragma GCC visibility push(hidden)

/* Guards all of the above that is not atomic, the graphs and the timers. It is never held while calling the driver,
 * which can make a thread wait for a launch of another's. */
extern pthread_mutex_t launches_lock;
extern struct launch_queue queues[CUDA_DEVICES];
extern struct launches *_Atomic shape_buckets[1 << BUCKET_BITS];
extern atomic_bool is_counting; /* false while CUPTI does the counting */

static inline struct launches *_Atomic *bucket_of(const struct launch_key *key) {
    const uint32_t *grid = key->dimensions.grid;
    uint64_t sizes = grid[0] + ((uint64_t)grid[1] << 20) + ((uint64_t)grid[2] << 40) + key->dimensions.shared_bytes;
    uint64_t hash = ((uintptr_t)key->function + (uintptr_t)key->context + key->generation) * GOLDEN_RATIO;
    return &shape_buckets[((hash >> 16) + sizes + key->dimensions.block[0]) * GOLDEN_RATIO >> (64 - BUCKET_BITS)];
}

static inline bool has_key(const struct launches *shape, const struct launch_key *key) {
    const struct dimensions *a = &shape->key.dimensions, *b = &key->dimensions;
    return shape->key.function == key->function && shape->key.context == key->context &&
           !((a->grid[0] ^ b->grid[0]) | (a->grid[1] ^ b->grid[1]) | (a->grid[2] ^ b->grid[2]) |
             (a->block[0] ^ b->block[0]) | (a->block[1] ^ b->block[1]) | (a->block[2] ^ b->block[2]) |
             (a->shared_bytes ^ b->shared_bytes) | (shape->key.generation ^ key->generation));
}

/* Entries are never unmapped, so this is safe without the lock. It may then miss one. */
static inline struct launches *find_shape(const struct launch_key *key) {
    struct launches *shape = *bucket_of(key);
    while (shape && !has_key(shape, key))
        shape = shape->next;
    return shape;
}

/* Counts a launch, if the shape has one left that need not be timed. */
static inline bool use_grant(struct launches *shape) {
    if (shape->left-- <= 0)
        return false;
    if (!queues[shape->device].is_last_untimed)
        queues[shape->device].is_last_untimed = true;
    return true;
}

/* Makes the job's call, counts it, and perhaps times it. */
int launch_kernel(const struct call *call, const struct launch_key *key, void *stream);

/* The same for a shape that is known. Call it with the lock held, which it releases. */
int launch_shape(const struct call *call, struct launches *shape, void *stream, void *context);

/* A launch counts before it is made. This takes back one that has failed. */
void uncount_launch(const struct launch_key *key);

/* The rest need the lock. This one finds or adds the shape of a graph, or of a kernel in one. */
struct launches *graph_shape(struct kernel *kernel, const struct dimensions *dimensions, enum cuda_kind kind);

/* Adds to a shape's gains what it has used of its grant, and gives it a new one. */
void renew_grant(struct launches *shape);

/* Visits every shape, and frees those for which `visit` gives false. */
void visit_shapes(bool (*visit)(struct launches *shape));

/* Whether idle shapes should make room at once. */
bool are_shapes_many(void);

#pragma GCC visibility pop
