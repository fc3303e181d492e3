#include "cuda_graphs.h"

#include "../shared/old_glibc.h"

#define SETS 256
#define WAYS 8 /* a graph can lie in so many slots, so no search is longer */

/* Nothing is ever cleared: each half of a slot counts only while its number is the current one. */
static struct graph {
    uint32_t id;

    uint64_t window;
    uint32_t correlation; /* of its last finished launch */
    uint64_t start_ns;
    bool is_repeated;

    uint64_t round;
    int64_t last_node; /* the grid id of the last that counts; a launch that reaches it has passed the rest */
    bool is_exposed;
} graphs[SETS][WAYS];

static uint64_t this_window = 1, this_round = 1, longest_period_ns;
static size_t unrepeated_count, exposed_count;

/* NULL if every slot of its set holds another graph with unfinished records. A graph that loses its slot
 * counts as seen once, which asks for the longest window. */
static struct graph *graph_of(uint32_t id) {
    struct graph *set = graphs[(id * 2654435761u >> 16) % SETS], *oldest = NULL;
    for (struct graph *graph = set; graph < set + WAYS; graph++) {
        if (graph->id == id)
            return graph;
        if (graph->round != this_round && (!oldest || graph->window < oldest->window))
            oldest = graph;
    }
    if (oldest)
        *oldest = (struct graph){.id = id};
    return oldest;
}

void graphs_note_finished(const struct kernel_record *record) {
    struct graph *graph = graph_of(record->graph);
    if (!graph) {
        unrepeated_count++;
        return;
    }
    if (graph->window != this_window) {
        graph->window = this_window;
        graph->is_repeated = false;
        unrepeated_count++;
    } else if (graph->correlation == record->correlation) {
        return;
    } else {
        if (record->start_ns - graph->start_ns > longest_period_ns)
            longest_period_ns = record->start_ns - graph->start_ns;
        if (!graph->is_repeated)
            unrepeated_count--;
        graph->is_repeated = true;
    }
    graph->correlation = record->correlation;
    graph->start_ns = record->start_ns;
}

uint64_t take_graph_period_ns(void) {
    uint64_t period_ns = unrepeated_count || !longest_period_ns ? UINT64_MAX : longest_period_ns;
    this_window++;
    unrepeated_count = longest_period_ns = 0;
    return period_ns;
}

void graphs_begin_round(void) {
    this_round++;
    exposed_count = 0;
}

void graphs_note_unfinished(const struct kernel_record *record, uint32_t weight) {
    if (!record->graph)
        return;
    struct graph *graph = graph_of(record->graph);
    bool was_exposed = graph && graph->round == this_round && graph->is_exposed;
    if (weight) {
        if (!was_exposed)
            exposed_count++;
        if (graph)
            graph->round = this_round, graph->last_node = record->grid_id, graph->is_exposed = true;
    } else if (was_exposed && graph->last_node == record->grid_id) {
        graph->is_exposed = false;
        exposed_count--;
    }
}

bool pause_would_overwrite(void) {
    return exposed_count > 0;
}
