/* What the stand-in driver tells the stand-in CUPTI about each launch. */
#include <stdint.h>
#include <time.h>

struct launch {
    const char *name;
    uint32_t device, stream, blocks, threads, registers, shared_bytes, graph;
    int64_t grid_id;
    uint64_t start_ns, end_ns;
};

extern void (*launch_listener)(const struct launch *);
void standin_wait_for_kernels(void);

static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
