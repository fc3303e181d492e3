/* GPU Performance Monitoring: two samples in, means over the time between them out. */
#include <stdlib.h>

#include "nvml.h"

#ifndef OLD_DRIVER
#define MIB 1048576.0

typedef struct { Handle handle; double taken_s, bytes[MAX_LINKS][2]; } Sample;
typedef struct { unsigned id, status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; Sample *older, *newer; Metric metrics[]; } Request;

int nvmlGpmQueryDeviceSupport(Handle handle, unsigned support[2]) { ENTER; return support[1] = gpu->gpm, OK; }
int nvmlGpmSampleAlloc(Sample **out) { return *out = calloc(1, sizeof **out), OK; }
int nvmlGpmSampleFree(Sample *sample) { return free(sample), OK; }

int nvmlGpmSampleGet(Handle handle, Sample *out) {
    ENTER;
    if (!gpu->gpm) return NOT_SUPPORTED;
    *out = (Sample){.handle = handle, .taken_s = entered_s};
    for (int i = 0; i < 2 * gpu->links; i++) out->bytes[i / 2][i % 2] = link_bytes(handle, gpu, i / 2, i % 2, 0);
    return OK;
}

static double metric(const Gpu *gpu, const Request *request, unsigned id) {
    switch (id) {
    case 2: return gpu->sm_active_pct;
    case 3: return gpu->sm_occupancy_pct;
    case 5: return gpu->tensor_pct;
    case 10: return gpu->memory_bandwidth_pct;
    case 11: return gpu->fp64_pct;
    case 12: return gpu->fp32_pct;
    case 20: return gpu->pcie_tx_bytes_per_s / MIB;
    case 21: return gpu->pcie_rx_bytes_per_s / MIB;
    case 100: return isnan(gpu->c2c_tx_bytes_per_s) ? 0 : gpu->c2c_tx_bytes_per_s / MIB;
    case 101: return isnan(gpu->c2c_rx_bytes_per_s) ? 0 : gpu->c2c_rx_bytes_per_s / MIB;
    }
    if (id < 62 || id > 97) return NAN;
    /* Received comes first, and a link that is not there succeeds with 0. */
    unsigned link = (id - 62) / 2, way = id % 2 == 0;
    double moved = request->newer->bytes[link][way] - request->older->bytes[link][way];
    return moved / MIB / (request->newer->taken_s - request->older->taken_s);
}

int nvmlGpmMetricsGet(Request *request) {
    Handle handle = request->newer->handle;
    ENTER;
    if (request->version != 1) return VERSION_MISMATCH;
    if (request->older->handle != handle || request->newer->taken_s - request->older->taken_s <= 0.1) return INVALID_ARGUMENT;
    for (Metric *entry = request->metrics; entry < request->metrics + request->count; entry++) {
        double value = metric(gpu, request, entry->id);
        entry->status = isnan(value) ? NOT_SUPPORTED : OK;
        entry->value = isnan(value) ? 0 : value;
    }
    return OK;
}
#endif
