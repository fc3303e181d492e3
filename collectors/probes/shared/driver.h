/* The few functions of the CUDA driver that the probes call, declared here so that they build without NVIDIA's
 * headers. Each gives 0 for success. Contexts, streams, events, functions and graphs are all plain pointers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "old_glibc.h"

#define DRIVER_LIBRARY "libcuda.so.1"

extern __attribute__((visibility("hidden"))) struct driver {
    int (*current_context)(void **context);
    int (*stream_context)(void *stream, void **context);
    int (*stream_is_capturing)(void *stream, int *status);
    int (*exchange_capture_mode)(int *mode);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*context_id)(void *context, unsigned long long *id); /* NULL before CUDA 12.0 */
    int (*create_event)(void **event, unsigned flags);
    int (*record_event)(void *event, void *stream);
    int (*query_event)(void *event);
    int (*time_between)(float *ms, void *start, void *end);
    int (*destroy_event)(void *event);
} driver;

/* Fills `driver`. False unless the job has loaded the driver itself. Any thread may call it, and often. */
bool driver_load(void);

/* Any other function of the driver, or NULL. */
void *driver_function(const char *name);
