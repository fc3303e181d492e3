#include "cuda_kernels.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_counts.h"

#define BUCKETS 1024
#define MAX_BYTES (4 << 20)
#define STATIC_SHARED_ATTRIBUTE 1
#define REGISTERS_ATTRIBUTE 4

_Atomic uint32_t function_generation;
static int (*get_name)(const char **name, void *function);
static int (*get_attribute)(int *value, int attribute, void *function);
static int (*function_of_kernel)(void **function, void *kernel);
static int (*current_device)(int *device);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held while calling the driver */
static struct kernel *buckets[BUCKETS];
static size_t used_bytes;
static struct known_function {
    void *function, *context;
    uint32_t generation;
    struct kernel *kernel;
} known_functions[BUCKETS];

bool load_kernel_functions(void) {
    return (get_name = driver_function("cuFuncGetName")) && (get_attribute = driver_function("cuFuncGetAttribute")) &&
           (function_of_kernel = driver_function("cuKernelGetFunction")) &&
           (current_device = driver_function("cuCtxGetDevice"));
}

void forget_functions(void) {
    function_generation++;
}

struct kernel *unlisted_kernel(uint32_t device) {
#define UNLISTED(n) {.device = n, .name_state = NAME_UNLISTED}
#define FOUR_UNLISTED(n) UNLISTED(n), UNLISTED(n + 1), UNLISTED(n + 2), UNLISTED(n + 3)
    static struct kernel unlisted[CUDA_DEVICES] = {FOUR_UNLISTED(0), FOUR_UNLISTED(4), FOUR_UNLISTED(8), FOUR_UNLISTED(12)};
    return &unlisted[device];
}

static bool are_same(const struct kernel *one, const struct kernel *other) {
    return one->device == other->device && one->registers == other->registers &&
           one->static_shared_bytes == other->static_shared_bytes && !strcmp(one->name, other->name);
}

/* The name is copied, since the driver's goes with its module. */
static struct kernel *kept(struct kernel wanted) {
    size_t name_bytes = strlen(wanted.name) + 1, bytes = sizeof wanted + name_bytes;
    struct kernel **bucket = &buckets[hash_of(wanted.name, name_bytes) % BUCKETS];
    pthread_mutex_lock(&lock);
    struct kernel *kernel = *bucket;
    while (kernel && !are_same(kernel, &wanted))
        kernel = kernel->next;
    if (!kernel && used_bytes + bytes <= MAX_BYTES && (kernel = malloc(bytes))) {
        *kernel = wanted;
        kernel->name = memcpy(kernel + 1, wanted.name, name_bytes);
        kernel->is_nccl = is_nccl(wanted.name);
        kernel->next = *bucket;
        *bucket = kernel;
        used_bytes += bytes;
    }
    pthread_mutex_unlock(&lock);
    return kernel ? kernel : unlisted_kernel(wanted.device);
}

struct kernel *named_kernel(const char *name, uint32_t device) {
    return kept((struct kernel){.device = device, .name = name});
}

/* Asking for an attribute loads the function, so the time that this takes does not count as its first launch's. */
static struct kernel *ask_driver(void *function, void *context) {
    if (!context || driver.push_context(context) != 0)
        return NULL;
    const char *name = NULL;
    int device = -1, registers = 0, shared_bytes = 0;
    bool is_known = current_device(&device) == 0 && (unsigned)device < CUDA_DEVICES &&
                    (get_name(&name, function) == 0 ||
                     (function_of_kernel(&function, function) == 0 && get_name(&name, function) == 0)) &&
                    name && get_attribute(&registers, REGISTERS_ATTRIBUTE, function) == 0 &&
                    get_attribute(&shared_bytes, STATIC_SHARED_ATTRIBUTE, function) == 0;
    driver.pop_context(&context);
    struct kernel wanted = {.device = device, .registers = registers, .static_shared_bytes = shared_bytes, .name = name};
    return is_known ? kept(wanted) : NULL;
}

struct kernel *describe_function(void *function, void *context) {
    uint32_t generation = function_generation;
    struct known_function *known = &known_functions[hash_of((void *[]){function, context}, 16) % BUCKETS];
    pthread_mutex_lock(&lock);
    bool is_known = known->function == function && known->context == context && known->generation == generation;
    struct kernel *kernel = known->kernel;
    pthread_mutex_unlock(&lock);
    if (is_known || !(kernel = ask_driver(function, context)))
        return kernel;
    pthread_mutex_lock(&lock);
    *known = (struct known_function){function, context, generation, kernel};
    pthread_mutex_unlock(&lock);
    return kernel;
}
