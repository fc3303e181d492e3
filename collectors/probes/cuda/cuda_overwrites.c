#include "cuda_overwrites.h"

#include "../shared/old_glibc.h"

#define MOST_GRAPHS 1024

/* Of each graph, the last node that counts. A launch that has reached it again has passed all before it. */
static struct node {
    uint32_t graph;
    bool is_exposed;
    int64_t grid_id;
} nodes[MOST_GRAPHS];
static size_t node_count, last_found;

void overwrites_forget(void) {
    node_count = 0;
}

/* The search starts where the last one ended, since a launch's records lie together. */
static struct node *node_of(uint32_t graph) {
    for (size_t tried = 0; tried < node_count; tried++, last_found++)
        if (nodes[last_found %= node_count].graph == graph)
            return &nodes[last_found];
    return NULL;
}

void overwrites_note(const struct kernel_record *record, uint32_t weight) {
    if (!record->graph || node_count == MOST_GRAPHS)
        return;
    struct node *node = node_of(record->graph);
    if (weight)
        *(node ? node : &nodes[node_count++]) = (struct node){record->graph, true, record->grid_id};
    else if (node && node->grid_id == record->grid_id)
        node->is_exposed = false;
}

bool pause_would_overwrite(void) {
    for (size_t i = 0; i < node_count; i++)
        if (nodes[i].is_exposed)
            return true;
    return node_count == MOST_GRAPHS; /* the others are unknown */
}
