#include "cuda_rhythm.h"

#include <string.h>

#include "cuda_counts.h"
#include "../shared/old_glibc.h"

#define RATE_OVER_NS 1e9
#define GRAPHS_REMEMBERED_NS 5000000000u
#define GRAPH_PLACES 256

/* Tracing slows a launch, so a window holds up to a tenth too few of them. Grid ids count every launch,
 * traced or not, and so tell by how much. */
#define COMPARED_OVER_RECORDS 4096
#define LEAST_CORRECTION 0.8
#define MOST_CORRECTION 1.3

static double rate_per_s, carry;
static uint64_t launches, quiet_ns, graphs_fresh_ns;
static bool has_nccl;
static struct {
    uint32_t context;
    int64_t grid_id;
    double counted, estimated;
} contexts[CUDA_DEVICES];
static struct {
    uint32_t id, correlation;
    uint64_t start_ns, period_ns;
} graphs[GRAPH_PLACES];

static void note_graph(const struct kernel_record *record) {
    __typeof__(*graphs) *graph = &graphs[record->graph % GRAPH_PLACES];
    graphs_fresh_ns = GRAPHS_REMEMBERED_NS;
    if (graph->id == record->graph && graph->correlation == record->correlation)
        return;
    uint64_t period_ns = graph->id == record->graph ? record->start_ns - graph->start_ns : UINT64_MAX;
    if (graph->id && period_ns > graph->period_ns)
        graph->period_ns = period_ns;
    graph->id = record->graph, graph->correlation = record->correlation, graph->start_ns = record->start_ns;
}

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
    return ratio < LEAST_CORRECTION ? LEAST_CORRECTION : ratio > MOST_CORRECTION ? MOST_CORRECTION : ratio;
}

uint32_t rhythm_note(const struct kernel_record *record, uint32_t weight) {
    has_nccl = has_nccl || is_nccl(record->name);
    quiet_ns = 0;
    if (cupti.record_bytes && record->graph) {
        note_graph(record);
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

uint64_t take_graph_period_ns(void) {
    uint64_t longest_ns = 0;
    for (size_t i = 0; i < GRAPH_PLACES; i++) {
        uint64_t period_ns = graphs[i].id && !graphs[i].period_ns ? UINT64_MAX : graphs[i].period_ns;
        longest_ns = period_ns > longest_ns ? period_ns : longest_ns;
    }
    memset(graphs, 0, sizeof graphs);
    return longest_ns ? longest_ns : UINT64_MAX;
}
