/* CUPTI keeps a buffer until every kernel in it has ended, and a forced flush loses the times of those that
 * have not. But it writes a kernel's name and shape at the launch, so we read lent buffers where they lie. */
#include "cuda_buffers.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_tally.h"
#include "../shared/old_glibc.h"

#define BUFFER_BYTES (32 * 1024)
#define MAX_BUFFERS 1024 /* beyond these CUPTI gets none, and counts the records that it drops */
#define SHORTEST_RECORD 128
#define BACKLOG_BUFFERS 32
#define MAX_OVERDUE_FLUSHES 3

enum { FREE, CLAIMED, LENT, RETURNED };

static struct buffer {
    atomic_int state;
    uint64_t serial;
    uint8_t *bytes;
    size_t valid_bytes;
    bool is_tallied[BUFFER_BYTES / SHORTEST_RECORD]; /* by a record's offset */
} buffers[MAX_BUFFERS];
static _Atomic uint64_t lent_count;
static uint64_t read_count, closed_before;

/* Runs inside the job's launch, so it takes no lock that the probe's thread could hold. Slots are taken in
 * turn, so the first that is tried is nearly always free. */
void lend_buffer(uint8_t **bytes, size_t *size, size_t *max_records) {
    *bytes = NULL, *size = 0, *max_records = 0;
    for (uint64_t at = lent_count, end = at + MAX_BUFFERS; at < end; at++) {
        struct buffer *buffer = &buffers[at % MAX_BUFFERS];
        int expected = FREE;
        if (buffer->state != FREE || !atomic_compare_exchange_strong(&buffer->state, &expected, CLAIMED))
            continue;
        if ((*bytes = buffer->bytes = calloc(1, BUFFER_BYTES))) {
            *size = BUFFER_BYTES;
            memset(buffer->is_tallied, 0, sizeof buffer->is_tallied);
            buffer->serial = ++lent_count;
        }
        buffer->state = *bytes ? LENT : FREE;
        return;
    }
}

/* Buffers come back nearly in the order of their lending, so the search spreads out from the last one. */
void take_buffer_back(void *context, uint32_t stream, uint8_t *bytes, size_t size, size_t valid_bytes) {
    (void)context, (void)stream, (void)size;
    static atomic_size_t last_returned;
    for (size_t tried = 1, middle = last_returned + MAX_BUFFERS; tried <= MAX_BUFFERS; tried++) {
        struct buffer *buffer = &buffers[(tried % 2 ? middle - tried / 2 : middle + tried / 2) % MAX_BUFFERS];
        if (buffer->state == LENT && buffer->bytes == bytes) {
            last_returned = (size_t)(buffer - buffers);
            buffer->valid_bytes = valid_bytes;
            buffer->state = RETURNED;
            return;
        }
    }
}

static void tally_once(struct buffer *buffer, const struct kernel_record *record) {
    bool *is_tallied = &buffer->is_tallied[((const uint8_t *)record - buffer->bytes) / SHORTEST_RECORD];
    if (!*is_tallied)
        tally_finished(record);
    *is_tallied = true;
}

static void read_returned(struct buffer *buffer) {
    struct kernel_record *record = NULL;
    while (buffer->valid_bytes && cupti.next_record(buffer->bytes, buffer->valid_bytes, &record) == 0)
        if (record->kind == KERNEL_KIND)
            tally_once(buffer, record);
    free(buffer->bytes);
    buffer->state = FREE;
    read_count++;
}

/* The record at this offset of a lent buffer, or NULL past the last. */
static const struct kernel_record *record_at(const struct buffer *buffer, size_t offset, bool *is_finished) {
    if (!cupti.record_bytes || offset + cupti.record_bytes > BUFFER_BYTES)
        return NULL;
    const struct kernel_record *record = (struct kernel_record *)(buffer->bytes + offset);
    uint32_t kind = __atomic_load_n(&record->kind, __ATOMIC_ACQUIRE);
    *is_finished = !(kind & UNFINISHED_MARK);
    return (kind & ~UNFINISHED_MARK) == KERNEL_KIND ? record : NULL;
}

/* Gives whether CUPTI has yet to write into it: a record, or its times. */
static bool read_in_place(struct buffer *buffer) {
    const struct kernel_record *record;
    bool is_finished, is_waiting = !*(volatile uint32_t *)buffer->bytes;
    for (size_t at = 0; (record = record_at(buffer, at, &is_finished)); at += cupti.record_bytes) {
        is_waiting = is_waiting || !is_finished || !record->end_ns;
        if (!is_finished)
            tally_unfinished(record);
        else if (record->end_ns)
            tally_once(buffer, record);
    }
    return is_waiting;
}

static int by_serial(const void *one, const void *other) {
    return (*(struct buffer *const *)one)->serial < (*(struct buffer *const *)other)->serial ? -1 : 1;
}

/* Oldest first, so that kernels are tallied in the order of their launch. */
static size_t list_in_use(struct buffer **listed) {
    size_t count = 0;
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++)
        if (buffer->state >= LENT)
            listed[count++] = buffer;
    qsort(listed, count, sizeof *listed, by_serial);
    return count;
}

/* A flush hands back the buffers whose records are complete. If they do not come, another tool gets them. */
static void count_overdue(bool is_overdue) {
    static unsigned flushes;
    flushes = is_overdue ? flushes + 1 : 0;
    if (flushes == MAX_OVERDUE_FLUSHES)
        cupti_note_lost_buffers();
}

void discard_buffers(void) {
    cupti.flush(FLUSH_FORCED);
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++)
        if (buffer->state == RETURNED)
            buffer->valid_bytes = 0, read_returned(buffer);
}

void read_buffers(bool forced) {
    static struct buffer *in_use[MAX_BUFFERS];
    static bool is_backed_up;
    uint64_t closed = lent_count; /* a flush closes every buffer to new records */
    if (closed == read_count)
        return;
    cupti.flush(forced || is_backed_up ? FLUSH_FORCED : 0);
    size_t dropped = 0;
    cupti.dropped_records(NULL, 0, &dropped);
    tally_begin(dropped);
    const struct kernel_record *newest = NULL;
    bool any_returned = false, any_lent = false, any_waiting = false;
    for (size_t i = 0, count = list_in_use(in_use); i < count; i++) {
        struct buffer *buffer = in_use[i];
        int state = buffer->state;
        if (state == RETURNED) {
            read_returned(buffer);
            any_returned = true;
        } else if (state == LENT && buffer->serial <= closed && cupti.record_bytes) {
            any_lent = true;
            any_waiting |= read_in_place(buffer);
            newest = buffer->serial == closed && closed > closed_before ? (void *)buffer->bytes : newest;
        }
    }
    count_overdue(any_lent && !any_waiting && !any_returned);
    /* CUPTI reads times in launch order, so one long kernel holds back those of every other stream. */
    is_backed_up = closed > read_count + BACKLOG_BUFFERS && newest && is_held_back(newest);
    /* No launch queue is this deep: a record has lost its times, and would hold back all others for good. */
    is_backed_up = is_backed_up || closed > read_count + MAX_BUFFERS / 2;
    closed_before = closed;
}
