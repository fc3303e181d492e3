#include "cuda_tally.h"

#include "cuda_counts.h"
#include "cuda_rhythm.h"
#include "../shared/old_glibc.h"

/* The oldest unfinished launch may only be waiting for a copy. After this long it counts as running. */
#define LONG_NS 1000000000u
/* A sampled kernel stands for others like it, but a wait of 30 s is not one of many. */
#define MAX_INFERRED_NS 2000000000u

static struct device {
    const struct kernel_record *oldest; /* the oldest unfinished launch of this round */
    uint32_t oldest_weight;
    const struct kernel_record *watched; /* NULL once a forced flush has taken it; `running` then stays */
    struct kernel_record running;
    bool is_running, is_weighted;
    uint64_t since_ns, credited_ns, active_ns;
    int64_t last_grid_id;
    uint32_t last_correlation;
    bool may_run_unseen;
} devices[CUDA_DEVICES];
static uint32_t last_device;

static uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static bool is_later(uint32_t correlation, uint32_t other) {
    return (int32_t)(correlation - other) > 0;
}

static bool share_stream(const struct kernel_record *a, const struct kernel_record *b) {
    return a->context == b->context && a->stream == b->stream;
}

static void note_longest(struct cuda_count *count, uint64_t time_ns) {
    if (count && time_ns > count->longest_ns)
        count->longest_ns = time_ns;
}

static void begin_writing(void) {
    __atomic_store_n(&body->sequence, body->sequence | 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

void tally_begin(size_t dropped_records) {
    begin_writing();
    body->devices[last_device].calls += dropped_records;
}

void tally_finished(const struct kernel_record *record, uint32_t weight) {
    if (record->device >= CUDA_DEVICES || !record->name)
        return;
    struct device *device = &devices[last_device = record->device];
    bool is_watched = device->is_running && record == device->watched;
    if (!record->start_ns || record->end_ns < record->start_ns) { /* from a forced flush */
        bool is_shown = is_watched && device->credited_ns;
        count_add(is_shown ? count_of(record) : NULL, record, weight, 0);
        if (is_watched)
            device->watched = NULL, device->is_running = is_shown;
        return;
    }
    if (device->is_running && !device->watched && share_stream(record, &device->running)) {
        note_longest(count_of(&device->running), device->credited_ns);
        device->is_running = false;
    }
    uint64_t time_ns = record->end_ns - record->start_ns, calls = rhythm_note(record, weight);
    uint64_t credit_ns = least(time_ns * calls, time_ns + MAX_INFERRED_NS);
    if (is_watched) {
        credit_ns -= least(device->credited_ns, credit_ns);
        device->is_running = false;
    }
    if (calls) {
        struct cuda_count *count = count_of(record);
        count_add(count, record, calls, credit_ns);
        note_longest(count, time_ns);
    }
    if (!is_later(device->last_correlation, record->correlation)) {
        device->last_correlation = record->correlation;
        device->last_grid_id = record->grid_id;
        device->may_run_unseen = weight != 1 || body->state == CUDA_SAMPLED;
    }
    device->active_ns = body->clock_ns;
}

void tally_unfinished(const struct kernel_record *record, uint32_t weight) {
    if (record->device >= CUDA_DEVICES || !record->name)
        return;
    struct device *device = &devices[record->device];
    const struct kernel_record *oldest = device->oldest;
    if (!oldest || is_later(oldest->correlation, record->correlation) ||
        (oldest->correlation == record->correlation && record->grid_id < oldest->grid_id)) {
        device->oldest = record;
        device->oldest_weight = weight;
    }
}

void tally_pause(void) {
    for (size_t i = 0; i < CUDA_DEVICES; i++)
        devices[i].may_run_unseen = true;
}

bool is_held_back(const struct kernel_record *record) {
    return record->device < CUDA_DEVICES && body->devices[record->device].running_ns >= LONG_NS &&
           !share_stream(record, &devices[record->device].running);
}

static void watch_oldest(struct device *device) {
    const struct kernel_record *oldest = device->oldest;
    device->oldest = NULL;
    /* A kernel's mark is cleared only by CUPTI, so the watched one stays until its record is read. */
    if (!oldest || device->is_running)
        return;
    /* After a pause it may be queued behind a launch that we did not see, and must not be blamed for it. */
    if (device->oldest_weight != 1 && oldest->grid_id != device->last_grid_id + 1 && !is_nccl(oldest->name))
        return;
    device->watched = oldest;
    device->running = *oldest;
    device->is_running = true;
    device->is_weighted = device->oldest_weight != 1;
    device->since_ns = body->clock_ns;
    device->credited_ns = 0;
}

/* Its time so far counts at once, up to its shape's mean at first, so that short windows come out even. */
static void credit_running(struct device *device, struct cuda_device *shown) {
    uint64_t age_ns = body->clock_ns - device->since_ns;
    if (!age_ns || (device->is_weighted && age_ns < LONG_NS))
        return;
    if (device->watched) /* at first sight, the launch may not have finished writing it */
        device->running = *device->watched;
    struct cuda_count *count = count_of(&device->running);
    uint64_t ended_ns = count ? count->time_ns - least(device->credited_ns, count->time_ns) : 0;
    uint64_t mean_ns = count && count->calls ? ended_ns / count->calls : 0;
    uint64_t credit_ns = age_ns >= LONG_NS ? age_ns : least(age_ns, mean_ns);
    if (credit_ns > device->credited_ns) {
        count_add(count, &device->running, 0, credit_ns - device->credited_ns);
        device->credited_ns = credit_ns;
    }
    device->active_ns = body->clock_ns;
    if (count && age_ns >= LONG_NS) {
        shown->running_slot = (uint32_t)(count - body->counts);
        shown->running_ns = age_ns;
    }
}

void tally_end(uint64_t clock_ns) {
    begin_writing();
    body->sampled_ns += body->state == CUDA_SAMPLED ? clock_ns - body->clock_ns : 0;
    body->clock_ns = clock_ns;
    for (size_t i = 0; i < CUDA_DEVICES; i++) {
        struct device *device = &devices[i];
        struct cuda_device *shown = &body->devices[i];
        watch_oldest(device);
        shown->running_ns = 0;
        if (device->is_running)
            credit_running(device, shown);
        shown->quiet_ns = clock_ns - device->active_ns;
        shown->blind = device->may_run_unseen && shown->quiet_ns >= LONG_NS;
    }
    __atomic_store_n(&body->sequence, body->sequence + 1, __ATOMIC_RELEASE);
}
