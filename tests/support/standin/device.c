/* The driver, and each GPU's description, gauges, processes and events.
   With -DOLD_DRIVER it lacks the functions that came after driver 470. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

__thread double entered_s;

int enter(Handle handle, const Gpu **gpu) {
    if (INDEX(handle) < 0 || INDEX(handle) >= machine()->gpus) return INVALID_ARGUMENT;
    while ((*gpu = &machine()->gpu[INDEX(handle)])->hangs) usleep(20000);
    entered_s = now_s();
    return (int)(*gpu)->status;
}

int nvmlInitWithFlags(unsigned flags) {
    for (double began_s = now_s(); now_s() - began_s < machine()->init_s;) usleep(20000);
    return (int)machine()->init_status;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "%s", machine()->driver), OK; }
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return snprintf(out, size, "13.%s", machine()->driver), OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return *out = 13000, OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = 13000, OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = machine()->gpus, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) {
    Handle handle = index + 1;
    ENTER;
    return *out = handle, OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *out) {
    for (int index = 0; index < machine()->gpus; index++)
        if (!strcmp(machine()->gpu[index].uuid, uuid)) return nvmlDeviceGetHandleByIndex_v2(index, out);
    return NOT_FOUND;
}

int nvmlDeviceGetName(Handle handle, char *out, unsigned size) {
    ENTER;
    if (INSTANCE(handle) < 0) return snprintf(out, size, "%s", gpu->name), OK;
    const Instance *part = &gpu->instance[INSTANCE(handle)];
    return snprintf(out, size, "%s MIG %.0fg.%.0fgb", gpu->name, part->slices, part->memory_bytes / (1 << 30)), OK;
}

int nvmlDeviceGetUUID(Handle handle, char *out, unsigned size) {
    ENTER;
    if (INSTANCE(handle) < 0) return snprintf(out, size, "%s", gpu->uuid), OK;
    return snprintf(out, size, "MIG-%s-%d", gpu->uuid + 4, INSTANCE(handle)), OK;
}

void fill_pci(PciInfo *pci, unsigned bus) {
    *pci = bus == 0xFF ? (PciInfo){.domain = 0xFFFFFFFF, .bus = bus, .device = 0xFF} : (PciInfo){.bus = bus};
    snprintf(pci->id, sizeof pci->id, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
}
int nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo *out) { ENTER; return fill_pci(out, gpu->bus), OK; }

#define GETTER(name, type, value, ...) \
    int nvmlDeviceGet##name(Handle handle, ##__VA_ARGS__, type *out) { ENTER; NEED(value); return *out = (value), OK; }
GETTER(Index, unsigned, (double)INDEX(handle))
GETTER(MinorNumber, unsigned, gpu->minor)
GETTER(EnforcedPowerLimit, unsigned, gpu->power_limit_w * 1000)
GETTER(TotalEnergyConsumption, u64, (gpu->energy_j + gpu->power_w * (now_s() - machine()->epoch_s)) * 1000)
GETTER(Temperature, unsigned, gpu->temperature_c, int sensor)
GETTER(TemperatureThreshold, unsigned, which == 1 ? 89.0 : which == 2 ? 95.0 : which == 3 ? 87.0 : 92.0, int which)
GETTER(ClockInfo, unsigned, which == 2 ? gpu->memory_clock_mhz : gpu->sm_clock_mhz, int which)
GETTER(MaxClockInfo, unsigned, which == 2 ? gpu->memory_clock_mhz : gpu->max_sm_clock_mhz, int which)
GETTER(CurrentClocksThrottleReasons, u64, gpu->throttle_bits)
GETTER(FanSpeed, unsigned, gpu->fan_pct)
GETTER(CurrPcieLinkGeneration, unsigned, gpu->pcie_generation)
GETTER(MaxPcieLinkGeneration, unsigned, gpu->pcie_max_generation)
GETTER(CurrPcieLinkWidth, unsigned, gpu->pcie_width)
GETTER(MaxPcieLinkWidth, unsigned, gpu->pcie_max_width)
GETTER(PcieReplayCounter, unsigned, gpu->pcie_replays)
GETTER(TotalEccErrors, u64, uncorrected ? gpu->ecc_uncorrected : gpu->ecc_corrected, int uncorrected, int lifetime)
GETTER(RetiredPagesPendingStatus, int, gpu->cc_major < 8 ? gpu->remap_pending : NAN)
GETTER(MaxMigDeviceCount, unsigned, gpu->mig * 0 + MAX_INSTANCES)
GETTER(GpuInstanceId, unsigned, INSTANCE(handle) < 0 ? NAN : INSTANCE(handle) + 1.0)

#define PAIR(name, first, second) \
    int nvmlDeviceGet##name(Handle handle, unsigned *a, unsigned *b) { ENTER; NEED(first); *a = (first); return *b = (second), OK; }
PAIR(CudaComputeCapability, gpu->cc_major, gpu->cc_minor)
PAIR(EncoderUtilization, gpu->mig == 1 ? NAN : gpu->encoder_pct, 200000)
PAIR(DecoderUtilization, gpu->mig == 1 ? NAN : gpu->decoder_pct, 200000)
PAIR(MigMode, gpu->mig, gpu->mig)

int nvmlDeviceGetPowerUsage(Handle handle, unsigned *out) {
    ENTER;
    NEED(gpu->power_w);
    return *out = gpu->power_w * 1000, (int)gpu->power_status;
}

int nvmlDeviceValidateInforom(Handle handle) { ENTER; return (int)gpu->inforom_status; }

int nvmlDeviceGetUtilizationRates(Handle handle, unsigned out[2]) {
    ENTER;
    NEED(gpu->mig == 1 ? NAN : gpu->busy_pct);
    out[0] = gpu->busy_pct;
    return out[1] = gpu->memory_busy_pct, OK;
}

int nvmlDeviceGetPcieThroughput(Handle handle, int received, unsigned *kib_per_s) {
    ENTER;
    NEED(gpu->pcie_tx_bytes_per_s);
    usleep(21000);
    return *kib_per_s = (received ? gpu->pcie_rx_bytes_per_s : gpu->pcie_tx_bytes_per_s) / 1024, OK;
}

/* Total, free and used. This first version counts what the driver reserves as used. */
enum { RESERVED_BYTES = 480 << 20 };
int nvmlDeviceGetMemoryInfo(Handle handle, u64 out[3]) {
    ENTER;
    NEED(gpu->memory_bytes);
    if (gpu->only_instances_answer && INSTANCE(handle) < 0) return NO_PERMISSION;
    const Instance *part = INSTANCE(handle) < 0 ? NULL : &gpu->instance[INSTANCE(handle)];
    out[0] = part ? part->memory_bytes : gpu->memory_bytes;
    out[2] = (part ? part->used_bytes : gpu->memory_used_bytes) + RESERVED_BYTES;
    return out[1] = out[0] - out[2], OK;
}

int nvmlDeviceGetRemappedRows(Handle handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ENTER;
    NEED(gpu->cc_major < 8 ? NAN : gpu->rows_remapped);
    *corrected = 0, *uncorrected = gpu->rows_remapped, *pending = gpu->remap_pending;
    return *failed = gpu->remap_failed, OK;
}

int nvmlDeviceGetRetiredPages(Handle handle, int uncorrected, unsigned *count, u64 *addresses) {
    ENTER;
    unsigned room = *count;
    *count = uncorrected ? gpu->rows_remapped : 0;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned slot, Handle *out) {
    ENTER;
    return (int)slot >= gpu->instances ? NOT_FOUND : (*out = handle | (slot + 1) << 8, OK);
}

int nvmlDeviceGetAttributes_v2(Handle handle, unsigned *attributes) {
    ENTER;
    return INSTANCE(handle) < 0 ? NOT_SUPPORTED : (attributes[0] = gpu->instance[INSTANCE(handle)].sms, OK);
}

typedef struct { unsigned pid; u64 memory_bytes; unsigned gpu_instance, compute_instance; } Process;

static int processes(Handle handle, int kind, unsigned *count, char *out) {
    ENTER;
    if (gpu->mig == 1 && INSTANCE(handle) < 0) return NO_PERMISSION;
    unsigned room = *count, entry_bytes = machine()->process_entry_bytes;
    *count = 0;
    for (const User *user = gpu->user; user < gpu->user + gpu->users; user++) {
        if (user->kind != kind || user->instance != INSTANCE(handle) || (*count)++ >= room) continue;
        Process entry = {user->pid, isnan(user->memory_bytes) ? ~0ULL : (u64)user->memory_bytes, ~0U, ~0U};
        if (user->instance >= 0) entry.gpu_instance = user->instance + 1;
        memcpy(memset(out + (*count - 1) * entry_bytes, 0, entry_bytes), &entry, sizeof entry);
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}
#define LISTS(version) \
    int nvmlDeviceGetComputeRunningProcesses_##version(Handle h, unsigned *n, char *out) { return processes(h, COMPUTE, n, out); } \
    int nvmlDeviceGetGraphicsRunningProcesses_##version(Handle h, unsigned *n, char *out) { return processes(h, GRAPHICS, n, out); } \
    int nvmlDeviceGetMPSComputeRunningProcesses_##version(Handle h, unsigned *n, char *out) { return processes(h, MPS, n, out); }
LISTS(v2)

typedef struct { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; } ProcessSample;

int nvmlDeviceGetProcessUtilization(Handle handle, ProcessSample *out, unsigned *count, u64 since_us) {
    ENTER;
    if (gpu->mig == 1) return NOT_SUPPORTED;
    unsigned room = *count;
    *count = 0;
    for (const User *user = gpu->user; user < gpu->user + gpu->users; user++)
        if (user->busy_pct > 0 && (*count)++ < room)
            out[*count - 1] = (ProcessSample){.pid = user->pid, .time_us = since_us + 1, .sm = user->busy_pct};
    return *count > room ? INSUFFICIENT_SIZE : *count ? OK : NOT_FOUND;
}

/* For each GPU that is registered, one more than the Xids that have been delivered. */
typedef struct { int next[MAX_GPUS]; } EventSet;
typedef struct { Handle device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;

int nvmlEventSetCreate(EventSet **out) { return *out = calloc(1, sizeof **out), OK; }
int nvmlDeviceRegisterEvents(Handle handle, u64 types, EventSet *set) {
    ENTER;
    const Machine *now = machine();
    for (int index = 0; index < now->gpus; index++)
        if (index == INDEX(handle) || now->xids_reach_every_set) set->next[index] = now->gpu[index].xids + 1;
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned timeout_ms) {
    const Machine *now = machine();
    for (int index = 0; index < now->gpus; index++)
        if (set->next[index] && set->next[index] <= now->gpu[index].xids)
            return *out = (Event){index + 1, 8, now->gpu[index].xid[set->next[index]++ - 1], ~0U, ~0U}, OK;
    if (timeout_ms) usleep(timeout_ms * 1000);
    return TIMEOUT;
}

#ifndef OLD_DRIVER
LISTS(v3)
GETTER(NumGpuCores, unsigned, gpu->cores)
GETTER(CurrentClocksEventReasons, u64, gpu->throttle_bits)

typedef struct { unsigned version, unrepairable; } Unrepairable;
typedef struct { unsigned version, channel_pending, tpc_pending; } Repairs;
typedef struct { unsigned version; u64 counts[11]; unsigned threshold_exceeded; } SramErrors;
#define FLAG(name, type, field, value) \
    int nvmlDeviceGet##name(Handle handle, type *out) { \
        ENTER; \
        return out->version != (sizeof *out | 1 << 24) ? VERSION_MISMATCH : (out->field = (value), OK); \
    }
FLAG(UnrepairableMemoryFlag_v1, Unrepairable, unrepairable, gpu->unrepairable_memory)
FLAG(RepairStatus, Repairs, tpc_pending, gpu->tpc_repair_pending)
FLAG(SramEccErrorStatus, SramErrors, threshold_exceeded, gpu->sram_threshold_exceeded)

typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

int nvmlDeviceGetMemoryInfo_v2(Handle handle, Memory *out) {
    u64 first[3];
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    int failed = nvmlDeviceGetMemoryInfo(handle, first);
    return failed ? failed : (*out = (Memory){out->version, first[0], RESERVED_BYTES, first[1], first[2] - RESERVED_BYTES}, OK);
}
#endif
