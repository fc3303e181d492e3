/* Times a launch on the GPU, by a CUDA event before it and one after it. Nothing here waits for the GPU, or
 * disturbs the capture of a graph in any thread. Call `driver_load` first.
 *
 * The launching thread starts and stops a timer, and any thread may then read it, but only one at a time.
 * A timer keeps its events for the next launch. Its stream may be destroyed at any time, but its context only
 * after `timer_destroy`. A reset of the device is noticed, unless it comes in the middle of a call. */
#pragma once

#include "driver.h"

/* A zeroed timer is ready for use. */
struct timer {
    void *context, *start, *end;
    unsigned long long context_id;
    bool without_clock; /* set before the first start: it then tells only the state, which costs less */
};

enum timer_state { TIMER_QUEUED, TIMER_RUNNING, TIMER_ENDED, TIMER_LOST };

/* Whether work on this stream would go into a graph, or be refused because of a capture, and not run. */
bool is_capturing(void *stream);

/* False if the launch cannot be timed, as in a capture. Then leave out `timer_stop`. */
bool timer_start(struct timer *timer, void *stream);

/* False if the timer must not be read. */
bool timer_stop(struct timer *timer, void *stream);

/* Whether the GPU has reached the first event of a timer that was stopped just now. */
bool timer_has_started(const struct timer *timer);

/* Sets `time_ns` with TIMER_ENDED. That includes a few µs of the events' own. TIMER_LOST is final too. */
enum timer_state timer_read(struct timer *timer, uint64_t *time_ns);

/* Frees the events, even if the GPU has yet to reach them. The timer can then be started again. */
void timer_destroy(struct timer *timer);
