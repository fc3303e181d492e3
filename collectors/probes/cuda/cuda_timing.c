#include "cuda_timing.h"

#include "../shared/probe_file.h"

/* Timing a launch takes up to 20 µs of the CPU's time, so these few a second hold the cost under 0.2 %. Some are
 * spread evenly over the launches, and some over the time that they take, where an error matters more. */
#define BY_COUNT_PER_S 20
#define BY_TIME_PER_S 35
#define NEW_SHAPES_PER_S 10
#define NCCL_PER_S 100 /* its kernels wait, so one launch says little about the next */
#define PACE_OVER_NS 1e9

/* What a pair of events adds to a kernel's time, as measured against CUPTI on an H200. */
#define ADDED_IN_QUEUE_NS 2900
#define ADDED_WHEN_IDLE_NS 2100
#define SHORTEST_KERNEL_NS 800
#define USUAL_LAUNCH_NS 10000
#define INTERRUPTED_NS 100000

/* Also the most that one round can time, and how much of a stream's queue we may use up. */
#define SAMPLES 128
#define KEPT_FOR_NEW_SHAPES 32
#define FIRST_SAMPLES 3 /* a shape is new until it has so many */
#define MEAN_OVER_SAMPLES 32
#define MAX_GRANT (1 << 24)

struct sample {
    enum { FREE, CLAIMED, PENDING } state; /* the launching thread has a claimed one to itself */
    struct timer timer;
    struct launches *shape;
    void *stream;
    uint64_t place; /* in its GPU's queue of launches */
    /* Whether the GPU reached the first event at once, and how long each of the three calls took the host. */
    bool was_idle;
    uint64_t start_ns, launch_ns, stop_ns;
    uint64_t running_since_ns, credited_ns;
};

bool are_launches_blocking;
static struct sample samples[SAMPLES];
static size_t free_count = SAMPLES;
static atomic_bool is_short_of_timers; /* the free ones all have the events of other contexts */
static float chance_by_count = 1, chance_by_ns, nccl_chance, new_shape_allowance = SAMPLES;
/* Held to read or free the timers. Taken before `launches_lock`. */
static pthread_mutex_t reading_lock = PTHREAD_MUTEX_INITIALIZER;

/* A pace rises at once and falls slowly, so that a job that launches in bursts does not surprise us each time. */
static double followed(double *pace_per_s, double amount, uint64_t span_ns) {
    double now_per_s = amount * 1e9 / (double)(span_ns + 1);
    double slow_per_s = (*pace_per_s * PACE_OVER_NS + amount * 1e9) / (PACE_OVER_NS + (double)span_ns);
    return (*pace_per_s = now_per_s > 2 * slow_per_s ? now_per_s / 2 : slow_per_s) + 1e-9;
}

void fit_chances(const struct launch_load *load, uint64_t span_ns) {
    static struct launch_load per_s;
    chance_by_count = (float)(BY_COUNT_PER_S / followed(&per_s.launches, load->launches, span_ns));
    chance_by_ns = (float)(BY_TIME_PER_S / followed(&per_s.time_ns, load->time_ns, span_ns));
    nccl_chance = (float)(NCCL_PER_S / followed(&per_s.nccl_launches, load->nccl_launches, span_ns));
    if (new_shape_allowance < SAMPLES)
        new_shape_allowance += (float)(NEW_SHAPES_PER_S * (double)span_ns / 1e9);
}

/* About exponential, with a mean of 1. Timing every nth launch would fall in step with the job's rhythm. */
static float random_wait(void) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    uint32_t bits = (uint32_t)(state >> 32) | 1;
    int zeros = __builtin_clz(bits);
    return 0.693f * ((float)zeros + 2 - (float)(bits << zeros) / 0x1p31f);
}

static bool may_be_timed_as_new(const struct launches *shape) {
    return shape->samples < FIRST_SAMPLES && !shape->timers && free_count &&
           (new_shape_allowance >= 1 || !shape->kernel->mean_ns);
}

int32_t launches_until_sample(struct launches *shape) {
    float chance = chance_by_count + chance_by_ns * expected_ns(shape) + (shape->kernel->is_nccl ? nccl_chance : 0);
    float launches = chance >= 1 ? 0 : random_wait() * (1 / chance - chance / 2);
    shape->is_due_as_new = launches >= 1 && may_be_timed_as_new(shape);
    return shape->is_due_as_new ? 0 : launches < MAX_GRANT ? (int32_t)launches : MAX_GRANT;
}

/* A launch never frees another context's events: that context may be going at this moment. */
static struct sample *free_sample_for(void *context) {
    for (struct sample *sample = samples; sample < samples + SAMPLES; sample++)
        if (sample->state == FREE && (!sample->timer.context || sample->timer.context == context))
            return sample;
    is_short_of_timers = true;
    return NULL;
}

struct sample *take_sample(struct launches *shape, void *stream, void *context) {
    bool is_new = may_be_timed_as_new(shape);
    bool has_room = is_new || (!shape->is_due_as_new && free_count > KEPT_FOR_NEW_SHAPES);
    struct sample *sample = has_room ? free_sample_for(context) : NULL;
    if (!sample)
        return NULL;
    new_shape_allowance -= is_new && new_shape_allowance >= 1;
    struct launch_queue *queue = &queues[shape->device];
    *sample = (struct sample){CLAIMED, sample->timer, shape, stream, .place = queue->launched};
    free_count--, shape->timers++, queue->timers++;
    return sample;
}

/* Needs `launches_lock`. */
static void free_sample(struct sample *sample, bool was_timed) {
    sample->state = FREE;
    sample->shape->untimed += !was_timed;
    free_count++, sample->shape->timers--, queues[sample->shape->device].timers--;
}

static uint64_t lap_ns(uint64_t *since_ns) {
    uint64_t before_ns = *since_ns;
    return (*since_ns = probe_monotonic_ns()) - before_ns;
}

int pass_on_timed(const struct call *call, struct sample *sample) {
    uint64_t since_ns = probe_monotonic_ns();
    bool is_started = timer_start(&sample->timer, sample->stream);
    sample->start_ns = lap_ns(&since_ns);
    int result = pass_on(call);
    sample->launch_ns = lap_ns(&since_ns);
    bool is_timed = is_started && result == 0 && timer_stop(&sample->timer, sample->stream);
    sample->stop_ns = lap_ns(&since_ns);
    sample->was_idle = is_timed && timer_has_started(&sample->timer);
    sample->running_since_ns = sample->was_idle ? since_ns : 0;
    pthread_mutex_lock(&launches_lock);
    if (is_timed)
        sample->state = PENDING;
    else
        free_sample(sample, false);
    pthread_mutex_unlock(&launches_lock);
    return result;
}

static void credit(struct sample *sample, uint64_t time_ns) {
    if (time_ns > sample->credited_ns) {
        sample->shape->gains.time_ns += time_ns - sample->credited_ns;
        sample->credited_ns = time_ns;
    }
}

/* Whether the launch's work begins only as its call ends. A graph's begins earlier. */
static bool starts_after_call(const struct sample *sample) {
    return sample->shape->kind == CUDA_KERNEL && !are_launches_blocking;
}

/* An idle GPU waits for the launch between the events. After a very short kernel, it also waits for the second. */
static uint64_t added_ns(const struct sample *sample, uint64_t measured_ns) {
    if (!sample->was_idle)
        return ADDED_IN_QUEUE_NS;
    if (!starts_after_call(sample))
        return ADDED_WHEN_IDLE_NS + (sample->launch_ns < USUAL_LAUNCH_NS ? sample->launch_ns : USUAL_LAUNCH_NS);
    bool waited = sample->stop_ns > ADDED_WHEN_IDLE_NS &&
                  measured_ns < sample->launch_ns + sample->stop_ns + ADDED_IN_QUEUE_NS;
    return sample->launch_ns + (waited ? sample->stop_ns : ADDED_WHEN_IDLE_NS);
}

/* A thread that loses its core between the events spoils the sample. The first is still better than none. */
static bool is_spoiled(const struct sample *sample, uint64_t measured_ns) {
    uint64_t host_ns = sample->start_ns + sample->launch_ns + sample->stop_ns;
    return sample->was_idle && starts_after_call(sample) && sample->shape->samples && host_ns > INTERRUPTED_NS &&
           host_ns > measured_ns / 10;
}

static void note_ended(struct sample *sample, uint64_t measured_ns) {
    struct launches *shape = sample->shape;
    uint64_t extra_ns = added_ns(sample, measured_ns);
    uint64_t time_ns = measured_ns > extra_ns + SHORTEST_KERNEL_NS ? measured_ns - extra_ns : SHORTEST_KERNEL_NS;
    credit(sample, time_ns);
    shape->samples += shape->samples < MEAN_OVER_SAMPLES;
    shape->mean_ns += ((float)time_ns - shape->mean_ns) / (float)shape->samples;
    shape->kernel->mean_ns = shape->mean_ns;
    if (time_ns > shape->gains.longest_ns)
        shape->gains.longest_ns = time_ns;
    struct launch_queue *queue = &queues[shape->device];
    if (sample->place > queue->ended)
        queue->ended = sample->place;
}

/* Its time so far counts at once, so that short windows come out even. */
static void note_running(struct sample *sample, uint64_t now_ns) {
    if (!sample->running_since_ns)
        sample->running_since_ns = now_ns;
    uint64_t age_ns = now_ns - sample->running_since_ns;
    credit(sample, age_ns);
    if (age_ns > sample->shape->gains.running_ns)
        sample->shape->gains.running_ns = age_ns;
}

static void read_sample(struct sample *sample, bool is_last_time) {
    uint64_t time_ns, now_ns = probe_monotonic_ns();
    enum timer_state state = timer_read(&sample->timer, &time_ns);
    pthread_mutex_lock(&launches_lock);
    if (state == TIMER_ENDED && is_spoiled(sample, time_ns))
        state = TIMER_LOST;
    if (state == TIMER_ENDED)
        note_ended(sample, time_ns);
    else if (state == TIMER_RUNNING)
        note_running(sample, now_ns);
    if (state == TIMER_ENDED || state == TIMER_LOST || is_last_time)
        free_sample(sample, state == TIMER_ENDED || sample->credited_ns);
    pthread_mutex_unlock(&launches_lock);
}

static void read_pending(bool is_last_time) {
    struct sample *pending[SAMPLES];
    size_t count = 0;
    pthread_mutex_lock(&launches_lock);
    for (struct sample *sample = samples; sample < samples + SAMPLES; sample++)
        if (sample->state == PENDING)
            pending[count++] = sample;
    pthread_mutex_unlock(&launches_lock);
    for (size_t i = 0; i < count; i++)
        read_sample(pending[i], is_last_time);
}

static void destroy_free_timers(void) {
    for (struct sample *sample = samples; sample < samples + SAMPLES; sample++) {
        struct timer timer = {0};
        pthread_mutex_lock(&launches_lock);
        if (sample->state == FREE)
            timer = sample->timer, sample->timer = (struct timer){0};
        pthread_mutex_unlock(&launches_lock);
        timer_destroy(&timer);
    }
}

void read_samples(void) {
    pthread_mutex_lock(&reading_lock);
    read_pending(false);
    if (atomic_exchange(&is_short_of_timers, false))
        destroy_free_timers();
    pthread_mutex_unlock(&reading_lock);
}

/* A sample that another thread takes meanwhile is in a context that stays, or the job would be at fault. */
void release_timers(void) {
    pthread_mutex_lock(&reading_lock);
    read_pending(true);
    destroy_free_timers();
    pthread_mutex_unlock(&reading_lock);
}
