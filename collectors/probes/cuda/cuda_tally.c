#include "cuda_tally.h"

#include <string.h>

#include "cuda_counts.h"
#include "../shared/old_glibc.h"

/* A forced flush leaves a launch queue's worth of records without times, which is far fewer. */
#define MAX_UNTIMED_IN_A_ROW 50000

static struct device {
    const struct kernel_record *oldest;  /* the oldest unfinished launch of this round */
    const struct kernel_record *watched; /* NULL once a forced flush has taken it; `running` then stays */
    struct kernel_record running;
    bool is_running;
    uint64_t since_ns, credited_ns, active_ns;
} devices[CUDA_DEVICES];
static uint32_t last_device, untimed_in_a_row;

static uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static bool is_later(uint32_t correlation, uint32_t other) {
    return (int32_t)(correlation - other) > 0;
}

static bool share_stream(const struct kernel_record *a, const struct kernel_record *b) {
    return a->context == b->context && a->stream == b->stream;
}

/* Gives the counts of the record's shape, or NULL if it stays unlisted. */
static struct cuda_count *add(const struct kernel_record *record, bool is_listed, uint64_t calls, uint64_t time_ns) {
    struct cuda_shape shape = {
        .device = record->device,
        .registers = record->registers,
        .static_shared_bytes = record->static_shared_bytes,
        .dynamic_shared_bytes = record->dynamic_shared_bytes,
    };
    memcpy(shape.grid, record->grid, sizeof shape.grid);
    memcpy(shape.block, record->block, sizeof shape.block);
    struct cuda_count *count = is_listed && place_name(record->name, &shape.name_offset) ? count_of(&shape) : NULL;
    count_add(count, &shape, is_nccl(record->name), calls, time_ns);
    return count;
}

void tally_begin(size_t dropped_records) {
    counts_begin();
    body->devices[last_device].calls += dropped_records;
}

void tally_finished(const struct kernel_record *record) {
    if (record->device >= CUDA_DEVICES || !record->name)
        return;
    struct device *device = &devices[last_device = record->device];
    bool is_watched = device->is_running && record == device->watched;
    if (!record->start_ns || record->end_ns < record->start_ns) {
        bool is_shown = is_watched && device->credited_ns;
        add(record, is_shown, 1, 0);
        if (is_watched)
            device->watched = NULL, device->is_running = is_shown;
        untimed_in_a_row++;
        return;
    }
    if (device->is_running && !device->watched && share_stream(record, &device->running)) {
        count_longest(add(&device->running, true, 0, 0), device->credited_ns);
        device->is_running = false;
    }
    uint64_t time_ns = record->end_ns - record->start_ns;
    count_longest(add(record, true, 1, time_ns - (is_watched ? least(device->credited_ns, time_ns) : 0)), time_ns);
    device->is_running = device->is_running && !is_watched;
    device->active_ns = body->clock_ns;
    untimed_in_a_row = 0;
}

void tally_unfinished(const struct kernel_record *record) {
    if (record->device >= CUDA_DEVICES || !record->name)
        return;
    struct device *device = &devices[record->device];
    const struct kernel_record *oldest = device->oldest;
    if (!oldest || is_later(oldest->correlation, record->correlation) ||
        (oldest->correlation == record->correlation && record->grid_id < oldest->grid_id))
        device->oldest = record;
}

void tally_stop(void) {
    memset(devices, 0, sizeof devices);
    untimed_in_a_row = 0;
}

bool has_lost_times(void) {
    return untimed_in_a_row > MAX_UNTIMED_IN_A_ROW;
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
    device->watched = oldest;
    device->running = *oldest;
    device->is_running = true;
    device->since_ns = body->clock_ns;
    device->credited_ns = 0;
}

/* Its time so far counts at once, so that short windows come out even. At first that is only up to its shape's
 * mean, since the oldest unfinished launch may be waiting for a copy. */
static void credit_running(struct device *device, struct cuda_device *shown) {
    uint64_t age_ns = body->clock_ns - device->since_ns;
    if (!age_ns)
        return;
    if (device->watched) /* at first sight, the launch may not have finished writing it */
        device->running = *device->watched;
    struct cuda_count *count = add(&device->running, true, 0, 0);
    uint64_t ended_ns = count ? count->time_ns - least(device->credited_ns, count->time_ns) : 0;
    uint64_t mean_ns = count && count->calls ? ended_ns / count->calls : 0;
    uint64_t credit_ns = age_ns >= LONG_NS ? age_ns : least(age_ns, mean_ns);
    if (credit_ns > device->credited_ns) {
        add(&device->running, true, 0, credit_ns - device->credited_ns);
        device->credited_ns = credit_ns;
    }
    device->active_ns = body->clock_ns;
    if (count && age_ns >= LONG_NS) {
        shown->running_slot = (uint32_t)(count - body->counts);
        shown->running_ns = age_ns;
    }
}

void tally_end(void) {
    counts_begin();
    clock_advance();
    for (size_t i = 0; i < CUDA_DEVICES; i++) {
        struct device *device = &devices[i];
        struct cuda_device *shown = &body->devices[i];
        watch_oldest(device);
        shown->running_ns = shown->blind = 0;
        if (device->is_running)
            credit_running(device, shown);
        shown->quiet_ns = body->clock_ns - device->active_ns;
    }
    counts_end();
}
