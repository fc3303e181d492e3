#include "mpi_handles.h"

#include <stdlib.h>

#define FIRST_BITS 8

static size_t chain_count(const struct handle_table *table) {
    return table->chains ? (size_t)1 << table->bits : 0;
}

static void insert(struct handle_table *table, struct handle_entry *entry) {
    struct handle_entry **chain = &table->chains[hash_of_handle(entry->handle, table->bits)];
    entry->next = *chain;
    *chain = entry;
}

static void grow(struct handle_table *table) {
    struct handle_table grown = {.bits = table->chains ? table->bits + 1 : FIRST_BITS, .entries = table->entries};
    grown.chains = calloc((size_t)1 << grown.bits, sizeof *grown.chains);
    if (!grown.chains)
        return;
    for (size_t i = 0; i < chain_count(table); i++) {
        for (struct handle_entry *entry = table->chains[i], *next; entry; entry = next) {
            next = entry->next;
            insert(&grown, entry);
        }
    }
    free(table->chains);
    *table = grown;
}

void *add_handle(struct handle_table *table, word handle, size_t entry_bytes) {
    struct handle_entry *entry = find_handle(table, handle);
    if (entry)
        return entry;
    if (table->entries >= chain_count(table))
        grow(table);
    if (!table->chains || !(entry = calloc(1, entry_bytes)))
        return NULL;
    entry->handle = handle;
    insert(table, entry);
    table->entries++;
    return entry;
}

void remove_handle(struct handle_table *table, word handle) {
    struct handle_entry *entry = find_handle(table, handle);
    if (!entry)
        return;
    struct handle_entry **link = &table->chains[hash_of_handle(handle, table->bits)];
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    table->entries--;
    free(entry);
}
