/* What the CUDA probe writes after the header of its file.
 * collectors/kernels/file.py reads it, and a test holds its offsets to these. */
#pragma once

#include <stdint.h>

#define CUDA_BODY_VERSION 2
#define CUDA_DEVICES 16
#define CUDA_SLOTS 1024
#define CUDA_NAME_BYTES (512 * 1024)
#define CUDA_LONGEST_NAME 4096
#define CUDA_PATH_BYTES 4096

/* What CUPTI is doing. It is paused until `--trace-kernels` or `attach` asks for it. */
enum cuda_state { CUDA_PAUSED, CUDA_STARTING, CUDA_TRACING, CUDA_TAKEN, CUDA_NO_CUPTI, CUDA_REFUSED, CUDA_NO_TIMES };

/* What the hooks on the driver's launch calls are doing. They rest while CUPTI traces. */
enum cuda_hooks { CUDA_NOT_HOOKED, CUDA_COUNTING, CUDA_RESTING, CUDA_OLD_DRIVER };

/* The hooks count a graph's kernels without their times, and time the graph as if it were its widest kernel. */
enum cuda_kind { CUDA_KERNEL, CUDA_IN_GRAPH, CUDA_GRAPH };

struct cuda_device {
    uint8_t uuid[16];
    uint16_t used, sm_count, major, minor;
    uint32_t blind;        /* it went quiet after a launch that was not timed, which may still run */
    uint32_t running_slot; /* counts only while running_ns is above 0 */
    uint64_t running_ns;
    uint64_t quiet_ns;
    uint64_t calls, kernel_ns, sm_ns, nccl_ns;
};

struct cuda_count {
    uint64_t serial; /* 0 while the slot is empty, and new whenever another shape takes it */
    uint64_t calls, time_ns, longest_ns;
};

struct cuda_shape {
    uint32_t device, name_offset;
    uint32_t grid[3], block[3];
    uint32_t registers, static_shared_bytes, dynamic_shared_bytes;
    uint32_t kind;
};

/* The only part that collectors write. */
struct cuda_control {
    uint32_t is_on_request; /* set by the probe, if it heeds the rest */
    uint32_t lease_s;     /* "go on for so long"; the probe takes it and leaves 0 */
    uint32_t start;       /* 1 asks it to start or wake; it leaves 0 once its state says so */
    char cupti[CUDA_PATH_BYTES]; /* stands in for NVTOP_PY_CUPTI */
};

struct cuda_body {
    uint64_t sequence; /* odd while the probe is writing */
    uint64_t clock_ns; /* since the probe started */
    uint64_t sampled_ns; /* how much of that the hooks did the counting */
    uint64_t last_serial;
    uint16_t state, hooks;
    uint32_t cupti_error; /* with CUDA_REFUSED */
    struct cuda_device devices[CUDA_DEVICES]; /* by CUDA's ordinal */
    struct cuda_count counts[CUDA_SLOTS];
    struct cuda_shape shapes[CUDA_SLOTS];
    char names[CUDA_NAME_BYTES]; /* each ends with a zero byte, and is never moved */
    struct cuda_control control;
};
