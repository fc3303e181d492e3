/* Times and counts a call. What every call passes through is inline here; the rest is in mpi_calls.c. */
#pragma once

#include "mpi_clock.h"
#include "mpi_comms.h"
#include "mpi_types.h"

#pragma GCC visibility push(hidden)

#define SIZE_CLASSES 64
#define LONG_RUN_OF_POLLS 32
#define UNTIMED_POLLS(failed) ((failed) < 256 ? 16u : 64u)
#define REPEAT_KEY(function, form) ((uint32_t)(function) * FORMS + (form) + 1)
#define QUICK_MESSAGE_BYTES 65536

/* Counters are per thread: shared ones lose counts, and atomic ones cost more than the rest of the probe. */
struct thread {
    struct current_call *current;
    uint64_t anchor_due;   /* when to set the clocks against each other again */
    uint64_t posted_bytes; /* by nonblocking calls since the last completion */
    uint64_t awaited_bytes;
    uint64_t failed_polls; /* back to back */
    uint64_t untimed_polls;
    uint64_t cpu_read_at, cpu_ns;
    struct path_table *paths; /* only in the thread of rank 0 that started MPI */
    uint64_t left_place_at;
    struct comm_cache comms;
    struct handle_table types;
    struct thread *next_free;
    struct current_call unseen; /* for a thread that the file has no room for */
    /* Places in the file's cells, plus one. A function's calls go by at most two methods: BY_SIZE or its own. */
    uint16_t cells[FUNCTIONS][2][SIZE_CLASSES];
};

struct caller {
    struct thread *thread;
    bool inside; /* a call of ours is under way, so this one is MPI's own, or another tool's */
    uint8_t form;
    /* After a poll that found nothing, the same poll again takes a short way: see REPEAT in mpi_wrappers.c. */
    uint32_t repeatable; /* its REPEAT_KEY, or 0 */
    void *repeated_function;
    struct cell *repeated_cell;
};

struct call {
    enum function function;
    enum method method;
    int32_t peer;        /* whom it may wait for */
    int32_t destination; /* who gets the bytes */
    struct group *group;
    uint64_t bytes;
    uint64_t size_bytes; /* what decides how long it should take, where that is not `bytes` */
    uint64_t start, sequence;
    bool untimed;
    bool bytes_unknown;
};

extern __thread struct caller caller __attribute__((tls_model("initial-exec")));
extern struct mpi_file *file;
extern bool recording; /* from MPI_Init to MPI_Finalize, if there is a file */
extern bool threaded;  /* MPI_THREAD_MULTIPLE */
extern uint64_t poll_gap_ticks, cpu_reading_ticks;

bool begin_calls(void);
COLD struct thread *adopt_thread(void);
COLD void anchor_clock(struct thread *thread);
COLD struct cell *add_cell(struct thread *thread, enum function function, enum method method, unsigned size_class);
void count_in_shared_cell(struct cell *cell, uint64_t ticks, uint64_t bytes);
void count_path(struct thread *thread, uintptr_t stack, uint32_t kind, uint64_t start);
void leave_group(struct group *group, uint64_t sequence, uint64_t ticks);
uint64_t resume_after_gap(struct thread *thread, uint64_t now);
void read_cpu_time(struct thread *thread, uint64_t now);

/* Reading the clock costs more than a failed poll, and in a long run of them all the time is waiting anyway.
 * With no large message under way, no poll takes long, so a long silence can only have been a gap. */
ALWAYS_INLINE bool may_go_untimed(const struct thread *thread) {
    return thread->failed_polls >= LONG_RUN_OF_POLLS && thread->untimed_polls < UNTIMED_POLLS(thread->failed_polls) &&
           (thread->posted_bytes | thread->awaited_bytes) < QUICK_MESSAGE_BYTES;
}

/* The time from which a poll counts: the gap between back-to-back polls is waiting too. */
ALWAYS_INLINE uint64_t resume_polling(struct thread *thread, uint64_t now) {
    uint64_t counted_to = thread->current->counted_to;
    bool soon = now - counted_to < poll_gap_ticks * (1 + thread->untimed_polls);
    thread->untimed_polls = 0;
    return soon ? counted_to : resume_after_gap(thread, now);
}

/* The collective's sequence number, or 0 if it has none. */
ALWAYS_INLINE uint64_t enter_group(struct group *group) {
    if (threaded && !group->mixed && __atomic_exchange_n(&group->busy, 1, __ATOMIC_ACQUIRE))
        group->mixed = 1;
    return group->mixed ? 0 : ++group->entered;
}

ALWAYS_INLINE void begin_call(struct thread *thread, struct call *call) {
    struct current_call *current = thread->current;
    if (call->untimed)
        return;
    if (call->method == MATCHED && !(call->group && (call->sequence = enter_group(call->group))))
        call->method = BY_SIZE;
    call->start = now_ticks();
    if (UNLIKELY(call->start > thread->anchor_due))
        anchor_clock(thread);
    if (call->method == POLLED && thread->failed_polls)
        call->start = resume_polling(thread, call->start);
    if (call->method != POLLED || !thread->failed_polls) {
        thread->failed_polls = thread->untimed_polls = 0;
        current->since = current->counted_to = call->start;
        current->method = (int32_t)call->method;
        current->peer = call->peer;
        current->group = call->method == MATCHED ? (int32_t)(call->group - file->groups) : NONE;
        current->sequence = call->sequence;
    }
    __atomic_store_n(&current->function, (int32_t)call->function, __ATOMIC_RELEASE);
}

ALWAYS_INLINE void count_call(struct thread *thread, const struct call *call, uint64_t ticks) {
    uint64_t size_bytes = call->size_bytes > call->bytes ? call->size_bytes : call->bytes;
    unsigned size_class = size_bytes ? (64u - (unsigned)__builtin_clzll(size_bytes)) % SIZE_CLASSES : 0;
    unsigned place = thread->cells[call->function][call->method == BY_SIZE][size_class];
    struct cell *cell =
        UNLIKELY(!place) ? add_cell(thread, call->function, call->method, size_class) : &file->cells[place - 1];
    if (UNLIKELY(call->bytes_unknown))
        cell->bytes_unknown = 1;
    if (UNLIKELY(cell->size_class == MIXED_SIZES)) {
        count_in_shared_cell(cell, ticks, call->bytes);
        return;
    }
    if (call->method == BY_SIZE && ticks < cell->shortest)
        cell->shortest = ticks;
    cell->ticks += ticks;
    cell->bytes += call->bytes;
    cell->calls++;
}

ALWAYS_INLINE void count_sent(int32_t destination, uint64_t bytes) {
    if (destination < 0)
        return;
    if (threaded && file->facts.threads_used > 1)
        __atomic_fetch_add(&file->sent_bytes[destination], bytes, __ATOMIC_RELAXED);
    else
        file->sent_bytes[destination] += bytes;
}

/* A poll that found something has been given the method BY_SIZE by now. */
ALWAYS_INLINE void end_call(struct thread *thread, struct call *call) {
    struct current_call *current = thread->current;
    if (call->untimed && call->method == POLLED) {
        count_call(thread, call, 0);
        thread->failed_polls++, thread->untimed_polls++;
        return;
    }
    uint64_t end = now_ticks();
    if (call->untimed)
        call->start = resume_polling(thread, end);
    uint64_t ticks = end > call->start ? end - call->start : 0; /* cores may disagree by a few ticks */
    if (call->method == MATCHED)
        leave_group(call->group, call->sequence, ticks);
    count_call(thread, call, ticks);
    current->counted_to = end;
    if (call->method != POLLED) {
        thread->failed_polls = 0;
        __atomic_store_n(&current->function, NONE, __ATOMIC_RELEASE);
    } else if (++thread->failed_polls >= LONG_RUN_OF_POLLS && end - thread->cpu_read_at > cpu_reading_ticks) {
        read_cpu_time(thread, end);
    }
}

/* It must be inlined into the function that the program has called. Calls that never wait add nothing to the
 * order of the others, and polls come as often as the timing has it. */
ALWAYS_INLINE void note_place(struct thread *thread, const struct call *call, enum method method) {
    if (method == LOCAL || method == POLLED || !thread->paths)
        return;
    uint32_t size_class = method == MATCHED ? (uint32_t)__builtin_clzll(call->bytes | 1) : 0;
    count_path(thread, (uintptr_t)__builtin_dwarf_cfa(), size_class * FUNCTIONS + call->function, call->start);
}

ALWAYS_INLINE void allow_repeat(struct thread *thread, enum function function, enum form form, void *next) {
    struct cell *cell = &file->cells[thread->cells[function][0][0] - 1];
    if (next && may_go_untimed(thread) && cell->size_class != MIXED_SIZES) {
        caller.repeatable = REPEAT_KEY(function, form);
        caller.repeated_function = next;
        caller.repeated_cell = cell;
    }
}

#pragma GCC visibility pop
