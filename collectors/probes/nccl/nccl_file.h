/* The body of the NCCL probe's file. collectors/nccl/file.py reads it, and a test holds its offsets to these.
 * What a program puts between ncclGroupStart and ncclGroupEnd is one call on each communicator. */
#pragma once

#include <stdint.h>

#define NCCL_FILE_VERSION 2
#define MAX_COMMUNICATORS 256
#define MAX_SERIES 1024
#define MAX_PEERS 1024
#define RECENT_CALLS 32
#define RING_INSTANCES 1024

#define NO_FUNCTION (-1)
#define NO_PEER (-1)

enum function {
    /* Every member makes these calls alike, so they are numbered within their communicator. */
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, OTHER,
    /* NCCL makes these of sends and receives, whose sizes may differ from rank to rank. */
    ALL_TO_ALL, SEND, RECV, SEND_RECV,
    FUNCTIONS,
};

/* What the probe does. Once it has started, this only ever rises. */
enum mode {
    UNKNOWN_INTERFACE, /* NCCL has loaded the probe, but not started it */
    TIMING_ALL,
    TIMING_SOME, /* some series has had too many calls a second to time them all */
    /* It has stepped aside. */
    OFF_FOR_SEVERAL_GPUS,
    OFF_FOR_LACK_OF_ROOM,
    OFF_FOR_OTHER_PLUGIN,
};

struct nccl_facts {
    int64_t mode;
    int64_t newest_interface;     /* that NCCL has asked for */
    int64_t started_ns, ended_ns; /* CLOCK_MONOTONIC */
    int64_t communicators_used, series_used, peers_used, instances_written; /* rows that are taken */
    char other_plugin[192];
};

struct communicator {
    uint64_t id; /* the same on every member */
    int32_t rank;
    int32_t size; /* written last */
    uint64_t destroyed;
    uint64_t entered;    /* collectives that the program has called */
    uint64_t entered_ns; /* when it called the last */
    /* The call whose kernel is running. */
    int32_t function; /* or NO_FUNCTION */
    int32_t peer;     /* a rank of this communicator, or NO_PEER */
    uint64_t sequence; /* of the last collective whose kernel has started */
    uint64_t bytes;
    uint64_t since_ns;
    /* The call that the program is in, until NCCL has launched it. The first of a kind waits there for the peers. */
    int64_t host_function; /* or NO_FUNCTION */
    uint64_t host_bytes, host_since_ns;
    /* The last collectives by sequence number, each in one word so that a reader never gets half of one:
     * 44 bits of bytes, the low 16 of the sequence number, and 4 of the function. */
    uint64_t recent[RECENT_CALLS];
};

/* One communicator's calls of one function in one size class. All sizes of an all-to-all share one row. */
struct series {
    uint64_t id; /* the same on every member; written last, and never 0 */
    uint16_t communicator;
    uint8_t function;
    uint8_t size_class; /* the bit length of the bytes */
    char algorithm[28]; /* of its first call */
    uint64_t calls, bytes; /* outside graphs */
    uint64_t ended;        /* the number, among those calls, of the last that has ended */
    uint64_t time_ns;      /* of the calls that have ended; an estimate in TIMING_SOME */
    uint64_t shortest_ns;
    uint64_t unseen_calls; /* whose start and end the probe could not follow */
    uint64_t captured_calls, replayed_calls, replayed_bytes; /* in CUDA graphs */
};

struct peer {
    uint32_t communicator, rank;
    uint64_t sent_bytes;
};

struct instance {
    uint64_t number; /* from 1 in the order of writing; written last */
    uint64_t series;
    uint64_t sequence; /* among the calls of its series */
    uint64_t weight_us;
};

struct nccl_file {
    struct nccl_facts facts;
    struct communicator communicators[MAX_COMMUNICATORS];
    struct series series[MAX_SERIES];
    struct peer peers[MAX_PEERS];
    struct instance instances[RING_INSTANCES];
};
