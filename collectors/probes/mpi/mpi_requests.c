#include "mpi_requests.h"

#include <pthread.h>

struct persistent {
    struct handle_entry entry;
    uint64_t bytes;
    int32_t peer, destination;
};

struct request_note request_notes[1 << NOTE_BITS];

static struct handle_table persistents;
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) {
    if (threaded)
        pthread_mutex_lock(&changing);
}

static void unlock(void) {
    if (threaded)
        pthread_mutex_unlock(&changing);
}

void keep_persistent(word request, uint64_t bytes, int32_t peer, int32_t destination) {
    lock();
    struct persistent *kept = add_handle(&persistents, request, sizeof *kept);
    if (kept)
        *kept = (struct persistent){kept->entry, bytes, peer, destination};
    unlock();
}

void drop_persistent(word request) {
    lock();
    remove_handle(&persistents, request);
    unlock();
}

struct started start_persistent(int count, word requests) {
    struct started started = {0};
    lock();
    for (int i = 0; i < count; i++) {
        word request = handle_at(requests, i);
        const struct persistent *kept = find_handle(&persistents, request);
        note_request(request, kept ? kept->peer : NONE);
        if (kept) {
            count_sent(kept->destination, kept->bytes);
            started.bytes += kept->bytes;
        } else {
            started.bytes_unknown = true;
        }
    }
    unlock();
    return started;
}
