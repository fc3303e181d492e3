/* The little of CUPTI that the probe uses, declared here so that it builds without NVIDIA's headers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KERNEL_KIND 10u             /* CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL */
#define UNFINISHED_MARK 0x80000000u /* in the kind, from a kernel's launch until CUPTI has its times */
#define FLUSH_FORCED 1u

/* The part that CUpti_ActivityKernel4 and every later version share. */
struct kernel_record {
    uint32_t kind;
    uint16_t cache, registers;
    uint32_t partitioned_cache[2];
    uint64_t start_ns, end_ns, completed_ns;
    uint32_t device, context, stream;
    uint32_t grid[3], block[3];
    uint32_t static_shared_bytes, dynamic_shared_bytes;
    uint32_t local_bytes[2];
    uint32_t correlation; /* grows with each traced launch; the kernels of a graph share one */
    int64_t grid_id;      /* grows with each launch, traced or not; a graph's kernels keep theirs */
    const char *name;
};

typedef void buffer_request(uint8_t **buffer, size_t *bytes, size_t *max_records);
typedef void buffer_return(void *context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t valid_bytes);

/* cuptiSubscribe is left out on purpose: a process can have one subscriber, and torch.profiler needs it. */
struct cupti {
    int (*flush)(uint32_t flags);
    int (*next_record)(uint8_t *buffer, size_t valid_bytes, struct kernel_record **record);
    int (*dropped_records)(void *context, uint32_t stream, size_t *dropped);
    size_t record_bytes; /* 0 if this version's records cannot be read in place */
};
extern struct cupti cupti;

/* False if there is no CUPTI to fill `cupti` from. */
bool cupti_load(const char *extra_path);

/* Registers the callbacks and gives CUPTI's result. A tool that came first keeps its own. */
int cupti_claim(buffer_request *request, buffer_return *give_back);

/* Switch the tracing of kernels on and off, unless another tool has taken over. */
int cupti_resume(void);
void cupti_pause(void);

/* Whether another tool has taken over. Looking can take 60 µs; `cupti_taken` only repeats what was found. */
bool cupti_look_for_takeover(void);
bool cupti_taken(void);

/* Buffers of ours have not come back, which is the only sign of a tool that traces nothing but kernels. */
void cupti_note_lost_buffers(void);

/* False if a takeover could not be noticed. A pause might then cut another tool's trace. */
bool cupti_can_pause(void);
