/* NVLink: field values, the older calls for each link, and the fabric. */
#include <stdlib.h>
#include <time.h>

#include "nvml.h"

enum { ALL_LINKS = 0xFFFFFFFF, UNSIGNED_INT = 1, UNSIGNED_LONG_LONG = 3 };
enum { NO_ERROR_COUNTERS, BY_CALL, BY_HOPPER_FIELDS, BY_BLACKWELL_FIELDS };

/* For tests in the same process: how many batches each GPU was asked for, and traffic to add. */
unsigned standin_field_calls[MAX_GPUS];
static u64 added[MAX_GPUS][MAX_LINKS][2];

void standin_add_link_bytes(unsigned gpu, unsigned link, u64 tx, u64 rx) {
    __atomic_add_fetch(&added[gpu][link][0], tx, __ATOMIC_RELAXED);
    __atomic_add_fetch(&added[gpu][link][1], rx, __ATOMIC_RELAXED);
}

double link_bytes(Handle handle, const Gpu *gpu, int id, int way, int raw) {
    const Link *link = &gpu->link[id];
    const Machine *own = (const Machine *)((const char *)(gpu - INDEX(handle)) - __builtin_offsetof(Machine, gpu));
    double since_s = entered_s - own->epoch_s, more = added[INDEX(handle)][id][way];
    return more + (raw ? link->raw_bytes[way] + link->raw_rate[way] * since_s : link->bytes[way] + link->rate[way] * since_s);
}

static double traffic(Handle handle, const Gpu *gpu, unsigned scope, int way, int raw) {
    if (scope != ALL_LINKS && (gpu->total_only || !gpu->link[scope].state)) return NAN;
    if (scope != ALL_LINKS && !gpu->echo_total) return link_bytes(handle, gpu, scope, way, raw);
    double total = 0;
    for (int link = 0; link < gpu->links; link++) total += link_bytes(handle, gpu, link, way, raw);
    return total;
}

/* Before driver 565 the number is the kernel module's, which skips 3. */
static double link_version(const Gpu *gpu) { return gpu->link_version + (atoi(machine()->driver) < 565 && gpu->link_version > 2); }

static double link_field(Handle handle, const Gpu *gpu, unsigned id, unsigned scope) {
    switch (id) {
    case 138: case 139: return gpu->payload_fields ? traffic(handle, gpu, scope, id - 138, 0) / 1024 : NAN;
    case 140: case 141: return gpu->raw_fields ? traffic(handle, gpu, scope, id - 140, 1) / 1024 : NAN;
    case 202: case 204: return gpu->port_fields ? traffic(handle, gpu, scope, id == 204, 1) : NAN;
    }
    if (scope == ALL_LINKS) return NAN;
    const Link *link = &gpu->link[scope];
    int recent = gpu->cc_major >= 9, hopper = gpu->error_counters == BY_HOPPER_FIELDS;
    if (id == 165) return recent ? link->state : NAN;
    if (!link->state) return NAN;
    switch (id) {
    case 90: return gpu->cc_major < 10 ? gpu->link_speed_mbps : NAN;
    case 164: return recent ? gpu->link_speed_mbps : NAN;
    case 166: return recent ? link_version(gpu) : NAN;
    case 161: case 162: case 163: return hopper ? link->errors[id - 161] : NAN;
    }
    if (gpu->error_counters != BY_BLACKWELL_FIELDS || id < 206 || id > 222) return NAN;
    /* 220 and 222 are bit error rates, and never zero. */
    return id == 213 || id == 215 ? link->errors[1] : id == 221 ? link->errors[2] : id == gpu->other_error_field ? link->errors[3]
           : id == 220 || id == 222 ? 0xFFF : 0;
}

typedef struct { unsigned id, scope; long long time_us, latency_us; unsigned type, status; union { unsigned narrow; u64 wide; }; } Field;

int nvmlDeviceGetFieldValues(Handle handle, int count, Field *fields) {
    ENTER;
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    entered_s = now_s();
    standin_field_calls[INDEX(handle)]++;
    for (Field *field = fields; field < fields + count; field++) {
        unsigned id = field->id, scope = id == 90 ? 0 : field->scope;
        int of_link = id != 91 && id != 170, beyond = of_link && scope != ALL_LINKS && scope >= (unsigned)gpu->links;
        double value = id == 230 ? gpu->recovery_action : id == 82 ? gpu->memory_temperature_c
                       : id == 91 ? gpu->link_count : id == 170 ? gpu->c2c_tx_bytes_per_s * 0 + 10
                       : beyond || !gpu->links ? NAN : link_field(handle, gpu, id, scope);
        int counter = (id >= 138 && id <= 141) || id >= 161, wide = counter && (id < 164 || id > 200) && gpu->counter_bits == 64;
        field->time_us = wall.tv_sec * 1000000LL + wall.tv_nsec / 1000;
        field->status = !isnan(value) ? OK : beyond && gpu->links ? INVALID_ARGUMENT : NOT_SUPPORTED;
        field->type = wide ? UNSIGNED_LONG_LONG : UNSIGNED_INT;
        /* A narrow value leaves the rest of the union as it finds it. */
        field->wide = field->status ? 0 : wide ? (u64)fmod(value, 0x1p64) : 0xDEADULL << 32 | (unsigned)(u64)value;
    }
    return OK;
}

#define ENTER_LINK \
    ENTER; \
    if (id >= (unsigned)gpu->links) return gpu->links ? INVALID_ARGUMENT : NOT_SUPPORTED; \
    const Link *link = &gpu->link[id]
#define ENTER_ACTIVE_LINK ENTER_LINK; if (!link->state) return NOT_SUPPORTED

int nvmlDeviceGetNvLinkState(Handle handle, unsigned id, unsigned *out) { ENTER_LINK; return *out = link->state == 1, OK; }
int nvmlDeviceGetNvLinkVersion(Handle handle, unsigned id, unsigned *out) { ENTER_ACTIVE_LINK; return *out = link_version(gpu), OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(Handle handle, unsigned id, unsigned *out) { ENTER_ACTIVE_LINK; return *out = link->peer_type, OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned id, PciInfo *out) { ENTER_ACTIVE_LINK; return fill_pci(out, link->peer_bus), OK; }

/* Replay, recovery, CRC of flits, CRC of data, ECC. */
int nvmlDeviceGetNvLinkErrorCounter(Handle handle, unsigned id, unsigned counter, u64 *out) {
    ENTER_ACTIVE_LINK;
    if (gpu->error_counters != BY_CALL) return NOT_SUPPORTED;
    return *out = counter == 3 ? 0 : link->errors[counter == 4 ? 3 : counter], OK;
}

/* A pair has peer access only if both of its GPUs do. */
int nvmlDeviceGetP2PStatus(Handle handle, Handle other, int capability, unsigned *out) {
    ENTER;
    const Gpu *peer;
    int failed = enter(other, &peer);
    return failed ? failed : (*out = capability == 2 ? fmax(gpu->p2p_status, peer->p2p_status) : 0, OK);
}

#ifndef OLD_DRIVER
typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state; unsigned health; } FabricV2;

int nvmlDeviceGetGpuFabricInfo(Handle handle, Fabric *out) {
    ENTER;
    out->status = gpu->fabric_status;
    return out->state = gpu->fabric_state, OK;
}

int nvmlDeviceGetGpuFabricInfoV(Handle handle, FabricV2 *out) {
    if (atoi(machine()->driver) < 550) return FUNCTION_NOT_FOUND;
    ENTER;
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    out->status = gpu->fabric_status;
    out->health = gpu->fabric_health;
    return out->state = gpu->fabric_state, OK;
}

typedef struct { unsigned version, is_best; unsigned char mode; } BandwidthMode;

int nvmlDeviceGetNvlinkBwMode(Handle handle, BandwidthMode *out) {
    ENTER;
    if (gpu->cc_major < 10) return NOT_SUPPORTED;
    if (out->version != (sizeof *out | 1 << 24)) return VERSION_MISMATCH;
    out->is_best = !gpu->bandwidth_mode;
    return out->mode = gpu->bandwidth_mode, OK;
}

int nvmlSystemGetNvlinkBwMode(unsigned *out) {
    const Gpu *first = machine()->gpu;
    return first->cc_major < 9 ? NOT_SUPPORTED : (*out = first->bandwidth_mode, OK);
}
#endif
