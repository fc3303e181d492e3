#include "cuda_rhythm.h"

#include "cuda_counts.h"
#include "cuda_graphs.h"
#include "../shared/old_glibc.h"

#define RATE_OVER_NS 1e9
#define GRAPHS_REMEMBERED_NS 5000000000u

/* Tracing slows a launch, so a window holds up to a tenth too few of them. Grid ids count every launch,
 * traced or not, and so tell by how much. */
#define COMPARED_OVER_RECORDS 4096
#define MIN_CORRECTION 0.8
#define MAX_CORRECTION 1.3

static double rate_per_s, carry;
static uint64_t launches, quiet_ns, graphs_fresh_ns;
static bool has_nccl;
static struct {
    uint32_t context;
    int64_t grid_id;
    double counted, estimated;
} contexts[CUDA_DEVICES];

static double correction(const struct kernel_record *record, uint32_t weight) {
    __typeof__(*contexts) *context = &contexts[record->device];
    if (context->context != record->context)
        context->context = record->context, context->grid_id = record->grid_id;
    int64_t launched = record->grid_id > context->grid_id ? record->grid_id - context->grid_id : 0;
    context->grid_id += launched;
    if (weight <= 1 || uses_graphs())
        return 1;
    context->counted += (double)launched - context->counted / COMPARED_OVER_RECORDS;
    context->estimated += weight - context->estimated / COMPARED_OVER_RECORDS;
    double ratio = context->counted / context->estimated;
    return ratio < MIN_CORRECTION ? MIN_CORRECTION : ratio > MAX_CORRECTION ? MAX_CORRECTION : ratio;
}

uint32_t rhythm_note(const struct kernel_record *record, uint32_t weight) {
    has_nccl = has_nccl || is_nccl(record->name);
    quiet_ns = 0;
    if (cupti.record_bytes && record->graph) {
        graphs_note_finished(record);
        graphs_fresh_ns = GRAPHS_REMEMBERED_NS;
    } else {
        carry += weight * correction(record, weight);
        weight = (uint32_t)carry;
        carry -= weight;
    }
    launches += weight;
    return weight;
}

void rhythm_advance(uint64_t span_ns) {
    rate_per_s = (rate_per_s * RATE_OVER_NS + (double)launches * 1e9) / (RATE_OVER_NS + (double)span_ns);
    launches = 0;
    if ((double)(quiet_ns += span_ns) > RATE_OVER_NS)
        rate_per_s = 0;
    graphs_fresh_ns -= span_ns < graphs_fresh_ns ? span_ns : graphs_fresh_ns;
}

double launches_per_s(void) {
    return rate_per_s;
}

bool uses_nccl(void) {
    return has_nccl;
}

bool uses_graphs(void) {
    return graphs_fresh_ns > 0;
}
