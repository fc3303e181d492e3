#define _GNU_SOURCE
#include "loaded_objects.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NOT_LOADED (-1)

static const Elf64_Phdr *segment_at(const struct object *object, uint32_t type, const void *address) {
    for (int i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        if (segment->p_type == type && (uintptr_t)address - object->base - segment->p_vaddr < segment->p_memsz)
            return segment;
    }
    return NULL;
}

bool contains(const struct object *object, const void *address) {
    return segment_at(object, PT_LOAD, address) != NULL;
}

static uintptr_t dynamic_value(const struct object *object, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = object->dynamic; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* glibc adds the base to these in place, unless they are in read-only memory. */
static const void *dynamic_address(const struct object *object, Elf64_Sxword tag) {
    uintptr_t value = dynamic_value(object, tag);
    return (const void *)(!value || contains(object, (void *)value) ? value : object->base + value);
}

static struct relocations read_relocations(const struct object *object, Elf64_Sxword table, Elf64_Sxword size) {
    const Elf64_Rela *first = dynamic_address(object, table);
    return (struct relocations){first, first ? first + dynamic_value(object, size) / sizeof *first : NULL};
}

static struct object object_from(const struct dl_phdr_info *info) {
    return (struct object){
        .base = info->dlpi_addr,
        .path = info->dlpi_name,
        .segments = info->dlpi_phdr,
        .segment_count = info->dlpi_phnum,
    };
}

static void read_tables(struct object *object) {
    for (int i = 0; i < object->segment_count; i++)
        if (object->segments[i].p_type == PT_DYNAMIC)
            object->dynamic = (const Elf64_Dyn *)(object->base + object->segments[i].p_vaddr);
    object->symbols = dynamic_address(object, DT_SYMTAB);
    object->strings = dynamic_address(object, DT_STRTAB);
    object->gnu_hash = dynamic_address(object, DT_GNU_HASH);
    object->old_hash = dynamic_address(object, DT_HASH);
    object->file_name = basename(object->path);
    object->soname = object->strings ? object->strings + dynamic_value(object, DT_SONAME) : "";
    object->calls = read_relocations(object, DT_JMPREL, DT_PLTRELSZ);
    object->data = read_relocations(object, DT_RELA, DT_RELASZ);
    if (object->data.first)
        object->data.first += dynamic_value(object, DT_RELACOUNT); /* these name no symbol */
}

struct search {
    const void *address;
    struct object *found;
};

static int stop_at_address(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    *search->found = object_from(info);
    return contains(search->found, search->address);
}

bool find_object_at(const void *address, struct object *object) {
    if (!dl_iterate_phdr(stop_at_address, &(struct search){address, object}))
        return false;
    read_tables(object);
    return true;
}

static void *function_if_named(const struct object *object, uint32_t index, const char *name) {
    const Elf64_Sym *symbol = &object->symbols[index];
    bool is_function = symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
    if (is_function && !strcmp(object->strings + symbol->st_name, name))
        return (void *)(object->base + symbol->st_value);
    return NULL;
}

static void *look_up_by_gnu_hash(const struct object *object, const char *name) {
    uint32_t hash = 5381;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    /* The table is four numbers, a Bloom filter of 64-bit words, the buckets and the chains. */
    const uint32_t *table = object->gnu_hash, bucket_count = table[0], first_hashed = table[1];
    const uint32_t *buckets = table + 4 + 2 * table[2], *chains = buckets + bucket_count;
    for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
        void *function = function_if_named(object, index, name);
        if (function || chains[index - first_hashed] & 1)
            return function;
    }
    return NULL;
}

void *defined_in(const struct object *object, const char *name) {
    if (object->gnu_hash)
        return look_up_by_gnu_hash(object, name);
    void *function = NULL;
    uint32_t symbol_count = object->old_hash ? object->old_hash[1] : 0;
    for (uint32_t index = 1; !function && index < symbol_count; index++)
        function = function_if_named(object, index, name);
    return function;
}

/* This runs in every process, so it calls nothing that a sanitizer intercepts. */
static bool starts_with(const char *name, const char *prefix) {
    while (*prefix && *prefix == *name)
        prefix++, name++;
    return !*prefix;
}

static bool any_starts_with(const struct object *object, struct relocations list, const char *prefix) {
    for (const Elf64_Rela *relocation = list.first; relocation < list.end; relocation++)
        if (starts_with(object->strings + symbol_of(object, relocation)->st_name, prefix))
            return true;
    return false;
}

bool refers_to(const struct object *object, const char *prefix) {
    return any_starts_with(object, object->calls, prefix) || any_starts_with(object, object->data, prefix);
}

void write_slot(const struct object *object, void **slot, void *value) {
    const Elf64_Phdr *segment = segment_at(object, PT_LOAD, slot);
    if (!segment || !(segment->p_flags & PF_W))
        return;
    /* The loader has made the RELRO segment read-only, except for a last page that it only partly fills. */
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE), page = (uintptr_t)slot & -page_bytes;
    bool read_only = segment_at(object, PT_GNU_RELRO, (void *)(page + page_bytes - 1)) != NULL;
    if (read_only && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE) != 0)
        return;
    *slot = value;
    if (read_only)
        mprotect((void *)page, page_bytes, PROT_READ);
}

static int add_object(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    struct scope *scope = argument;
    struct object *objects = realloc(scope->objects, (size_t)(scope->object_count + 1) * sizeof *objects);
    if (!objects)
        return 1;
    scope->objects = objects;
    objects[scope->object_count] = object_from(info);
    read_tables(&objects[scope->object_count++]);
    return 0;
}

/* The index of the library that a DT_NEEDED entry stands for, or NOT_LOADED. */
static int find_dependency(const struct scope *scope, const char *needed) {
    for (int i = 0; i < scope->object_count; i++)
        if (!strcmp(scope->objects[i].soname, needed) || !strcmp(scope->objects[i].path, needed))
            return i;
    for (int i = 0; i < scope->object_count; i++)
        if (!strcmp(scope->objects[i].file_name, basename(needed)))
            return i;
    return NOT_LOADED;
}

static bool needs(const struct scope *scope, int user, int library) {
    const struct object *object = &scope->objects[user], *candidate = &scope->objects[library];
    for (const Elf64_Dyn *entry = object->dynamic; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag != DT_NEEDED)
            continue;
        const char *needed = object->strings + entry->d_un.d_val;
        if (!strcmp(basename(needed), candidate->file_name) && find_dependency(scope, needed) == library)
            return true;
    }
    return false;
}

/* The object that the program asked the loader for, and that brought this one with it. */
static int find_root(const struct scope *scope, int index) {
    for (int earlier = 0; earlier < index; earlier++)
        if (needs(scope, earlier, index))
            return find_root(scope, earlier);
    return index;
}

static void add_member(struct scope *scope, int index) {
    for (int i = 0; i < scope->member_count; i++)
        if (scope->members[i] == index)
            return;
    scope->members[scope->member_count++] = index;
}

/* The loader searches the root and its dependencies, breadth first. */
bool open_scope(const struct object *object, struct scope *scope) {
    *scope = (struct scope){.complete = true};
    if (dl_iterate_phdr(add_object, scope) || !(scope->members = calloc((size_t)scope->object_count, sizeof(int))))
        return false;
    for (int i = 0; i < scope->object_count; i++)
        if (scope->objects[i].dynamic == object->dynamic)
            add_member(scope, find_root(scope, i));
    for (int i = 0; i < scope->member_count; i++) {
        const struct object *member = &scope->objects[scope->members[i]];
        for (const Elf64_Dyn *entry = member->dynamic; entry && entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag != DT_NEEDED)
                continue;
            int dependency = find_dependency(scope, member->strings + entry->d_un.d_val);
            if (dependency == NOT_LOADED)
                scope->complete = false;
            else
                add_member(scope, dependency);
        }
    }
    return true;
}

void *defined_in_scope(const struct scope *scope, const char *name) {
    void *function = NULL;
    for (int i = 0; !function && i < scope->member_count; i++)
        function = defined_in(&scope->objects[scope->members[i]], name);
    return function;
}

void close_scope(struct scope *scope) {
    free(scope->objects);
    free(scope->members);
}
