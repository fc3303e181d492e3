/* What the driver tells of a kernel, kept for as long as the process lives. */
#pragma once

#include "cuda_body.h"
#include "../shared/driver.h"

struct kernel {
    struct kernel *next;
    uint32_t device, registers, static_shared_bytes;
    bool is_nccl;
    float mean_ns; /* of the shape that was timed last, or 0; guarded by `launches_lock` */
    /* These two are the probe's thread's. */
    enum { NAME_UNPLACED, NAME_PLACED, NAME_UNLISTED } name_state;
    uint32_t name_offset;
    const char *name;
};

/* False if the driver is too old to tell a function's name. */
bool load_kernel_functions(void);

/* The kernel behind a CUfunction or a CUkernel, which this loads as its launch would. NULL if the driver refuses
 * the handle, or its GPU is beyond those that the file holds. */
struct kernel *describe_function(void *function, void *context);

/* A kernel that stands for something else, such as a graph. */
struct kernel *named_kernel(const char *name, uint32_t device);

/* The kernel under which a GPU's launches count when there is no room for their own. */
struct kernel *unlisted_kernel(uint32_t device);

/* Handles that were in use may now come to mean other functions. */
void forget_functions(void);

/* Changes with each `forget_functions`. */
extern __attribute__((visibility("hidden"))) _Atomic uint32_t function_generation;
