/* The loop of the probe's thread. It reads CUPTI's kernel records, and pauses the tracing for most of the time
 * when launches are frequent. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "cuda_body.h"

#define MS 1000000ull

/* Set when the process exits. */
extern atomic_bool is_exiting;

void sleep_ns(uint64_t span_ns);

/* Runs until the process exits or another tool takes over. If `is_leased`, it also ends, with the tracing
 * paused, once no collector renews the lease. Gives the state in which it ended. */
enum cuda_state trace(bool is_leased);
