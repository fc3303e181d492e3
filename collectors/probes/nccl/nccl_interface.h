/* As much of version 5 of NCCL's profiler interface as the probe uses. NCCL has it from 2.28 on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INTERFACE_VERSION 5
#define MAX_INTERFACE 12 /* the newest version that can be handed over to another plugin */

/* Kinds of event, and the bits with which a plugin asks for them. Kernel channels (1 << 6) are left out on purpose:
 * asking for them changes how NCCL runs, and can hang or crash it. */
enum {
    /* These tell how NCCL has planned a call. They may come from any thread, before or after its launch. */
    EVENT_COLLECTIVE = 1 << 1,
    EVENT_SEND_OR_RECV = 1 << 2,
    /* These come from the program's own calls. A group holds the other two kinds. */
    EVENT_GROUP_CALL = 1 << 8,
    EVENT_COLLECTIVE_CALL = 1 << 9,
    EVENT_SEND_OR_RECV_CALL = 1 << 10,
    /* This starts just before the launch of a kernel, and stops just after it. */
    EVENT_LAUNCH = 1 << 11,
};

#define STATE_GROUP_ENDS 24 /* the program has made the group's last call, and NCCL turns to launching it */

struct event {
    uint64_t type;
    void *parent; /* the handle of the event that holds it */
    int rank;
    union {
        struct {
            bool captured;
            int depth; /* 1 if NCCL has made the group itself, around a single call */
        } group_call;
        struct {
            const char *function;
            size_t count;
            const char *datatype;
            int root;
            void *stream;
            bool captured;
        } collective_call;
        struct {
            const char *function;
            size_t count;
            const char *datatype;
            void *stream;
            bool captured;
        } send_or_recv_call;
        struct {
            uint64_t sequence; /* per function, and so of no use for telling whether ranks agree */
            const char *function;
            const void *send_buffer;
            void *receive_buffer;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels, warps;
            const char *algorithm, *protocol;
            void *group;
        } collective;
        struct {
            const char *function;
            void *buffer;
            const char *datatype;
            size_t count;
            int peer;
            uint8_t channels;
            void *group;
        } send_or_recv;
        struct {
            void *stream;
        } launch;
    };
};

/* Each function returns 0 for success. `events` is one mask for the whole process. */
struct profiler {
    const char *name;
    int (*init)(void **context, uint64_t id, int *events, const char *name, int nodes, int size, int rank,
                void *logger);
    int (*start_event)(void *context, void **handle, struct event *event);
    int (*stop_event)(void *handle);
    int (*record_state)(void *handle, int state, void *details);
    int (*finalize)(void *context);
};
