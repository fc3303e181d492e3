/* Stands in for NCCL in one rank: loads a profiler plugin and calls it in the order and from the threads that
 * NCCL's src/plugin/profiler.cc does, with planted kernel times. It plays the file $STANDIN_NCCL_SCRIPTS/$RANK:
 *
 *   THREAD init    COMMUNICATOR ID SIZE RANK
 *   THREAD call    COMMUNICATOR START_US STOP_US [FUNCTION COUNT DATATYPE PEER]...
 *   THREAD capture ...    as call, but into a graph: nothing is launched
 *   THREAD replay  ...    as call, but with the events that the last capture asked for
 *   THREAD connect ...    as call, but it never gets as far as the launch
 *   THREAD sync    COMMUNICATOR    waits for its kernels
 *
 * Times count from the start of the script, and events wait for them. A kernel whose STOP_US is -1 never ends.
 * When the script is over it prints the plugin's name and the number of timed calls, and ends with its input. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "nccl_interface.h"

#define THREADS 4
#define COMMUNICATORS 300
#define TASKS 8
#define CHANNELS 4
#define GPU_CLOCK_NS 1700000000000000000 /* it has nothing to do with the host's */

struct kernel {
    long start_us, stop_us;
    int tasks;
    void *handles[TASKS];
    struct kernel *next;
};

static struct communicator {
    void *context;
    int rank, unfinished;
    bool started, closing;
    pthread_t proxy;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct kernel *first, **last;
} communicators[COMMUNICATORS];

static const struct profiler *profiler;
static int events, graph_events, timed_calls;
static char script[4096];
static struct timespec zero;

static int number_in(const char *variable, int otherwise) {
    return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

int ncclGetVersion(int *version) {
    *version = number_in("STANDIN_NCCL_VERSION", 22809);
    return 0;
}

static void logger(void) {}

static void wait_until(long us) {
    long ns = zero.tv_nsec + us * 1000;
    struct timespec moment = {zero.tv_sec + ns / 1000000000, ns % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &moment, NULL);
}

/* Only the first channel has the kernel's start, and only the last its stop. */
static void report_kernel(struct communicator *communicator, const struct kernel *kernel) {
    void *channels[TASKS * CHANNELS];
    int count = kernel->tasks * CHANNELS;
    for (int i = count - 1; i >= 0; i--) {
        struct event event = {.type = EVENT_KERNEL_CHANNEL, .parent = kernel->handles[i / CHANNELS]};
        event.kernel_channel.channel = i % CHANNELS;
        event.kernel_channel.start_ns = GPU_CLOCK_NS + kernel->start_us * 1000 + i;
        profiler->start_event(communicator->context, &channels[i], &event);
    }
    if (kernel->stop_us < 0)
        return;
    wait_until(kernel->stop_us);
    for (int i = count - 1; i >= 0; i--) {
        struct event_state state = {GPU_CLOCK_NS + kernel->stop_us * 1000 - (count - 1 - i)};
        if (channels[i]) {
            profiler->record_state(channels[i], STATE_KERNEL_CHANNEL_STOP, &state);
            profiler->stop_event(channels[i]);
        }
    }
}

static void *proxy(void *argument) {
    struct communicator *communicator = argument;
    for (;;) {
        pthread_mutex_lock(&communicator->lock);
        while (!communicator->first && !communicator->closing)
            pthread_cond_wait(&communicator->changed, &communicator->lock);
        struct kernel *kernel = communicator->first;
        if (kernel && !(communicator->first = kernel->next))
            communicator->last = &communicator->first;
        pthread_mutex_unlock(&communicator->lock);
        if (!kernel)
            return NULL;
        report_kernel(communicator, kernel);
        free(kernel);
        __atomic_fetch_sub(&communicator->unfinished, 1, __ATOMIC_RELEASE);
    }
}

static void hand_to_proxy(struct communicator *communicator, struct kernel kernel) {
    struct kernel *queued = malloc(sizeof kernel);
    *queued = kernel;
    __atomic_fetch_add(&communicator->unfinished, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&communicator->lock);
    *communicator->last = queued;
    communicator->last = &queued->next;
    pthread_cond_signal(&communicator->changed);
    pthread_mutex_unlock(&communicator->lock);
    __atomic_fetch_add(&timed_calls, 1, __ATOMIC_RELAXED);
}

static void launch(struct communicator *communicator, struct kernel kernel, struct event *tasks, int count, int asked) {
    void *group = NULL, *handles[TASKS];
    profiler->start_event(communicator->context, &group, &(struct event){.type = EVENT_GROUP});
    for (int i = 0; i < count; i++) {
        bool is_collective = tasks[i].type == EVENT_COLLECTIVE;
        *(is_collective ? &tasks[i].collective.group : &tasks[i].send_or_recv.group) = group;
        profiler->start_event(communicator->context, &handles[i], &tasks[i]);
        if (is_collective || tasks[i].send_or_recv.peer != communicator->rank)
            kernel.handles[kernel.tasks++] = handles[i];
    }
    if (asked & EVENT_KERNEL_CHANNEL)
        hand_to_proxy(communicator, kernel);
    for (int i = 0; i < count; i++)
        if (handles[i])
            profiler->stop_event(handles[i]);
    if (group)
        profiler->stop_event(group);
}

static void call(struct communicator *communicator, const char *verb, const char *words) {
    struct kernel kernel = {0};
    struct event tasks[TASKS];
    char functions[TASKS][20], datatypes[TASKS][20];
    bool capture = !strcmp(verb, "capture"), replay = !strcmp(verb, "replay");
    int used, peer, count = 0;
    size_t elements;
    sscanf(words, "%ld %ld%n", &kernel.start_us, &kernel.stop_us, &used);
    wait_until(kernel.start_us);
    /* NCCL reads the mask before it tells of the call. */
    int asked = replay ? graph_events : __atomic_load_n(&events, __ATOMIC_RELAXED);
    if (!asked)
        return;
    void *group_call = NULL;
    if (!replay)
        profiler->start_event(communicator->context, &group_call, &(struct event){.type = EVENT_GROUP_CALL});
    for (; sscanf(words += used, "%s %zu %s %d%n", functions[count], &elements, datatypes[count], &peer, &used) == 4; count++) {
        const char *function = functions[count], *datatype = datatypes[count];
        struct event own_call = {.type = EVENT_COLLECTIVE_CALL, .collective_call = {function, elements, datatype, .captured = capture}};
        tasks[count] = (struct event){.type = EVENT_COLLECTIVE, .collective = {.function = function, .count = elements,
            .datatype = datatype, .channels = CHANNELS, .algorithm = "RING", .protocol = "LL128"}};
        if (peer >= 0) {
            own_call = (struct event){.type = EVENT_SEND_OR_RECV_CALL, .send_or_recv_call = {function, elements, datatype, .captured = capture}};
            tasks[count] = (struct event){.type = EVENT_SEND_OR_RECV, .send_or_recv = {function, NULL, datatype, elements, peer, CHANNELS}};
        }
        void *handle = NULL;
        own_call.parent = group_call;
        if (!replay)
            profiler->start_event(communicator->context, &handle, &own_call);
        if (handle)
            profiler->stop_event(handle);
    }
    if (!strcmp(verb, "connect"))
        return;
    if (capture)
        graph_events = asked;
    else
        launch(communicator, kernel, tasks, count, asked);
    if (group_call)
        profiler->stop_event(group_call);
}

static void init(struct communicator *communicator, const char *words) {
    uint64_t id;
    int size;
    sscanf(words, "%lu %d %d", &id, &size, &communicator->rank);
    profiler->init(&communicator->context, id, &events, NULL, 1, size, communicator->rank, logger);
    communicator->last = &communicator->first;
    communicator->started = true;
    pthread_create(&communicator->proxy, NULL, proxy, communicator);
}

static void *play(void *own_number) {
    FILE *lines = fopen(script, "r");
    char line[1024], verb[20];
    int thread, index, used;
    while (fgets(line, sizeof line, lines)) {
        if (sscanf(line, "%d %s %d%n", &thread, verb, &index, &used) != 3 || thread != (long)own_number)
            continue;
        if (!strcmp(verb, "init"))
            init(&communicators[index], line + used);
        else if (!strcmp(verb, "sync"))
            while (__atomic_load_n(&communicators[index].unfinished, __ATOMIC_ACQUIRE))
                usleep(100);
        else
            call(&communicators[index], verb, line + used);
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
    void *library = load_plugin();
    clock_gettime(CLOCK_MONOTONIC, &zero);
    pthread_t threads[THREADS];
    for (long i = 0; profiler && i < THREADS; i++)
        pthread_create(&threads[i], NULL, play, (void *)i);
    for (int i = 0; profiler && i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (struct communicator *each = communicators; each < communicators + COMMUNICATORS; each++) {
        if (!each->started)
            continue;
        pthread_mutex_lock(&each->lock);
        each->closing = true;
        pthread_cond_signal(&each->changed);
        pthread_mutex_unlock(&each->lock);
        pthread_join(each->proxy, NULL);
    }
    printf("%s %d\n", profiler ? profiler->name : "none", timed_calls);
    fflush(stdout);
    while (getchar() != EOF) {
    }
    for (struct communicator *each = communicators; each < communicators + COMMUNICATORS; each++)
        if (each->context)
            profiler->finalize(each->context);
    if (library)
        dlclose(library);
    return 0;
}
