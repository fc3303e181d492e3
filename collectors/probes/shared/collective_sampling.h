/* Which collectives a rank keeps, so that their times can be compared across ranks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SAMPLED_FROM_US 4000
#define GOLDEN_RATIO 0x9e3779b97f4a7c15 /* 2^64 over it, which mixes all bits of a factor into the top ones */

/* Every member draws the same bar, between 0 and SAMPLED_FROM_US, and keeps the collective if it took
 * longer. So all keep it exactly when the shortest time passes the bar, and a rank keeps at most 250 a
 * second on average, however many it makes. Multiples of the golden ratio spread more evenly than a hash.
 * `duration` and `sampled_from` may have any one unit. */
static inline bool is_sampled(uint64_t group_id, uint64_t sequence, uint64_t duration, uint64_t sampled_from) {
    return duration > ((group_id + sequence) * GOLDEN_RATIO >> 32) * sampled_from >> 32;
}

/* A short collective also stands for those that were not kept. */
static inline uint64_t sample_weight_us(uint64_t duration_us) {
    return duration_us > SAMPLED_FROM_US ? duration_us : SAMPLED_FROM_US;
}
