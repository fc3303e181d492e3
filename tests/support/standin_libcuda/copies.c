/* A libcuda.so.1 that can only copy. It is as strict as the real one about contexts and peers, and adds
 * each copy between peers to the link counters of the stand-in NVML in the same process.
 * tests/support/standin_copies.py writes its settings. "cc -w -include cuda.h" holds it to NVIDIA's header. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct { char bytes[16]; } CUuuid;
#endif

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NO_PEER = 217, ENABLED = 704, NOT_ENABLED };
enum { MAX_GPUS = 16, MAX_LINKS = 18 };

/* Device addresses lie where the host has nothing, so that mixing the two up crashes. */
#define DEVICE_BIT (1ULL << 62)
#define MEMORY(address) ((char *)((address) ^ DEVICE_BIT))
#define ENTER if (!current) return INVALID_CONTEXT

struct CUctx_st {
    unsigned nvml_index;
    CUuuid uuid;
    int open[MAX_GPUS], links[MAX_GPUS];
    unsigned link[MAX_GPUS][MAX_LINKS];
};

static struct CUctx_st contexts[MAX_GPUS], *current;
static int gpus, peer_access, corrupts, memory_mib;
static double counted_share, bytes_per_s;
static FILE *ledger;
static void (*add_link_bytes)(unsigned, unsigned, unsigned long long, unsigned long long);

CUresult cuInit(unsigned flags) {
    FILE *settings = fopen(getenv("CUDA_STANDIN"), "r");
    int status, found = fscanf(settings, "%d %d %d %d %d %lf %lf", &status, &gpus, &peer_access, &corrupts,
                               &memory_mib, &counted_share, &bytes_per_s);
    for (CUcontext gpu = contexts; gpu < contexts + gpus; gpu++) {
        found += fscanf(settings, "%u", &gpu->nvml_index);
        for (int byte = 0; byte < 16; byte++) found += fscanf(settings, " %2hhx", (unsigned char *)&gpu->uuid.bytes[byte]);
        for (int peer = 0; peer < gpus; peer++) {
            found += fscanf(settings, "%d", &gpu->links[peer]);
            for (int link = 0; link < gpu->links[peer]; link++) found += fscanf(settings, "%u", &gpu->link[peer][link]);
        }
    }
    fclose(settings);
    ledger = fopen(getenv("CUDA_STANDIN_LEDGER"), "a");
    add_link_bytes = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "standin_add_link_bytes");
    return flags || found < 7 ? INVALID_VALUE : status;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    return *text = status == OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in", OK;
}

CUresult cuDeviceGetCount(int *count) { return *count = gpus, ledger ? OK : NOT_INITIALIZED; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, ordinal < gpus ? OK : INVALID_VALUE; }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return *uuid = contexts[device].uuid, OK; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = &contexts[device], OK; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, OK; }
CUresult cuCtxSynchronize(void) { ENTER; return fflush(ledger), OK; }

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    return *can = peer_access && contexts[device].links[peer], OK;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER;
    if (flags || !peer_access || !current->links[peer - contexts]) return NO_PEER;
    return current->open[peer - contexts]++ ? ENABLED : OK;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) { ENTER; return current->open[peer - contexts]-- ? OK : NOT_ENABLED; }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ENTER;
    if (bytes >> 20 > (size_t)memory_mib) return OUT_OF_MEMORY;
    return *address = (CUdeviceptr)malloc(bytes) ^ DEVICE_BIT, OK;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) { ENTER; return *address = malloc(bytes), flags == 1 ? OK : INVALID_VALUE; }
CUresult cuMemsetD8_v2(CUdeviceptr address, unsigned char byte, size_t bytes) { ENTER; return memset(MEMORY(address), byte, bytes), OK; }

static CUresult copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    usleep(bytes / bytes_per_s * 1e6);
    return OK;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) { ENTER; return copy(MEMORY(to), from, bytes); }
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) { ENTER; return copy(to, MEMORY(from), bytes); }

static void count(CUcontext gpu, CUcontext peer, size_t tx, size_t rx) {
    int links = gpu->links[peer - contexts];
    for (unsigned *link = gpu->link[peer - contexts], *end = link + links; link < end; link++) {
        add_link_bytes(gpu->nvml_index, *link, tx * counted_share / links, rx * counted_share / links);
        fprintf(ledger, "%u %u %zu %zu\n", gpu->nvml_index, *link, tx / links, rx / links);
    }
}

/* Without peer access the driver stages a copy through the host, and no link sees it. */
CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t bytes) {
    ENTER;
    if (source->open[target - contexts]) {
        count(source, target, bytes, 0);
        count(target, source, 0, bytes);
    }
    return copy(MEMORY(to), MEMORY(from), bytes - corrupts);
}
