/* A libcuda.so.1 whose kernels only take time: as many ns as their first parameter says. Its GPUs are H100s, with
 * the UUIDs of the NVML stand-in's.
 *
 * It is strict where the real one is: asking about an event can ruin a capture, and where the real one would use
 * freed memory, this one aborts. Nothing is ever freed, so that it can tell. With -DOLD it names no function. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "launch.h"

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURED_EVENT = 907 };
enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };
enum { KERNEL_NODE = 0, CHILD_NODE = 4 };
#define PER_THREAD_STREAM ((struct stream *)2)
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

struct function {
    const char *name;
    int registers;
    bool is_of_library; /* a CUkernel, which has other calls than a CUfunction */
};

struct parameters { /* CUDA_KERNEL_NODE_PARAMS_v2 */
    struct function *function;
    unsigned grid[3], block[3], shared_bytes;
    uint64_t **values;
    void *extra, *kernel;
    struct context *context;
};

struct node {
    struct parameters parameters;
    uint64_t time_ns;
    struct graph *child;
    struct node *original; /* in an executable graph */
    bool is_disabled;
};

struct graph {
    uint32_t id;
    size_t count;
    struct node nodes[1024];
    bool is_ruined;
};

struct stream {
    struct context *context;
    uint32_t number;
    _Atomic uint64_t free_ns, clock_ns;
    struct graph *_Atomic capture;
};

struct context {
    int device;
    _Atomic unsigned long long id; /* 0 once it is destroyed */
    struct stream legacy;
};

struct event {
    struct context *context;
    unsigned long long context_id;
    _Atomic uint64_t time_ns;
    struct graph *captured_in;
    bool is_destroyed;
};

void (*launch_listener)(const struct launch *);
atomic_long standin_events_alive, standin_events_recorded, standin_capture_faults;
static struct context primaries[16];
static struct graph *_Atomic global_capture;
static atomic_uint last_id;
static struct stream *_Atomic first_used;
static __thread struct context *contexts[8];
static __thread int depth, capture_mode;
static __thread struct stream thread_stream;

static void require(bool holds, const char *otherwise) {
    if (!holds)
        fprintf(stderr, "stand-in driver: %s\n", otherwise), abort();
}

static void *wait_for_events(void *unused) {
    prctl(PR_SET_NAME, "cuda00001400006");
    for (;;)
        getenv("STANDIN_DRIVER_NEVER_POLLS") ? nanosleep(&(struct timespec){1}, NULL) : poll(NULL, 0, -1);
    return unused;
}

int cuInit(unsigned flags) {
    pthread_t thread;
    pthread_create(&thread, NULL, wait_for_events, NULL);
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    return initialize && !initialize();
}

int cuDriverGetVersion(int *version) {
    *version = getenv("STANDIN_CUDA_VERSION") ? atoi(getenv("STANDIN_CUDA_VERSION")) : 13000;
    return 0;
}

/* Devices and contexts. */

int cuDeviceGet(int *handle, int ordinal) {
    *handle = ordinal;
    return 0;
}

int cuDeviceGetUuid(uint8_t *uuid, int handle) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    memset(uuid, 0x5a, 16);
    memcpy(uuid, (uint8_t[]){0, 0, 0, (uint8_t)((visible ? atoi(visible + 2 * handle) : handle) + 1)}, 4);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int handle) {
    *value = attribute == 16 ? 132 : attribute == 75 ? 9 : 0;
    return 0;
}

static struct context *opened(struct context *context, int device) {
    if (!context->id)
        context->device = device, context->legacy.context = context, context->id = ++last_id;
    return context;
}

/* Without a context of its own, a thread has the first GPU's, as under the CUDA runtime. */
static struct context *current(void) {
    return contexts[depth] ? contexts[depth] : opened(primaries, 0);
}

int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    *context = opened(&primaries[device], device);
    return 0;
}

int cuDevicePrimaryCtxReset_v2(int device) {
    primaries[device].id = ++last_id;
    return 0;
}

int cuCtxCreate_v2(struct context **context, unsigned flags, int device) {
    contexts[depth] = *context = opened(NEW(struct context, 0), device);
    return 0;
}

int cuCtxDestroy_v2(struct context *context) {
    context->id = 0;
    contexts[depth] = NULL;
    return 0;
}

int cuCtxSetCurrent(struct context *context) {
    contexts[depth] = context;
    return 0;
}

int cuCtxGetCurrent(struct context **context) {
    *context = current();
    return 0;
}

int cuCtxPushCurrent_v2(struct context *context) {
    require(context->id, "a destroyed context was pushed");
    contexts[++depth] = context;
    return 0;
}

int cuCtxPopCurrent_v2(struct context **context) {
    *context = contexts[depth--];
    return 0;
}

int cuCtxGetDevice(int *device) {
    *device = current()->device;
    return 0;
}

int cuCtxGetId(struct context *context, unsigned long long *id) {
    require((*id = context->id), "a destroyed context was asked for its id");
    return 0;
}

/* Streams. */

static struct stream *resolved(struct stream *stream) {
    if (stream == PER_THREAD_STREAM)
        thread_stream.context = current(), stream = &thread_stream;
    stream = (uintptr_t)stream < 2 ? &current()->legacy : stream;
    require(stream->context, "a destroyed stream was used");
    return stream;
}

int cuStreamCreate(struct stream **stream, unsigned flags) {
    *stream = NEW(struct stream, current(), ++last_id);
    return 0;
}

int cuStreamDestroy_v2(struct stream *stream) {
    stream->context = NULL;
    return 0;
}

/* Makes a stream of the current context at the address of one that was destroyed. */
void standin_reuse_stream(struct stream *stream) {
    *stream = (struct stream){current(), ++last_id};
}

int cuStreamGetCtx(struct stream *stream, struct context **context) {
    *context = resolved(stream)->context;
    return 0;
}

int cuStreamSynchronize(struct stream *stream) {
    uint64_t end_ns = resolved(stream)->free_ns;
    struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
    return 0;
}

void standin_wait_for_kernels(void) {
    if (first_used)
        cuStreamSynchronize(first_used);
}

/* Events recorded on this stream from now on carry this time, and have happened once it has passed. */
void standin_set_stream_clock(struct stream *stream, uint64_t monotonic_ns) {
    resolved(stream)->clock_ns = monotonic_ns;
}

/* Gives the time at which the work starts. */
static uint64_t enqueue(struct stream *stream, uint64_t time_ns) {
    uint64_t now = now_ns(), start_ns = stream->free_ns > now ? stream->free_ns : now;
    stream->free_ns = start_ns + time_ns;
    return start_ns;
}

/* Captures. */

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode, *mode = before;
    return 0;
}

int cuGraphCreate(struct graph **graph, unsigned flags) {
    *graph = calloc(1, sizeof **graph);
    return 0;
}

int cuStreamBeginCapture_v2(struct stream *stream, int mode) {
    struct graph *graph;
    cuGraphCreate(&graph, 0);
    resolved(stream)->capture = graph;
    if (mode == GLOBAL_MODE)
        global_capture = graph;
    return 0;
}

int cuStreamEndCapture(struct stream *stream, struct graph **graph) {
    *graph = atomic_exchange(&resolved(stream)->capture, NULL);
    global_capture = NULL;
    return !*graph ? INVALID_VALUE : (*graph)->is_ruined ? CAPTURE_INVALIDATED : 0;
}

int cuStreamIsCapturing(struct stream *stream, int *status) {
    *status = resolved(stream)->capture != NULL;
    return 0;
}

int cuStreamGetCaptureInfo_v2(struct stream *stream, int *status, uint64_t *id, struct graph **graph, void *last,
                              size_t *count) {
    *graph = resolved(stream)->capture;
    return cuStreamIsCapturing(stream, status);
}

/* Events. Each takes STANDIN_EVENT_NS of its stream's time. */

static struct event *checked(struct event *event) {
    require(!event->is_destroyed && event->context->id == event->context_id, "a freed event was used");
    return event;
}

int cuEventCreate(struct event **event, unsigned flags) {
    *event = NEW(struct event, current(), current()->id);
    standin_events_alive++;
    return 0;
}

int cuEventDestroy_v2(struct event *event) {
    checked(event)->is_destroyed = true;
    standin_events_alive--;
    return 0;
}

int cuEventRecord(struct event *event, struct stream *stream) {
    stream = resolved(stream);
    if (checked(event)->context != stream->context)
        return INVALID_HANDLE;
    const char *own_ns = getenv("STANDIN_EVENT_NS");
    standin_events_recorded++;
    if ((event->captured_in = stream->capture))
        standin_capture_faults++;
    else
        event->time_ns = stream->clock_ns ? stream->clock_ns : enqueue(stream, own_ns ? atoi(own_ns) : 0);
    return 0;
}

int cuEventQuery(struct event *event) {
    struct graph *ruined = checked(event)->captured_in;
    ruined = ruined || capture_mode != GLOBAL_MODE ? ruined : global_capture;
    if (!ruined)
        return event->time_ns <= now_ns() ? 0 : NOT_READY;
    ruined->is_ruined = true;
    standin_capture_faults++;
    return event->captured_in ? CAPTURED_EVENT : CAPTURE_UNSUPPORTED;
}

int cuEventElapsedTime(float *ms, struct event *start, struct event *end) {
    int result = cuEventQuery(start) ?: cuEventQuery(end);
    if (!result)
        *ms = (float)((double)(int64_t)(end->time_ns - start->time_ns) / 1e6);
    return result;
}

/* Functions and their launches. */

static struct function *unloaded;

/* After an unloading, the next function gets the handle of the one that went. */
int cuModuleGetFunction(struct function **function, void *module, const char *name) {
    *function = unloaded ? unloaded : malloc(sizeof **function);
    **function = (struct function){strdup(name), 32};
    unloaded = NULL;
    return 0;
}

/* A function stands for its module. */
int cuModuleUnload(struct function *function) {
    (unloaded = function)->name = NULL;
    return 0;
}

int cuLibraryGetKernel(struct function **kernel, void *library, const char *name) {
    *kernel = NEW(struct function, strdup(name), 32, true);
    return 0;
}

int cuKernelGetFunction(struct function **function, struct function *kernel) {
    *function = NEW(struct function, kernel->name, kernel->registers);
    return kernel->is_of_library ? 0 : INVALID_HANDLE;
}

void standin_set_registers(struct function *function, int registers) {
    function->registers = registers;
}

#ifndef OLD
int cuFuncGetName(const char **name, struct function *function) {
    require((*name = function->name), "an unloaded function was asked for its name");
    return function->is_of_library ? INVALID_HANDLE : 0;
}
#endif

int cuFuncGetAttribute(int *value, int attribute, struct function *function) {
    *value = attribute == 4 ? function->registers : 0;
    return function->is_of_library ? INVALID_HANDLE : 0;
}

/* A graph's kernels keep their grid ids from one launch to the next. */
static void run(const struct node *node, struct stream *stream, uint32_t graph, int64_t place) {
    static _Atomic int64_t last_grid_id;
    const struct parameters *it = &node->parameters;
    uint64_t start_ns = enqueue(stream, node->time_ns);
    if (!first_used && stream != &thread_stream)
        first_used = stream;
    if (launch_listener)
        launch_listener(&(struct launch){it->function->name, stream->context->device, stream->number, it->grid[0],
                                         it->block[0], it->function->registers, it->shared_bytes, graph,
                                         graph ? ((int64_t)graph << 40) + place : ++last_grid_id, start_ns,
                                         start_ns + node->time_ns});
}

int cuLaunchKernel(struct function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, struct stream *stream,
                   uint64_t **values, void *extra) {
    if (!function || threads_x * threads_y * threads_z > 1024)
        return function ? INVALID_VALUE : INVALID_HANDLE;
    stream = resolved(stream);
    struct node node = {{function, {x, y, z}, {threads_x, threads_y, threads_z}, shared_bytes}, **values};
    node.parameters.context = stream->context;
    if (stream->capture)
        stream->capture->nodes[stream->capture->count++] = node;
    else
        run(&node, stream, 0, 0);
    return 0;
}

int cuLaunchKernel_ptsz(struct function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, struct stream *stream,
                        uint64_t **values, void *extra) {
    return cuLaunchKernel(function, x, y, z, threads_x, threads_y, threads_z, shared_bytes,
                          stream ? stream : PER_THREAD_STREAM, values, extra);
}

int cuLaunchCooperativeKernel(struct function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                              unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                              struct stream *stream, uint64_t **values) {
    return cuLaunchKernel(function, x, y, z, threads_x, threads_y, threads_z, shared_bytes, stream, values, NULL);
}

struct configuration {
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
};

int cuLaunchKernelEx(const struct configuration *it, struct function *function, uint64_t **values, void *extra) {
    if (!it)
        return INVALID_VALUE;
    return cuLaunchKernel(function, it->grid[0], it->grid[1], it->grid[2], it->block[0], it->block[1],
                          it->block[2], it->shared_bytes, it->stream, values, extra);
}

/* Graphs. */

int cuGraphAddChildGraphNode(struct node **node, struct graph *graph, void *after, size_t count,
                             struct graph *child) {
    (*node = &graph->nodes[graph->count++])->child = child;
    return 0;
}

int cuGraphGetNodes(struct graph *graph, struct node **nodes, size_t *count) {
    for (size_t i = 0; nodes && i < *count && i < graph->count; i++)
        nodes[i] = &graph->nodes[i];
    *count = graph->count;
    return 0;
}

int cuGraphNodeGetType(struct node *node, int *type) {
    *type = node->child ? CHILD_NODE : KERNEL_NODE;
    return 0;
}

int cuGraphChildGraphNodeGetGraph(struct node *node, struct graph **child) {
    *child = node->child;
    return 0;
}

int cuGraphKernelNodeGetParams_v2(struct node *node, struct parameters *parameters) {
    *parameters = node->parameters;
    return 0;
}

int cuGraphExecUpdate_v2(struct graph *executable, struct graph *graph, void *result) {
    executable->count = graph->count;
    for (size_t i = 0; i < graph->count; i++) {
        struct node *original = executable->nodes[i].original ?: &graph->nodes[i];
        executable->nodes[i] = graph->nodes[i];
        executable->nodes[i].original = original;
    }
    return 0;
}

int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph, unsigned long long flags) {
    cuGraphCreate(executable, 0);
    (*executable)->id = ++last_id;
    return cuGraphExecUpdate_v2(*executable, graph, NULL);
}

static struct node *copy_of(struct graph *executable, struct node *original) {
    struct node *node = executable->nodes;
    while (node->original != original)
        node++;
    return node;
}

int cuGraphExecKernelNodeSetParams_v2(struct graph *executable, struct node *node, struct parameters *parameters) {
    copy_of(executable, node)->parameters = *parameters;
    return 0;
}

int cuGraphNodeSetEnabled(struct graph *executable, struct node *node, unsigned is_enabled) {
    copy_of(executable, node)->is_disabled = !is_enabled;
    return 0;
}

int cuGraphLaunch(struct graph *executable, struct stream *stream) {
    for (struct node *node = executable->nodes; node < executable->nodes + executable->count; node++)
        if (node->child)
            cuGraphLaunch(node->child, stream);
        else if (!node->is_disabled)
            run(node, resolved(stream), executable->id, node - executable->nodes);
    return 0;
}

int cuGraphDestroy(struct graph *graph) {
    return 0;
}

int cuGraphExecDestroy(struct graph *executable) {
    return 0;
}

/* How the CUDA runtime finds every function. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
#define ENTRY(name, suffix) {#name, name##suffix}
    static const struct {
        const char *name;
        void *function;
    } entries[] = {ENTRY(cuGetProcAddress, _v2), ENTRY(cuInit, ), ENTRY(cuLaunchKernel, ), ENTRY(cuLaunchKernelEx, )};
    *function = NULL;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        *function = strcmp(name, entries[i].name) ? *function : entries[i].function;
    if (*function == cuLaunchKernel && flags == 2)
        *function = cuLaunchKernel_ptsz;
    return *function ? 0 : NOT_FOUND;
}
