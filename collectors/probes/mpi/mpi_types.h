/* The sizes of datatypes. The probe asks for one only after the program's own call has accepted the handle:
 * asking about an invalid one would raise an error of our own, which may end the job. */
#pragma once

#include "mpi_handles.h"

#pragma GCC visibility push(hidden)

#define TYPE_BITS 8

/* Each thread has its own table of these, so it takes no lock. */
struct known_type {
    struct handle_entry entry;
    uint64_t bytes;
    uint64_t known_at; /* in ticks */
};

/* When a datatype with this hash was last freed, in ticks. MPI reuses handles. */
extern uint64_t type_freed_at[1 << TYPE_BITS];

const struct known_type *look_up_type(struct handle_table *types, word handle, uint64_t call_start);

/* NULL if the size cannot be known. */
ALWAYS_INLINE const struct known_type *find_type(struct handle_table *types, word argument, uint64_t call_start) {
    word handle = argument & mpi.handle_mask;
    const struct known_type *type = find_handle(types, handle);
    if (UNLIKELY(!type || type->known_at <= type_freed_at[hash_of_handle(handle, TYPE_BITS)]))
        return look_up_type(types, handle, call_start);
    return type;
}

#pragma GCC visibility pop
