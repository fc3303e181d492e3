/* Chooses the events that NCCL sends. Only those of kernel channels give times, and only they cost much. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "nccl_probe.h"

#define COUNTING_EVENTS \
    (EVENT_GROUP | EVENT_COLLECTIVE | EVENT_SEND_OR_RECV | EVENT_GROUP_CALL | EVENT_COLLECTIVE_CALL | \
     EVENT_SEND_OR_RECV_CALL)

/* The version on which the cost of kernel-channel events has been measured. Others get them in windows. */
#define MEASURED_VERSION 22809
/* A window is the last calls of each period. That is prime, so that windows move through a program's step. */
#define WINDOW_CALLS 8
#define PERIOD_CALLS 83
/* Timing adds about 1.2 µs to a call, which is 2 % of this. Ranks are at most a launch queue apart, so over so
 * many calls they all find the same rate. */
#define TIGHT_LOOP_NS_PER_CALL 60000
#define TIGHT_LOOP_CALLS (100 * PERIOD_CALLS)

static int *wanted_events; /* NCCL's own variable, which it reads at every call */
static bool graph_is_timed;

/* Python loads NCCL privately, so its symbols are found through one of its functions. */
static int version_of(void *function_of_nccl) {
    Dl_info place;
    int version = 0;
    void *nccl = dladdr(function_of_nccl, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    int (*get_version)(int *) = dlsym(nccl ?: RTLD_DEFAULT, "ncclGetVersion");
    if (get_version)
        get_version(&version);
    if (nccl)
        dlclose(nccl);
    dlerror();
    return version;
}

/* A graph keeps the events that it was captured with. NCCL miscounts its kernels if some graphs have kernel-channel
 * events and others do not, and its proxy thread may then wait for one for good. So they stay as they were. */
static void ask_for_events(bool window_is_open) {
    int64_t mode = LOAD(file->facts.mode);
    int events = is_counting() ? COUNTING_EVENTS : 0;
    if (mode == TIMING_ALL || (mode == TIMING_WINDOWS && window_is_open) || LOAD(graph_is_timed))
        events = COUNTING_EVENTS | EVENT_KERNEL_CHANNEL;
    __atomic_store_n(LOAD(wanted_events), events, __ATOMIC_RELAXED);
}

static void raise_mode(enum mode mode) {
    int64_t before = LOAD(file->facts.mode);
    while (before < mode &&
           !__atomic_compare_exchange_n(&file->facts.mode, &before, mode, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
    }
}

void start_mode(int *events, void *function_of_nccl) {
    int version = version_of(function_of_nccl);
    STORE(file->facts.version, version);
    STORE(wanted_events, events);
    raise_mode(version == MEASURED_VERSION ? TIMING_ALL : TIMING_WINDOWS);
    ask_for_events(false);
}

void change_mode(enum mode mode) {
    raise_mode(mode);
    ask_for_events(false);
}

/* NCCL has read the mask for this call before it tells of the capture. Replays without kernel-channel events
 * send no events at all, or only on some ranks, so not even counts would be right. */
void note_capture(void) {
    if (LOAD(*LOAD(wanted_events)) & EVENT_KERNEL_CHANNEL)
        STORE(graph_is_timed, true);
    else
        change_mode(OFF_FOR_GRAPH);
}

static void look_for_tight_loop(void) {
    static uint64_t looked_ns;
    uint64_t now_ns = probe_monotonic_ns(), before_ns = LOAD(looked_ns) ?: (uint64_t)file->facts.started_ns;
    STORE(looked_ns, now_ns);
    if (now_ns - before_ns < (uint64_t)TIGHT_LOOP_CALLS * TIGHT_LOOP_NS_PER_CALL && !LOAD(graph_is_timed))
        change_mode(TIMING_WINDOWS);
}

/* Windows go by the count of calls and not by the clock, so that all ranks time the same collectives. The count is
 * that of the busiest communicator, on which ranks agree even if some of them have other groups too. Once that has
 * been quiet for a period, all other calls count. `sequence` is 0 for Send and Recv. */
void move_window(uint64_t sequence) {
    static uint64_t highest_sequence, calls_since;
    uint64_t position = sequence;
    if (sequence > LOAD(highest_sequence)) {
        STORE(highest_sequence, sequence);
        STORE(calls_since, 0);
        if (sequence % TIGHT_LOOP_CALLS == 0)
            look_for_tight_loop();
    } else if ((position = ADD(calls_since, 1)) < PERIOD_CALLS) {
        return;
    }
    if (LOAD(file->facts.mode) == TIMING_WINDOWS)
        ask_for_events(position % PERIOD_CALLS >= PERIOD_CALLS - WINDOW_CALLS);
}
