#include "cuda_launches.h"

#include "cuda_timing.h"

#define MAX_SHAPES 16384

pthread_mutex_t launches_lock = PTHREAD_MUTEX_INITIALIZER;
struct launch_queue queues[CUDA_DEVICES];
struct launches *_Atomic shape_buckets[1 << BUCKET_BITS];
atomic_bool is_counting;
static struct launches shapes[MAX_SHAPES], *free_shapes;
static struct launches overflows[CUDA_DEVICES]; /* for the launches of shapes that found no room */
static size_t shape_count, ever_used;

/* Gives whether any of it was used. */
static bool replace_grant(struct launches *shape, int32_t granted) {
    int32_t left = atomic_exchange(&shape->left, granted), used = shape->granted - (left > 0 ? left : 0);
    shape->granted = granted;
    shape->gains.calls += used;
    shape->untimed += used;
    queues[shape->device].launched += (uint64_t)used;
    return used > 0;
}

void renew_grant(struct launches *shape) {
    replace_grant(shape, launches_until_sample(shape));
}

static struct launches *find_or_add(const struct launch_key *key, struct kernel *kernel, enum cuda_kind kind) {
    struct launches *shape = find_shape(key);
    if (shape)
        return shape;
    if (shape_count == MAX_SHAPES) {
        shape = &overflows[kernel->device];
        shape->kernel = unlisted_kernel(shape->device = kernel->device);
        shape->key.dimensions = key->dimensions;
        return shape;
    }
    shape = free_shapes ? free_shapes : &shapes[ever_used++];
    free_shapes = free_shapes ? free_shapes->next_published : NULL;
    shape_count++;
    *shape = (struct launches){*key, *bucket_of(key), .device = kernel->device, .kernel = kernel, .kind = kind};
    renew_grant(shape);
    return *bucket_of(key) = shape;
}

struct launches *graph_shape(struct kernel *kernel, const struct dimensions *dimensions, enum cuda_kind kind) {
    return find_or_add(&(struct launch_key){kernel, NULL, *dimensions, kind}, kernel, kind);
}

bool are_shapes_many(void) {
    return shape_count > MAX_SHAPES / 4;
}

static void free_unless_just_used(struct launches *shape) {
    if (replace_grant(shape, 0))
        return;
    struct launches *_Atomic *link = bucket_of(&shape->key);
    while (*link != shape)
        link = &(*link)->next;
    *link = shape->next;
    shape->next = NULL;
    shape->kernel = NULL;
    shape->next_published = free_shapes;
    free_shapes = shape;
    shape_count--;
}

void visit_shapes(bool (*visit)(struct launches *shape)) {
    for (struct launches *shape = shapes; shape < shapes + ever_used; shape++)
        if (shape->kernel && !visit(shape))
            free_unless_just_used(shape);
    for (size_t i = 0; i < CUDA_DEVICES; i++)
        if (overflows[i].kernel)
            visit(&overflows[i]);
}

void uncount_launch(const struct launch_key *key) {
    pthread_mutex_lock(&launches_lock);
    struct launches *shape = find_shape(key);
    if (shape)
        shape->gains.calls--, shape->untimed--;
    pthread_mutex_unlock(&launches_lock);
}

int launch_shape(const struct call *call, struct launches *shape, void *stream, void *context) {
    struct launch_queue *queue = &queues[shape->device];
    struct launch_key key = shape->key;
    struct sample *sample = NULL;
    queue->streams |= 1ull << ((uintptr_t)stream * GOLDEN_RATIO >> 58);
    if (!use_grant(shape)) {
        shape->gains.calls++;
        queue->launched++;
        sample = take_sample(shape, stream, context);
        queue->is_last_untimed = !sample;
        shape->untimed += !sample;
        renew_grant(shape);
    }
    pthread_mutex_unlock(&launches_lock);
    int result = sample ? pass_on_timed(call, sample) : pass_on(call);
    if (result != 0)
        uncount_launch(&key);
    return result;
}

int launch_kernel(const struct call *call, const struct launch_key *key, void *stream) {
    pthread_mutex_lock(&launches_lock);
    struct launches *shape = find_shape(key);
    if (!shape) {
        pthread_mutex_unlock(&launches_lock);
        struct kernel *kernel = describe_function(key->function, key->context);
        if (!kernel)
            return pass_on(call);
        pthread_mutex_lock(&launches_lock);
        shape = find_or_add(key, kernel, CUDA_KERNEL);
    }
    return launch_shape(call, shape, stream, key->context);
}
