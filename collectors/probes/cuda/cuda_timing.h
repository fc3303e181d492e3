/* Chooses the launches that are timed, and reads their times. */
#pragma once

#include "cuda_launches.h"
#include "../shared/event_timer.h"

/* Whether a launch returns only once its kernel has ended, as with CUDA_LAUNCH_BLOCKING=1. */
extern bool are_launches_blocking;

/* One launch that is being timed. */
struct sample;

/* A shape's mean time, or else that of its kernel's other shapes, or else 0. Needs `launches_lock`. */
static inline float expected_ns(const struct launches *shape) {
    return shape->samples ? shape->mean_ns : shape->kernel->mean_ns;
}

/* Draws how many of a shape's launches go untimed before the next that is due. Needs `launches_lock`. */
int32_t launches_until_sample(struct launches *shape);

/* For a launch that is due; NULL if it cannot be timed after all. Needs `launches_lock`. */
struct sample *take_sample(struct launches *shape, void *stream, void *context);

/* Makes the job's call between two events. */
int pass_on_timed(const struct call *call, struct sample *sample);

/* Adds to their shapes the times of the samples that have ended, and the time so far of those that run. */
void read_samples(void);

/* Reads the samples and frees every event, since a context may be about to go. */
void release_timers(void);

/* What the job has launched in one round. */
struct launch_load {
    double launches, time_ns, nccl_launches;
};

/* Fits the chances of being timed to the job's pace. Needs `launches_lock`. */
void fit_chances(const struct launch_load *load, uint64_t span_ns);
