#include "cuda_graphs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_launches.h"
#include "../shared/probe_file.h"

#define KERNEL_NODE 0
#define CHILD_GRAPH_NODE 4
#define BUCKETS 251

/* CUDA_KERNEL_NODE_PARAMS_v2. The first version ends before `kernel`, and always has a function. */
struct node_parameters {
    void *function;
    struct dimensions dimensions;
    void *values, *extra, *kernel, *context;
};

struct node {
    void *handle, *context;
    struct kernel *kernel;
    struct dimensions dimensions;
    bool is_disabled;
    struct launches *shape;
};

struct nodes {
    struct node *all;
    size_t count, capacity;
};

/* The job may not use one executable graph in two threads at once, so only `count_replays` runs beside its calls. */
struct executable {
    struct executable *next;
    void *handle;
    struct nodes nodes;
    size_t last_found;
    struct launches *shape; /* NULL until its next launch after a change, or if it has no kernel */
    int64_t replays;        /* that its kernels' counts lack */
    uint64_t *shared_replays;
};

/* A graph whose replays the NCCL probe wants to know. */
struct watched_graph {
    struct watched_graph *next;
    void *handle;
    uint64_t replays;
};

static struct executable *executables[BUCKETS];
static struct watched_graph *watched_graphs;
static int (*get_nodes)(void *graph, void **nodes, size_t *count);
static int (*get_type)(void *node, int *type);
static int (*get_parameters)(void *node, struct node_parameters *parameters);
static int (*get_child)(void *node, void **graph);
static int (*get_capture)(void *stream, int *status, uint64_t *id, void **graph, void *last_nodes, size_t *count);

bool load_graph_functions(void) {
    get_capture = driver_function("cuStreamGetCaptureInfo_v2");
    return (get_nodes = driver_function("cuGraphGetNodes")) && (get_type = driver_function("cuGraphNodeGetType")) &&
           (get_parameters = driver_function("cuGraphKernelNodeGetParams_v2")) &&
           (get_child = driver_function("cuGraphChildGraphNodeGetGraph"));
}

/* Reading a graph, which calls the driver and so must not hold the lock. */

static bool describe_node(struct node *node, const struct node_parameters *parameters) {
    void *function = parameters->function ? parameters->function : parameters->kernel;
    struct kernel *kernel = function ? describe_function(function, node->context) : NULL;
    if (kernel)
        node->kernel = kernel, node->dimensions = parameters->dimensions;
    return kernel != NULL;
}

static void read_kernel_node(void *handle, struct nodes *nodes) {
    struct node_parameters parameters = {0};
    if (get_parameters(handle, &parameters) != 0)
        return;
    struct node node = {.handle = handle, .context = parameters.context};
    if ((!node.context && driver.current_context(&node.context) != 0) || !describe_node(&node, &parameters))
        return;
    if (nodes->count == nodes->capacity) {
        struct node *grown = realloc(nodes->all, (2 * nodes->capacity + 8) * sizeof *grown);
        if (!grown)
            return;
        nodes->all = grown, nodes->capacity = 2 * nodes->capacity + 8;
    }
    nodes->all[nodes->count++] = node;
}

static void read_graph(void *graph, struct nodes *nodes) {
    size_t count = 0;
    void **handles = get_nodes(graph, NULL, &count) == 0 && count ? calloc(count, sizeof *handles) : NULL;
    if (handles && get_nodes(graph, handles, &count) == 0)
        for (size_t i = 0; i < count; i++) {
            int type = -1;
            void *child;
            get_type(handles[i], &type);
            if (type == KERNEL_NODE)
                read_kernel_node(handles[i], nodes);
            else if (type == CHILD_GRAPH_NODE && get_child(handles[i], &child) == 0)
                read_graph(child, nodes);
        }
    free(handles);
}

/* Keeping the graphs, with the lock held. */

static struct executable **link_to(uintptr_t handle) {
    struct executable **link = &executables[handle % BUCKETS];
    while (*link && (*link)->handle != (void *)handle)
        link = &(*link)->next;
    return link;
}

static struct watched_graph **link_to_watched(uintptr_t handle) {
    struct watched_graph **link = &watched_graphs;
    while (*link && (*link)->handle != (void *)handle)
        link = &(*link)->next;
    return link;
}

static void count_kernels(struct executable *graph) {
    for (size_t i = 0; graph->replays && i < graph->nodes.count; i++)
        if (graph->nodes.all[i].shape)
            graph->nodes.all[i].shape->gains.calls += graph->replays;
    graph->replays = 0;
}

/* Comes before any change of its nodes. */
static void release_shapes(struct executable *graph) {
    count_kernels(graph);
    for (struct node *node = graph->nodes.all; node < graph->nodes.all + graph->nodes.count; node++)
        if (node->shape)
            node->shape->graph_nodes--, node->shape = NULL;
    if (graph->shape)
        graph->shape->graph_nodes--, graph->shape = NULL;
}

static double blocks_of(const struct node *node) {
    return (double)node->dimensions.grid[0] * node->dimensions.grid[1] * node->dimensions.grid[2];
}

static void take_shapes(struct executable *graph) {
    const struct node *widest = NULL;
    size_t count = 0;
    for (struct node *node = graph->nodes.all; node < graph->nodes.all + graph->nodes.count; node++) {
        if (node->is_disabled)
            continue;
        node->shape = graph_shape(node->kernel, &node->dimensions, CUDA_IN_GRAPH);
        node->shape->graph_nodes++;
        widest = !widest || blocks_of(node) > blocks_of(widest) ? node : widest;
        count++;
    }
    if (!widest)
        return;
    char name[64];
    snprintf(name, sizeof name, "CUDA graph of %zu kernel%s", count, count == 1 ? "" : "s");
    graph->shape = graph_shape(named_kernel(name, widest->kernel->device), &widest->dimensions, CUDA_GRAPH);
    graph->shape->graph_nodes++;
}

static void forget(uintptr_t handle) {
    struct executable **link = link_to(handle), *graph = *link;
    if (graph) {
        release_shapes(graph);
        *link = graph->next;
        free(graph->nodes.all);
        free(graph);
    }
}

static void share_replays(struct executable *graph, uintptr_t original) {
    struct watched_graph *watched = *link_to_watched(original);
    graph->shared_replays = watched ? &watched->replays : NULL;
}

void count_replays(void) {
    pthread_mutex_lock(&launches_lock);
    for (size_t i = 0; i < BUCKETS; i++)
        for (struct executable *graph = executables[i]; graph; graph = graph->next)
            count_kernels(graph);
    pthread_mutex_unlock(&launches_lock);
}

/* The hooks. */

int launch_graph(const struct call *call, void *stream, bool is_counted) {
    void *context;
    is_counted = is_counted && driver.stream_context(stream, &context) == 0;
    pthread_mutex_lock(&launches_lock);
    struct executable *graph = *link_to(call->arguments[0]);
    if (graph && !graph->shape)
        take_shapes(graph);
    is_counted = is_counted && graph && graph->shape;
    if (!is_counted)
        pthread_mutex_unlock(&launches_lock);
    int result = is_counted ? launch_shape(call, graph->shape, stream, context) : pass_on(call);
    pthread_mutex_lock(&launches_lock);
    if (result == 0 && (graph = *link_to(call->arguments[0]))) {
        graph->replays += is_counted;
        if (graph->shared_replays)
            __atomic_fetch_add(graph->shared_replays, 1, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&launches_lock);
    return result;
}

int on_instantiate(const struct call *call) {
    int result = pass_on(call);
    struct executable *graph = result == 0 ? calloc(1, sizeof *graph) : NULL;
    if (!graph)
        return result;
    graph->handle = *(void **)call->arguments[0];
    read_graph((void *)call->arguments[1], &graph->nodes);
    pthread_mutex_lock(&launches_lock);
    forget((uintptr_t)graph->handle); /* one that went with its context */
    *link_to((uintptr_t)graph->handle) = graph;
    share_replays(graph, call->arguments[1]);
    pthread_mutex_unlock(&launches_lock);
    return result;
}

/* The nodes get the other graph's parameters, but the job goes on naming them by their first handles. */
int on_update(const struct call *call) {
    int result = pass_on(call);
    if (result != 0)
        return result;
    struct nodes nodes = {0};
    read_graph((void *)call->arguments[1], &nodes);
    pthread_mutex_lock(&launches_lock);
    struct executable *graph = *link_to(call->arguments[0]);
    if (graph) {
        release_shapes(graph);
        struct nodes old = graph->nodes;
        for (size_t i = 0; i < nodes.count && i < old.count; i++)
            nodes.all[i].handle = old.all[i].handle, nodes.all[i].is_disabled = old.all[i].is_disabled;
        graph->nodes = nodes, nodes = old;
        share_replays(graph, call->arguments[1]);
    }
    pthread_mutex_unlock(&launches_lock);
    free(nodes.all);
    return result;
}

/* Jobs change nodes in their order, so the search starts at the last one. */
static struct node *find_node(struct executable *graph, uintptr_t handle) {
    for (size_t tried = 0; graph && tried < graph->nodes.count; tried++) {
        size_t place = (graph->last_found + tried) % graph->nodes.count;
        if (graph->nodes.all[place].handle == (void *)handle)
            return &graph->nodes.all[graph->last_found = place];
    }
    return NULL;
}

/* Without `parameters`, the call switches the node on or off. Most calls change only a kernel's arguments. */
static int change_node(const struct call *call, const struct node_parameters *parameters) {
    int result = pass_on(call);
    pthread_mutex_lock(&launches_lock);
    struct executable *graph = *link_to(call->arguments[0]);
    struct node *node = result == 0 ? find_node(graph, call->arguments[1]) : NULL;
    pthread_mutex_unlock(&launches_lock);
    if (!node)
        return result;
    struct node changed = *node;
    if (parameters)
        describe_node(&changed, parameters);
    else
        changed.is_disabled = !(uint32_t)call->arguments[2];
    if (changed.kernel != node->kernel || changed.is_disabled != node->is_disabled ||
        memcmp(&changed.dimensions, &node->dimensions, sizeof node->dimensions)) {
        pthread_mutex_lock(&launches_lock);
        if (graph->shape)
            release_shapes(graph);
        *node = changed, node->shape = NULL;
        pthread_mutex_unlock(&launches_lock);
    }
    return result;
}

int on_set_kernel_node(const struct call *call) {
    return change_node(call, (void *)call->arguments[2]);
}

int on_set_node(const struct call *call) {
    const struct {
        int type, reserved[3];
        struct node_parameters kernel;
    } *parameters = (void *)call->arguments[2];
    return parameters && parameters->type == KERNEL_NODE ? change_node(call, &parameters->kernel) : pass_on(call);
}

int on_enable_node(const struct call *call) {
    return change_node(call, NULL);
}

/* Before the call, since afterwards another thread may get the same handle. */
int on_destroy_executable(const struct call *call) {
    pthread_mutex_lock(&launches_lock);
    forget(call->arguments[0]);
    pthread_mutex_unlock(&launches_lock);
    return pass_on(call);
}

/* Its counter stays, since the NCCL probe and the graphs made from it hold its address. */
int on_destroy_graph(const struct call *call) {
    pthread_mutex_lock(&launches_lock);
    struct watched_graph **link = link_to_watched(call->arguments[0]);
    if (*link)
        *link = (*link)->next;
    pthread_mutex_unlock(&launches_lock);
    return pass_on(call);
}

/* For the NCCL probe, which hears of a capture but of no replay: the address of a count of the launches of the
 * graph that this stream is capturing. It stays valid for good. NULL if that cannot be known. */
PROBE_EXPORT uint64_t *nvtop_py_replays_of_capture(void *stream);
uint64_t *nvtop_py_replays_of_capture(void *stream) {
    int status = 0;
    void *graph = NULL;
    if (!is_hooked || !get_capture || get_capture(stream, &status, NULL, &graph, NULL, NULL) != 0 || !status || !graph)
        return NULL;
    pthread_mutex_lock(&launches_lock);
    struct watched_graph **link = link_to_watched((uintptr_t)graph);
    if (!*link && (*link = calloc(1, sizeof **link)))
        (*link)->handle = graph;
    uint64_t *replays = *link ? &(*link)->replays : NULL;
    pthread_mutex_unlock(&launches_lock);
    return replays;
}
