/* A libcuda.so.1 whose kernels only take time. Its GPUs are H100s, with the UUIDs of the NVML stand-in's. */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "launch.h"

void (*launch_listener)(const struct launch *);
static uint64_t free_at_ns[16][16]; /* by device and stream */
static int64_t last_grid_id;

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

/* The handle is the GPU's place in the machine. */
int cuDeviceGet(int *handle, int ordinal) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *handle = visible ? atoi(visible + 2 * ordinal) : ordinal;
    return 0;
}

int cuDeviceGetUuid(uint8_t *uuid, int handle) {
    memset(uuid, 0x5a, 16);
    memcpy(uuid, (uint8_t[]){0, 0, 0, (uint8_t)(handle + 1)}, 4);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int handle) {
    *value = attribute == 16 ? 132 : attribute == 75 ? 9 : 0;
    return 0;
}

/* A graph's kernels keep their own grid ids; `node` tells them apart. */
void standin_launch(const char *name, uint32_t device, uint32_t stream, uint32_t blocks, uint32_t threads,
                    uint32_t registers, uint32_t shared_bytes, uint32_t graph, uint32_t node,
                    uint64_t time_ns) {
    uint64_t *free_ns = &free_at_ns[device][stream], start_ns = *free_ns > now_ns() ? *free_ns : now_ns();
    *free_ns = start_ns + time_ns;
    int64_t grid_id = graph ? ((int64_t)graph << 40) + node : ++last_grid_id;
    if (launch_listener)
        launch_listener(&(struct launch){name, device, stream, blocks, threads, registers, shared_bytes,
                                         graph, grid_id, start_ns, *free_ns});
}

void standin_synchronize(uint32_t device, uint32_t stream) {
    uint64_t end_ns = free_at_ns[device][stream];
    struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
}
