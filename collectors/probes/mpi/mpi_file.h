/* The body of the MPI probe's file. collectors/ranks/mpi_file.py reads it, and a test holds its offsets to these.
 * Times are in ticks of the cheapest steady clock, unless their name says otherwise. */
#pragma once

#include <stdint.h>

#include "../shared/collective_sampling.h"

#define MPI_FILE_VERSION 1
#define MAX_THREADS 64
#define MAX_CELLS 2560
#define MAX_GROUPS 256
#define MAX_RUNS 1024
#define RING_INSTANCES 1024
#define NAMES_BYTES 4096
#define MAX_PATHS 32768
#define MAX_SITES 131072

#define NONE (-1)
#define ANY_PEER (-2)
#define MIXED_SIZES 255

/* How the collector splits a call's time into waiting and transfer. */
enum method {
    LOCAL,   /* it waits for nobody */
    IO,      /* neither does MPI-IO, which is also counted apart */
    BY_SIZE, /* compared with the shortest call of the same function and size */
    MATCHED, /* compared with the same collective on the other ranks */
    POLLED,  /* a poll that found nothing: all waiting */
};

struct current_call {
    int32_t function; /* or NONE; it stays between failed polls */
    int32_t method;
    int32_t peer; /* a rank of the world, NONE or ANY_PEER */
    int32_t group; /* or NONE */
    uint64_t sequence;
    uint64_t since;      /* the start of the call, or of a run of failed polls */
    uint64_t counted_to; /* the cells hold this thread's time up to here */
    uint64_t padding[3]; /* a cache line to each thread */
};

/* One thread's calls of one function in one size class. */
struct cell {
    uint16_t function;
    uint8_t size_class; /* the bit length of the bytes, or MIXED_SIZES in a cell that threads share */
    uint8_t method;
    uint32_t bytes_unknown; /* the size of some call could not be found, so `bytes` is too low */
    uint64_t calls;
    uint64_t ticks;
    uint64_t bytes;
    uint64_t shortest;
};

/* The communicators with the same members in the same order. Every member begins their blocking
 * collectives in the same order, so a group and a sequence number name one collective everywhere. */
struct group {
    uint64_t id;
    uint64_t entered; /* sequence numbers */
    uint64_t completed;
    uint64_t ticks;
    uint16_t first_run;
    uint16_t runs;
    uint16_t busy;
    uint16_t mixed; /* threads have overlapped their collectives, so the order is lost */
};

struct run {
    int32_t first, count, stride;
};

struct instance {
    uint64_t group;
    uint64_t sequence;
    uint64_t weight_us; /* its duration, but at least SAMPLED_FROM_US */
};

/* The way from one call of MPI to the next. A call is known by its sites: the return addresses on its stack, the
 * outermost first, and then a number for the function and a collective's size. */
struct path {
    uint32_t previous;    /* an earlier path that ends where this one starts */
    uint16_t shared, own; /* how many of its sites are that path's first ones, and how many follow */
    uint64_t calls;
    uint64_t work_ticks;   /* from the end of one call to the start of the other */
    uint64_t hollow_calls; /* those with under a sixteenth of its mean work */
    uint64_t last;         /* when it was last taken */
};

struct path_table {
    struct path paths[MAX_PATHS];
    uint32_t sites[MAX_SITES]; /* each path's own, in the order of the paths */
};

struct rank_facts {
    int64_t rank, size;
    int64_t spawned; /* by MPI_Comm_spawn: it shares a launcher with its parents, but not their world */
    int64_t finalized;
    double ns_per_tick;
    int64_t zero_ns; /* CLOCK_MONOTONIC at tick 0, corrected as the two drift */
    int64_t started_ns, joined_ns, ended_ns;
    int64_t threads_used, cells_used, groups_used, instances_written;
    /* Noted at the end, or -1. */
    int64_t peak_resident_bytes, peak_virtual_bytes, threads, read_bytes, written_bytes;
    int64_t aborted_ns, abort_code; /* of its call of MPI_Abort, or 0 */
    int64_t has_second_mpi;         /* another MPI library is loaded, whose calls pass us by */
    int64_t threaded;               /* MPI_THREAD_MULTIPLE: while one thread waits, another may call MPI */
    int64_t sites_used, paths_used; /* of the table of paths */
};

struct mpi_file {
    struct rank_facts facts;
    struct current_call threads[MAX_THREADS];
    struct cell cells[MAX_CELLS];
    struct group groups[MAX_GROUPS];
    struct run runs[MAX_RUNS];
    struct instance instances[RING_INSTANCES];
    char names[NAMES_BYTES]; /* of the functions, each followed by a space */
    uint64_t sent_bytes[];   /* to each rank of the world; in rank 0's file, a path_table follows */
};
