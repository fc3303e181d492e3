/* The two ways into the probe. The driver loads it through CUDA_INJECTION64_PATH and calls InitializeInjection;
 * or `nvtop-py attach` has the driver's own thread load it, and its constructor runs. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "cuda_buffers.h"
#include "cuda_counts.h"
#include "cuda_trace.h"
#include "../shared/probe_file.h"

#define THREAD_NAME "nvtop-py"
#define EXIT_TIMEOUT_MS 1000
#define EXIT_WHILE_STARTING_TIMEOUT_MS 10000
#define PAUSED_POLL_NS (200 * MS)

static atomic_flag is_loaded = ATOMIC_FLAG_INIT;
static atomic_bool is_using_cupti;

/* The thread does the last flush: exit may have been called with a lock of CUPTI's held. */
static void end(void) {
    if (!probe_file_is_mine() || atomic_exchange(&is_exiting, true))
        return;
    int timeout_ms = body->state == CUDA_STARTING ? EXIT_WHILE_STARTING_TIMEOUT_MS : EXIT_TIMEOUT_MS;
    for (int waited_ms = 0; waited_ms < timeout_ms && is_using_cupti; waited_ms++)
        sleep_ns(MS);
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
    return cupti_taken() ? CUDA_TAKEN : body->cupti_error ? CUDA_REFUSED : CUDA_FULL;
}

static bool create_file(void) {
    body = probe_file_create("cuda", CUDA_BODY_VERSION, sizeof *body);
    return body && atexit(end) == 0;
}

/* The job's signals must not be delivered to our thread. */
static bool start_thread(void *(*run)(void *)) {
    sigset_t all, callers;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    bool started = pthread_create(&thread, NULL, run, NULL) == 0 && pthread_detach(thread) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return started;
}

static void *trace_to_the_end(void *unused) {
    prctl(PR_SET_NAME, THREAD_NAME);
    body->state = trace(false);
    is_using_cupti = false;
    return unused;
}

/* Reports success whatever happens: the job must not fail for our sake. */
PROBE_EXPORT int InitializeInjection(void);
int InitializeInjection(void) {
    if (atomic_flag_test_and_set(&is_loaded) || !create_file())
        return 1;
    body->state = start_tracing(getenv("NVTOP_PY_CUPTI"));
    is_using_cupti = body->state == CUDA_FULL;
    if (is_using_cupti && !start_thread(trace_to_the_end)) {
        cupti_pause();
        body->state = CUDA_REFUSED;
        is_using_cupti = false;
    }
    probe_file_publish();
    return 1;
}

/* Touches neither the driver nor CUPTI until a collector asks. */
static void *trace_on_request(void *unused) {
    prctl(PR_SET_NAME, THREAD_NAME);
    if (!create_file())
        return unused;
    struct cuda_control *control = &body->control;
    control->is_attached = 1;
    body->state = CUDA_PAUSED;
    probe_file_publish();
    for (; !is_exiting; sleep_ns(PAUSED_POLL_NS)) {
        if (!__atomic_load_n(&control->start, __ATOMIC_ACQUIRE))
            continue;
        body->state = CUDA_STARTING;
        __atomic_store_n(&control->start, 0, __ATOMIC_RELEASE);
        control->cupti[CUDA_PATH_BYTES - 1] = 0;
        is_using_cupti = true;
        if (!is_exiting && (body->state = start_tracing(control->cupti)) == CUDA_FULL)
            body->state = trace(true);
        is_using_cupti = false;
    }
    return unused;
}

/* As DRIVER_THREAD in collectors/attach/inject.py. The borrowed thread only starts ours, and goes back. */
__attribute__((constructor)) static void start_if_attached(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    bool is_drivers = !strncmp(name, "cuda", 4) && strspn(name + 4, "0123456789abcdef") == 11;
    if (is_drivers && !atomic_flag_test_and_set(&is_loaded))
        start_thread(trace_on_request);
}
