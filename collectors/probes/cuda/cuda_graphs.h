/* What the records show of each CUDA graph: how often it is launched, and whether a pause is safe. */
#pragma once

#include "cuda_cupti.h"

void graphs_note_finished(const struct kernel_record *record);

/* The longest time between two launches of one graph since the last call; UINT64_MAX unless each graph that
 * ran was seen at least twice. */
uint64_t take_graph_period_ns(void);

/* Each round of reading forgets the unfinished records of the last, and notes them again in launch order. */
void graphs_begin_round(void);
void graphs_note_unfinished(const struct kernel_record *record, uint32_t weight);

/* A graph that runs untraced still writes its end times over those of its last traced launch, until they are
 * read. This tells whether that would harm a record that counts. */
bool pause_would_overwrite(void);
