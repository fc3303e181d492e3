/* Reads the tables of the executable and libraries that are loaded. It never opens one: dlopen from inside
 * the loader would run constructors out of their order. */
#pragma once

#include <link.h>
#include <stdbool.h>

#include "old_glibc.h"

#pragma GCC visibility push(hidden)

struct relocations {
    const Elf64_Rela *first, *end;
};

struct object {
    uintptr_t base;
    const char *path, *file_name, *soname;
    const Elf64_Phdr *segments;
    int segment_count;
    const Elf64_Dyn *dynamic;
    const Elf64_Sym *symbols;
    const char *strings;
    const uint32_t *gnu_hash, *old_hash;
    struct relocations data, calls; /* those in `calls` may be bound lazily, at the first call */
};

/* The libraries in which the loader looks for an object's symbols, after those that are global. */
struct scope {
    struct object *objects; /* all that are loaded, in that order */
    int object_count;
    int *members; /* indexes into `objects`, in the order of the search */
    int member_count;
    bool complete; /* every dependency was identified */
};

bool find_object_at(const void *address, struct object *object);
bool contains(const struct object *object, const void *address);

/* The address of a function that this object defines, or NULL. */
void *defined_in(const struct object *object, const char *name);

static inline const Elf64_Sym *symbol_of(const struct object *object, const Elf64_Rela *relocation) {
    return &object->symbols[ELF64_R_SYM(relocation->r_info)];
}

/* Whether the object uses a symbol whose name starts so. */
bool refers_to(const struct object *object, const char *prefix);

/* Changes an address that the loader has filled in. */
void write_slot(const struct object *object, void **slot, void *value);

/* False if there is no memory for it. Call `close_scope` in either case. */
bool open_scope(const struct object *object, struct scope *scope);
void *defined_in_scope(const struct scope *scope, const char *name);
void close_scope(struct scope *scope);

#pragma GCC visibility pop
