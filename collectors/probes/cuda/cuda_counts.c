#define _GNU_SOURCE
#include "cuda_counts.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "../shared/driver.h"
#include "../shared/probe_file.h"

#define WAYS 16 /* a shape can lie in so many slots; when all are held, it takes one over */
#define STALE_NS 10000000000u
#define NAME_PLACES 16384
#define SM_COUNT_ATTRIBUTE 16
#define MAJOR_ATTRIBUTE 75
#define MINOR_ATTRIBUTE 76

struct cuda_body *body;
static uint64_t used_ns[CUDA_SLOTS];
static struct {
    uint64_t hash;
    uint32_t offset;
} names[NAME_PLACES];
static uint32_t name_count, name_bytes;

uint64_t hash_of(const void *data, size_t bytes) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return hash ^ hash >> 32;
}

/* As is_nccl in nvtop_py/kernels/names.py. */
bool is_nccl(const char *name) {
    return strstr(name, "ncclDevKernel") || strstr(name, "ncclKernel") || strstr(name, "ncclSym");
}

/* Here and not in the viewer, since a demangler should see no name from another user's process. */
static char *demangled(const char *name) {
    static char *(*demangle)(const char *, char *, size_t *, int *);
    static bool sought;
    if (strncmp(name, "_Z", 2) != 0)
        return NULL;
    if (!sought) {
        sought = true;
        void *library = dlopen("libstdc++.so.6", RTLD_LAZY);
        demangle = library ? dlsym(library, "__cxa_demangle") : NULL;
    }
    int status;
    return demangle ? demangle(name, NULL, NULL, &status) : NULL;
}

bool place_name(const char *name, uint32_t *offset) {
    uint64_t hash = hash_of(name, strlen(name)) | 1ull << 63;
    size_t place = hash % NAME_PLACES;
    while (names[place].hash && names[place].hash != hash)
        place = (place + 1) % NAME_PLACES;
    if (!names[place].hash) {
        if (name_count >= NAME_PLACES / 2 || name_bytes + CUDA_LONGEST_NAME > CUDA_NAME_BYTES)
            return false;
        char *readable = demangled(name);
        size_t length = strnlen(readable ? readable : name, CUDA_LONGEST_NAME - 1);
        memcpy(body->names + name_bytes, readable ? readable : name, length);
        free(readable);
        names[place].hash = hash;
        names[place].offset = name_bytes;
        name_bytes += (uint32_t)length + 1;
        name_count++;
    }
    *offset = names[place].offset;
    return true;
}

static uint16_t attribute(int which, int handle) {
    int value = 0, (*get)(int *, int, int) = driver_function("cuDeviceGetAttribute");
    return get && get(&value, which, handle) == 0 ? (uint16_t)value : 0;
}

/* CUDA_VISIBLE_DEVICES renumbers CUDA's ordinals. Only the UUID names the GPU to NVML,
 * and this first version of the call gives a MIG instance's parent. */
static struct cuda_device *device_of(uint32_t ordinal) {
    struct cuda_device *device = &body->devices[ordinal];
    if (!device->used) {
        int handle, (*get)(int *, int) = driver_function("cuDeviceGet");
        int (*get_uuid)(uint8_t *, int) = driver_function("cuDeviceGetUuid");
        if (get && get_uuid && !get(&handle, (int)ordinal) && !get_uuid(device->uuid, handle)) {
            device->sm_count = attribute(SM_COUNT_ATTRIBUTE, handle);
            device->major = attribute(MAJOR_ATTRIBUTE, handle);
            device->minor = attribute(MINOR_ATTRIBUTE, handle);
        }
        device->used = 1;
    }
    return device;
}

/* An empty slot, or else one that has lain unused, or else the one with the least time. */
static bool is_better_victim(size_t slot, size_t other) {
    bool stale = used_ns[slot] + STALE_NS < body->clock_ns;
    bool other_stale = used_ns[other] + STALE_NS < body->clock_ns;
    if (!body->counts[slot].serial || !body->counts[other].serial)
        return body->counts[other].serial;
    return stale != other_stale ? stale : body->counts[slot].time_ns < body->counts[other].time_ns;
}

struct cuda_count *count_of(const struct cuda_shape *shape) {
    size_t first = hash_of(shape, sizeof *shape) % (CUDA_SLOTS / WAYS) * WAYS, victim = first;
    for (size_t slot = first; slot < first + WAYS; slot++) {
        if (body->counts[slot].serial && !memcmp(&body->shapes[slot], shape, sizeof *shape)) {
            used_ns[slot] = body->clock_ns;
            return &body->counts[slot];
        }
        victim = is_better_victim(slot, victim) ? slot : victim;
    }
    device_of(shape->device);
    body->counts[victim] = (struct cuda_count){.serial = ++body->last_serial};
    __atomic_thread_fence(__ATOMIC_RELEASE); /* a reader checks the serial after it has read the shape */
    body->shapes[victim] = *shape;
    used_ns[victim] = body->clock_ns;
    return &body->counts[victim];
}

void count_add(struct cuda_count *count, const struct cuda_shape *shape, bool of_nccl, uint64_t calls,
               uint64_t time_ns) {
    struct cuda_device *device = device_of(shape->device);
    double blocks = (double)shape->grid[0] * shape->grid[1] * shape->grid[2];
    double covered = blocks < device->sm_count ? blocks / device->sm_count : 1;
    device->calls += shape->kind == CUDA_GRAPH ? 0 : calls;
    device->kernel_ns += time_ns;
    device->sm_ns += (uint64_t)((double)time_ns * covered);
    device->nccl_ns += of_nccl ? time_ns : 0;
    if (count) {
        count->calls += calls;
        count->time_ns += time_ns;
    }
}

void count_longest(struct cuda_count *count, uint64_t time_ns) {
    if (count && time_ns > count->longest_ns)
        count->longest_ns = time_ns;
}

void counts_begin(void) {
    __atomic_store_n(&body->sequence, body->sequence | 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

void counts_end(void) {
    __atomic_store_n(&body->sequence, body->sequence + 1, __ATOMIC_RELEASE);
}

static uint64_t clock_read_ns;

void clock_resume(void) {
    clock_read_ns = probe_monotonic_ns();
}

uint64_t clock_advance(void) {
    uint64_t before_ns = clock_read_ns;
    clock_resume();
    body->clock_ns += clock_read_ns - before_ns;
    return clock_read_ns - before_ns;
}
