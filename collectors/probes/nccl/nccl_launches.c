/* Follows each launch on the GPU by a CUDA event before it and one after it. The launching thread only records them.
 * The probe's own thread reads them, since the job's threads may all be stuck when that matters most. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <time.h>

#include "../shared/collective_sampling.h"
#include "../shared/probe_thread.h"
#include "nccl_probe.h"

#define LOOK_EVERY_NS 10000000
#define LAST_LOOK_WAIT_S 1

struct launch {
    struct call call;
    struct spare *spare;
};

/* Timers are used again, so that a communicator has only as many as it has had launches in flight. */
struct spare {
    struct timer timer;
    struct spare *next;
};

/* NCCL runs a communicator's kernels one after the other, also on different streams. So they form a queue. */
struct launches {
    struct communicator *shown;
    /* These are the launching thread's. */
    uint64_t launched, recycled;
    struct spare *spares[2]; /* by `without_clock` */
    struct spare *started;
    void *stream;
    /* These belong to whoever holds `looking`. */
    uint64_t ended;
    uint64_t first_seen_ns, last_seen_ns; /* when the oldest launch was seen to run, or 0 */
    uint64_t call_ns, call_extra_ns;      /* the time of its call so far, and what scaling up adds to that */
    struct launch queue[CALLS_IN_FLIGHT];
};

/* No launch takes this lock. */
static pthread_mutex_t looking = PTHREAD_MUTEX_INITIALIZER;
static struct launches *followed[MAX_COMMUNICATORS];
static bool has_thread, is_exiting;

static void put_back(struct launches *launches, struct spare *spare) {
    spare->next = launches->spares[spare->timer.without_clock];
    launches->spares[spare->timer.without_clock] = spare;
}

static void recycle(struct launches *launches, uint64_t through) {
    if (launches->started)
        put_back(launches, launches->started);
    launches->started = NULL;
    while (launches->recycled < through)
        put_back(launches, launches->queue[launches->recycled++ % CALLS_IN_FLIGHT].spare);
}

bool start_launch(struct launches *launches, const struct call *call, void *stream) {
    recycle(launches, LOAD(launches->ended));
    if (!has_thread || launches->launched - launches->recycled == CALLS_IN_FLIGHT)
        return false;
    bool without_clock = !call->stands_for;
    struct spare *spare = launches->spares[without_clock] ?: calloc(1, sizeof *spare);
    if (!spare)
        return false;
    launches->spares[without_clock] = spare->next;
    spare->timer.without_clock = without_clock;
    launches->queue[launches->launched % CALLS_IN_FLIGHT] = (struct launch){*call, spare};
    launches->started = spare;
    launches->stream = stream;
    return timer_start(&spare->timer, stream);
}

bool stop_launch(struct launches *launches) {
    if (!timer_stop(&launches->started->timer, launches->stream))
        return false;
    launches->started = NULL;
    STORE(launches->launched, launches->launched + 1);
    return true;
}

static struct launch *launch_at(struct launches *launches, uint64_t position) {
    return &launches->queue[position % CALLS_IN_FLIGHT];
}

static void keep_instance(const struct call *call, uint64_t ns) {
    uint64_t number = (uint64_t)ADD(file->facts.instances_written, 1);
    struct instance *instance = &file->instances[number % RING_INSTANCES];
    STORE(instance->series, (uint64_t)(call->series - file->series));
    STORE(instance->sequence, call->number);
    STORE(instance->weight_us, sample_weight_us(ns / 1000));
    STORE(instance->number, number);
}

/* `ns` is the call's own time as far as it is known, and `counted_ns` includes the calls that it stands for. */
static void count_time(const struct call *call, uint64_t ns, uint64_t counted_ns) {
    struct series *series = call->series;
    if (call->function < SEND && is_sampled(series->id, call->number, ns, SAMPLED_FROM_US * 1000))
        keep_instance(call, counted_ns);
    if (call->stands_for && ns && (!series->shortest_ns || ns < series->shortest_ns))
        STORE(series->shortest_ns, ns);
    STORE(series->time_ns, series->time_ns + counted_ns);
    STORE(series->ended, call->number);
}

/* The time for which a launch was seen to run is known whether it is timed or not, so only the rest is scaled up.
 * A single long wait among many short calls is thus neither missed nor multiplied. */
static void end_oldest(struct launches *launches, uint64_t launched, uint64_t timed_ns) {
    const struct call *call = &launch_at(launches, launches->ended)->call;
    uint64_t seen_ns = launches->last_seen_ns - launches->first_seen_ns;
    uint64_t rest_ns = timed_ns > seen_ns ? timed_ns - seen_ns : 0;
    launches->call_ns += timed_ns ?: seen_ns;
    launches->call_extra_ns += call->stands_for ? rest_ns * (call->stands_for - 1) : 0;
    launches->first_seen_ns = launches->last_seen_ns = 0;
    STORE(launches->shown->function, NO_FUNCTION);
    if (call->sequence)
        STORE(launches->shown->sequence, call->sequence);
    if (launches->ended + 1 == launched || launch_at(launches, launches->ended + 1)->call.plan != call->plan) {
        count_time(call, launches->call_ns, launches->call_ns + launches->call_extra_ns);
        launches->call_ns = launches->call_extra_ns = 0;
    }
    STORE(launches->ended, launches->ended + 1);
}

static void show_running(struct launches *launches, const struct call *call, uint64_t now_ns) {
    struct communicator *shown = launches->shown;
    int peer = LOAD(call->plan->peer);
    launches->last_seen_ns = now_ns;
    launches->first_seen_ns = launches->first_seen_ns ?: now_ns;
    STORE(shown->since_ns, launches->first_seen_ns);
    STORE(shown->peer, peer < 0 ? NO_PEER : peer);
    if (call->sequence)
        STORE(shown->sequence, call->sequence);
    STORE(shown->bytes, call->bytes);
    STORE(shown->function, call->function);
}

/* Gives the position of the oldest launch that has not ended. Bisection spares the driver most questions. */
static uint64_t first_unfinished(struct launches *launches, uint64_t launched) {
    uint64_t low = launches->ended, high = launched, ns;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (timer_read(&launch_at(launches, middle)->spare->timer, &ns) >= TIMER_ENDED)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void look_at(struct launches *launches) {
    uint64_t launched = LOAD(launches->launched), unfinished = first_unfinished(launches, launched);
    while (launches->ended < launched) {
        struct launch *oldest = launch_at(launches, launches->ended);
        uint64_t ns = 0, now_ns = 0;
        enum timer_state state = TIMER_ENDED;
        if (oldest->call.stands_for || launches->ended >= unfinished) {
            now_ns = probe_monotonic_ns();
            state = timer_read(&oldest->spare->timer, &ns);
        }
        if (state == TIMER_RUNNING)
            show_running(launches, &oldest->call, now_ns);
        if (state < TIMER_ENDED)
            return;
        if (state == TIMER_LOST)
            ADD(oldest->call.series->unseen_calls, 1);
        end_oldest(launches, launched, ns);
    }
}

static void look_at_all(void) {
    for (int row = 0; row < MAX_COMMUNICATORS && !is_exiting; row++)
        if (LOAD(followed[row]))
            look_at(followed[row]);
    count_replays();
}

static void keep_looking(void) {
    for (;;) {
        nanosleep(&(struct timespec){.tv_nsec = LOOK_EVERY_NS}, NULL);
        pthread_mutex_lock(&looking);
        look_at_all();
        pthread_mutex_unlock(&looking);
    }
}

/* The job does not wait for long, should the probe's thread be stuck in the driver. */
static bool take_last_look(void) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += LAST_LOOK_WAIT_S;
    if (!probe_file_is_mine() || pthread_mutex_timedlock(&looking, &limit) != 0)
        return false;
    look_at_all();
    return true;
}

/* CUDA has registered its exit handlers before NCCL starts, so this one runs while the driver still works. */
static void stop_looking(void) {
    if (take_last_look()) {
        is_exiting = true;
        pthread_mutex_unlock(&looking);
    }
}

static void start_thread(void) {
    has_thread = driver_load() && atexit(stop_looking) == 0 && probe_start_thread(keep_looking);
}

struct launches *open_launches(struct communicator *shown) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_thread);
    struct launches *launches = calloc(1, sizeof *launches);
    if (launches) {
        launches->shown = shown;
        STORE(followed[shown - file->communicators], launches);
    }
    return launches;
}

/* NCCL has waited for the communicator's kernels by now, or has aborted them. */
void close_launches(struct launches *launches) {
    if (!take_last_look())
        return;
    followed[launches->shown - file->communicators] = NULL;
    while (launches->ended < launches->launched)
        end_oldest(launches, launches->launched, 0);
    bool driver_works = !is_exiting;
    pthread_mutex_unlock(&looking);
    recycle(launches, launches->launched);
    for (int kind = 0; kind < 2; kind++)
        for (struct spare *spare; (spare = launches->spares[kind]); free(spare)) {
            launches->spares[kind] = spare->next;
            if (driver_works)
                timer_destroy(&spare->timer);
        }
}
