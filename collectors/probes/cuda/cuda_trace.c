#define _GNU_SOURCE
#include "cuda_trace.h"

#include <stdlib.h>
#include <time.h>

#include "cuda_buffers.h"
#include "cuda_counts.h"
#include "cuda_graphs.h"
#include "cuda_rhythm.h"
#include "cuda_tally.h"
#include "../shared/probe_file.h"

/* Short, because a tool that takes over loses whatever CUPTI still writes into an open buffer of ours. */
#define READ_EVERY_NS (20 * MS)

/* Tracing a kernel costs about 0.75 µs of the GPU's time, so these hold the cost near 0.3 % and 0.1 %. */
#define SAMPLE_ABOVE_PER_S 4000
#define FULL_BELOW_PER_S 3000
#define TRACED_PER_S 1500

#define WINDOW_NS (1 * MS)
/* Together under a second, which would be taken for silence. */
#define LONGEST_PAUSE_NS (700 * MS)
#define MAX_JITTER_NS (175 * MS)
#define MIN_WEIGHT 3
#define MAX_WEIGHT 50
#define MAX_NCCL_WEIGHT 4 /* waits are few and long, so they need more samples */

/* A little over the graphs' period, within these, so that few windows are empty. */
#define SHORTEST_GRAPH_WINDOW_NS (4 * MS)
#define LONGEST_GRAPH_WINDOW_NS (2 * READ_EVERY_NS)
#define SHORTEST_GRAPH_PAUSE_NS (2 * MS) /* a launch that is under way must end within it */

atomic_bool is_exiting;
static uint64_t started_ns, read_ns, lease_end_ns;

static uint64_t clock_ns(void) {
    return probe_monotonic_ns() - started_ns;
}

static uint64_t clamped(uint64_t value, uint64_t min, uint64_t max) {
    return value < min ? min : value > max ? max : value;
}

void sleep_ns(uint64_t span_ns) {
    nanosleep(&(struct timespec){.tv_nsec = (long)span_ns}, NULL);
}

static bool may_go_on(void) {
    return !is_exiting && !cupti_taken();
}

static void read_records(bool forced) {
    if (cupti_look_for_takeover())
        return;
    read_buffers(forced);
    uint64_t now_ns = clock_ns();
    rhythm_advance(now_ns - read_ns);
    tally_end(read_ns = now_ns);
}

/* Lets time pass, reading as it goes. */
static void pass_until(uint64_t end_ns) {
    for (uint64_t now_ns; (now_ns = clock_ns()) < end_ns && may_go_on();) {
        uint64_t due_ns = read_ns + READ_EVERY_NS;
        if (now_ns >= due_ns)
            read_records(false);
        else
            sleep_ns((due_ns < end_ns ? due_ns : end_ns) - now_ns);
    }
}

/* Gives the time from which launches have this weight. */
static uint64_t resume_tracing(uint32_t weight) {
    static uint32_t current = 1;
    uint64_t first_ns = clock_ns();
    if (weight != current) {
        weigh_buffers(current = weight);
        read_records(false); /* closes the buffers of the old weight */
    }
    if (!cupti_is_tracing() && may_go_on()) {
        cupti_resume();
        first_ns = clock_ns();
    }
    return first_ns;
}

static void pause_until(uint64_t end_ns) {
    if (!may_go_on())
        return;
    tally_pause();
    cupti_pause();
    pass_until(end_ns);
}

/* Goes on tracing, into records that are thrown away, until a pause is safe. False if that time never came. */
static bool discard_until(uint64_t end_ns) {
    resume_tracing(0);
    for (uint64_t step_ns = MS; may_go_on(); step_ns = clamped(2 * step_ns, 0, READ_EVERY_NS)) {
        uint64_t now_ns = clock_ns();
        if (!pause_would_overwrite() && now_ns + SHORTEST_GRAPH_PAUSE_NS < end_ns)
            return true;
        if (now_ns + step_ns >= end_ns)
            break;
        sleep_ns(step_ns);
        read_records(false);
    }
    pass_until(end_ns);
    return false;
}

static uint64_t next_window_ns(void) {
    uint64_t fitted_ns = clamped(take_graph_period_ns(), 0, LONGEST_GRAPH_WINDOW_NS) * 5 / 4;
    return uses_graphs() ? clamped(fitted_ns, SHORTEST_GRAPH_WINDOW_NS, LONGEST_GRAPH_WINDOW_NS) : WINDOW_NS;
}

/* Counts launches for a window and then lets them go, so that each is seen with a chance of one in `weight`.
 * The next window is due by the clock and by chance alone, or it would fall in step with the job's rhythm. */
static void sample_once(void) {
    static unsigned short random_state[3] = {1, 2, 3};
    uint64_t window_ns = next_window_ns();
    uint64_t max = uses_nccl() ? MAX_NCCL_WEIGHT : uses_graphs() ? LONGEST_PAUSE_NS / window_ns : MAX_WEIGHT;
    /* For each launch of a graph that counts, about one more is traced and thrown away. */
    double counted_per_s = uses_graphs() ? TRACED_PER_S / 2 : TRACED_PER_S;
    uint64_t weight = clamped((uint64_t)(launches_per_s() / counted_per_s), MIN_WEIGHT, max);
    uint64_t opened_ns = resume_tracing((uint32_t)weight);
    pass_until(opened_ns + window_ns);
    if (!may_go_on())
        return;
    bool has_graphs = uses_graphs() || pause_would_overwrite() || has_new_graph_records();
    uint64_t closed_ns = clock_ns();
    uint64_t unseen_ns = clamped((closed_ns - opened_ns) * (weight - 1), 0, LONGEST_PAUSE_NS);
    uint64_t jitter_ns = clamped(unseen_ns / 2, 0, MAX_JITTER_NS);
    uint64_t due_ns = closed_ns + unseen_ns - jitter_ns + (uint64_t)(2.0 * (double)jitter_ns * erand48(random_state));
    if (!has_graphs || discard_until(due_ns))
        pause_until(due_ns);
}

/* Collectors renew the lease of an attached probe at every tick. */
static bool is_watched(void) {
    uint64_t lease_s = __atomic_exchange_n(&body->control.lease_s, 0, __ATOMIC_RELAXED), now_ns = clock_ns();
    if (now_ns + lease_s * 1000 * MS > lease_end_ns && lease_s)
        lease_end_ns = now_ns + lease_s * 1000 * MS;
    return now_ns < lease_end_ns || !cupti_can_pause();
}

/* Unloading CUPTI has crashed programs that use graphs, so it stays, and traces nothing. */
static void pause_for_good(void) {
    cupti_prepare_to_pause();
    discard_until(clock_ns() + LONGEST_PAUSE_NS);
    pause_until(clock_ns() + READ_EVERY_NS);
}

enum cuda_state trace(bool is_leased) {
    started_ns = probe_monotonic_ns() - read_ns; /* the probe's clock stands still while it is paused */
    while (may_go_on() && (!is_leased || is_watched())) {
        double threshold_per_s = body->state == CUDA_SAMPLED ? FULL_BELOW_PER_S : SAMPLE_ABOVE_PER_S;
        if (launches_per_s() > threshold_per_s && cupti_can_pause()) {
            cupti_prepare_to_pause();
            body->state = CUDA_SAMPLED;
            sample_once();
        } else {
            resume_tracing(1); /* each round, in case CUPTI refused the last time */
            body->state = CUDA_FULL;
            pass_until(clock_ns() + READ_EVERY_NS);
        }
    }
    bool is_unwatched = may_go_on();
    if (is_unwatched)
        pause_for_good();
    read_records(true);
    return cupti_taken() ? CUDA_TAKEN : is_unwatched ? CUDA_PAUSED : body->state;
}
