/* The file through which a probe reports: this header, then a body that is the probe's own.
 * collectors/probe_files.py reads it, and a test holds its offsets to these. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "old_glibc.h"

#define PROBE_EXPORT __attribute__((visibility("default")))

#define PROBE_MAGIC 0x7970706f74766e01 /* "\1nvtoppy" */
#define PROBE_HEADER_VERSION 1
#define PROBE_HEADER_BYTES 4096

struct probe_header {
    uint64_t magic; /* written last */
    uint32_t header_version;
    uint32_t body_version;
    uint64_t pid; /* in its own PID namespace */
    uint64_t pid_namespace;
    uint64_t start_ticks; /* as in /proc/PID/stat */
    char boot[40];
    /* Strings that each end with a zero byte. */
    char command[1024];
    char launcher[256];     /* the Hydra proxy above this process: MPICH names its job nowhere else */
    char environment[2048]; /* NAME=value, of the variables that tell jobs apart */
};

/* The zeroed body of a new file, or NULL if there is no place for one. Once per process and library. */
void *probe_file_create(const char *kind, uint32_t body_version, size_t body_bytes);

/* Collectors ignore the file until this is called. */
void probe_file_publish(void);

/* False in a forked child, which shares the mapping but must leave it alone. */
bool probe_file_is_mine(void);

/* Starts the minute for which the file outlives its writer. The mapping stays valid. */
void probe_file_end(void);

/* Lets the collector that `run` names in NVTOP_PY_TRACER read this process's stacks in spite of Yama.
 * Call it only at load: MPI libraries set the same slot for their copies between ranks, and theirs must win. */
void probe_allow_tracer(void);

/* Has a function called in each forked child. False if that cannot be had. */
bool probe_on_fork(void (*in_child)(void));

/* Reads a small file, such as one in /proc, and ends it with a zero byte. Gives its length; 0 on failure. */
size_t probe_read_text(const char *path, char *text, size_t capacity);

/* The decimal number after the first `label` in `text`, or -1. */
int64_t probe_number_after(const char *text, const char *label);

/* CLOCK_MONOTONIC, which is the collector's clock too. */
uint64_t probe_monotonic_ns(void);
