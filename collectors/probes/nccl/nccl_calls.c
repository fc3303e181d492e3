/* Turns NCCL's events into counts and times. For one communicator, launches are told by one thread at a time, and
 * kernel channels later by NCCL's proxy thread. Each field has one of the two as its writer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../shared/collective_sampling.h"
#include "nccl_probe.h"

#define CALLS_IN_FLIGHT 4096 /* several times as many kernels as CUDA queues */
#define SIZE_CLASSES 65
#define CHANNEL_ALIGNMENT 4096
/* Timing ends once over one call in nine comes with old times, for a few calls on end. */
#define OLD_TIMES_PENALTY 8
#define MAX_OLD_TIMES_SCORE 32

struct call {
    struct context *context;
    int function, peer;
    uint64_t sequence;
    uint64_t collective_bytes, sent_bytes, received_bytes;
    const char *algorithm, *protocol;
    uint64_t not_before_ns; /* the end of a kernel that was known to be over at this launch */
    unsigned channels;
    /* The proxy thread's. */
    unsigned stopped;
    bool started, has_old_times;
    uint64_t start_ns, stop_ns;
};

/* A handle is the address of a call plus one of the first three, or that of a context plus the last. */
enum { GROUP_HANDLE, TASK_HANDLE, CHANNEL_HANDLE, HOST_HANDLE };

/* Never freed: communicators that were split off share a proxy thread, which outlives some of them. */
struct context {
    struct communicator *shown;
    uint64_t launches;
    uint16_t series[FUNCTIONS][SIZE_CLASSES]; /* rows of the file, from 1 */
    /* The proxy thread's. */
    const struct call *running;
    uint64_t last_stop_ns;
    int old_times_score;
    struct call calls[CALLS_IN_FLIGHT];
    uint16_t peers[]; /* by rank: rows of the file, from 1 */
};

/* The next free row of a table, from 1; or 0. */
static uint16_t take_row(int64_t *used, int64_t capacity) {
    int64_t row = ADD(*used, 1);
    if (row <= capacity)
        return (uint16_t)row;
    change_mode(OFF_FOR_LACK_OF_ROOM);
    return 0;
}

static bool is_collective(const struct call *call) {
    return call->function < SEND;
}

static uint64_t bytes_of(const struct call *call) {
    if (is_collective(call))
        return call->collective_bytes;
    return call->sent_bytes > call->received_bytes ? call->sent_bytes : call->received_bytes;
}

/* Types are named like ncclFloat32 and ncclFloat8e4m3. NCCL calls ncclUint8 "Unknown". */
static uint64_t element_bytes(const char *datatype) {
    const char *bits = datatype + strcspn(datatype, "1368");
    return *bits == '1' ? 2 : *bits == '3' ? 4 : *bits == '6' ? 8 : 1;
}

static int collective_named(const char *name) {
    static const char *const names[OTHER] = {"AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce"};
    int function = 0;
    while (function < OTHER && strcmp(name, names[function]))
        function++;
    return function;
}

/* NCCL makes an all-to-all, a gather and a scatter of both. */
static int send_or_recv_named(const char *name) {
    if (!strcmp(name, "Send"))
        return SEND;
    return strcmp(name, "Recv") ? SEND_RECV : RECV;
}

/* Either thread may be the first to need the row. If both add one, one of those stays blank. */
static struct series *series_of(const struct call *call) {
    struct context *context = call->context;
    uint64_t bytes = bytes_of(call);
    unsigned size_class = bytes ? 64 - (unsigned)__builtin_clzll(bytes) : 0;
    uint16_t *known = &context->series[call->function][size_class], row = LOAD(*known), none = 0;
    if (row)
        return &file->series[row - 1];
    if (!(row = take_row(&file->facts.series_used, MAX_SERIES)))
        return NULL;
    if (!__atomic_compare_exchange_n(known, &none, row, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        return &file->series[none - 1];
    struct series *series = &file->series[row - 1];
    series->communicator = (uint16_t)(context->shown - file->communicators);
    series->function = (uint8_t)call->function;
    series->size_class = (uint8_t)size_class;
    if (call->algorithm && call->protocol)
        snprintf(series->algorithm, sizeof series->algorithm, "%s/%s", call->algorithm, call->protocol);
    uint64_t kind = (uint64_t)call->function * SIZE_CLASSES + size_class + 1;
    STORE(series->id, (context->shown->id + kind * GOLDEN_RATIO) >> 12 | 1); /* JSON readers hold 53 bits */
    return series;
}

static struct call *begin_call(struct context *context) {
    STORE(context->shown->host_function, NO_FUNCTION);
    struct call *call = &context->calls[context->launches++ % CALLS_IN_FLIGHT];
    *call = (struct call){
        .context = context, .function = NO_FUNCTION, .peer = NO_PEER, .not_before_ns = LOAD(context->last_stop_ns)};
    return call;
}

/* Sizes are those of nccl-tests: of the whole array, not of one rank's part. */
static uint64_t array_bytes(const struct context *context, int function, size_t count, const char *datatype) {
    uint64_t parts = function == ALL_GATHER || function == REDUCE_SCATTER ? (uint64_t)context->shown->size : 1;
    return count * element_bytes(datatype) * parts;
}

/* Of a group of calls, the last is shown. */
static void note_host_call(struct context *context, const struct event *event) {
    bool collective = event->type == EVENT_COLLECTIVE_CALL;
    if (collective ? event->collective_call.captured : event->send_or_recv_call.captured) {
        note_capture();
    } else if (event->parent == (char *)context + HOST_HANDLE) {
        /* Both kinds of event begin with the same three fields. */
        const char *name = event->collective_call.function;
        int function = collective ? collective_named(name) : send_or_recv_named(name);
        STORE(context->shown->host_since_ns, probe_monotonic_ns());
        STORE(context->shown->host_bytes,
              array_bytes(context, function, event->collective_call.count, event->collective_call.datatype));
        STORE(context->shown->host_function, function);
    }
}

static void add_collective(struct call *call, const struct event *event) {
    int function = collective_named(event->collective.function);
    if (call->function == NO_FUNCTION) {
        call->function = function;
        call->sequence = call->context->shown->entered + 1;
        call->algorithm = event->collective.algorithm;
        call->protocol = event->collective.protocol;
    }
    call->collective_bytes += array_bytes(call->context, function, event->collective.count, event->collective.datatype);
    call->channels += event->collective.channels;
}

static void count_sent(struct context *context, int rank, uint64_t bytes) {
    uint16_t *row = &context->peers[rank];
    if (!*row && (*row = take_row(&file->facts.peers_used, MAX_PEERS)))
        file->peers[*row - 1] = (struct peer){(uint32_t)(context->shown - file->communicators), (uint32_t)rank, 0};
    if (*row)
        ADD(file->peers[*row - 1].sent_bytes, bytes);
}

/* NCCL cuts a message into aligned parts, so the last channels may get none, and then send no events. */
static unsigned channels_in_use(uint64_t bytes, unsigned channels) {
    if (!bytes || !channels)
        return channels;
    uint64_t part = ((bytes - 1) / channels / CHANNEL_ALIGNMENT + 1) * CHANNEL_ALIGNMENT;
    return (unsigned)((bytes - 1) / part + 1);
}

static void add_send_or_recv(struct call *call, const struct event *event) {
    const struct communicator *shown = call->context->shown;
    int peer = event->send_or_recv.peer, function = send_or_recv_named(event->send_or_recv.function);
    if (peer == shown->rank || peer < 0 || peer >= shown->size) {
        /* NCCL counts a copy to oneself on the GPU but not on the host, and from then on reports older times. */
        change_mode(COUNTING_AFTER_SELF_SEND);
        return;
    }
    uint64_t bytes = event->send_or_recv.count * element_bytes(event->send_or_recv.datatype);
    if (call->function == NO_FUNCTION) {
        call->function = function;
        call->peer = peer;
    } else if (!is_collective(call)) {
        call->function = call->function == function ? function : SEND_RECV;
        call->peer = call->peer == peer ? peer : NO_PEER;
    }
    *(function == SEND ? &call->sent_bytes : &call->received_bytes) += bytes;
    call->channels += channels_in_use(bytes, event->send_or_recv.channels);
    if (function == SEND)
        count_sent(call->context, peer, bytes);
}

static void count_launch(const struct call *call) {
    struct series *series = call->function == NO_FUNCTION ? NULL : series_of(call);
    if (!series)
        return;
    ADD(series->bytes, bytes_of(call));
    ADD(series->calls, 1);
    if (is_collective(call)) {
        struct communicator *shown = call->context->shown;
        STORE(shown->recent[call->sequence % RECENT_CALLS],
              call->collective_bytes << 20 | (call->sequence & 0xffff) << 4 | (uint64_t)call->function);
        STORE(shown->entered_ns, probe_monotonic_ns());
        STORE(shown->entered, call->sequence);
    }
    move_window(call->sequence);
}

static void start_channel(struct call *call, uint64_t start_ns) {
    struct communicator *shown = call->context->shown;
    call->has_old_times |= start_ns < call->not_before_ns;
    if (!call->started || start_ns < call->start_ns)
        call->start_ns = start_ns;
    if (call->started)
        return;
    call->started = true;
    call->context->running = call;
    STORE(shown->since_ns, probe_monotonic_ns());
    STORE(shown->peer, call->peer);
    if (is_collective(call))
        STORE(shown->sequence, call->sequence);
    STORE(shown->bytes, bytes_of(call));
    STORE(shown->function, call->function);
}

static void keep_instance(const struct series *series, uint64_t sequence, uint64_t ns) {
    uint64_t number = (uint64_t)ADD(file->facts.instances_written, 1);
    struct instance *instance = &file->instances[number % RING_INSTANCES];
    STORE(instance->series, (uint64_t)(series - file->series));
    STORE(instance->sequence, sequence);
    STORE(instance->weight_us, sample_weight_us(ns / 1000));
    STORE(instance->number, number);
}

/* NCCL loses count of its kernels when a graph is replayed after an ordinary call, and then repeats old times.
 * A single one may only have been read a moment too early. */
static void score_old_times(struct context *context, bool are_old) {
    if (are_old)
        context->old_times_score += OLD_TIMES_PENALTY;
    else if (context->old_times_score)
        context->old_times_score--;
    if (context->old_times_score > MAX_OLD_TIMES_SCORE)
        change_mode(COUNTING_AFTER_OLD_TIMES);
}

static void count_time(const struct call *call) {
    struct context *context = call->context;
    if (context->running == call)
        STORE(context->shown->function, NO_FUNCTION);
    if (call->stop_ns > context->last_stop_ns)
        STORE(context->last_stop_ns, call->stop_ns);
    bool valid = !call->has_old_times && call->stop_ns >= call->start_ns;
    score_old_times(context, !valid);
    struct series *series = series_of(call);
    if (!series)
        return;
    uint64_t ns = valid ? call->stop_ns - call->start_ns : 0, sequence = series->timed_calls + 1;
    if (is_collective(call) && is_sampled(LOAD(series->id), sequence, ns, SAMPLED_FROM_US * 1000))
        keep_instance(series, sequence, ns);
    if (ns && (!series->shortest_ns || ns < series->shortest_ns))
        STORE(series->shortest_ns, ns);
    ADD(series->timed_ns, ns);
    STORE(series->timed_calls, sequence);
}

/* NULL unless the handle is of this kind. */
static void *target_of(void *handle, uintptr_t kind) {
    return ((uintptr_t)handle & HOST_HANDLE) == kind ? (void *)((uintptr_t)handle - kind) : NULL;
}

static int start_event(void *context, void **handle, struct event *event) {
    struct call *call;
    *handle = NULL;
    if (!context || !is_counting())
        return 0;
    if (event->type == EVENT_GROUP) {
        *handle = begin_call(context);
    } else if (event->type == EVENT_COLLECTIVE && (call = target_of(event->collective.group, GROUP_HANDLE))) {
        add_collective(call, event);
        *handle = (char *)call + TASK_HANDLE;
    } else if (event->type == EVENT_SEND_OR_RECV && (call = target_of(event->send_or_recv.group, GROUP_HANDLE))) {
        add_send_or_recv(call, event);
        *handle = (char *)call + TASK_HANDLE;
    } else if (event->type == EVENT_KERNEL_CHANNEL && is_timing() && (call = target_of(event->parent, TASK_HANDLE))) {
        start_channel(call, event->kernel_channel.start_ns);
        *handle = (char *)call + CHANNEL_HANDLE;
    } else if (event->type == EVENT_GROUP_CALL) {
        *handle = (char *)context + HOST_HANDLE;
    } else if (event->type == EVENT_COLLECTIVE_CALL || event->type == EVENT_SEND_OR_RECV_CALL) {
        note_host_call(context, event);
    }
    return 0;
}

static int stop_event(void *handle) {
    struct call *call = target_of(handle, GROUP_HANDLE);
    struct context *context = target_of(handle, HOST_HANDLE);
    if (call)
        count_launch(call);
    else if (context)
        STORE(context->shown->host_function, NO_FUNCTION);
    return 0;
}

static int record_state(void *handle, int state, struct event_state *details) {
    struct call *call = target_of(handle, CHANNEL_HANDLE);
    if (!call || state != STATE_KERNEL_CHANNEL_STOP || call->function == NO_FUNCTION)
        return 0;
    if (details->stop_ns > call->stop_ns)
        call->stop_ns = details->stop_ns;
    if (++call->stopped == call->channels)
        count_time(call);
    return 0;
}

/* One process is one rank here, so a second member of the same communicator cannot be shown. */
static void check_one_gpu(const struct communicator *added) {
    for (const struct communicator *other = file->communicators; other < file->communicators + MAX_COMMUNICATORS; other++)
        if (other != added && __atomic_load_n(&other->size, __ATOMIC_SEQ_CST) && other->id == added->id)
            change_mode(OFF_FOR_SEVERAL_GPUS);
}

static int init(void **handle, uint64_t id, int *events, const char *name, int nodes, int size, int rank, void *logger) {
    (void)name, (void)nodes;
    *handle = NULL;
    if (!probe_file_is_mine())
        return 0;
    start_mode(events, logger);
    uint16_t row = size > 1 && is_counting() ? take_row(&file->facts.communicators_used, MAX_COMMUNICATORS) : 0;
    if (!row)
        return 0;
    struct context *context = calloc(1, sizeof *context + (size_t)size * sizeof *context->peers);
    if (!context) {
        change_mode(OFF_FOR_LACK_OF_ROOM);
        return 0;
    }
    struct communicator *shown = context->shown = &file->communicators[row - 1];
    shown->id = id;
    shown->rank = rank;
    shown->host_function = shown->function = NO_FUNCTION;
    __atomic_store_n(&shown->size, size, __ATOMIC_SEQ_CST);
    check_one_gpu(shown);
    *handle = context;
    return 0;
}

static int finalize(void *handle) {
    struct context *context = handle;
    if (context && probe_file_is_mine())
        STORE(context->shown->destroyed, 1);
    return 0;
}

const struct profiler our_profiler = {"nvtop-py", init, start_event, stop_event, record_state, finalize};
