/* Counts and numbers the calls in the file's tables, and chooses those that are timed. */
#include <stdlib.h>

#include "../shared/collective_sampling.h"
#include "nccl_probe.h"

#define SIZE_CLASSES 65
#define TIMED_PER_S 1000 /* at most, in each series */
/* Launches come in bursts, but no burst is longer than CUDA's queue. So over a second, a series' rate of launches
 * is close to the rate at which its kernels run. */
#define RATE_WINDOW_NS 1000000000

struct counts {
    struct communicator *shown;
    uint16_t series[FUNCTIONS][SIZE_CLASSES]; /* rows of the file, from 1 */
    uint16_t peers[];                         /* by rank: rows of the file, from 1 */
};

static struct rate {
    uint64_t since_ns, calls_before;
    unsigned calls_per_timed_call;
} rates[MAX_SERIES];

static int *wanted_events; /* NCCL's own variable, which it reads at every call */

void raise_mode(enum mode mode) {
    int64_t before = LOAD(file->facts.mode);
    while (before < mode &&
           !__atomic_compare_exchange_n(&file->facts.mode, &before, mode, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
    }
    int events = EVENT_COLLECTIVE | EVENT_SEND_OR_RECV | EVENT_GROUP_CALL | EVENT_COLLECTIVE_CALL |
                 EVENT_SEND_OR_RECV_CALL | EVENT_LAUNCH;
    STORE(*LOAD(wanted_events), is_counting() ? events : 0);
}

void start_counting(int *events) {
    STORE(wanted_events, events);
    raise_mode(TIMING_ALL);
}

/* The next free row of a table, from 1; or 0. */
static uint16_t take_row(int64_t *used, int64_t capacity) {
    int64_t row = ADD(*used, 1);
    if (row <= capacity)
        return (uint16_t)row;
    raise_mode(OFF_FOR_LACK_OF_ROOM);
    return 0;
}

/* One process is one rank here, so a second member of the same communicator cannot be shown. */
static void check_one_gpu(const struct communicator *added) {
    for (const struct communicator *other = file->communicators; other < file->communicators + MAX_COMMUNICATORS; other++)
        if (other != added && __atomic_load_n(&other->size, __ATOMIC_SEQ_CST) && other->id == added->id)
            raise_mode(OFF_FOR_SEVERAL_GPUS);
}

struct counts *open_counts(uint64_t id, int size, int rank, struct communicator **shown) {
    uint16_t row = take_row(&file->facts.communicators_used, MAX_COMMUNICATORS);
    struct counts *counts = row ? calloc(1, sizeof *counts + (size_t)size * sizeof *counts->peers) : NULL;
    if (!counts)
        return NULL;
    struct communicator *added = *shown = counts->shown = &file->communicators[row - 1];
    added->id = id;
    added->rank = rank;
    added->host_function = added->function = NO_FUNCTION;
    __atomic_store_n(&added->size, size, __ATOMIC_SEQ_CST);
    check_one_gpu(added);
    return counts;
}

struct series *series_of(struct counts *counts, int function, uint64_t bytes) {
    unsigned size_class = bytes ? 64 - (unsigned)__builtin_clzll(bytes) : 0;
    unsigned shared_class = function == ALL_TO_ALL ? 0 : size_class;
    uint16_t *row = &counts->series[function][shared_class];
    if (*row)
        return &file->series[*row - 1];
    if (!(*row = take_row(&file->facts.series_used, MAX_SERIES)))
        return NULL;
    struct series *series = &file->series[*row - 1];
    series->communicator = (uint16_t)(counts->shown - file->communicators);
    series->function = (uint8_t)function;
    series->size_class = (uint8_t)size_class;
    uint64_t kind = (uint64_t)function * SIZE_CLASSES + shared_class + 1;
    STORE(series->id, (counts->shown->id + kind * GOLDEN_RATIO) >> 12 | 1); /* JSON readers hold 53 bits */
    return series;
}

static unsigned calls_per_timed_call(const struct series *series, uint64_t now_ns) {
    struct rate *rate = &rates[series - file->series];
    if (now_ns - rate->since_ns >= RATE_WINDOW_NS) {
        double per_s = (double)(series->calls - rate->calls_before) * 1e9 / (double)(now_ns - rate->since_ns);
        *rate = (struct rate){now_ns, series->calls, 1 + (unsigned)(per_s / TIMED_PER_S)};
        if (rate->calls_per_timed_call > 1)
            raise_mode(TIMING_SOME);
    }
    return rate->calls_per_timed_call;
}

/* The timed calls are those with the lowest bars in `is_sampled`, which go by a call's number. A call that comes
 * this often is too short to pass any higher bar. So all ranks time the calls that will be compared, even if they
 * find different rates. */
void count_call(struct counts *counts, struct call *call) {
    struct series *series = call->series = series_of(counts, call->function, call->bytes);
    if (!series)
        return;
    uint64_t now_ns = probe_monotonic_ns(), sampled_from_ns = SAMPLED_FROM_US * 1000;
    unsigned one_in = calls_per_timed_call(series, now_ns);
    call->number = series->calls + 1;
    call->stands_for = is_sampled(series->id, call->number, sampled_from_ns / one_in, sampled_from_ns) ? one_in : 0;
    STORE(call->plan->series, series);
    STORE(series->bytes, series->bytes + call->bytes);
    STORE(series->calls, call->number);
    if (call->function < ALL_TO_ALL) {
        struct communicator *shown = counts->shown;
        call->sequence = shown->entered + 1;
        STORE(shown->recent[call->sequence % RECENT_CALLS],
              call->bytes << 20 | (call->sequence & 0xffff) << 4 | (uint64_t)call->function);
        STORE(shown->entered_ns, now_ns);
        STORE(shown->entered, call->sequence);
    }
}

void take_back_call(struct counts *counts, const struct call *call) {
    STORE(call->series->bytes, call->series->bytes - call->bytes);
    STORE(call->series->calls, call->number - 1);
    if (call->sequence)
        STORE(counts->shown->entered, call->sequence - 1);
}

void count_sent(struct counts *counts, int peer, uint64_t bytes) {
    uint16_t row = LOAD(counts->peers[peer]);
    if (!row && (row = take_row(&file->facts.peers_used, MAX_PEERS))) {
        file->peers[row - 1] = (struct peer){(uint32_t)(counts->shown - file->communicators), (uint32_t)peer, 0};
        STORE(counts->peers[peer], row);
    }
    if (row)
        ADD(file->peers[row - 1].sent_bytes, bytes);
}
