/* From the start of the process, through MPI_Init and MPI_Finalize, to its end. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "mpi_calls.h"

static uint64_t loaded_ns;
static pid_t loaded_in;

struct traffic {
    int64_t read_bytes, written_bytes;
};

/* MPI_Init fills megabytes of shared memory with write(), which is none of the program's data. */
static struct traffic in_start_up;

static struct traffic traffic_so_far(void) {
    char text[512];
    probe_read_text("/proc/self/io", text, sizeof text);
    return (struct traffic){probe_number_after(text, "rchar:"), probe_number_after(text, "wchar:")};
}

/* All that the probe does in a process that never starts MPI. */
__attribute__((constructor)) static void note_start(void) {
    loaded_ns = probe_monotonic_ns();
    loaded_in = getpid();
    probe_allow_tracer();
}

static void write_names(void) {
    size_t used = 0;
    for (int function = 0; function < FUNCTIONS && used < NAMES_BYTES; function++)
        used += (size_t)snprintf(file->names + used, NAMES_BYTES - used, "%s ", function_names[function]);
}

static void start_recording(enum function init, struct moment entered) {
    int started, rank, size, level;
    word parent = 0;
    /* The call may have gone to serial stubs, with a real MPI loaded beside them. */
    if (file || !recognise_mpi() || mpi.Initialized(&started) || !started)
        return;
    if (mpi.Comm_rank(mpi.world, &rank) || mpi.Comm_size(mpi.world, &size) ||
        mpi.Query_thread(&level) || mpi.Comm_get_parent(&parent))
        return;
    size_t tail_bytes = (size_t)size * sizeof *file->sent_bytes + (rank ? 0 : sizeof(struct path_table));
    file = probe_file_create("mpi", MPI_FILE_VERSION, sizeof *file + tail_bytes);
    if (!file)
        return;
    file->facts = (struct rank_facts){
        .rank = rank, .size = size, .spawned = parent != mpi.null_comm, .has_second_mpi = has_second_mpi,
        .ns_per_tick = ns_per_tick_since(entered),
        .started_ns = (int64_t)(loaded_in == getpid() ? loaded_ns : entered.ns),
        .peak_resident_bytes = -1, .peak_virtual_bytes = -1, .threads = -1, .read_bytes = -1, .written_bytes = -1,
    };
    file->facts.threaded = threaded = level == mpi.thread_multiple;
    write_names();
    if (!begin_calls() || !begin_comms(parent) || !adopt_thread())
        return;
    anchor_clock(caller.thread);
    end_call(caller.thread, &(struct call){.function = init, .method = LOCAL, .start = entered.ticks});
    caller.thread->left_place_at = caller.thread->current->counted_to;
    caller.thread->paths = rank ? NULL : (struct path_table *)&file->sent_bytes[size];
    file->facts.joined_ns = (int64_t)probe_monotonic_ns();
    probe_file_publish();
    recording = true;
}

/* A job can end between two of a collector's ticks, and /proc has nothing on it afterwards. */
static void note_end(void) {
    struct rank_facts *facts = &file->facts;
    char text[8192];
    if (probe_read_text("/proc/self/status", text, sizeof text)) {
        int64_t threads = probe_number_after(text, "\nThreads:");
        facts->threads = threads > facts->threads ? threads : facts->threads;
        facts->peak_resident_bytes = probe_number_after(text, "\nVmHWM:") * 1024;
        facts->peak_virtual_bytes = probe_number_after(text, "\nVmPeak:") * 1024;
    }
    struct traffic all = traffic_so_far();
    facts->read_bytes = all.read_bytes - in_start_up.read_bytes;
    facts->written_bytes = all.written_bytes - in_start_up.written_bytes;
}

__attribute__((destructor)) static void note_exit(void) {
    if (!file || !probe_file_is_mine())
        return;
    note_end();
    file->facts.ended_ns = (int64_t)probe_monotonic_ns();
    probe_file_end();
}

static int initialize(enum function init, enum form form, word a0, word a1, word a2, word a3) {
    if (caller.inside || file)
        return call_next(init, form, a0, a1, a2, a3);
    caller.inside = true;
    choose_clock();
    struct traffic before = traffic_so_far();
    struct moment entered = moment_now();
    int error = call_next(init, form, a0, a1, a2, a3), its_errno = errno;
    if (!error)
        start_recording(init, entered);
    struct traffic after = traffic_so_far();
    in_start_up = (struct traffic){after.read_bytes - before.read_bytes, after.written_bytes - before.written_bytes};
    caller.inside = false;
    errno = its_errno;
    return error;
}

/* It counts as a collective of the world: without others, this is where ranks wait for the last. */
static int finalize(enum form form) {
    struct thread *thread =
        caller.inside || !recording || !probe_file_is_mine() ? NULL : caller.thread ? caller.thread : adopt_thread();
    if (!thread)
        return call_next(F_Finalize, form, 0, 0, 0, 0);
    caller.inside = true;
    note_end();
    const struct comm *world = find_comm(&thread->comms, mpi.world);
    struct call call = {.function = F_Finalize, .method = LOCAL, .peer = NONE};
    if (world && world->group && !world->group->mixed)
        call.method = MATCHED, call.group = world->group;
    begin_call(thread, &call);
    int error = call_next(F_Finalize, form, 0, 0, 0, 0);
    end_call(thread, &call);
    recording = false;
    caller.repeatable = 0;
    file->facts.finalized = 1;
    caller.inside = false;
    return error;
}

/* It is often called by an error handler, inside another call, so it is noted and not counted. */
static int abort_job(enum form form, word comm, word code) {
    if (recording && probe_file_is_mine() && !file->facts.aborted_ns) {
        file->facts.abort_code = (int)code;
        file->facts.aborted_ns = (int64_t)probe_monotonic_ns();
    }
    return call_next(F_Abort, form, comm, code, 0, 0);
}

#define EXPORT(prefix, form) \
    PROBE_EXPORT int prefix##_Abort(word, word); \
    PROBE_EXPORT int prefix##_Init(word, word); \
    PROBE_EXPORT int prefix##_Init_thread(word, word, word, word); \
    PROBE_EXPORT int prefix##_Finalize(void); \
    int prefix##_Init(word argc, word argv) { \
        return initialize(F_Init, form, argc, argv, 0, 0); \
    } \
    int prefix##_Init_thread(word argc, word argv, word required, word provided) { \
        return initialize(F_Init_thread, form, argc, argv, required, provided); \
    } \
    int prefix##_Finalize(void) { \
        return finalize(form); \
    } \
    int prefix##_Abort(word comm, word code) { \
        return abort_job(form, comm, code); \
    }

EXPORT(MPI, PLAIN)
EXPORT(PMPI, PROFILING)
