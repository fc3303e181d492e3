#include "cuda_hooks.h"

#include <string.h>

#include "cuda_graphs.h"
#include "cuda_launches.h"
#include "cuda_probe.h"
#include "cuda_timing.h"
#include "../shared/loaded_objects.h"

#define PER_THREAD_FLAG 2 /* of cuGetProcAddress */
#define PER_THREAD_STREAM ((void *)2)
#define LAST_KNOWN_VERSION 13000

typedef int handler(const struct call *call);

atomic_bool has_hooked_any, is_hooked;
static atomic_int captures; /* that are under way. Without any, no launch needs to ask the driver. */

static inline void *stream_of(const struct call *call, uintptr_t stream) {
    return !stream && call->is_per_thread ? PER_THREAD_STREAM : (void *)stream;
}

static inline bool will_run(void *stream) {
    return is_counting && !(captures && is_capturing(stream));
}

static int on_init(const struct call *call) {
    int result = pass_on(call);
    if (result == 0)
        start_counting();
    return result;
}

/* Asking the driver for a stream's context is nearly half of what a launch costs us. So a few streams of the first
 * context are remembered, in one cache line. */
#define KNOWN_STREAMS 7
static _Alignas(64) struct {
    void *_Atomic context, *_Atomic streams[KNOWN_STREAMS];
} first;

static inline void *_Atomic *place_of(void *stream) {
    return &first.streams[((uintptr_t)stream * GOLDEN_RATIO >> 32) * KNOWN_STREAMS >> 32];
}

/* NULL if the launch will fail. */
static inline void *context_of(void *stream) {
    void *context = NULL;
    if (stream <= PER_THREAD_STREAM)
        return driver.current_context(&context) ? NULL : context;
    if (*place_of(stream) == stream)
        return first.context;
    if (driver.stream_context(stream, &context))
        return NULL;
    if (!first.context)
        atomic_compare_exchange_strong(&first.context, &(void *){NULL}, context);
    if (first.context == context)
        *place_of(stream) = stream;
    return context;
}

/* The usual launch ends here, with no call but the driver's. */
__attribute__((always_inline)) static inline int launch(const struct call *call, uintptr_t function,
                                                        struct dimensions dimensions, uintptr_t given) {
    void *stream = stream_of(call, given), *context = function && will_run(stream) ? context_of(stream) : NULL;
    if (!context)
        return pass_on(call);
    struct launch_key key = {(void *)function, context, dimensions, function_generation};
    struct launches *shape = find_shape(&key);
    if (__builtin_expect(!shape || !use_grant(shape), false))
        return launch_kernel(call, &key, stream);
    int result = pass_on(call);
    if (__builtin_expect(result, 0))
        uncount_launch(&key);
    return result;
}

static int on_launch(const struct call *call) {
    const uintptr_t *a = call->arguments;
    return launch(call, a[0], (struct dimensions){{a[1], a[2], a[3]}, {a[4], a[5], a[6]}, a[7]}, a[8]);
}

static int on_launch_ex(const struct call *call) {
    const struct {
        struct dimensions dimensions;
        uintptr_t stream;
    } *configuration = (void *)call->arguments[0];
    return configuration ? launch(call, call->arguments[1], configuration->dimensions, configuration->stream)
                         : pass_on(call);
}

static int on_graph_launch(const struct call *call) {
    void *stream = stream_of(call, call->arguments[1]);
    return launch_graph(call, stream, will_run(stream));
}

/* It counts from before the call, since another thread may launch into the stream before the call returns. */
static int on_begin_capture(const struct call *call) {
    captures++;
    int result = pass_on(call);
    captures -= result != 0;
    return result;
}

/* A capture that has failed ends too, and one of another thread's goes on. */
static int on_end_capture(const struct call *call) {
    void *stream = stream_of(call, call->arguments[0]);
    int before = 0, after = 0;
    driver.stream_is_capturing(stream, &before);
    int result = pass_on(call);
    driver.stream_is_capturing(stream, &after);
    captures -= before && !after;
    return result;
}

static int on_unload(const struct call *call) {
    int result = pass_on(call);
    forget_functions();
    return result;
}

/* Its address may come back as a stream of another context. */
static int on_destroy_stream(const struct call *call) {
    *place_of((void *)call->arguments[0]) = NULL;
    return pass_on(call);
}

static int on_context_end(const struct call *call) {
    for (size_t i = 0; i < KNOWN_STREAMS; i++)
        first.streams[i] = NULL;
    release_timers();
    return on_unload(call);
}

static handler on_get_address;

/* Each version of a function begins with the same arguments, and no handler reads the others. */
static const struct hook {
    const char *name;
    handler *handle;
} hooks[] = {
    {"cuGetProcAddress", on_get_address},
    {"cuInit", on_init},
    {"cuLaunchKernel", on_launch},
    {"cuLaunchCooperativeKernel", on_launch},
    {"cuLaunchKernelEx", on_launch_ex},
    {"cuStreamBeginCapture", on_begin_capture},
    {"cuStreamBeginCaptureToGraph", on_begin_capture},
    {"cuStreamEndCapture", on_end_capture},
    {"cuStreamDestroy", on_destroy_stream},
    {"cuGraphLaunch", on_graph_launch},
    {"cuGraphInstantiate", on_instantiate},
    {"cuGraphInstantiateWithFlags", on_instantiate},
    {"cuGraphInstantiateWithParams", on_instantiate},
    {"cuGraphExecUpdate", on_update},
    {"cuGraphExecKernelNodeSetParams", on_set_kernel_node},
    {"cuGraphExecNodeSetParams", on_set_node},
    {"cuGraphNodeSetEnabled", on_enable_node},
    {"cuGraphExecDestroy", on_destroy_executable},
    {"cuGraphDestroy", on_destroy_graph},
    {"cuModuleUnload", on_unload},
    {"cuLibraryUnload", on_unload},
    {"cuCtxDestroy", on_context_end},
    {"cuCtxDetach", on_context_end},
    {"cuGreenCtxDestroy", on_context_end},
    {"cuDevicePrimaryCtxRelease", on_context_end},
    {"cuDevicePrimaryCtxReset", on_context_end},
};

static bool skip(const char **text, const char *prefix) {
    const char *at = *text;
    while (*prefix && *prefix == *at)
        prefix++, at++;
    if (!*prefix)
        *text = at;
    return !*prefix;
}

static const struct hook *find_hook(const char *name, bool *is_per_thread) {
    if (!name || name[0] != 'c' || name[1] != 'u')
        return NULL;
    for (const struct hook *hook = hooks; hook < hooks + sizeof hooks / sizeof *hooks; hook++) {
        const char *rest = name;
        if (!skip(&rest, hook->name))
            continue;
        if (hook->handle != on_launch && hook->handle != on_launch_ex)
            skip(&rest, "_v2");
        *is_per_thread = skip(&rest, "_ptsz");
        if (!*rest)
            return hook;
    }
    return NULL;
}

bool is_hooked_symbol(const char *name) {
    return find_hook(name, &(bool){false}) != NULL;
}

/* A process can hold several functions for one name: versions, and those of other interposers. Each gets an entry
 * point of its own, which knows it. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
    EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_BINDING(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) /* numbered in octal */
#define BINDINGS 128

static struct binding {
    void *_Atomic function;
    handler *handle;
    bool is_per_thread;
} bindings[BINDINGS];

static atomic_bool has_interposer; /* some hooked function is not the driver's own */

/* Under another interposer, one call of the job's can pass two hooks. Only the outer one acts. */
__attribute__((noinline)) static int dispatch(const struct call *call, handler *handle) {
    static __thread bool is_inside;
    if (handle == on_get_address || handle == on_init)
        return handle(call);
    if (is_inside || !is_hooked)
        return pass_on(call);
    is_inside = true;
    int result = handle(call);
    is_inside = false;
    return result;
}

/* Where a function has fewer arguments, the rest are whatever lies there, and it never looks at them. */
#define DEFINE_ENTRY(n)                                                                                       \
    static int entry_##n(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f,        \
                         uintptr_t g, uintptr_t h, uintptr_t i, uintptr_t j, uintptr_t k) {                   \
        struct call call = {bindings[n].function, {a, b, c, d, e, f, g, h, i, j, k}, bindings[n].is_per_thread}; \
        return is_hooked && !has_interposer ? bindings[n].handle(&call) : dispatch(&call, bindings[n].handle); \
    }
#define LIST_ENTRY(n) entry_##n,
EACH_BINDING(DEFINE_ENTRY)
static void *const entries[BINDINGS] = {EACH_BINDING(LIST_ENTRY)};

static void *bind(const struct hook *hook, void *function, bool is_per_thread) {
    static atomic_size_t used;
    if (!hook || !function)
        return function;
    for (size_t i = 0; i < BINDINGS; i++) {
        const struct binding *it = &bindings[i];
        if (function == entries[i] ||
            (it->function == function && it->handle == hook->handle && it->is_per_thread == is_per_thread))
            return entries[i];
    }
    size_t place = used++;
    if (place >= BINDINGS)
        return function;
    struct object provider;
    if (!find_object_at(function, &provider) || strcmp(provider.soname, DRIVER_LIBRARY))
        has_interposer = true;
    bindings[place].handle = hook->handle;
    bindings[place].is_per_thread = is_per_thread;
    bindings[place].function = function;
    has_hooked_any = true;
    return entries[place];
}

void *hook_symbol(const char *name, void *function) {
    bool is_per_thread = false;
    const struct hook *hook = find_hook(name, &is_per_thread);
    return bind(hook, function, is_per_thread);
}

/* A later CUDA may give a name other arguments. It then gives another function for it too. */
static bool has_known_arguments(const struct call *call) {
    if ((int)call->arguments[2] <= LAST_KNOWN_VERSION)
        return true;
    void *known = NULL;
    struct call older = *call;
    older.arguments[1] = (uintptr_t)&known;
    older.arguments[2] = LAST_KNOWN_VERSION;
    older.arguments[4] = 0;
    return pass_on(&older) == 0 && known == *(void **)call->arguments[1];
}

static int on_get_address(const struct call *call) {
    int result = pass_on(call);
    void **function = (void **)call->arguments[1];
    const struct hook *hook = result == 0 ? find_hook((char *)call->arguments[0], &(bool){false}) : NULL;
    if (hook && has_known_arguments(call))
        *function = bind(hook, *function, call->arguments[3] == PER_THREAD_FLAG);
    return result;
}
