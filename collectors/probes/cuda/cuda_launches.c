#include "cuda_launches.h"

#include <stdlib.h>
#include <string.h>

#include "cuda_timing.h"

#define BUCKET_BITS 11
#define MAX_SHAPES 16384
#define GOLDEN_RATIO 0x9e3779b97f4a7c15

pthread_mutex_t launches_lock = PTHREAD_MUTEX_INITIALIZER;
struct launch_queue queues[CUDA_DEVICES];
atomic_bool is_counting;
static struct launches *buckets[1 << BUCKET_BITS];
static struct launches overflows[CUDA_DEVICES]; /* for the launches of shapes that found no room */
static size_t shape_count;

static struct launches **bucket_of(const struct launch_key *key) {
    uint64_t words[sizeof *key / 8], hash = 0;
    memcpy(words, key, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = ((hash << 23 | hash >> 41) ^ words[i]) * GOLDEN_RATIO;
    return &buckets[hash >> (64 - BUCKET_BITS)];
}

static struct launches *find(const struct launch_key *key) {
    struct launches *shape = *bucket_of(key);
    while (shape && memcmp(&shape->key, key, sizeof *key))
        shape = shape->next;
    return shape;
}

static struct launches *find_or_add(const struct launch_key *key, struct kernel *kernel, enum cuda_kind kind) {
    struct launches *shape = find(key), **bucket = bucket_of(key);
    if (shape)
        return shape;
    if (shape_count < MAX_SHAPES && (shape = malloc(sizeof *shape))) {
        *shape = (struct launches){.key = *key, .next = *bucket, .kernel = kernel, .kind = kind};
        shape_count++;
        return *bucket = shape;
    }
    shape = &overflows[kernel->device];
    shape->kernel = unlisted_kernel(kernel->device);
    shape->key.dimensions = key->dimensions;
    return shape;
}

struct launches *graph_shape(struct kernel *kernel, const struct dimensions *dimensions, enum cuda_kind kind) {
    return find_or_add(&(struct launch_key){kernel, NULL, *dimensions, kind}, kernel, kind);
}

bool are_shapes_many(void) {
    return shape_count > MAX_SHAPES / 4;
}

void visit_shapes(bool (*visit)(struct launches *shape)) {
    for (size_t i = 0; i < sizeof buckets / sizeof *buckets; i++)
        for (struct launches **link = &buckets[i], *shape; (shape = *link);) {
            if (visit(shape)) {
                link = &shape->next;
            } else {
                *link = shape->next;
                free(shape);
                shape_count--;
            }
        }
    for (size_t i = 0; i < CUDA_DEVICES; i++)
        if (overflows[i].kernel)
            visit(&overflows[i]);
}

/* The launch counts before it is made, so that the usual one takes the lock only once. */
int launch_shape(const struct call *call, struct launches *shape, void *stream, void *context) {
    struct launch_queue *queue = &queues[shape->kernel->device];
    struct launch_key key = shape->key;
    shape->gains.calls++;
    queue->launched++;
    queue->streams |= 1ull << ((uintptr_t)stream * GOLDEN_RATIO >> 58);
    struct sample *sample = choose_sample(shape, stream, context);
    queue->is_last_untimed = !sample;
    shape->untimed += !sample;
    pthread_mutex_unlock(&launches_lock);

    int result = sample ? pass_on_timed(call, sample) : pass_on(call);
    if (result != 0) {
        pthread_mutex_lock(&launches_lock);
        if ((shape = find(&key))) /* a round may have freed it meanwhile */
            shape->gains.calls--, shape->untimed--;
        pthread_mutex_unlock(&launches_lock);
    }
    return result;
}

int launch_kernel(const struct call *call, void *function, const struct dimensions *dimensions, void *stream) {
    struct launch_key key = {function, NULL, *dimensions, function_generation};
    if (driver.stream_context(stream, &key.context) != 0)
        return pass_on(call);
    pthread_mutex_lock(&launches_lock);
    struct launches *shape = find(&key);
    if (!shape) {
        pthread_mutex_unlock(&launches_lock);
        struct kernel *kernel = describe_function(function, key.context);
        if (!kernel)
            return pass_on(call);
        pthread_mutex_lock(&launches_lock);
        shape = find_or_add(&key, kernel, CUDA_KERNEL);
    }
    return launch_shape(call, shape, stream, key.context);
}
