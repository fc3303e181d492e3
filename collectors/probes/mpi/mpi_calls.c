#define _GNU_SOURCE
#include "mpi_calls.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define POLL_GAP_NS 2000
#define CPU_READING_NS 100000
#define ANCHOR_NS 1000000000
#define OWN_CELLS (MAX_CELLS - 2 * FUNCTIONS) /* the rest are shared by threads and sizes */

_Static_assert(OWN_CELLS >= 2048, "raise MAX_CELLS");

__thread struct caller caller __attribute__((tls_model("initial-exec")));
struct mpi_file *file;
bool recording, threaded;
uint64_t poll_gap_ticks, cpu_reading_ticks;

static uint64_t sampled_from_ticks;
static pthread_mutex_t growing = PTHREAD_MUTEX_INITIALIZER; /* never held across an MPI call */
static pthread_key_t thread_end;
static struct thread *free_threads;
static uint16_t shared_cells[FUNCTIONS][2];

static uint64_t ticks_in(uint64_t ns) {
    return (uint64_t)((double)ns / file->facts.ns_per_tick);
}

/* The next new thread carries on with its counters, so that short-lived threads do not fill the file. */
static void retire_thread(void *ended) {
    struct thread *thread = ended;
    caller.thread = NULL;
    caller.repeatable = 0;
    if (!probe_file_is_mine())
        return;
    thread->current->function = NONE;
    thread->failed_polls = 0;
    thread->paths = NULL;
    pthread_mutex_lock(&growing);
    thread->next_free = free_threads;
    free_threads = thread;
    pthread_mutex_unlock(&growing);
}

bool begin_calls(void) {
    poll_gap_ticks = ticks_in(POLL_GAP_NS);
    cpu_reading_ticks = ticks_in(CPU_READING_NS);
    sampled_from_ticks = ticks_in(SAMPLED_FROM_US * 1000);
    for (int i = 0; i < MAX_THREADS; i++)
        file->threads[i].function = NONE;
    return pthread_key_create(&thread_end, retire_thread) == 0;
}

struct thread *adopt_thread(void) {
    pthread_mutex_lock(&growing);
    struct thread *thread = free_threads;
    if (thread)
        free_threads = thread->next_free;
    else if ((thread = calloc(1, sizeof *thread)))
        thread->current =
            file->facts.threads_used < MAX_THREADS ? &file->threads[file->facts.threads_used++] : &thread->unseen;
    pthread_mutex_unlock(&growing);
    pthread_setspecific(thread_end, thread);
    return caller.thread = thread;
}

/* A collector tells the age of the call in progress by its own clock, which NTP steers away from ours. */
void anchor_clock(struct thread *thread) {
    struct moment now = moment_now();
    file->facts.zero_ns = (int64_t)now.ns - (int64_t)((double)now.ticks * file->facts.ns_per_tick);
    thread->anchor_due = now.ticks + ticks_in(ANCHOR_NS);
}

struct cell *add_cell(struct thread *thread, enum function function, enum method method, unsigned size_class) {
    pthread_mutex_lock(&growing);
    bool own = file->facts.cells_used < OWN_CELLS;
    uint16_t *mine = &thread->cells[function][method == BY_SIZE][size_class];
    uint16_t *place = own ? mine : &shared_cells[function][method == BY_SIZE];
    if (!*place) {
        file->cells[file->facts.cells_used] = (struct cell){
            .function = (uint16_t)function,
            .size_class = (uint8_t)(own ? size_class : MIXED_SIZES),
            .method = (uint8_t)method,
            .shortest = UINT64_MAX,
        };
        *place = (uint16_t)__atomic_add_fetch(&file->facts.cells_used, 1, __ATOMIC_RELEASE);
    }
    *mine = *place;
    pthread_mutex_unlock(&growing);
    return &file->cells[*mine - 1];
}

void count_in_shared_cell(struct cell *cell, uint64_t ticks, uint64_t bytes) {
    if (ticks < cell->shortest)
        cell->shortest = ticks;
    __atomic_fetch_add(&cell->ticks, ticks, __ATOMIC_RELAXED);
    __atomic_fetch_add(&cell->bytes, bytes, __ATOMIC_RELAXED);
    __atomic_fetch_add(&cell->calls, 1, __ATOMIC_RELAXED);
}

void leave_group(struct group *group, uint64_t sequence, uint64_t ticks) {
    if (is_sampled(group->id, sequence, ticks, sampled_from_ticks)) {
        uint64_t us = (uint64_t)((double)ticks * file->facts.ns_per_tick / 1000);
        pthread_mutex_lock(&growing);
        file->instances[file->facts.instances_written % RING_INSTANCES] =
            (struct instance){(uint64_t)(group - file->groups), sequence, sample_weight_us(us)};
        __atomic_fetch_add(&file->facts.instances_written, 1, __ATOMIC_RELEASE);
        pthread_mutex_unlock(&growing);
    }
    group->ticks += ticks;
    __atomic_store_n(&group->completed, sequence, __ATOMIC_RELEASE);
    __atomic_store_n(&group->busy, 0, __ATOMIC_RELEASE);
}

void read_cpu_time(struct thread *thread, uint64_t now) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    thread->cpu_ns = (uint64_t)used.tv_sec * 1000000000 + (uint64_t)used.tv_nsec;
    thread->cpu_read_at = now;
}

/* A long gap after a failed poll is work, unless a spinning thread merely lost its core: then it has used
 * next to no CPU time since its last reading. Gives the time from which the new poll counts. */
uint64_t resume_after_gap(struct thread *thread, uint64_t now) {
    uint64_t last_poll = thread->current->counted_to, cpu_before_ns = thread->cpu_ns;
    if (thread->failed_polls >= LONG_RUN_OF_POLLS && now - last_poll > 4 * cpu_reading_ticks) {
        read_cpu_time(thread, now);
        if (thread->cpu_ns - cpu_before_ns < 3 * CPU_READING_NS)
            return last_poll;
    } else if (thread->failed_polls >= 256) {
        thread->failed_polls /= 2; /* an interrupt must not make a long wait young again, but steady work must */
        return last_poll;
    }
    thread->failed_polls = 0;
    return now;
}
