/* Turns each row of mpi_functions.h into its exports. Fortran bindings call PMPI_ names, so both are wrapped. */
#include "mpi_requests.h"

/* What a row says beyond `struct call`. It is all known at compile time, so only what applies is compiled. */
struct aftermath {
    word posted, persistent, started; /* where the program has the requests */
    int starts;
    const int *found; /* the flag of a poll */
    bool defers, completes;
};

ALWAYS_INLINE uint64_t bytes_of(int64_t count, word argument) {
    word datatype = argument & mpi.handle_mask;
    int64_t each;
    if (count <= 0 || !datatype || datatype == mpi.null_datatype || mpi.Type_size_x(datatype, &each) != 0)
        return 0;
    return each > 0 ? (uint64_t)count * (uint64_t)each : 0;
}

ALWAYS_INLINE int64_t count_at(word counts, int index, bool large) {
    return !counts ? 0 : large ? ((const int64_t *)counts)[index] : ((const int *)counts)[index];
}

static uint64_t bytes_of_all(word counts, int entries, word datatype, bool large) {
    int64_t total = 0;
    for (int i = 0; i < entries; i++)
        total += count_at(counts, i, large);
    return bytes_of(total, datatype);
}

static uint64_t bytes_of_each(word counts, int entries, word datatypes, bool large) {
    uint64_t total = 0;
    for (int i = 0; datatypes && i < entries; i++)
        total += count_at(counts, i, large) > 0 ? bytes_of(count_at(counts, i, large), handle_at(datatypes, i)) : 0;
    return total;
}

/* The words of the table. A call's bytes are those of its send buffer, or of its receive buffer if it only
 * receives. Arguments that MPI ignores (in place, or on an intercommunicator's root side) may be garbage. */
#define INT(i) ((int)a[i])
#define COUNT(i) (large ? (int64_t)a[i] : INT(i))
#define BYTES(i) bytes_of(COUNT(i), a[i + 1])
#define IN_PLACE(i) (a[i] == mpi.in_place)

#define MOVES(count) call.bytes = BYTES(count);
#define FROM(source, on) if (!call.untimed) call.peer = world_rank(find_comm(&thread->comms, a[on]), INT(source));
#define RECEIVES(count, source, on) FROM(source, on) call.bytes = INT(source) == mpi.proc_null ? 0 : BYTES(count);
#define SENDS(count, to, on) RECEIVES(count, to, on) call.destination = call.peer;
#define EXPECTS(count, source, on) \
    if (INT(source) != mpi.proc_null) { \
        FROM(source, on) call.size_bytes = call.bytes ? 0 : BYTES(count); \
    }

#define POSTS(request) after.posted = a[request]; after.defers = true;
#define DEFERS after.defers = true;
#define PERSISTS(request) after.persistent = a[request];
#define STARTS(count, requests) after.starts = count; after.started = a[requests]; after.defers = true;
#define FREES(request) if (a[request]) drop_persistent(handle_at(a[request], 0));
#define COMPLETES after.completes = true;
#define AWAITS(count, requests) COMPLETES if (!call.untimed) call.peer = peer_of_requests(count, a[requests]);
#define ABORTS(code) file->facts.abort_code = INT(code); file->facts.aborted_ns = (int64_t)probe_monotonic_ns();
#define FLAG(i) after.found = (const int *)a[i];

/* What follows ON runs only for a real communicator, and what follows ROOTED only where data moves. */
#define ON(i) \
    const struct comm *comm = find_comm(&thread->comms, a[i]); \
    if (!comm) break; \
    call.group = comm->group;
#define ROOTED(root) if (comm->inter && INT(root) < 0) break;
#define BROADCASTS(count, root) if (!comm->inter || INT(root) != mpi.proc_null) MOVES(count)
#define REDUCES(count, root) ROOTED(root) MOVES(count)
#define REDUCES_TO_EACH call.bytes = bytes_of_all(a[2], comm->size, a[3], large);
#define REDUCES_BLOCKS call.bytes = BYTES(2) * (uint64_t)comm->size;
#define GATHERS call.bytes = IN_PLACE(0) ? BYTES(4) : BYTES(1);
#define GATHERS_V call.bytes = IN_PLACE(0) ? bytes_of(count_at(a[4], comm->rank, large), a[6]) : BYTES(1);
#define SCATTERS call.bytes = IN_PLACE(3) ? BYTES(1) : BYTES(4);
#define SCATTERS_V call.bytes = IN_PLACE(4) ? bytes_of(count_at(a[1], comm->rank, large), a[3]) : BYTES(5);
#define EXCHANGES(others) call.bytes = comm->others ? (IN_PLACE(0) ? BYTES(4) : BYTES(1)) * (uint64_t)comm->others : 0;
#define EXCHANGES_V(others) \
    call.bytes = bytes_of_all(IN_PLACE(0) ? a[5] : a[1], comm->others, IN_PLACE(0) ? a[7] : a[3], large);
#define EXCHANGES_W(others) \
    call.bytes = bytes_of_each(IN_PLACE(0) ? a[5] : a[1], comm->others, IN_PLACE(0) ? a[7] : a[3], large);

ALWAYS_INLINE void finish(struct thread *thread, struct call *call, const struct aftermath *after, int error) {
    if (call->method == POLLED && (error || !after->found || *after->found))
        call->method = BY_SIZE;
    if (UNLIKELY(error)) {
        call->bytes = 0;
    } else if (after->persistent) {
        keep_persistent(handle_at(after->persistent, 0), call);
        call->bytes = 0;
    } else {
        if (after->started)
            call->bytes = start_persistent(after->starts, after->started);
        if (after->posted)
            note_request(handle_at(after->posted, 0), call->peer);
        if (after->defers)
            thread->posted_bytes += call->bytes;
        count_sent(call->destination, call->bytes);
    }
    /* A completion is as large as what was last posted before it. */
    if (after->completes && call->method != POLLED) {
        if (thread->posted_bytes)
            thread->awaited_bytes = thread->posted_bytes;
        thread->posted_bytes = 0;
        call->size_bytes = thread->awaited_bytes;
    }
    end_call(thread, call);
    caller.inside = false;
}

static __attribute__((noinline)) int finish_repeated(enum function function, bool completes, int error) {
    struct call call = {.function = function, .method = POLLED, .peer = NONE, .destination = NONE, .untimed = true};
    finish(caller.thread, &call, &(struct aftermath){.completes = completes}, error);
    return error;
}

#define LIST_1(x) x(0)
#define LIST_2(x) LIST_1(x), x(1)
#define LIST_3(x) LIST_2(x), x(2)
#define LIST_4(x) LIST_3(x), x(3)
#define LIST_5(x) LIST_4(x), x(4)
#define LIST_6(x) LIST_5(x), x(5)
#define LIST_7(x) LIST_6(x), x(6)
#define LIST_8(x) LIST_7(x), x(7)
#define LIST_9(x) LIST_8(x), x(8)
#define LIST_10(x) LIST_9(x), x(9)
#define LIST_11(x) LIST_10(x), x(10)
#define LIST_12(x) LIST_11(x), x(11)
#define LIST_13(x) LIST_12(x), x(12)
#define PARAMETER(i) word a##i
#define ARGUMENT(i) a##i

/* All forms of a function share one body, and leave their form in `caller` so that they can jump to it. */
#define BODY(name, n, its_method, counts, what) \
    static __attribute__((noinline)) int wrap_##name(LIST_##n(PARAMETER)) { \
        enum form form = caller.form; \
        int (*next)(LIST_##n(PARAMETER)) = next_function(F_##name, form); \
        struct thread *thread = caller.inside || !recording ? NULL : caller.thread ? caller.thread : adopt_thread(); \
        struct call call = {.function = F_##name, .method = its_method, .peer = NONE, .destination = NONE}; \
        struct aftermath after = {0}; \
        if (!UNLIKELY(!thread)) { \
            __attribute__((unused)) const word a[] = {LIST_##n(ARGUMENT)}; \
            __attribute__((unused)) const bool large = form & LARGE; \
            caller.inside = true; \
            caller.repeatable = 0; \
            call.untimed = its_method == POLLED && may_go_untimed(thread); \
            do { what } while (0); \
            begin_call(thread, &call); \
        } \
        int error = UNLIKELY(!next) ? call_absent(F_##name, form, counts, (word[]){LIST_##n(ARGUMENT)}, n) \
                                    : next(LIST_##n(ARGUMENT)); \
        if (!UNLIKELY(!thread)) { \
            finish(thread, &call, &after, error); \
            if (call.method == POLLED) \
                allow_repeat(thread, F_##name, form, next); \
        } \
        return error; \
    } \
    REPEAT(name, n, its_method, what)

/* Some programs poll tens of millions of times a second. If the poll fails again, it is only counted. */
#define REPEAT(name, n, its_method, what) \
    enum { is_poll_##name = its_method == POLLED }; \
    ALWAYS_INLINE int repeat_##name(LIST_##n(PARAMETER), uint32_t key) { \
        struct thread *thread = caller.thread; \
        __attribute__((unused)) struct call call = {.untimed = true}; \
        struct aftermath after = {0}; \
        __attribute__((unused)) const word a[] = {LIST_##n(ARGUMENT)}; \
        __attribute__((unused)) const bool large = false; \
        do { what } while (0); \
        caller.inside = true; \
        caller.repeatable = 0; \
        int error = ((int (*)(LIST_##n(PARAMETER)))caller.repeated_function)(LIST_##n(ARGUMENT)); \
        if (UNLIKELY(error || !after.found || *after.found)) \
            return finish_repeated(F_##name, after.completes, error); \
        caller.repeated_cell->calls++; \
        thread->failed_polls++; \
        caller.repeatable = ++thread->untimed_polls < UNTIMED_POLLS(thread->failed_polls) ? key : 0; \
        caller.inside = false; \
        return 0; \
    }

#define EXPORT(symbol, name, n, its_form) \
    PROBE_EXPORT int symbol(LIST_##n(PARAMETER)); \
    int symbol(LIST_##n(PARAMETER)) { \
        if (is_poll_##name && caller.repeatable == REPEAT_KEY(F_##name, its_form)) \
            return repeat_##name(LIST_##n(ARGUMENT), REPEAT_KEY(F_##name, its_form)); \
        caller.form = its_form; \
        return wrap_##name(LIST_##n(ARGUMENT)); \
    }

#define EXPORTS(name, suffix, n, its_form) \
    EXPORT(MPI_##name##suffix, name, n, its_form) EXPORT(PMPI_##name##suffix, name, n, its_form | PROFILING)

#define ONE(name, n, method, what) BODY(name, n, method, "", what) EXPORTS(name, , n, PLAIN)
#define TWO(name, n, method, counts, what) \
    BODY(name, n, method, counts, what) EXPORTS(name, , n, PLAIN) EXPORTS(name, _c, n, LARGE)
#include "mpi_functions.h"
