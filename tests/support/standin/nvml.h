/* What the stand-in's functions share. Layouts, ids and statuses are those of NVIDIA's nvml.h. */
#ifndef STANDIN_NVML_H
#define STANDIN_NVML_H

#include <math.h>
#include <stdint.h>

#include "machine.h"

typedef unsigned long long u64;

enum {
    OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10,
    FUNCTION_NOT_FOUND = 13, VERSION_MISMATCH = 25,
};

typedef struct { char legacy[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } PciInfo;

/* A handle is no pointer: it holds the GPU's index, and above that a MIG instance's, each plus one. */
typedef uintptr_t Handle;
#define INDEX(handle) ((int)((handle) & 0xFF) - 1)
#define INSTANCE(handle) ((int)((handle) >> 8) - 1)

/* Starts every call on a GPU: it defines `gpu`, fails for a lost one, and blocks for a hung one. */
int enter(Handle handle, const Gpu **gpu);
/* All values of one call belong to this instant, even if the thread loses its core halfway. */
extern __thread double entered_s;
#define ENTER \
    const Gpu *gpu; \
    do { int failed = enter(handle, &gpu); if (failed) return failed; } while (0)
#define NEED(value) if (isnan(value)) return NOT_SUPPORTED

void fill_pci(PciInfo *pci, unsigned bus);
double link_bytes(Handle handle, const Gpu *gpu, int link, int way, int raw);

#endif
