/* The job's launches, counted by shape in the probe's own memory. Each round moves the counts to the file. */
#pragma once

#include <pthread.h>

#include "cuda_hooks.h"
#include "cuda_kernels.h"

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
    struct launch_key key;
    struct launches *next; /* in its bucket */
    struct kernel *kernel;
    struct gains gains;
    double untimed; /* launches whose time has yet to be estimated */
    float mean_ns;
    uint32_t samples, timers; /* that have ended, and that have not */
    uint32_t graph_nodes;     /* that refer to it */
    enum cuda_kind kind;
    /* These are the probe's thread's. */
    uint64_t active_ns;
    struct gains published;
    struct launches *next_published;
};

/* The launches on one GPU. */
struct launch_queue {
    uint64_t launched, ended; /* how many, and how many of them are known to have ended */
    uint64_t streams;         /* a bit for each that has launches without a time, as far as a hash tells */
    uint32_t timers;
    bool is_last_untimed;
};

/* Guards all of the above, the graphs and the timers. It is never held while calling the driver, which can make a
 * thread wait for a launch of another's. */
extern pthread_mutex_t launches_lock;
extern struct launch_queue queues[CUDA_DEVICES];
extern atomic_bool is_counting; /* false while CUPTI does the counting */

/* Makes the job's call, counts it, and perhaps times it. */
int launch_kernel(const struct call *call, void *function, const struct dimensions *dimensions, void *stream);

/* The same for a shape that is known. Call it with the lock held, which it releases. */
int launch_shape(const struct call *call, struct launches *shape, void *stream, void *context);

/* The rest need the lock. This one finds or adds the shape of a graph, or of a kernel in one. */
struct launches *graph_shape(struct kernel *kernel, const struct dimensions *dimensions, enum cuda_kind kind);

/* Visits every shape, and frees those for which `visit` gives false. */
void visit_shapes(bool (*visit)(struct launches *shape));

/* Whether idle shapes should make room at once. */
bool are_shapes_many(void);
