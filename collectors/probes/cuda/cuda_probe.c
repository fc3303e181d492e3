/* The probe's life: the three ways in, its thread, and its end.
 *
 * - It is preloaded, and its hooks count the job's launches. This is the default, and loads no CUPTI.
 * - With `--trace-kernels`, the driver also calls InitializeInjection, and CUPTI traces from the start.
 * - `nvtop-py attach` has the driver's own thread load it, and its constructor runs.
 *
 * In the first and the last, CUPTI traces once a collector asks for it, and for as long as one watches. */
#define _GNU_SOURCE
#include "cuda_probe.h"

#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cuda_buffers.h"
#include "cuda_counts.h"
#include "cuda_graphs.h"
#include "cuda_hooks.h"
#include "cuda_launches.h"
#include "cuda_rounds.h"
#include "cuda_tally.h"
#include "cuda_timing.h"
#include "../shared/probe_file.h"
#include "../shared/probe_thread.h"

#define ROUND_NS (100 * MS)
/* Short, because a tool that takes over loses whatever CUPTI still writes into an open buffer of ours. */
#define TRACING_ROUND_NS (20 * MS)
#define EXIT_TIMEOUT_MS 1000
#define EXIT_WHILE_STARTING_TIMEOUT_MS 10000

static atomic_flag is_loaded = ATOMIC_FLAG_INIT;
static atomic_int is_exiting;
static atomic_bool has_thread;
static uint64_t lease_end_ns;
static _Atomic enum cuda_hooks hooks; /* as they are while CUPTI does not trace */

static void nap(uint64_t span_ns) {
    syscall(SYS_futex, &is_exiting, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){.tv_nsec = (long)span_ns});
}

/* The thread does the last round, since exit may have been called with a lock of ours or of CUPTI's held.
 * It must have left the driver before the driver's own exit handler runs. */
static void end(void) {
    if (!probe_file_is_mine() || atomic_exchange(&is_exiting, true))
        return;
    syscall(SYS_futex, &is_exiting, FUTEX_WAKE_PRIVATE, 1);
    int timeout_ms = body->state == CUDA_STARTING ? EXIT_WHILE_STARTING_TIMEOUT_MS : EXIT_TIMEOUT_MS;
    for (int waited_ms = 0; waited_ms < timeout_ms && has_thread; waited_ms++)
        usleep(1000);
    probe_file_end();
}

/* The last exit handler to be registered runs first, and ours must run before those that CUPTI adds. */
static enum cuda_state start_tracing(const char *extra_cupti) {
    if (!cupti_load(extra_cupti))
        return CUDA_NO_CUPTI;
    atexit(end);
    body->cupti_error = (uint32_t)cupti_claim(lend_buffer, take_buffer_back);
    if (!body->cupti_error)
        body->cupti_error = (uint32_t)cupti_resume();
    atexit(end);
    return cupti_taken() ? CUDA_TAKEN : body->cupti_error ? CUDA_REFUSED : CUDA_TRACING;
}

/* Collectors renew the lease at every tick. */
static bool is_watched(void) {
    uint64_t lease_s = __atomic_exchange_n(&body->control.lease_s, 0, __ATOMIC_RELAXED), now_ns = probe_monotonic_ns();
    if (lease_s && now_ns + lease_s * 1000 * MS > lease_end_ns)
        lease_end_ns = now_ns + lease_s * 1000 * MS;
    return now_ns < lease_end_ns || !body->control.is_on_request || !cupti_can_pause();
}

/* Gives the state in which it ended. Unloading CUPTI has crashed programs that use graphs, so it only pauses. */
static enum cuda_state trace(void) {
    clock_resume();
    for (bool is_last = false; !is_last && !has_lost_times();) {
        nap(TRACING_ROUND_NS);
        if (cupti_look_for_takeover())
            break;
        is_last = is_exiting || !is_watched();
        read_buffers(is_exiting);
        tally_end();
    }
    enum cuda_state state = is_exiting ? CUDA_TRACING : has_lost_times() ? CUDA_NO_TIMES : CUDA_PAUSED;
    if (!is_exiting)
        cupti_pause();
    if (!is_exiting && !cupti_taken())
        discard_buffers(); /* a graph that runs untraced overwrites the times of its last traced launch */
    tally_stop();
    return cupti_taken() ? CUDA_TAKEN : state;
}

/* After CUPTI, the hooks take the counting back. */
static void set_state(enum cuda_state state) {
    is_counting = hooks == CUDA_COUNTING && state != CUDA_TRACING;
    body->hooks = hooks == CUDA_COUNTING && !is_counting ? CUDA_RESTING : hooks;
    body->state = state;
}

static void count(bool is_last) {
    if (body->hooks != CUDA_COUNTING)
        return;
    count_replays();
    publish_round(is_last);
}

static void start_tracing_if_asked(void) {
    struct cuda_control *control = &body->control;
    if (!control->is_on_request || !__atomic_load_n(&control->start, __ATOMIC_ACQUIRE))
        return;
    body->state = CUDA_STARTING;
    __atomic_store_n(&control->start, 0, __ATOMIC_RELEASE);
    control->cupti[CUDA_PATH_BYTES - 1] = 0;
    enum cuda_state state = is_exiting ? CUDA_PAUSED : start_tracing(control->cupti);
    if (state == CUDA_TRACING) {
        is_counting = false;
        count(true);
    }
    set_state(state);
}

static void run(void) {
    clock_resume();
    for (bool is_last = false; !is_last;) {
        if (body->state == CUDA_TRACING)
            set_state(trace());
        nap(ROUND_NS);
        count(is_last = is_exiting);
        start_tracing_if_asked();
    }
    has_thread = false;
}

static bool create_file(void) {
    body = probe_file_create("cuda", CUDA_BODY_VERSION, sizeof *body);
    return body && atexit(end) == 0;
}

/* A forked child cannot use CUDA, and another thread may have held one of our locks. */
static void leave_child_alone(void) {
    is_hooked = is_counting = false;
}

static void start(bool is_traced) {
    if (atomic_flag_test_and_set(&is_loaded) || !create_file())
        return;
    body->control.is_on_request = !is_traced;
    is_hooked = hooks == CUDA_COUNTING && probe_on_fork(leave_child_alone);
    set_state(is_traced ? start_tracing(getenv("NVTOP_PY_CUPTI")) : CUDA_PAUSED);
    has_thread = true;
    if (!probe_start_thread(run)) {
        cupti_pause();
        has_thread = is_hooked = false;
        hooks = CUDA_NOT_HOOKED;
        set_state(CUDA_REFUSED);
    }
    probe_file_publish();
}

static void note_hooks(void) {
    are_launches_blocking = !strcmp(getenv("CUDA_LAUNCH_BLOCKING") ?: "", "1");
    hooks = load_kernel_functions() && load_graph_functions() ? CUDA_COUNTING : CUDA_OLD_DRIVER;
}

void start_counting(void) {
    if (!body && driver_load()) {
        note_hooks();
        start(false);
    }
}

/* Reports success whatever happens: the job must not fail for our sake. The driver calls it inside cuInit. */
PROBE_EXPORT int InitializeInjection(void);
int InitializeInjection(void) {
    if (has_hooked_any && driver_load())
        note_hooks();
    start(true);
    return 1;
}

/* Touches neither the driver nor CUPTI until a collector asks. */
static void run_attached(void) {
    if (!create_file())
        return;
    has_thread = true;
    body->control.is_on_request = 1;
    probe_file_publish();
    run();
}

/* As DRIVER_THREAD in collectors/attach/inject.py. The borrowed thread only starts ours, and goes back. */
__attribute__((constructor)) static void start_if_attached(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    bool is_drivers = !strncmp(name, "cuda", 4) && strspn(name + 4, "0123456789abcdef") == 11;
    if (is_drivers && !atomic_flag_test_and_set(&is_loaded))
        probe_start_thread(run_attached);
}
