/* What the NCCL probe adds to one call, on the real driver: nccl_call_cost PROBE
 *
 * It sends the probe NCCL's events around the launch of a kernel, and takes turns with bare launches. It prints, for
 * calls that are timed and for a loop so tight that few are: the µs that a call adds to the launching thread, to the
 * probe's own thread, and to a stream that is kept busy. Then it prints by how many KiB a million more calls grow the
 * process's peak memory and the GPU's. */
#include <algorithm>
#include <cstdio>
#include <dlfcn.h>
#include <sys/resource.h>
#include <time.h>
#include <vector>

#include "../collectors/probes/nccl/nccl_interface.h"

static const int CALLS = 200; /* few enough for CUDA's queue */
static const profiler *probe;
static void *context;
static cudaStream_t stream;

__global__ void spin(long cycles) {
    for (long start = clock64(); clock64() - start < cycles;) {
    }
}

static double now_us(clockid_t clock) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void *started(event what) {
    void *handle;
    probe->start_event(context, &handle, &what);
    return handle;
}

static void call(bool probed, long cycles) {
    if (!probed) {
        spin<<<1, 32, 0, stream>>>(cycles);
        return;
    }
    event own_call = {EVENT_COLLECTIVE_CALL, started({EVENT_GROUP_CALL})}, launch = {EVENT_LAUNCH};
    own_call.collective_call = {"AllReduce", 256, "ncclFloat32", 0, stream, false};
    launch.launch.stream = stream;
    started(own_call);
    probe->record_state(own_call.parent, STATE_GROUP_ENDS, nullptr);
    void *handle = started(launch);
    spin<<<1, 32, 0, stream>>>(cycles);
    if (handle)
        probe->stop_event(handle);
    probe->stop_event(own_call.parent);
}

struct Turn {
    double launching_us, running_us;
};

static Turn turn(bool probed) {
    double start_us = now_us(CLOCK_MONOTONIC);
    for (int i = 0; i < CALLS; i++)
        call(probed, 30000); /* longer than a launch, so that the stream never runs dry */
    double launched_us = now_us(CLOCK_MONOTONIC);
    cudaStreamSynchronize(stream);
    return {(launched_us - start_us) / CALLS, (now_us(CLOCK_MONOTONIC) - start_us) / CALLS};
}

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

static double other_threads_us() {
    return now_us(CLOCK_PROCESS_CPUTIME_ID) - now_us(CLOCK_THREAD_CPUTIME_ID);
}

static void measure(const char *name, double seconds) {
    std::vector<double> launching, running;
    double others_us = other_threads_us();
    for (double end_us = now_us(CLOCK_MONOTONIC) + seconds * 1e6; now_us(CLOCK_MONOTONIC) < end_us;) {
        Turn bare = turn(false), probed = turn(true);
        launching.push_back(probed.launching_us - bare.launching_us);
        running.push_back(probed.running_us - bare.running_us);
    }
    if (name)
        printf("%s %.2f %.2f %.2f\n", name, median(launching), (other_threads_us() - others_us) / CALLS / running.size(),
               median(running));
}

struct Memory {
    long process_kib, gpu_kib;
};

static Memory memory_after(int calls) {
    for (int i = 0; i < calls; i++)
        call(true, 0);
    cudaStreamSynchronize(stream);
    rusage usage;
    size_t free_bytes, all_bytes;
    getrusage(RUSAGE_SELF, &usage);
    cudaMemGetInfo(&free_bytes, &all_bytes);
    return {usage.ru_maxrss, (long)((all_bytes - free_bytes) / 1024)};
}

int main(int, char **words) {
    int events;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    turn(false);
    probe = (const profiler *)dlsym(dlopen(words[1], RTLD_NOW), "ncclProfiler_v5");
    probe->init(&context, 1, &events, nullptr, 1, 2, 0, nullptr);
    measure("timed", 0.9); /* the probe times every call of a series' first second */
    measure(nullptr, 0.3);
    measure("tight", 1);
    Memory before = memory_after(300000), after = memory_after(1000000);
    printf("memory %ld %ld\n", after.process_kib - before.process_kib, after.gpu_kib - before.gpu_kib);
    probe->finalize(context);
    return cudaDeviceSynchronize();
}
