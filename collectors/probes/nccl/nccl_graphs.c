/* Counts the calls in CUDA graphs. NCCL tells of them only as they are captured; the CUDA probe counts the replays. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "nccl_probe.h"

#define MAX_CAPTURES 4096

/* One graph's calls of one series. */
static struct capture {
    const uint64_t *replays;
    uint64_t replays_counted;
    struct series *series;
    uint64_t calls, bytes;
} captures[MAX_CAPTURES];
static int captures_used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static const uint64_t *replays_of_capture(void *stream) {
    uint64_t *(*ask_cuda_probe)(void *stream) = dlsym(RTLD_DEFAULT, "nvtop_py_replays_of_capture");
    if (ask_cuda_probe)
        return ask_cuda_probe(stream);
    dlerror();
    return NULL;
}

static struct capture *capture_of(const uint64_t *replays, struct series *series) {
    for (int row = captures_used - 1; row >= 0 && captures[row].replays == replays; row--)
        if (captures[row].series == series && captures[row].replays_counted == LOAD(*replays))
            return &captures[row];
    if (captures_used == MAX_CAPTURES)
        return NULL;
    captures[captures_used] = (struct capture){replays, LOAD(*replays), series, 0, 0};
    return &captures[captures_used++];
}

void count_captured(struct series *series, uint64_t bytes, void *stream) {
    if (!series)
        return;
    ADD(series->captured_calls, 1);
    const uint64_t *replays = replays_of_capture(stream);
    pthread_mutex_lock(&lock);
    struct capture *capture = replays ? capture_of(replays, series) : NULL;
    if (capture) {
        capture->calls++;
        capture->bytes += bytes;
    }
    pthread_mutex_unlock(&lock);
}

void count_replays(void) {
    pthread_mutex_lock(&lock);
    for (struct capture *each = captures; each < captures + captures_used; each++) {
        uint64_t replays = LOAD(*each->replays) - each->replays_counted;
        if (!replays)
            continue;
        each->replays_counted += replays;
        ADD(each->series->replayed_bytes, replays * each->bytes);
        ADD(each->series->replayed_calls, replays * each->calls);
    }
    pthread_mutex_unlock(&lock);
}
