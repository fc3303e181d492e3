/* Turns each row of mpi_functions.h into its exports. Fortran bindings call PMPI_ names, so both are wrapped. */
#include "mpi_requests.h"

#define UNUSED __attribute__((unused))

/* What a row says beyond `struct call`. It is all known at compile time, so only what applies is compiled. */
struct aftermath {
    word posted, persistent, started; /* where the program has the requests */
    int starts;
    const int *found; /* the flag of a poll */
    bool defers, completes;
    bool comm_unknown;
};

ALWAYS_INLINE uint64_t bytes_of(struct thread *thread, struct call *call, int64_t count, word datatype) {
    if (count <= 0)
        return 0;
    const struct known_type *type = find_type(&thread->types, datatype, call->start);
    if (!UNLIKELY(!type))
        return (uint64_t)count * type->bytes;
    call->bytes_unknown = true;
    return 0;
}

ALWAYS_INLINE int64_t count_at(word counts, int index, bool large) {
    return !counts ? 0 : large ? ((const int64_t *)counts)[index] : ((const int *)counts)[index];
}

static int64_t sum_of(word counts, int entries, bool large) {
    int64_t total = 0;
    for (int i = 0; i < entries; i++)
        total += count_at(counts, i, large);
    return total;
}

/* The words of the table. A row runs twice: before the call, to say what it may wait for, and again if the call
 * has succeeded (`done`), to count its bytes. Only then are its handles and arrays known to be valid.
 * A call's bytes are those of its send buffer, or of its receive buffer if it only receives. Arguments that
 * MPI ignores (in place, or on an intercommunicator's root side) may be garbage. */
#define INT(i) ((int)a[i])
#define COUNT(i) (large ? (int64_t)a[i] : INT(i))
#define BYTES_OF(count, datatype) bytes_of(thread, &call, count, datatype)
#define BYTES(i) BYTES_OF(COUNT(i), a[i + 1])
#define IN_PLACE(i) (a[i] == mpi.in_place)
#define SIZE_IS(expression) if (done) call.bytes = expression;

/* Runs `statements` with the communicator as `found`: before the call if it is known by then, or else after. */
#define WITH_COMM(i, statements) \
    if (!call.untimed && (!done || UNLIKELY(after.comm_unknown))) { \
        const struct comm *found = \
            done ? accept_comm(&thread->comms, a[i], call.start) : find_comm(&thread->comms, a[i]); \
        if (!done) after.comm_unknown = !found; \
        statements \
    }

#define MOVES(count) SIZE_IS(BYTES(count))
#define MOVES_ONE(datatype) SIZE_IS(BYTES_OF(1, a[datatype]))
#define FROM(source, on) WITH_COMM(on, call.peer = world_rank(found, INT(source));)
#define TO(to, on) WITH_COMM(on, call.destination = call.peer = world_rank(found, INT(to));)
#define RECEIVES(count, source, on) FROM(source, on) if (INT(source) != mpi.proc_null) MOVES(count)
#define SENDS(count, to, on) TO(to, on) if (INT(to) != mpi.proc_null) MOVES(count)
#define EXPECTS(count, source, on) \
    if (INT(source) != mpi.proc_null) { \
        FROM(source, on) if (done && !call.bytes) call.size_bytes = BYTES(count); \
    }
#define IN_PARTS if (INT(4) != mpi.proc_null) SIZE_IS(BYTES_OF(INT(1) * (int64_t)a[2], a[3]))

#define POSTS(request) after.posted = a[request]; after.defers = true;
#define DEFERS after.defers = true;
#define PERSISTS(request) after.persistent = a[request];
#define STARTS(count, requests) after.starts = count; after.started = a[requests]; after.defers = true;
#define FREES(request) if (!done && a[request]) drop_persistent(handle_at(a[request], 0));
#define COMPLETES after.completes = true;
#define AWAITS(count, requests) COMPLETES if (!done && !call.untimed) call.peer = peer_of_requests(count, a[requests]);
#define FLAG(i) after.found = (const int *)a[i];
#define MAKES_COMM(i) if (done && a[i]) note_new_comm(handle_at(a[i], 0));
#define FREES_COMM(i) if (!done && a[i]) note_freed_comm(handle_at(a[i], 0));

/* `comm` is a copy, since another thread may free the communicator during the call. If it was unknown before,
 * the collective takes its sequence number late, so that this rank stays in step with the others. */
#define ON(i) \
    WITH_COMM(i, \
        if (!UNLIKELY(!found)) { \
            comm = *found; \
            call.group = found->group; \
            if (done && method == MATCHED && call.group && (call.sequence = enter_group(call.group))) \
                call.method = MATCHED; \
        })
#define NEEDS_COMM \
    if (!done) break; \
    if (UNLIKELY(!comm.size)) { \
        call.bytes_unknown = true; \
        break; \
    }

/* What follows ROOTED runs only where data moves. */
#define ROOTED(root) NEEDS_COMM if (comm.inter && INT(root) < 0) break;
#define BROADCASTS(count, root) NEEDS_COMM if (!comm.inter || INT(root) != mpi.proc_null) MOVES(count)
#define REDUCES(count, root) ROOTED(root) MOVES(count)
#define REDUCES_TO_EACH NEEDS_COMM SIZE_IS(BYTES_OF(sum_of(a[2], comm.size, large), a[3]))
#define REDUCES_BLOCKS NEEDS_COMM SIZE_IS(BYTES(2) * (uint64_t)comm.size)
#define GATHERS SIZE_IS(IN_PLACE(0) ? BYTES(4) : BYTES(1))
#define GATHERS_V NEEDS_COMM SIZE_IS(IN_PLACE(0) ? BYTES_OF(count_at(a[4], comm.rank, large), a[6]) : BYTES(1))
#define SCATTERS SIZE_IS(IN_PLACE(3) ? BYTES(1) : BYTES(4))
#define SCATTERS_V NEEDS_COMM SIZE_IS(IN_PLACE(4) ? BYTES_OF(count_at(a[1], comm.rank, large), a[3]) : BYTES(5))
#define EXCHANGES(others) \
    NEEDS_COMM if (comm.others) SIZE_IS((IN_PLACE(0) ? BYTES(4) : BYTES(1)) * (uint64_t)comm.others)
#define SENT_COUNTS (IN_PLACE(0) ? a[5] : a[1])
#define SENT_TYPES (IN_PLACE(0) ? a[7] : a[3])
#define EXCHANGES_V(others) NEEDS_COMM SIZE_IS(BYTES_OF(sum_of(SENT_COUNTS, comm.others, large), SENT_TYPES))
#define EXCHANGES_W(others) \
    NEEDS_COMM \
    for (int i = 0; SENT_TYPES && i < comm.others; i++) \
        if (count_at(SENT_COUNTS, i, large) > 0) \
            call.bytes += BYTES_OF(count_at(SENT_COUNTS, i, large), handle_at(SENT_TYPES, i));

ALWAYS_INLINE void finish(struct thread *thread, struct call *call, const struct aftermath *after, int error) {
    if (call->method == POLLED && (error || !after->found || *after->found))
        call->method = BY_SIZE;
    if (!error && after->persistent) {
        if (!call->bytes_unknown)
            keep_persistent(handle_at(after->persistent, 0), call->bytes, call->peer, call->destination);
        call->bytes = 0;
        call->bytes_unknown = false;
    } else if (!UNLIKELY(error)) {
        if (after->started) {
            struct started started = start_persistent(after->starts, after->started);
            call->bytes = started.bytes;
            call->bytes_unknown = started.bytes_unknown;
        }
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

#define FORWARD(name, n, counts) \
    (UNLIKELY(!next) ? call_absent(F_##name, form, counts, (word[]){LIST_##n(ARGUMENT)}, n) : next(LIST_##n(ARGUMENT)))

/* The variables that the words of a row use, besides `thread` and `call`. */
#define BEGIN_ROW(n, its_method, is_large) \
    UNUSED const word a[] = {LIST_##n(ARGUMENT)}; \
    UNUSED const enum method method = its_method; \
    UNUSED const bool large = is_large; \
    UNUSED struct comm comm = {0}; \
    struct aftermath after = {0}

#define RUN_ROW(is_done, what) \
    do { \
        UNUSED const bool done = is_done; \
        what \
    } while (0)

/* All forms of a function share one body, and leave their form in `caller` so that they can jump to it. */
#define BODY(name, n, its_method, counts, what) \
    static __attribute__((noinline)) int wrap_##name(LIST_##n(PARAMETER)) { \
        enum form form = caller.form; \
        int (*next)(LIST_##n(PARAMETER)) = next_function(F_##name, form); \
        struct thread *thread = caller.inside || !recording ? NULL : caller.thread ? caller.thread : adopt_thread(); \
        if (UNLIKELY(!thread)) \
            return FORWARD(name, n, counts); \
        BEGIN_ROW(n, its_method, form & LARGE); \
        struct call call = {.function = F_##name, .method = its_method, .peer = NONE, .destination = NONE}; \
        caller.inside = true; \
        caller.repeatable = 0; \
        call.untimed = its_method == POLLED && may_go_untimed(thread); \
        RUN_ROW(false, what); \
        begin_call(thread, &call); \
        int error = FORWARD(name, n, counts); \
        if (!UNLIKELY(error)) \
            RUN_ROW(true, what); \
        finish(thread, &call, &after, error); \
        note_place(thread, &call, its_method); \
        if (call.method == POLLED) \
            allow_repeat(thread, F_##name, form, next); \
        return error; \
    } \
    REPEAT(name, n, its_method, what)

/* Some programs poll tens of millions of times a second. If the poll fails again, it is only counted. */
#define REPEAT(name, n, its_method, what) \
    enum { is_poll_##name = its_method == POLLED }; \
    ALWAYS_INLINE int repeat_##name(LIST_##n(PARAMETER), uint32_t key) { \
        struct thread *thread = caller.thread; \
        BEGIN_ROW(n, its_method, false); \
        UNUSED struct call call = {.untimed = true}; \
        RUN_ROW(false, what); \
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
