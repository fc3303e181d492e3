/* A profiler plugin that hands NCCL the probe at PROBE, and lets a job switch NCCL's events off and on. The job is
 * then its own bare twin, with the same threads on the same cores. */
#include <dlfcn.h>

#include "../collectors/probes/nccl/nccl_interface.h"

struct profiler ncclProfiler_v5;
static const struct profiler *probe;
static int *events, probes_events;

static int init(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank, void *log) {
    int result = probe->init(context, id, mask, name, nodes, size, rank, log);
    probes_events = *(events = mask);
    return result;
}

__attribute__((constructor)) static void load_probe(void) {
    probe = dlsym(dlopen(PROBE, RTLD_NOW), "ncclProfiler_v5");
    ncclProfiler_v5 = *probe;
    ncclProfiler_v5.init = init;
}

void switch_probe(int on) {
    *events = on ? probes_events : 0;
}
