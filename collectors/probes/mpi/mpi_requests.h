/* Whom a request waits for, and what a persistent one sends each time it is started. */
#pragma once

#include "mpi_calls.h"

#pragma GCC visibility push(hidden)

#define NOTE_BITS 10
#define REQUESTS_LOOKED_AT 8

/* Newer notes push older ones out. That loses the name of a peer, and never a count. */
struct request_note {
    word request;
    int32_t peer;
};

extern struct request_note request_notes[1 << NOTE_BITS];

ALWAYS_INLINE void note_request(word request, int32_t peer) {
    request_notes[hash_of_handle(request, NOTE_BITS)] = (struct request_note){request, peer};
}

/* The peer of all these requests, if they have the same one. */
ALWAYS_INLINE int32_t peer_of_requests(int count, word requests) {
    int32_t peer = NONE;
    for (int i = 0; requests && count <= REQUESTS_LOOKED_AT && i < count; i++) {
        word request = handle_at(requests, i);
        struct request_note note = request_notes[hash_of_handle(request, NOTE_BITS)];
        if (request == mpi.null_request)
            continue;
        if (note.request != request || note.peer == NONE || (peer != NONE && peer != note.peer))
            return NONE;
        peer = note.peer;
    }
    return peer;
}

void keep_persistent(word request, uint64_t bytes, int32_t peer, int32_t destination);
void drop_persistent(word request);

/* Counts what they send to each peer, and gives their bytes. */
struct started {
    uint64_t bytes;
    bool bytes_unknown; /* some request was made by a function that we do not wrap */
} start_persistent(int count, word requests);

#pragma GCC visibility pop
