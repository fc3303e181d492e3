/* CUDA graphs. We read a graph's kernels when the job makes it executable, and count them at each replay. */
#pragma once

#include "cuda_hooks.h"

/* False if the driver lacks a function that this needs. */
bool load_graph_functions(void);

int launch_graph(const struct call *call, void *stream, bool is_counted);

/* The hooks of the calls that make, change and destroy graphs. */
int on_instantiate(const struct call *call);
int on_update(const struct call *call);
int on_set_kernel_node(const struct call *call);
int on_set_node(const struct call *call);
int on_enable_node(const struct call *call);
int on_destroy_executable(const struct call *call);
int on_destroy_graph(const struct call *call);

/* Adds the replays since the last call to the counts of the graphs' kernels. */
void count_replays(void);
