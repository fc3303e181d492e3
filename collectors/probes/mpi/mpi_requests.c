#include "mpi_requests.h"

#include <pthread.h>
#include <stdlib.h>

struct persistent {
    struct persistent *next;
    word request;
    uint64_t bytes;
    int32_t peer, destination;
};

struct request_note request_notes[1 << NOTE_BITS];

static struct persistent *chains[1 << NOTE_BITS];
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) {
    if (threaded)
        pthread_mutex_lock(&changing);
}

static void unlock(void) {
    if (threaded)
        pthread_mutex_unlock(&changing);
}

static struct persistent **link_to(word request) {
    struct persistent **link = &chains[place_of_request(request)];
    while (*link && (*link)->request != request)
        link = &(*link)->next;
    return link;
}

void keep_persistent(word request, const struct call *call) {
    lock();
    struct persistent **link = link_to(request);
    if (*link || (*link = calloc(1, sizeof **link)))
        **link = (struct persistent){(*link)->next, request, call->bytes, call->peer, call->destination};
    unlock();
}

void drop_persistent(word request) {
    lock();
    struct persistent **link = link_to(request), *dropped = *link;
    if (dropped)
        *link = dropped->next;
    unlock();
    free(dropped);
}

uint64_t start_persistent(int count, word requests) {
    uint64_t bytes = 0;
    lock();
    for (int i = 0; i < count; i++) {
        word request = handle_at(requests, i);
        const struct persistent *kept = *link_to(request);
        note_request(request, kept ? kept->peer : NONE);
        if (kept) {
            count_sent(kept->destination, kept->bytes);
            bytes += kept->bytes;
        }
    }
    unlock();
    return bytes;
}
