/* The program's MPI, found at run time. Without mpi.h, every handle and argument is a word: on x86-64 and
 * aarch64 each takes one register or stack slot, of which an int fills only the lower half. */
#pragma once

#include "mpi_file.h"
#include "../shared/probe_file.h"

#pragma GCC visibility push(hidden)

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define COLD __attribute__((cold)) /* keeps its callers' registers for the usual path */
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

typedef uintptr_t word;

enum function {
    F_Init,
    F_Init_thread,
    F_Finalize,
#define ONE(name, ...) F_##name,
#define TWO ONE
#include "mpi_functions.h"
    FUNCTIONS, /* those above are counted */
    F_Abort = FUNCTIONS,
    F_Type_commit,
    F_Type_free,
    EXPORTED_FUNCTIONS
};

/* Which of a function's four names was called: MPI_X, PMPI_X, MPI_X_c or PMPI_X_c. */
enum form { PLAIN = 0, PROFILING = 1, LARGE = 2, FORMS = 4 };

struct mpi {
    word handle_mask; /* MPICH's handles are ints */
    word world, null_comm, null_datatype, null_request, in_place;
    word self, errors_return; /* 0 where `mute_errors` is not needed */
    int any_source, proc_null, root, thread_multiple, cartesian, graph, distributed_graph;
    int bad_argument; /* MPI_ERR_ARG */

    int (*Initialized)(int *);
    int (*Comm_rank)(word, int *);
    int (*Comm_size)(word, int *);
    int (*Comm_remote_size)(word, int *);
    int (*Comm_test_inter)(word, int *);
    int (*Comm_group)(word, word *);
    int (*Comm_remote_group)(word, word *);
    int (*Comm_get_parent)(word *);
    int (*Comm_create_keyval)(void *, void *, int *, void *);
    int (*Comm_get_attr)(word, int, void *, int *);
    int (*Comm_set_attr)(word, int, void *);
    int (*Comm_call_errhandler)(word, int);
    int (*Comm_get_errhandler)(word, word *);
    int (*Comm_set_errhandler)(word, word);
    int (*Errhandler_free)(word *);
    int (*Group_translate_ranks)(word, int, const int *, word, int *);
    int (*Group_free)(word *);
    int (*Topo_test)(word, int *);
    int (*Cartdim_get)(word, int *);
    int (*Graph_neighbors_count)(word, int, int *);
    int (*Dist_graph_neighbors_count)(word, int *, int *, int *);
    int (*Type_size_x)(word, int64_t *);
    int (*Query_thread)(int *);
};

extern struct mpi mpi;
extern const char *const function_names[EXPORTED_FUNCTIONS];
extern void *next_functions[EXPORTED_FUNCTIONS][FORMS];

/* mpi_binding.c sets these as libraries are loaded. Until its first call, a library may be unloaded again. */
extern void *measured_mpi; /* its PMPI_Comm_rank */
extern void *expected_functions[EXPORTED_FUNCTIONS][FORMS]; /* what the callers that are bound to us would reach */
extern bool has_second_mpi;

/* dlsym, but a failure leaves no message for the program's next dlerror. */
void *find_symbol(void *where, const char *name);

/* Fills `mpi`. False for an MPI whose handles and constants are not known here. */
bool recognise_mpi(void);

/* MPICH reports success for a call that failed, if a handler of the program's has dealt with the error. So a
 * handle may still be invalid, and errors are made to return while we ask about it. */
struct muted_errors {
    word world_handler, self_handler;
};
struct muted_errors mute_errors(void);
void unmute_errors(struct muted_errors muted);

COLD void *find_next_function(enum function function, enum form form);

/* What the call would have reached without us, which may be another tool; NULL if there is none. */
ALWAYS_INLINE void *next_function(enum function function, enum form form) {
    void *next = __atomic_load_n(&next_functions[function][form], __ATOMIC_RELAXED);
    return UNLIKELY(!next) ? find_next_function(function, form) : next;
}

/* Stands in for a function that the MPI lacks. */
COLD int call_absent(enum function function, enum form form, const char *counts, const word *arguments, int number);

/* Passes on a call of up to four arguments. */
int call_next(enum function function, enum form form, word a0, word a1, word a2, word a3);

ALWAYS_INLINE word handle_at(word array, int index) {
    return mpi.handle_mask == UINT32_MAX ? ((const uint32_t *)array)[index] : ((const word *)array)[index];
}

#pragma GCC visibility pop
