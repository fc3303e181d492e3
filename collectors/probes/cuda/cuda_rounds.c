#include "cuda_rounds.h"

#include <string.h>

#include "cuda_counts.h"
#include "cuda_timing.h"

#define KEEP_IDLE_NS (30000 * MS)

static struct round {
    bool is_last;
    struct launch_load load;
    struct {
        double untimed, untimed_ns, timed_ns;
        double due_share; /* of the untimed launches */
        bool may_run_unseen;
    } devices[CUDA_DEVICES];
    struct launches *published;
} this_round;
static uint64_t active_ns[CUDA_DEVICES];

/* A shape whose first sample is under way waits for it. */
static float estimate_ns(const struct launches *shape) {
    return !shape->samples && shape->timers ? 0 : expected_ns(shape);
}

static bool add_up(struct launches *shape) {
    if (shape->kind == CUDA_IN_GRAPH)
        return true;
    renew_grant(shape);
    __typeof__(*this_round.devices) *device = &this_round.devices[shape->device];
    double calls = shape->gains.calls > shape->unended ? (double)(shape->gains.calls - shape->unended) : 0;
    this_round.load.launches += calls;
    this_round.load.time_ns += calls * expected_ns(shape);
    this_round.load.nccl_launches += shape->kernel->is_nccl ? calls : 0;
    device->timed_ns += (double)shape->gains.time_ns;
    if (estimate_ns(shape) && shape->untimed > 0) {
        device->untimed += shape->untimed;
        device->untimed_ns += shape->untimed * estimate_ns(shape);
    }
    return true;
}

/* Launches can run minutes ahead of the GPU, and their time must not all count now. It counts as fast as their
 * streams could run them, or as soon as a later launch is known to have ended. */
static double due_share(size_t ordinal, uint64_t span_ns) {
    const __typeof__(*this_round.devices) *device = &this_round.devices[ordinal];
    const struct launch_queue *queue = &queues[ordinal];
    if (!device->untimed_ns)
        return 1;
    double by_time = ((double)span_ns * __builtin_popcountll(queue->streams ? queue->streams : 1) - device->timed_ns) / device->untimed_ns;
    double by_order = 1 - (double)(queue->launched - queue->ended) / device->untimed;
    double share = by_time > by_order ? by_time : by_order;
    return share < 0 ? 0 : share > 1 ? 1 : share;
}

/* Gives whether the shape is worth keeping. */
static bool take_gains(struct launches *shape) {
    struct gains *gains = &shape->gains;
    if (estimate_ns(shape) && shape->untimed > 0) {
        double due = shape->untimed * this_round.devices[shape->device].due_share;
        gains->time_ns += (uint64_t)(due * estimate_ns(shape));
        shape->untimed -= due;
    }
    /* A call counts when its time does, or the mean would read low. One without any estimate cannot wait. */
    bool may_wait = !this_round.is_last && (shape->timers || expected_ns(shape));
    int64_t waiting = may_wait ? shape->timers + (shape->untimed > 0 ? (int64_t)shape->untimed : 0) : 0;
    int64_t ended = gains->calls > waiting ? gains->calls - waiting : 0;
    shape->unended = gains->calls -= ended;
    if (ended || gains->time_ns || gains->running_ns || gains->longest_ns) {
        shape->published = *gains;
        shape->published.calls = ended;
        *gains = (struct gains){.calls = gains->calls};
        shape->active_ns = body->clock_ns;
        shape->next_published = this_round.published;
        this_round.published = shape;
        return true;
    }
    return shape->unended > 0 || shape->timers || shape->graph_nodes ||
           (!are_shapes_many() && body->clock_ns - shape->active_ns < KEEP_IDLE_NS);
}

static void publish(const struct launches *launches) {
    struct kernel *kernel = launches->kernel;
    if (kernel->name_state == NAME_UNPLACED)
        kernel->name_state = place_name(kernel->name, &kernel->name_offset) ? NAME_PLACED : NAME_UNLISTED;
    const struct dimensions *dimensions = &launches->key.dimensions;
    struct cuda_shape shape = {
        .device = kernel->device,
        .name_offset = kernel->name_offset,
        .registers = kernel->registers,
        .static_shared_bytes = kernel->static_shared_bytes,
        .dynamic_shared_bytes = dimensions->shared_bytes,
        .kind = launches->kind,
    };
    memcpy(shape.grid, dimensions->grid, sizeof shape.grid);
    memcpy(shape.block, dimensions->block, sizeof shape.block);
    const struct gains *gains = &launches->published;
    struct cuda_count *count = kernel->name_state == NAME_PLACED ? count_of(&shape) : NULL;
    count_add(count, &shape, kernel->is_nccl, (uint64_t)gains->calls, gains->time_ns);
    count_longest(count, gains->longest_ns);
    active_ns[kernel->device] = body->clock_ns;
    struct cuda_device *shown = &body->devices[kernel->device];
    if (count && gains->running_ns >= LONG_NS && gains->running_ns > shown->running_ns) {
        shown->running_slot = (uint32_t)(count - body->counts);
        shown->running_ns = gains->running_ns;
    }
}

void publish_round(bool is_last) {
    if (is_last)
        release_timers();
    else
        read_samples();
    counts_begin();
    uint64_t span_ns = clock_advance();
    body->sampled_ns += span_ns;

    this_round = (struct round){.is_last = is_last};
    pthread_mutex_lock(&launches_lock);
    visit_shapes(add_up);
    fit_chances(&this_round.load, span_ns);
    for (size_t i = 0; i < CUDA_DEVICES; i++) {
        this_round.devices[i].due_share = is_last ? 1 : due_share(i, span_ns);
        this_round.devices[i].may_run_unseen = queues[i].is_last_untimed || queues[i].timers;
        if (body->devices[i].quiet_ns >= LONG_NS && this_round.devices[i].due_share == 1 && !queues[i].timers)
            queues[i].streams = 0;
        body->devices[i].running_ns = 0;
    }
    visit_shapes(take_gains);
    pthread_mutex_unlock(&launches_lock);

    for (const struct launches *shape = this_round.published; shape; shape = shape->next_published)
        publish(shape);
    for (size_t i = 0; i < CUDA_DEVICES; i++) {
        struct cuda_device *shown = &body->devices[i];
        shown->quiet_ns = body->clock_ns - active_ns[i];
        shown->blind = this_round.devices[i].may_run_unseen && shown->quiet_ns >= LONG_NS;
    }
    counts_end();
}
