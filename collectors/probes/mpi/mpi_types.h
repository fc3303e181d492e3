/* The sizes of datatypes. The probe asks for one only after the program's own call has accepted the handle:
 * asking about an invalid one would raise an error of our own, which may end the job. */
#pragma once

#include "mpi_handles.h"

#pragma GCC visibility push(hidden)

#define TYPE_BITS 8

/* One to a thread, indexed by the handle's hash. */
struct type_cache {
    struct known_type {
        word handle;
        uint64_t bytes;
        uint64_t known_at; /* in ticks */
    } entries[1 << TYPE_BITS];
};

/* When a datatype with this hash was last freed, in ticks. MPI reuses handles. */
extern uint64_t type_freed_at[1 << TYPE_BITS];

const struct known_type *look_up_type(struct known_type *entry, word handle, uint64_t call_start);

/* NULL if the size cannot be known. */
ALWAYS_INLINE const struct known_type *find_type(struct type_cache *cache, word argument, uint64_t call_start) {
    word handle = argument & mpi.handle_mask;
    size_t hash = hash_of_handle(handle, TYPE_BITS);
    struct known_type *entry = &cache->entries[hash];
    if (UNLIKELY(entry->handle != handle || entry->known_at <= type_freed_at[hash]))
        return look_up_type(entry, handle, call_start);
    return entry;
}

#pragma GCC visibility pop
