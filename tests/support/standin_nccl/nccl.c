/* Stands in for NCCL in one rank: loads a profiler plugin and calls it in the order and from the threads that NCCL
 * 2.28 to 2.30 do (src/enqueue.cc, group.cc and plugin/profiler.cc). Its kernels take planted times on the stand-in
 * driver's streams. It plays the file $STANDIN_NCCL_SCRIPTS/$RANK:
 *
 *   THREAD init      COMMUNICATOR ID SIZE RANK
 *   THREAD call      COMMUNICATOR START_US STOP_US [FUNCTION COUNT DATATYPE PEER]...    one group of calls
 *   THREAD nested    ...    with each call in a group of its own inside it, as PyTorch's sends are
 *   THREAD split     ...    which takes two kernels; the first ends half way
 *   THREAD symmetric ...    whose kernel NCCL tells nothing of
 *   THREAD sharp     ...    which has no channels
 *   THREAD ahead     ...    which is launched at once, long before its kernel starts
 *   THREAD simulate  ...    which ncclGroupSimulateEnd ends
 *   THREAD connect   ...    which never gets as far as the launch
 *   THREAD capture   ...    into a graph, and slowly, so that other threads run meanwhile
 *   THREAD replay    ...    of the last graph
 *   THREAD abort     COMMUNICATOR START_US
 *
 * Times count from the start of the script, and calls wait for them. A kernel whose STOP_US is -1 never ends.
 * When the script is over it prints the plugin's name and the number of CUDA events made, and ends with its input. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "nccl_interface.h"

#define THREADS 4
#define COMMUNICATORS 300
#define TASKS 8
#define EVENT_GROUP 1
#define EVENT_KERNEL_CHANNEL (1 << 6)
#define STATE_GROUP_STARTED 23
#define FIRST_WITH_SILENT_BROADCAST 22902

int cuInit(unsigned flags);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, void *stream);
void standin_set_stream_clock(void *stream, uint64_t monotonic_ns);
extern atomic_long standin_events_alive, standin_capture_faults;

static struct communicator {
    void *context, *stream, *graph;
    uint64_t id;
    int size, rank;
    /* The group that has yet to be launched. */
    char verb[20], functions[TASKS][20], datatypes[TASKS][20];
    long start_us, stop_us;
    int count, events;
    struct event tasks[TASKS];
    pthread_t launcher;
} communicators[COMMUNICATORS];

static const struct profiler *profiler;
static int events;
static char script[4096];
static uint64_t zero_ns;
static __thread int depth, told_depth;
static __thread void *group_handle;
static __thread bool is_ending_due;

static int number_in(const char *variable, int otherwise) {
    return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

static void wait_until(long us) {
    uint64_t ns = zero_ns + us * 1000;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}

static void set_clock(struct communicator *it, long us) {
    standin_set_stream_clock(it->stream, us < 0 ? UINT64_MAX : zero_ns + us * 1000);
}

static bool is(const struct communicator *it, const char *verb) {
    return !strcmp(it->verb, verb);
}

static void *started(struct communicator *it, bool is_wanted, struct event event) {
    void *handle = NULL;
    if (is_wanted)
        profiler->start_event(it->context, &handle, &event);
    return handle;
}

static void stop(void *handle) {
    if (handle)
        profiler->stop_event(handle);
}

static void tell_of_tasks(struct communicator *it) {
    void *handles[TASKS];
    int kinds = EVENT_GROUP | EVENT_COLLECTIVE | EVENT_SEND_OR_RECV;
    void *group = started(it, it->events & kinds, (struct event){.type = EVENT_GROUP});
    for (int i = 0; i < it->count; i++)
        handles[i] = started(it, it->events & it->tasks[i].type, it->tasks[i]);
    for (int i = 0; i < it->count; i++)
        stop(handles[i]);
    stop(group);
}

static void *launch(void *communicator) {
    struct communicator *it = communicator;
    bool silent_broadcast = number_in("STANDIN_NCCL_VERSION", 22809) >= FIRST_WITH_SILENT_BROADCAST;
    if (is(it, "symmetric") || (silent_broadcast && !strcmp(it->functions[0], "Broadcast")))
        it->events = 0; /* NCCL takes the mask from the kernel's tasks, and these have none */
    for (int kernels = is(it, "split") ? 2 : 1; kernels; kernels--) {
        struct event event = {.type = EVENT_LAUNCH, .parent = group_handle, .launch = {it->stream}};
        void *handle = started(it, it->events & EVENT_LAUNCH, event);
        set_clock(it, kernels == 2 ? (it->start_us + it->stop_us) / 2 : it->stop_us);
        stop(handle);
    }
    if (!is(it, "capture"))
        tell_of_tasks(it);
    return NULL;
}

/* NCCL counts down the depth that it has told of at the end of every group, but up only at a call. */
static void end_group(struct communicator *it) {
    told_depth -= told_depth > 0;
    if (!told_depth && is_ending_due && group_handle)
        profiler->record_state(group_handle, STATE_GROUP_ENDS, NULL);
    is_ending_due &= told_depth > 0;
    if (!--depth) {
        if (is(it, "connect"))
            return;
        if (getenv("STANDIN_NCCL_NONBLOCKING"))
            pthread_create(&it->launcher, NULL, launch, it);
        else if (!is(it, "simulate"))
            launch(it);
    }
    if (!told_depth) {
        stop(group_handle);
        group_handle = NULL;
    }
}

static void enqueue(struct communicator *it, const char *function, size_t count, const char *datatype, int peer) {
    told_depth += told_depth > 0;
    depth++;
    it->events = __atomic_load_n(&events, __ATOMIC_RELAXED);
    assert(!(it->events & EVENT_KERNEL_CHANNEL)); /* these can hang the real one */
    if (it->events && !told_depth) {
        group_handle = started(it, true, (struct event){.type = EVENT_GROUP_CALL, .group_call = {.depth = depth}});
        told_depth = depth;
        is_ending_due = true;
        if (group_handle)
            profiler->record_state(group_handle, STATE_GROUP_STARTED, NULL);
    }
    bool captured = is(it, "capture"), sharp = is(it, "sharp");
    struct event own_call = {EVENT_COLLECTIVE_CALL, group_handle,
                             .collective_call = {function, count, datatype, 0, it->stream, captured}};
    struct event task = {EVENT_COLLECTIVE, .collective = {.function = function, .count = count, .datatype = datatype,
        .channels = sharp ? 0 : 4, .algorithm = sharp ? "COLLNET_DIRECT" : "RING", .protocol = "LL128"}};
    if (peer >= 0) {
        own_call = (struct event){EVENT_SEND_OR_RECV_CALL, group_handle,
                                  .send_or_recv_call = {function, count, datatype, it->stream, captured}};
        task = (struct event){EVENT_SEND_OR_RECV, .send_or_recv = {function, NULL, datatype, count, peer, 4}};
    }
    stop(task.parent = started(it, it->events & (own_call.type | task.type), own_call));
    it->tasks[it->count++] = task;
    end_group(it);
}

__attribute__((noinline)) void ncclGroupSimulateEnd(struct communicator *it) {
    end_group(it);
}

static void call(struct communicator *it, const char *words) {
    int used, peer;
    size_t count;
    set_clock(it, it->start_us);
    it->count = 0;
    depth++;
    for (int i = 0; i < TASKS && sscanf(words, "%s %zu %s %d%n", it->functions[i], &count, it->datatypes[i], &peer, &used) == 4; i++) {
        words += used;
        depth += is(it, "nested");
        enqueue(it, it->functions[i], count, it->datatypes[i], peer);
        if (is(it, "nested"))
            end_group(it);
    }
    (is(it, "simulate") ? ncclGroupSimulateEnd : end_group)(it);
    if (it->launcher) /* the program asks until the call is no longer in progress */
        pthread_join(it->launcher, NULL);
    it->launcher = 0;
}

static void capture(struct communicator *it, const char *words) {
    void *graph;
    cuStreamBeginCapture_v2(it->stream, 0);
    call(it, words);
    usleep(50000);
    assert(cuStreamEndCapture(it->stream, &graph) == 0);
    cuGraphInstantiateWithFlags(&it->graph, graph, 0);
}

static void *set_up(void *communicator) {
    struct communicator *it = communicator;
    profiler->init(&it->context, it->id, &events, NULL, 1, it->size, it->rank, NULL);
    return NULL;
}

static void init(struct communicator *it, const char *words) {
    pthread_t own;
    sscanf(words, "%lu %d %d", &it->id, &it->size, &it->rank);
    cuStreamCreate(&it->stream, 0);
    if (!getenv("STANDIN_NCCL_NONBLOCKING"))
        set_up(it);
    else if (pthread_create(&own, NULL, set_up, it) == 0)
        pthread_join(own, NULL);
}

static void finalize(struct communicator *it) {
    if (it->context)
        profiler->finalize(it->context);
    it->context = NULL;
}

static void play_line(struct communicator *it, const char *words) {
    int used = 0;
    sscanf(words, "%ld %ld%n", &it->start_us, &it->stop_us, &used);
    if (!is(it, "ahead"))
        wait_until(it->start_us);
    if (is(it, "abort"))
        finalize(it);
    else if (is(it, "capture"))
        capture(it, words + used);
    else if (is(it, "replay")) /* across nodes, a host callback in the graph tells of its tasks again */
        cuGraphLaunch(it->graph, it->stream), tell_of_tasks(it);
    else
        call(it, words + used);
}

static void *play(void *own_number) {
    FILE *lines = fopen(script, "r");
    char line[1024], verb[20];
    int thread, index, used;
    while (fgets(line, sizeof line, lines)) {
        if (sscanf(line, "%d %s %d%n", &thread, verb, &index, &used) != 3 || thread != (long)own_number)
            continue;
        strcpy(communicators[index].verb, verb);
        (strcmp(verb, "init") ? play_line : init)(&communicators[index], line + used);
    }
    fclose(lines);
    return NULL;
}

static void *load_plugin(void) {
    void *library = dlopen(getenv("NCCL_PROFILER_PLUGIN") ?: "libnccl-profiler.so", RTLD_NOW | RTLD_LOCAL);
    int oldest = number_in("STANDIN_NCCL_OLDEST_INTERFACE", 1);
    for (int version = number_in("STANDIN_NCCL_INTERFACE", 6); library && !profiler && version >= oldest; version--) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
        profiler = dlsym(library, symbol);
    }
    return library;
}

int main(void) {
    snprintf(script, sizeof script, "%s/%d", getenv("STANDIN_NCCL_SCRIPTS"),
             number_in("STANDIN_NCCL_RANK", number_in("RANK", number_in("PMI_RANK", 0))));
    if (getenv("STANDIN_NCCL_NET_PLUGIN"))
        dlopen(getenv("STANDIN_NCCL_NET_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
    cuInit(0);
    void *library = load_plugin(), *unused;
    cuStreamCreate(&unused, 0); /* so that the threads do not race to open the GPU */
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    zero_ns = now.tv_sec * 1000000000ULL + now.tv_nsec;
    pthread_t threads[THREADS];
    for (long i = 0; profiler && i < THREADS; i++)
        pthread_create(&threads[i], NULL, play, (void *)i);
    for (int i = 0; profiler && i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (struct communicator *each = communicators; each < communicators + COMMUNICATORS; each++)
        wait_until(each->stop_us);
    printf("%s %ld\n", profiler ? profiler->name : "none", (long)standin_events_alive);
    fflush(stdout);
    while (getchar() != EOF) {
    }
    if (getenv("STANDIN_NCCL_NEVER_DESTROYS"))
        return 0;
    for (struct communicator *each = communicators; each < communicators + COMMUNICATORS; each++)
        finalize(each);
    assert(!standin_capture_faults && (getenv("LD_PRELOAD") || !standin_events_alive));
    if (library)
        dlclose(library);
    return 0;
}
