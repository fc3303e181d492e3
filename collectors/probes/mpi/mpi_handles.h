/* A hash table from MPI's handles to what the probe knows of them. It grows, so a look-up takes the same time
 * at any size. Its user locks it. */
#pragma once

#include "mpi_library.h"

#pragma GCC visibility push(hidden)

/* The first member of the struct that a table holds. */
struct handle_entry {
    struct handle_entry *next;
    word handle;
};

struct handle_table {
    struct handle_entry **chains; /* 2**bits of them */
    unsigned bits;
    size_t entries;
};

ALWAYS_INLINE size_t hash_of_handle(word handle, unsigned bits) {
    return handle * GOLDEN_RATIO >> (64 - bits);
}

ALWAYS_INLINE void *find_handle(const struct handle_table *table, word handle) {
    struct handle_entry *entry = table->chains ? table->chains[hash_of_handle(handle, table->bits)] : NULL;
    while (entry && entry->handle != handle)
        entry = entry->next;
    return entry;
}

/* The handle's entry, which is zeroed if it is new. NULL if there is no memory. */
void *add_handle(struct handle_table *table, word handle, size_t entry_bytes);

void remove_handle(struct handle_table *table, word handle);

#pragma GCC visibility pop
