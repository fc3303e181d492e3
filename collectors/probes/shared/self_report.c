#define _GNU_SOURCE
#include "self_report.h"

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "probe_file.h"

#define MAX_BYTES 65536
#define TRAILER "%08zxselfrepo" /* 16 characters: the length, and a signature */
#define TRAILER_BYTES 16

/* The collector chooses among these. Nothing else of the environment leaves the process. */
static const char *const prefixes[] = {
    "NCCL_", "TORCH_NCCL_", "UCX_", "UCC_", "HPL_", "NVSHMEM_", "CUDA_", "NVIDIA_VISIBLE_DEVICES", "OMP_",
    "OMPI_MCA_", "I_MPI_", "MPICH_GPU_", "MPIR_CVAR_", "MV2_", "SLURM_GPU", "SLURM_TRES_", "LD_PRELOAD",
};

struct report {
    char *text;
    size_t used;
};

static void add(struct report *report, const char *kind, const char *text) {
    if (report->used + strlen(kind) + strlen(text) + 2 <= MAX_BYTES)
        report->used += (size_t)sprintf(report->text + report->used, "%s:%s", kind, text) + 1;
}

static int add_library(struct dl_phdr_info *object, size_t size, void *report) {
    (void)size;
    if (object->dlpi_name && *object->dlpi_name)
        add(report, "library", object->dlpi_name);
    return 0;
}

static void add_namespace(struct report *report, const char *path) {
    char link[64] = "";
    if (readlink(path, link, sizeof link - 1) > 0)
        add(report, "namespace", link);
}

/* The last mount on /dev/shm is the one that is seen. */
static void add_shared_memory(struct report *report) {
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    char *line = NULL;
    size_t capacity = 0;
    while (mounts && getdelim(&line, &capacity, '\n', mounts) > 0)
        if (strstr(line, " /dev/shm "))
            add(report, "mount", line);
    free(line);
    if (mounts)
        fclose(mounts);
}

char *self_report(size_t *bytes) {
    struct report report = {malloc(MAX_BYTES + TRAILER_BYTES + 1), 0};
    *bytes = 0;
    if (!report.text)
        return NULL;
    struct utsname system;
    if (uname(&system) == 0)
        add(&report, "host", system.nodename);
    add_namespace(&report, "/proc/self/ns/pid");
    add_namespace(&report, "/proc/self/ns/ipc");
    add_shared_memory(&report);
    for (char **entry = environ; entry && *entry; entry++)
        for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
            if (!strncmp(*entry, prefixes[i], strlen(prefixes[i])))
                add(&report, "variable", *entry);
    dl_iterate_phdr(add_library, &report);
    *bytes = report.used + (size_t)sprintf(report.text + report.used, TRAILER, report.used);
    return report.text;
}
