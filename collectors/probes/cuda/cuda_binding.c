/* Puts our hooks between a job and the driver, wherever the job gets hold of one of the driver's functions.
 *
 * The probe exports none of the driver's names, so it adds none to a program that lacks them. The CUDA runtime
 * asks dlsym for cuGetProcAddress, and that for the rest; we answer both. A program that links the driver has its
 * addresses changed as it is loaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_hooks.h"
#include "../shared/loader_hook.h"

typedef void *lookup(void *handle, const char *name);

#ifdef FIRST_GLIBC
#pragma weak dlvsym

/* Another library's, if that replaces dlsym too. Sanitizers come here before they have started, so it calls
 * nothing that they intercept. */
static lookup *next_dlsym(void) {
    static lookup *_Atomic next;
    struct object musl; /* which has no dlvsym */
    if (!next && !dlvsym && find_object_at(dlerror, &musl))
        next = defined_in(&musl, "dlsym");
    if (!next)
        next = ((lookup *)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC))(RTLD_NEXT, "dlsym");
    return next;
}

static void *hooking_dlsym(void *handle, const char *name) {
    return hook_symbol(name, next_dlsym()(handle, name));
}

/* We answer only where it cannot matter who asks. RTLD_NEXT is how another interposer finds the driver, and its
 * own callers have passed a hook already. */
__attribute__((used)) lookup *choose_dlsym(void *handle, const char *name);
lookup *choose_dlsym(void *handle, const char *name) {
    bool is_ours = handle != RTLD_NEXT && is_hooked_symbol(name) && (handle != RTLD_DEFAULT || next_dlsym()(handle, name));
    return is_ours ? hooking_dlsym : next_dlsym();
}
#else
static lookup *next_dlsym(void) {
    return dlsym;
}
#endif

/* What a call that is not bound yet will reach; NULL if that depends on RTLD_DEEPBIND. */
static void *lazy_target(const struct object *object, const char *name) {
    struct scope scope;
    void *local = open_scope(object, &scope) ? defined_in_scope(&scope, name) : NULL;
    bool came_with_program = scope.member_count && scope.members[0] == 0;
    close_scope(&scope);
    void *global = next_dlsym()(RTLD_DEFAULT, name);
    if (!global)
        dlerror();
    return global && local && global != local && !came_with_program ? NULL : global ? global : local;
}

static void bind_all(const struct object *object, struct relocations list) {
    for (const Elf64_Rela *relocation = list.first; relocation < list.end; relocation++) {
        const Elf64_Sym *symbol = symbol_of(object, relocation);
        const char *name = object->strings + symbol->st_name;
        if (symbol->st_shndx != SHN_UNDEF || !is_hooked_symbol(name))
            continue;
        void **slot = (void **)(object->base + relocation->r_offset);
        void *target = contains(object, *slot) ? lazy_target(object, name) : *slot;
        /* In an executable that is not position-independent, the name can stand for a jump through this slot. */
        struct object provider;
        if (target && find_object_at(target, &provider) && defined_in(&provider, name) == target)
            write_slot(object, slot, hook_symbol(name, target));
    }
}

void nvtop_py_bind_cuda(const struct object *object) {
    bind_all(object, object->data);
    bind_all(object, object->calls);
}

/* The MPI probe does the same, but a job may run without that one. Loaded any later, we would displace the tracer
 * that an MPI library has named. */
__attribute__((constructor)) static void allow_tracer_if_preloaded(void) {
    if (strstr(getenv("LD_PRELOAD") ?: "", "libnvtop_py_cuda") && !nvtop_py_bind_mpi)
        probe_allow_tracer();
}

DEFINE_LOADER_HOOK
