/* The driver loads this library through CUDA_INJECTION64_PATH. One thread reads CUPTI's kernel records, and
 * pauses the tracing for most of the time when launches are frequent. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

#include "cuda_buffers.h"
#include "cuda_counts.h"
#include "cuda_overwrites.h"
#include "cuda_rhythm.h"
#include "cuda_tally.h"
#include "../shared/probe_file.h"

#define MS 1000000ull
/* Short, because a tool that takes over loses whatever CUPTI still writes into an open buffer of ours. */
#define READ_EVERY_NS (20 * MS)

/* Tracing a kernel costs about 0.75 µs of the GPU's time, so these hold the cost near 0.3 % and 0.1 %. */
#define SAMPLE_ABOVE_PER_S 4000
#define FULL_BELOW_PER_S 3000
#define TRACED_PER_S 1500

#define WINDOW_NS (1 * MS)
#define LONGEST_PAUSE_NS (500 * MS) /* a longer one would be taken for silence */
#define LEAST_WEIGHT 3
#define MOST_WEIGHT 50
#define MOST_NCCL_WEIGHT 4 /* waits are few and long, so they need more samples */

/* Twice the graphs' period, within these, so that few windows are empty. */
#define SHORTEST_GRAPH_WINDOW_NS (4 * MS)
#define LONGEST_GRAPH_WINDOW_NS (2 * READ_EVERY_NS)
#define SHORTEST_GRAPH_PAUSE_NS (2 * MS) /* a launch that is under way must end within it */

static uint64_t started_ns, read_ns;
static bool is_paused;
static atomic_bool is_ending, has_ended;

static uint64_t clock_ns(void) {
    return probe_monotonic_ns() - started_ns;
}

static uint64_t clamped(uint64_t value, uint64_t least, uint64_t most) {
    return value < least ? least : value > most ? most : value;
}

static void sleep_ns(uint64_t span_ns) {
    nanosleep(&(struct timespec){.tv_nsec = (long)span_ns}, NULL);
}

static bool may_go_on(void) {
    return !is_ending && !cupti_taken();
}

static void read_records(bool forced) {
    if (cupti_taken())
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
    if (is_paused && may_go_on()) {
        is_paused = cupti.enable(KERNEL_KIND) != 0;
        first_ns = clock_ns();
    }
    return first_ns;
}

static void pause_until(uint64_t end_ns) {
    if (!may_go_on())
        return;
    tally_pause();
    cupti.disable(KERNEL_KIND);
    is_paused = true;
    if (cupti_taken()) /* in this very moment: what we switched off was already theirs */
        cupti.enable(KERNEL_KIND);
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
    uint64_t twice_ns = 2 * clamped(take_graph_period_ns(), 0, LONGEST_GRAPH_WINDOW_NS);
    return uses_graphs() ? clamped(twice_ns, SHORTEST_GRAPH_WINDOW_NS, LONGEST_GRAPH_WINDOW_NS) : WINDOW_NS;
}

/* Counts launches for a window and then lets them go, so that each is seen with a chance of one in `weight`.
 * The next window is due by the clock and by chance alone, or it would fall in step with the job's rhythm. */
static void sample_once(void) {
    static unsigned short random_state[3] = {1, 2, 3};
    uint64_t window_ns = next_window_ns();
    uint64_t most = uses_nccl() ? MOST_NCCL_WEIGHT : uses_graphs() ? LONGEST_PAUSE_NS / window_ns : MOST_WEIGHT;
    uint64_t weight = clamped((uint64_t)(launches_per_s() / TRACED_PER_S), LEAST_WEIGHT, most);
    uint64_t opened_ns = resume_tracing((uint32_t)weight);
    pass_until(opened_ns + window_ns);
    if (!may_go_on())
        return;
    bool has_graphs = uses_graphs() || pause_would_overwrite() || has_new_graph_records();
    uint64_t closed_ns = clock_ns();
    uint64_t unseen_ns = clamped((closed_ns - opened_ns) * (weight - 1), 0, LONGEST_PAUSE_NS);
    uint64_t due_ns = closed_ns + (uint64_t)((double)unseen_ns * (0.5 + erand48(random_state)));
    if (!has_graphs || discard_until(due_ns))
        pause_until(due_ns);
}

static void *trace(void *unused) {
    prctl(PR_SET_NAME, "nvtop-py");
    while (may_go_on()) {
        if (launches_per_s() > SAMPLE_ABOVE_PER_S && cupti_can_pause()) {
            cupti_prepare_to_pause();
            body->state = CUDA_SAMPLED;
            while (may_go_on() && launches_per_s() > FULL_BELOW_PER_S)
                sample_once();
        }
        resume_tracing(1); /* each round, in case CUPTI refused the last time */
        body->state = CUDA_FULL;
        pass_until(clock_ns() + READ_EVERY_NS);
    }
    read_records(true);
    if (cupti_taken())
        body->state = CUDA_TAKEN;
    has_ended = true;
    return unused;
}

/* The thread does the last flush: exit may have been called with a lock of CUPTI's held. */
static void end(void) {
    if (!probe_file_is_mine())
        return;
    is_ending = true;
    for (int waited_ms = 0; waited_ms < 1000 && !has_ended; waited_ms++)
        sleep_ns(MS);
    probe_file_end();
}

static enum cuda_state start_tracing(void) {
    if (!cupti_load())
        return CUDA_NO_CUPTI;
    body->cupti_error = (uint32_t)cupti_claim(lend_buffer, take_buffer_back);
    if (cupti_taken())
        return CUDA_TAKEN;
    if (body->cupti_error || (body->cupti_error = (uint32_t)cupti.enable(KERNEL_KIND)))
        return CUDA_REFUSED;
    return CUDA_FULL;
}

/* The job's signals must not be delivered to our thread. */
static bool start_thread(void) {
    sigset_t all, callers;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    bool started = pthread_create(&thread, NULL, trace, NULL) == 0 && pthread_detach(thread) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return started;
}

/* Reports success whatever happens: the job must not fail for our sake. */
PROBE_EXPORT int InitializeInjection(void);
int InitializeInjection(void) {
    static atomic_flag is_started = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&is_started))
        return 1;
    if (!(body = probe_file_create("cuda", CUDA_BODY_VERSION, sizeof *body)))
        return 1;
    started_ns = probe_monotonic_ns();
    body->state = start_tracing();
    if (body->state != CUDA_FULL) {
        has_ended = true;
    } else if (!start_thread()) {
        cupti.disable(KERNEL_KIND);
        body->state = CUDA_REFUSED;
        has_ended = true;
    }
    probe_file_publish();
    atexit(end);
    return 1;
}
