#define _GNU_SOURCE
#include "mpi_library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

#include "mpi_calls.h"

struct mpi mpi;
void *next_functions[EXPORTED_FUNCTIONS][FORMS];
void *measured_mpi;
void *expected_functions[EXPORTED_FUNCTIONS][FORMS];
bool has_second_mpi;

const char *const function_names[EXPORTED_FUNCTIONS] = {
    "Init",
    "Init_thread",
    "Finalize",
#define ONE(name, ...) #name,
#define TWO ONE
#include "mpi_functions.h"
    "Abort",
    "Type_commit",
    "Type_free",
};

static void *library;
static bool absent[EXPORTED_FUNCTIONS][FORMS];

void *find_symbol(void *where, const char *name) {
    void *address = dlsym(where, name);
    if (!address)
        dlerror();
    return address;
}

/* It stays loaded from now on. */
static void *library_with(void *address) {
    Dl_info place;
    return address && dladdr(address, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* Neither we nor other tools wrap Comm_rank by its profiling name. Serial stubs have only the plain one. */
static void *library_behind(void *where, bool stub) {
    return library_with(find_symbol(where, stub ? "MPI_Comm_rank" : "PMPI_Comm_rank"));
}

struct loaded {
    int skip;
    char path[4096];
};

static int copy_path(struct dl_phdr_info *object, size_t size, void *into) {
    (void)size;
    struct loaded *loaded = into;
    return loaded->skip-- == 0 && snprintf(loaded->path, sizeof loaded->path, "%s", object->dlpi_name) >= 0;
}

/* For a program that mpi_binding.c has not seen. An MPI may be loaded locally, where RTLD_NEXT does not look.
 * The loader's list is locked while it is walked, so each library is opened after a walk of its own. */
static void *find_library(bool stub) {
    void *found = library_behind(RTLD_NEXT, stub);
    for (int index = 1; !found; index++) {
        struct loaded loaded = {.skip = index};
        if (!dl_iterate_phdr(copy_path, &loaded))
            break;
        void *candidate = dlopen(loaded.path, RTLD_LAZY | RTLD_NOLOAD);
        if (candidate) {
            found = library_behind(candidate, stub);
            dlclose(candidate);
        } else {
            dlerror();
        }
    }
    return found;
}

static void *mpi_library(void) {
    if (!library)
        library = library_with(measured_mpi);
    if (!library)
        library = find_library(false);
    if (!library)
        library = find_library(true);
    return library;
}

void *find_next_function(enum function function, enum form form) {
    void *expected = expected_functions[function][form];
    if (absent[function][form] && !expected)
        return NULL;
    char name[64];
    snprintf(name, sizeof name, "%sMPI_%s%s", form & PROFILING ? "P" : "", function_names[function],
             form & LARGE ? "_c" : "");
    void *provider = library_with(expected);
    void *next = provider && find_symbol(provider, name) == expected ? expected : find_symbol(RTLD_NEXT, name);
    if (!next && mpi_library()) {
        next = find_symbol(library, name);
        absent[function][form] = !next;
    }
    expected_functions[function][form] = next;
    __atomic_store_n(&next_functions[function][form], next, __ATOMIC_RELAXED);
    return next;
}

int call_next(enum function function, enum form form, word a0, word a1, word a2, word a3) {
    int (*next)(word, word, word, word) = next_function(function, form);
    return next ? next(a0, a1, a2, a3) : call_absent(function, form, "", NULL, 0);
}

/* An executable holds its own copy of the objects that it names, and that copy is the one in use. */
static word open_mpi_object(const char *name) {
    void *address = find_symbol(RTLD_DEFAULT, name);
    return (word)(address ? address : find_symbol(library, name));
}

static bool choose_constants(void) {
    int (*abi_version)(int *, int *) = find_symbol(library, "PMPI_Abi_get_version");
    int major = 0, minor = 0;
    if (abi_version && abi_version(&major, &minor) == 0 && major > 0) {
        mpi = (struct mpi){
            .handle_mask = UINTPTR_MAX, .world = 0x101, .null_comm = 0x100, .null_datatype = 0x200,
            .null_request = 0x180, .in_place = 1, .any_source = -1, .proc_null = -3, .root = -4,
            .self = 0x102, .errors_return = 0x143,
            .thread_multiple = 4096, .cartesian = 211, .graph = 212, .distributed_graph = 213, .bad_argument = 13,
        };
        return major == 1;
    }
    if (find_symbol(library, "ompi_mpi_comm_world")) {
        mpi = (struct mpi){
            .handle_mask = UINTPTR_MAX, .world = open_mpi_object("ompi_mpi_comm_world"),
            .null_comm = open_mpi_object("ompi_mpi_comm_null"),
            .null_datatype = open_mpi_object("ompi_mpi_datatype_null"),
            .null_request = open_mpi_object("ompi_request_null"),
            .in_place = 1, .any_source = -1, .proc_null = -2, .root = -4,
            .thread_multiple = 3, .cartesian = 1, .graph = 2, .distributed_graph = 3, .bad_argument = 13,
        };
        return true;
    }
    /* MPI_DUP_FN in MPICH's ABI, which Intel MPI, MVAPICH and Cray MPICH share. */
    if (find_symbol(library, "MPIR_Dup_fn")) {
        mpi = (struct mpi){
            .handle_mask = UINT32_MAX, .world = 0x44000000, .null_comm = 0x04000000, .null_datatype = 0x0c000000,
            .null_request = 0x2c000000, .in_place = (word)-1, .any_source = -2, .proc_null = -1, .root = -3,
            .self = 0x44000001, .errors_return = 0x54000001,
            .thread_multiple = 3, .cartesian = 2, .graph = 1, .distributed_graph = 3, .bad_argument = 12,
        };
        return true;
    }
    return false;
}

bool recognise_mpi(void) {
#define FOUND(name) (mpi.name = find_symbol(library, "PMPI_" #name))
    return mpi_library() && choose_constants() && FOUND(Initialized) && FOUND(Comm_rank) && FOUND(Comm_size) &&
           FOUND(Comm_remote_size) && FOUND(Comm_test_inter) && FOUND(Comm_group) && FOUND(Comm_remote_group) &&
           FOUND(Comm_get_parent) && FOUND(Comm_create_keyval) && FOUND(Comm_get_attr) && FOUND(Comm_set_attr) &&
           FOUND(Comm_call_errhandler) && FOUND(Group_translate_ranks) && FOUND(Group_free) && FOUND(Topo_test) &&
           FOUND(Cartdim_get) && FOUND(Graph_neighbors_count) && FOUND(Dist_graph_neighbors_count) &&
           FOUND(Type_size_x) && FOUND(Query_thread) && FOUND(Comm_get_errhandler) &&
           FOUND(Comm_set_errhandler) && FOUND(Errhandler_free);
}

static word mute(word comm) {
    word handler = 0;
    mpi.Comm_get_errhandler(comm, &handler);
    mpi.Comm_set_errhandler(comm, mpi.errors_return);
    return handler;
}

static void unmute(word comm, word handler) {
    mpi.Comm_set_errhandler(comm, handler);
    mpi.Errhandler_free(&handler);
}

/* Not while other threads may be inside MPI: their errors must reach the program's handlers. */
struct muted_errors mute_errors(void) {
    if (!mpi.errors_return || (threaded && file->facts.threads_used > 1))
        return (struct muted_errors){0};
    return (struct muted_errors){mute(mpi.world), mute(mpi.self)};
}

void unmute_errors(struct muted_errors muted) {
    if (muted.world_handler) {
        unmute(mpi.world, muted.world_handler);
        unmute(mpi.self, muted.self_handler);
    }
}
