/* Turns NCCL's events into calls and their launches. For one group of calls, NCCL sends these in order:
 *
 *   the group starts;  each call;  the group ends;  each launch starts and stops;  the group stops
 *
 * There are four exceptions:
 * - No launch is told for symmetric kernels, for copy engines, or for Broadcast from NCCL 2.29.2. The probe then
 *   takes the span from "ends" to "stops" as the launch.
 * - A nonblocking communicator launches from another thread, perhaps after the group has stopped.
 * - The end of a nested group can end and stop the outer one early. Its later calls then start a new group, and
 *   the launches follow the last of those.
 * - ncclGroupSimulateEnd sends the same events as a real group, but launches nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_probe.h"

/* A handle is the address of a plan or a context, or of `group`, plus its kind. */
enum { PLAN_HANDLE, LAUNCH_HANDLE, GROUP_HANDLE, HANDLE_KINDS = 4 };

/* What the program has called on one communicator since that was last counted. */
struct gathered {
    struct plan *plan; /* NULL while nothing has been called */
    void *stream;
    bool captured;
    int collective; /* the function of the first, or NO_FUNCTION */
    int sends, receives;
    uint64_t collective_bytes, sent_bytes, received_bytes;
};

/* There is one for each communicator. It is never freed, since a thread's `group` may outlast its communicator. */
struct context {
    struct communicator *shown;
    struct counts *counts;
    struct launches *launches;
    struct gathered gathered;
    struct call call; /* the one that was counted last */
    bool call_is_followed;
    bool in_group;
    struct context *next_in_group;
    pthread_t caller;
    /* The caller only ever tries this lock, so that a nonblocking call never waits for NCCL's launching thread. */
    pthread_mutex_t span_lock;
    bool span_is_open, awaits_launch;
    uint64_t plans_made;
    struct plan plans[CALLS_IN_FLIGHT];
};

/* Spans cost one more event, so a series does without them once NCCL has told of its launch, until it fails to. */
static enum { NO_LAUNCH_YET, LAUNCHES_ARE_TOLD, NEEDS_SPANS } launch_kinds[MAX_SERIES];
/* Where another thread launches, a span holds no kernel. So spans count only once NCCL has set up a communicator or
 * launched in a thread that makes calls. A program sets up all its communicators alike. */
static enum { MAY_BE_NONBLOCKING, BLOCKING, NONBLOCKING } communicator_kind;
static __thread bool has_set_up_a_communicator;
static __thread struct context *group; /* the first of the communicators in this thread's group */
static __thread bool group_is_the_programs;
static uint32_t group_handle;

/* Types are named like ncclFloat32 and ncclFloat8e4m3. NCCL calls ncclUint8 "Unknown". */
static uint64_t element_bytes(const char *datatype) {
    const char *bits = datatype + strcspn(datatype, "1368");
    return *bits == '1' ? 2 : *bits == '3' ? 4 : *bits == '6' ? 8 : 1;
}

/* An all-to-all has this name only on copy engines. Otherwise NCCL tells of its sends and receives. */
static int collective_named(const char *name) {
    static const char *const names[OTHER] = {"AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce"};
    for (int function = 0; function < OTHER; function++)
        if (!strcmp(name, names[function]))
            return function;
    return strcmp(name, "AlltoAll") ? OTHER : ALL_TO_ALL;
}

/* A group with a collective counts as that collective. */
static struct call gathered_call(const struct context *context) {
    const struct gathered *all = &context->gathered;
    if (all->collective != NO_FUNCTION)
        return (struct call){.function = all->collective, .bytes = all->collective_bytes, .plan = all->plan};
    bool with_everyone = all->sends == context->shown->size && all->receives == all->sends;
    return (struct call){
        .function = with_everyone ? ALL_TO_ALL : !all->receives ? SEND : !all->sends ? RECV : SEND_RECV,
        .bytes = all->sent_bytes > all->received_bytes ? all->sent_bytes : all->received_bytes,
        .plan = all->plan,
    };
}

static void begin_gathering(struct context *context, void *stream, bool captured) {
    if (context->call.series && !context->call_is_followed) {
        ADD(context->call.series->unseen_calls, 1);
        launch_kinds[context->call.series - file->series] = NEEDS_SPANS;
    }
    context->call.series = NULL;
    struct plan *plan = &context->plans[context->plans_made++ % CALLS_IN_FLIGHT];
    STORE(plan->series, NULL);
    STORE(plan->peer, PEER_NOT_TOLD);
    context->gathered = (struct gathered){.plan = plan, .stream = stream, .captured = captured, .collective = NO_FUNCTION};
}

/* Sizes are those of nccl-tests: of the whole array, not of one rank's part. */
static void gather(struct context *context, const struct event *event) {
    struct gathered *all = &context->gathered;
    /* Both kinds of event begin with the same three fields. */
    const char *name = event->collective_call.function;
    uint64_t bytes = event->collective_call.count * element_bytes(event->collective_call.datatype);
    if (event->type == EVENT_COLLECTIVE_CALL) {
        int function = collective_named(name);
        bool in_parts = function == ALL_GATHER || function == REDUCE_SCATTER || function == ALL_TO_ALL;
        all->collective_bytes += in_parts ? bytes * (uint64_t)context->shown->size : bytes;
        if (all->collective == NO_FUNCTION)
            all->collective = function;
    } else if (!strcmp(name, "Send")) {
        all->sends++;
        all->sent_bytes += bytes;
    } else {
        all->receives++;
        all->received_bytes += bytes;
    }
}

/* Gives the call's handle. A captured call gets none, since its graph would hand it back at each replay. */
static struct plan *add_call(struct context *context, const struct event *event) {
    bool collective = event->type == EVENT_COLLECTIVE_CALL;
    bool captured = collective ? event->collective_call.captured : event->send_or_recv_call.captured;
    if (!context->gathered.plan || captured != context->gathered.captured)
        begin_gathering(context, collective ? event->collective_call.stream : event->send_or_recv_call.stream, captured);
    gather(context, event);
    if (!context->in_group) {
        context->in_group = true;
        context->next_in_group = group;
        group = context;
    }
    context->caller = pthread_self();
    return captured ? NULL : context->gathered.plan;
}

static void count_gathered(struct context *context) {
    struct call call = gathered_call(context);
    context->gathered.plan = NULL;
    context->call_is_followed = false;
    if (context->gathered.captured)
        count_captured(series_of(context->counts, call.function, call.bytes), call.bytes, context->gathered.stream);
    else
        count_call(context->counts, &call);
    context->call = call;
}

static void note_work_in_callers_thread(void) {
    if (LOAD(communicator_kind) == MAY_BE_NONBLOCKING)
        STORE(communicator_kind, BLOCKING);
}

static void show_host_call(struct context *context) {
    struct call call = gathered_call(context);
    STORE(context->shown->host_since_ns, probe_monotonic_ns());
    STORE(context->shown->host_bytes, call.bytes);
    STORE(context->shown->host_function, call.function);
}

/* Sends and receives always get a launch, so they are gathered up to that. Nested groups cannot split them then. */
static void end_group(struct context *context) {
    if (!context->gathered.plan)
        return;
    if (!context->gathered.captured)
        show_host_call(context);
    if (context->gathered.collective == NO_FUNCTION)
        return;
    count_gathered(context);
    const struct series *series = context->call.series;
    context->awaits_launch = series != NULL;
    if (has_set_up_a_communicator)
        note_work_in_callers_thread();
    if (series && launch_kinds[series - file->series] != LAUNCHES_ARE_TOLD && LOAD(communicator_kind) == BLOCKING)
        context->span_is_open = start_launch(context->launches, &context->call, context->gathered.stream);
}

/* Only the stack tells. That takes some µs, so it is asked only of a program's own group that had no launch. */
static bool is_simulated(void) {
    void *frames[8];
    Dl_info place;
    for (int frame = backtrace(frames, 8); frame--;)
        if (dladdr(frames[frame], &place) && place.dli_sname && !strcmp(place.dli_sname, "ncclGroupSimulateEnd"))
            return true;
    return false;
}

static void stop_group(struct context *context) {
    context->in_group = false;
    STORE(context->shown->host_function, NO_FUNCTION);
    if (pthread_mutex_trylock(&context->span_lock) != 0)
        return;
    if (context->awaits_launch && group_is_the_programs && LOAD(communicator_kind) != NONBLOCKING && is_simulated()) {
        take_back_call(context->counts, &context->call);
        context->call.series = NULL;
    } else if (context->span_is_open) {
        context->call_is_followed = stop_launch(context->launches);
    }
    context->span_is_open = context->awaits_launch = false;
    pthread_mutex_unlock(&context->span_lock);
}

static void drop_span(struct context *context) {
    pthread_mutex_lock(&context->span_lock);
    context->span_is_open = context->awaits_launch = false;
    pthread_mutex_unlock(&context->span_lock);
}

/* A group that is too large for one kernel has several launches, which all belong to the same call. */
static bool begin_launch(struct context *context, void *stream) {
    drop_span(context);
    if (pthread_equal(context->caller, pthread_self()))
        note_work_in_callers_thread();
    else
        STORE(communicator_kind, NONBLOCKING);
    if (context->gathered.plan)
        count_gathered(context);
    const struct series *series = context->call.series;
    if (series && launch_kinds[series - file->series] == NO_LAUNCH_YET)
        launch_kinds[series - file->series] = LAUNCHES_ARE_TOLD;
    return series && start_launch(context->launches, &context->call, stream);
}

static void note_algorithm(const struct plan *plan, const struct event *event) {
    struct series *series = LOAD(plan->series);
    const char *algorithm = event->collective.algorithm, *protocol = event->collective.protocol;
    if (!series || LOAD(series->algorithm[0]) || !algorithm || !protocol)
        return;
    snprintf(series->algorithm + 1, sizeof series->algorithm - 1, "%s/%s", algorithm + 1, protocol);
    STORE(series->algorithm[0], algorithm[0]); /* last, so that a reader never gets half of the name */
}

static void note_peer(struct context *context, struct plan *plan, const struct event *event) {
    int peer = event->send_or_recv.peer, before = LOAD(plan->peer);
    if (peer == context->shown->rank || peer < 0 || peer >= context->shown->size)
        return;
    STORE(plan->peer, before == PEER_NOT_TOLD || before == peer ? peer : NO_PEER);
    if (!strcmp(event->send_or_recv.function, "Send"))
        count_sent(context->counts, peer, event->send_or_recv.count * element_bytes(event->send_or_recv.datatype));
}

/* NULL unless the handle is of this kind. */
static void *target_of(void *handle, uintptr_t kind) {
    return (uintptr_t)handle % HANDLE_KINDS == kind ? (void *)((uintptr_t)handle - kind) : NULL;
}

static int start_event(void *context, void **handle, struct event *event) {
    *handle = NULL;
    if (event->type == EVENT_GROUP_CALL) {
        *handle = (char *)&group_handle + GROUP_HANDLE;
        group_is_the_programs = event->group_call.depth > 1;
    }
    if (!context || !is_counting())
        return 0;
    if (event->type == EVENT_COLLECTIVE_CALL || event->type == EVENT_SEND_OR_RECV_CALL)
        *handle = add_call(context, event);
    else if (event->type == EVENT_LAUNCH && begin_launch(context, event->launch.stream))
        *handle = (char *)context + LAUNCH_HANDLE;
    else if (event->type == EVENT_COLLECTIVE && event->parent)
        note_algorithm(event->parent, event);
    else if (event->type == EVENT_SEND_OR_RECV && event->parent)
        note_peer(context, event->parent, event);
    return 0;
}

static int record_state(void *handle, int state, void *details) {
    (void)details;
    if (state == STATE_GROUP_ENDS && target_of(handle, GROUP_HANDLE))
        for (struct context *context = group; context; context = context->next_in_group)
            end_group(context);
    return 0;
}

static int stop_event(void *handle) {
    struct context *context = target_of(handle, LAUNCH_HANDLE);
    if (context)
        context->call_is_followed = stop_launch(context->launches);
    else if (target_of(handle, GROUP_HANDLE))
        for (; group; group = group->next_in_group)
            stop_group(group);
    return 0;
}

static int init(void **handle, uint64_t id, int *events, const char *name, int nodes, int size, int rank, void *logger) {
    (void)name, (void)nodes, (void)logger;
    *handle = NULL;
    if (!probe_file_is_mine())
        return 0;
    start_counting(events);
    has_set_up_a_communicator = true;
    if (size < 2 || !is_counting())
        return 0;
    struct context *context = calloc(1, sizeof *context);
    if (context && (context->counts = open_counts(id, size, rank, &context->shown)) &&
        (context->launches = open_launches(context->shown))) {
        pthread_mutex_init(&context->span_lock, NULL);
        *handle = context;
    } else {
        free(context);
        raise_mode(OFF_FOR_LACK_OF_ROOM);
    }
    return 0;
}

static int finalize(void *handle) {
    struct context *context = handle;
    if (context && probe_file_is_mine()) {
        drop_span(context); /* a watchdog may abort the communicator while its caller is still in a group */
        close_launches(context->launches);
        STORE(context->shown->host_function, NO_FUNCTION);
        STORE(context->shown->destroyed, 1);
    }
    return 0;
}

const struct profiler our_profiler = {"nvtop-py", init, start_event, stop_event, record_state, finalize};
