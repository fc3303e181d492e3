/* A libcupti.so.13 that behaves as CUPTI 13.0 was seen to on an H100:
 * - a launch writes its record at once, with the top bit of the kind set and no times;
 * - a flush closes the open buffer, and fills in times in launch order, up to the first unfinished kernel;
 * - only a forced flush hands back a buffer with unfinished records, and their times never follow;
 * - an untraced launch of a graph overwrites the end times of its last traced launch, until they are read;
 * - its start waits for the kernels that are running;
 * - the callbacks that were registered last get every buffer;
 * - the first pause ends the tracing for good, unless copies or kernels have been switched on since there was a
 *   context. The real one does so only when the pause falls inside a launch.
 * With STANDIN_RECORDS_PER_DEVICE_BUFFER, records lose their times once the pool of those buffers is used up.
 * With -DNEW it is 13.5, which tells what is being traced, and keeps its callbacks on the heap. */
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "launch.h"

#ifdef NEW
#define RECORD_BYTES 248
#define USES_HEAP true
#else
#define RECORD_BYTES 216
#define USES_HEAP getenv("STANDIN_CUPTI_USES_HEAP")
#endif
#define FIELD(record, type, offset) (*(type *)((record) + (offset)))

struct buffer {
    struct buffer *next;
    uint8_t *bytes;
    size_t size, count;
    bool is_closed;
    uint64_t times_ns[][2];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct callbacks {
    void (*request)(uint8_t **, size_t *, size_t *);
    void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
} in_variables, *callbacks;
static struct buffer *first, *last;
static uint64_t kinds;
static bool has_context, can_resume, is_dead;
static uint32_t correlation;
static size_t dropped;
static uint64_t *graph_ends_ns[1024]; /* by node; a job's graphs must not share a number */
long standin_traced_launches, standin_pool_limit = 250;

static bool open_buffer(void) {
    uint8_t *bytes = NULL;
    size_t size = 0, most_records;
    callbacks->request(&bytes, &size, &most_records);
    if (!bytes)
        return false;
    struct buffer *buffer = calloc(1, sizeof *buffer + size / RECORD_BYTES * sizeof *buffer->times_ns);
    buffer->bytes = memset(bytes, 0, buffer->size = size);
    last = *(last ? &last->next : &first) = buffer;
    return true;
}

static void write_record(const struct launch *launch) {
    uint8_t *record = last->bytes + last->count * RECORD_BYTES;
    uint64_t *times_ns = last->times_ns[last->count++];
    times_ns[0] = launch->start_ns, times_ns[1] = launch->end_ns;
    const char *per_buffer = getenv("STANDIN_RECORDS_PER_DEVICE_BUFFER");
    if (per_buffer && standin_traced_launches >= standin_pool_limit * atol(per_buffer))
        times_ns[0] = times_ns[1] = 0;
    const char *lost = getenv("STANDIN_UNFINISHED_RECORD");
    if (lost && standin_traced_launches == atol(lost))
        times_ns[1] = UINT64_MAX;
    last->is_closed = (last->count + 1) * RECORD_BYTES > last->size;
    FIELD(record, uint16_t, 6) = (uint16_t)launch->registers;
    static int64_t last_grid_id;
    correlation += !launch->graph || launch->grid_id != last_grid_id + 1; /* a graph's nodes share one */
    last_grid_id = launch->grid_id;
    uint32_t shape[] = {launch->device, 1, launch->stream, launch->blocks, 1, 1, launch->threads, 1, 1, 0,
                        launch->shared_bytes, 0, 0, correlation};
    memcpy(record + 40, shape, sizeof shape);
    FIELD(record, int64_t, 96) = launch->grid_id;
    FIELD(record, const char *, 104) = launch->name;
    FIELD(record, uint32_t, 156) = launch->graph;
    FIELD(record, uint32_t, 0) = 0x80000000 | 10;
    if (launch->graph)
        graph_ends_ns[launch->grid_id % 1024] = &times_ns[1];
    standin_traced_launches++;
}

static void listen(const struct launch *launch) {
    pthread_mutex_lock(&lock);
    has_context = true;
    if (!(kinds & 1 << 10) || is_dead) {
        if (launch->graph && graph_ends_ns[launch->grid_id % 1024])
            *graph_ends_ns[launch->grid_id % 1024] = launch->end_ns;
    } else if ((last && !last->is_closed) || open_buffer()) {
        write_record(launch);
    } else {
        dropped++;
    }
    pthread_mutex_unlock(&lock);
}

int cuptiActivityRegisterCallbacks(void *new_request, void *new_complete) {
    if (getenv("STANDIN_CUPTI_ERROR"))
        return atoi(getenv("STANDIN_CUPTI_ERROR"));
    if (!callbacks)
        standin_wait_for_kernels();
    pthread_mutex_lock(&lock);
    callbacks = USES_HEAP ? malloc(sizeof *callbacks) : &in_variables;
    *callbacks = (struct callbacks){new_request, new_complete};
    launch_listener = listen;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuptiActivityEnable(uint32_t kind) {
    can_resume |= has_context && (kind == 1 || kind == 10 || kind == 22) && !(kinds & 1ull << kind);
    __atomic_fetch_or(&kinds, 1ull << kind, __ATOMIC_SEQ_CST);
    return 0;
}

int cuptiActivityDisable(uint32_t kind) {
    is_dead |= has_context && !can_resume;
    __atomic_fetch_and(&kinds, ~(1ull << kind), __ATOMIC_SEQ_CST);
    return 0;
}

int cuptiActivitySetAttribute(uint32_t attribute, size_t *bytes, size_t *value) {
    standin_pool_limit = attribute == 2 ? (long)*value : standin_pool_limit;
    return 0;
}

#ifdef NEW
int cuptiIsTracingSessionRunning(uint8_t *is_running) {
    *is_running = callbacks != NULL;
    return 0;
}

int cuptiActivityGetAttribute(uint32_t attribute, size_t *bytes, void *value) {
    return 0;
}

int cuptiActivityRegisterTimestampCallback(void *clock) {
    return kinds ? 14 : 0;
}

int cuptiActivityGetEnabledKinds(void *subscriber, uint32_t *listed, uint32_t *bytes, uint32_t *count) {
    *count = 0;
    for (uint64_t left = kinds; left; left &= left - 1, ++*count)
        if (*count < *bytes / sizeof *listed)
            listed[*count] = (uint32_t)__builtin_ctzll(left);
    return 0;
}

int cuptiActivityGetStructSize(uint32_t kind, uint32_t version, size_t *bytes) {
    *bytes = RECORD_BYTES;
    return 0;
}
#endif

int standin_other_kinds(void) {
    return __builtin_popcountll(kinds & ~(1ull << 10));
}

/* Gives whether every record of the buffer is now whole. */
static bool fill_in_times(struct buffer *buffer, bool *is_waiting, bool forced) {
    bool is_whole = true;
    for (size_t i = 0; i < buffer->count; i++) {
        uint8_t *record = buffer->bytes + i * RECORD_BYTES;
        uint64_t *times_ns = buffer->times_ns[i];
        if (FIELD(record, uint32_t, 0) == 10)
            continue;
        bool *waits = &is_waiting[FIELD(record, uint32_t, 40)];
        *waits = (*waits && !forced) || times_ns[1] > now_ns();
        if (!*waits)
            memcpy(record + 16, times_ns, 16);
        if (*waits && !forced) {
            is_whole = false;
            continue;
        }
        FIELD(record, uint32_t, 0) = 10;
        uint64_t **graph_end_ns = &graph_ends_ns[FIELD(record, int64_t, 96) % 1024];
        *graph_end_ns = *graph_end_ns == &times_ns[1] ? NULL : *graph_end_ns;
    }
    return is_whole;
}

int cuptiActivityFlushAll(uint32_t forced) {
    pthread_mutex_lock(&lock);
    bool is_waiting[16] = {0};
    last = NULL;
    for (struct buffer **link = &first, *buffer; (buffer = *link);) {
        buffer->is_closed = true;
        if (fill_in_times(buffer, is_waiting, forced)) {
            callbacks->complete(NULL, 0, buffer->bytes, buffer->size, buffer->count * RECORD_BYTES);
            *link = buffer->next;
            free(buffer);
        } else {
            link = &(last = buffer)->next;
        }
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuptiActivityGetNextRecord(uint8_t *bytes, size_t valid_bytes, uint8_t **record) {
    uint8_t *next = *record ? *record + RECORD_BYTES : bytes;
    if (next >= bytes + valid_bytes)
        return 12;
    *record = next;
    return FIELD(next, uint32_t, 0) == 10 ? 0 : 21;
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    pthread_mutex_lock(&lock);
    *count = dropped, dropped = 0;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* Another tool in the same process, as torch.profiler is. It ignores buffers that are not its own. */
#define TOOL_BUFFER_BYTES (1 << 20)
long standin_tool_records;

static void tool_request(uint8_t **bytes, size_t *size, size_t *most_records) {
    *bytes = malloc(*size = TOOL_BUFFER_BYTES);
}

static void tool_complete(void *context, uint32_t stream, uint8_t *bytes, size_t size, size_t valid_bytes) {
    if (size == TOOL_BUFFER_BYTES) {
        standin_tool_records += (long)(valid_bytes / RECORD_BYTES);
        free(bytes);
    }
}

void standin_start_tool(bool with_copies) {
    cuptiActivityRegisterCallbacks(tool_request, tool_complete);
    if (with_copies)
        cuptiActivityEnable(1);
    cuptiActivityEnable(10);
}
