/* Makes each caller reach the library that it would reach without the probe.
 *
 * The loader binds every use of a name that we export to us. That is right for the callers of one MPI. A library
 * with its own serial stubs, a second MPI, or a weak reference to a function that the MPI lacks would have been
 * bound to something else. So as each object is loaded, we work out what that is, and put it in place of ours.
 * A program with one MPI is left as it is, and no call pays for any of this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "mpi_calls.h"
#include "../shared/loaded_objects.h"
#include "../shared/loader_hook.h"

/* An object that has just been loaded. */
struct loaded {
    struct object object;
    struct object probe;
    struct scope scope;
    void *mpi; /* the PMPI_Comm_rank that it would reach */
};

static bool parse_name(const char *name, enum function *function, enum form *form) {
    *form = *name == 'P' ? PROFILING : PLAIN;
    if (strncmp(name + *form, "MPI_", 4))
        return false;
    name += *form + 4;
    for (*function = 0; *function < EXPORTED_FUNCTIONS; ++*function) {
        if (*name != *function_names[*function])
            continue;
        size_t length = strlen(function_names[*function]);
        if (strncmp(name, function_names[*function], length))
            continue;
        if (!strcmp(name + length, "_c"))
            *form |= LARGE;
        if (!name[length] || *form & LARGE)
            return true;
    }
    return false;
}

/* Whether it is in the MPI that we measure, or in a tool that passes calls on to it. Stubs pass nothing on. */
static bool leads_to_measured_mpi(const void *function) {
    struct object library;
    if (!find_object_at(function, &library))
        return false;
    void *its_own_mpi = defined_in(&library, "PMPI_Comm_rank");
    if (its_own_mpi)
        return its_own_mpi == measured_mpi;
    return refers_to(&library, "PMPI_") || refers_to(&library, "dlsym");
}

static void rebind(const struct loaded *loaded, const Elf64_Rela *relocation, bool is_call) {
    const Elf64_Sym *symbol = symbol_of(&loaded->object, relocation);
    const char *name = loaded->object.strings + symbol->st_name;
    enum function function;
    enum form form;
    void *ours = defined_in(&loaded->probe, name);
    if (!ours || !parse_name(name, &function, &form))
        return;
    void **slot = (void **)(loaded->object.base + relocation->r_offset);
    bool unbound = is_call && contains(&loaded->object, *slot); /* it points at the loader's stub until then */
    if ((unbound ? find_symbol(RTLD_DEFAULT, name) : *slot) != ours)
        return;
    void *global = find_symbol(RTLD_NEXT, name), *local = defined_in_scope(&loaded->scope, name);
    void *bare = global ? global : local;
    if (!bare) {
        if (!is_call && ELF64_ST_BIND(symbol->st_info) == STB_WEAK && loaded->scope.complete)
            write_slot(&loaded->object, slot, NULL);
        return;
    }
    void **expected = &expected_functions[function][form];
    if (!*expected && loaded->mpi == measured_mpi && measured_mpi && leads_to_measured_mpi(bare))
        *expected = bare;
    bool unsure = unbound && local && local != bare; /* under RTLD_DEEPBIND the loader will take the local one */
    if (bare != *expected && !unsure)
        write_slot(&loaded->object, slot, bare);
}

/* The first MPI to be loaded is the one that is measured. */
static void note_mpi(void *mpi_of_caller) {
    struct object library;
    if (measured_mpi && !find_object_at(measured_mpi, &library)) { /* it was unloaded before any call */
        measured_mpi = NULL;
        memset(expected_functions, 0, sizeof expected_functions);
    }
    if (!measured_mpi)
        measured_mpi = mpi_of_caller;
    if (mpi_of_caller && mpi_of_caller != measured_mpi) {
        has_second_mpi = true;
        if (file && probe_file_is_mine())
            file->facts.has_second_mpi = 1;
    }
}

static void rebind_all(struct loaded *loaded) {
    const struct object *object = &loaded->object;
    loaded->mpi = find_symbol(RTLD_NEXT, "PMPI_Comm_rank");
    if (!loaded->mpi)
        loaded->mpi = defined_in_scope(&loaded->scope, "PMPI_Comm_rank");
    note_mpi(loaded->mpi);
    for (const Elf64_Rela *relocation = object->data.first; relocation < object->data.end; relocation++)
        rebind(loaded, relocation, false);
    for (const Elf64_Rela *relocation = object->calls.first; relocation < object->calls.end; relocation++)
        rebind(loaded, relocation, true);
}

void nvtop_py_bind_mpi(const struct object *object) {
    if (!refers_to(object, "MPI_") && !refers_to(object, "PMPI_"))
        return;
    struct loaded loaded = {.object = *object};
    if (open_scope(object, &loaded.scope) && find_object_at(function_names, &loaded.probe))
        rebind_all(&loaded);
    close_scope(&loaded.scope);
}

DEFINE_LOADER_HOOK
