/* CUPTI keeps a buffer until every kernel in it has ended, and a forced flush loses the times of those that
 * have not. But it writes a kernel's name and shape at the launch, so we read lent buffers where they lie. */
#include "cuda_buffers.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_overwrites.h"
#include "cuda_tally.h"
#include "../shared/old_glibc.h"

#define BUFFER_BYTES (32 * 1024)
#define MOST_BUFFERS 1024 /* beyond these CUPTI gets none, and counts the records that it drops */
#define SHORTEST_RECORD 128
#define BACKLOG_BUFFERS 32

enum { FREE, CLAIMED, LENT, RETURNED };

static struct buffer {
    atomic_int state;
    uint32_t weight;
    uint64_t serial;
    uint8_t *bytes;
    size_t valid_bytes;
    bool is_tallied[BUFFER_BYTES / SHORTEST_RECORD]; /* by a record's offset */
} buffers[MOST_BUFFERS];
static atomic_uint next_weight = 1;
static _Atomic uint64_t lent_count;
static uint64_t read_count, closed_before;

/* Runs inside the job's launch, so it takes no lock that the probe's thread could hold. */
void lend_buffer(uint8_t **bytes, size_t *size, size_t *most_records) {
    *bytes = NULL, *size = 0, *most_records = 0;
    for (struct buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        int expected = FREE;
        if (buffer->state != FREE || !atomic_compare_exchange_strong(&buffer->state, &expected, CLAIMED))
            continue;
        if ((*bytes = buffer->bytes = calloc(1, BUFFER_BYTES))) {
            *size = BUFFER_BYTES;
            buffer->weight = next_weight;
            memset(buffer->is_tallied, 0, sizeof buffer->is_tallied);
            buffer->serial = ++lent_count;
        }
        buffer->state = *bytes ? LENT : FREE;
        return;
    }
}

void take_buffer_back(void *context, uint32_t stream, uint8_t *bytes, size_t size, size_t valid_bytes) {
    (void)context, (void)stream, (void)size;
    for (struct buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        if (buffer->state == LENT && buffer->bytes == bytes) {
            buffer->valid_bytes = valid_bytes;
            buffer->state = RETURNED;
            return;
        }
    }
}

void weigh_buffers(uint32_t weight) {
    next_weight = weight;
}

static void tally_once(struct buffer *buffer, const struct kernel_record *record) {
    bool *is_tallied = &buffer->is_tallied[((const uint8_t *)record - buffer->bytes) / SHORTEST_RECORD];
    if (!*is_tallied)
        tally_finished(record, buffer->weight);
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

static void read_in_place(struct buffer *buffer) {
    for (size_t at = 0; at + cupti.record_bytes <= BUFFER_BYTES; at += cupti.record_bytes) {
        const struct kernel_record *record = (struct kernel_record *)(buffer->bytes + at);
        uint32_t kind = __atomic_load_n(&record->kind, __ATOMIC_ACQUIRE);
        if (kind == (KERNEL_KIND | UNFINISHED_MARK)) {
            tally_unfinished(record, buffer->weight);
            overwrites_note(record, buffer->weight);
        } else if (kind != KERNEL_KIND) {
            break;
        } else if (record->end_ns) {
            tally_once(buffer, record);
        }
    }
}

bool has_new_graph_records(void) {
    for (struct buffer *buffer = buffers; cupti.record_bytes && buffer < buffers + MOST_BUFFERS; buffer++) {
        if (buffer->state != LENT || buffer->serial <= closed_before)
            continue;
        for (size_t at = 0; at + cupti.record_bytes <= BUFFER_BYTES; at += cupti.record_bytes)
            if (((volatile struct kernel_record *)(buffer->bytes + at))->graph)
                return true;
    }
    return false;
}

static int by_serial(const void *one, const void *other) {
    return (*(struct buffer *const *)one)->serial < (*(struct buffer *const *)other)->serial ? -1 : 1;
}

/* Oldest first, since what is known of a graph comes from one launch and the next. */
static size_t list_in_use(struct buffer **listed) {
    size_t count = 0;
    for (struct buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++)
        if (buffer->state >= LENT)
            listed[count++] = buffer;
    qsort(listed, count, sizeof *listed, by_serial);
    return count;
}

void read_buffers(bool forced) {
    static struct buffer *in_use[MOST_BUFFERS];
    static bool is_backed_up;
    uint64_t closed = lent_count; /* a flush closes every buffer to new records */
    overwrites_forget();
    if (closed == read_count)
        return;
    cupti.flush(forced || is_backed_up ? FLUSH_FORCED : 0);
    size_t dropped = 0;
    cupti.dropped_records(NULL, 0, &dropped);
    tally_begin(dropped);
    const struct kernel_record *newest = NULL;
    for (size_t i = 0, count = list_in_use(in_use); i < count; i++) {
        struct buffer *buffer = in_use[i];
        int state = buffer->state;
        if (state == RETURNED) {
            read_returned(buffer);
        } else if (state == LENT && buffer->serial <= closed && cupti.record_bytes) {
            read_in_place(buffer);
            newest = buffer->serial == closed && closed > closed_before ? (void *)buffer->bytes : newest;
        }
    }
    /* CUPTI reads times in launch order, so one long kernel holds back those of every other stream. */
    is_backed_up = closed > read_count + BACKLOG_BUFFERS && newest && is_held_back(newest);
    /* No launch queue is this deep: a record has lost its times, and would hold back all others for good. */
    is_backed_up = is_backed_up || closed > read_count + MOST_BUFFERS / 2;
    closed_before = closed;
}
