#define _GNU_SOURCE
#include "cuda_libraries.h"

#include <dlfcn.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../shared/loaded_objects.h"
#include "../shared/probe_file.h"

#define OLDEST_MAJOR 11
#define PATH_BYTES 4096

/* What the job's loaded libraries tell. */
static struct {
    char cupti[PATH_BYTES], runtime_folder[PATH_BYTES], packages[PATH_BYTES];
    int runtime_major;
} job;

static int note_library(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    const char *path = library->dlpi_name, *at;
    if (strstr(path, "/libcupti") && strstr(path, ".so") && !*job.cupti)
        snprintf(job.cupti, PATH_BYTES, "%s", path);
    if ((at = strstr(path, "/libcudart.so"))) {
        snprintf(job.runtime_folder, PATH_BYTES, "%.*s", (int)(at - path), path);
        job.runtime_major = (int)probe_number_after(at, ".so.");
    }
    if ((at = strstr(path, "-packages/")) && !strstr(path, "/libnvtop_py_"))
        snprintf(job.packages, PATH_BYTES, "%.*s-packages", (int)(at - path), path);
    return 0;
}

/* `unwanted` is a path to pass over, or NULL. */
__attribute__((format(printf, 2, 3))) static void *open_library(const char *unwanted, const char *format, ...) {
    char path[PATH_BYTES];
    va_list parts;
    va_start(parts, format);
    vsnprintf(path, sizeof path, format, parts);
    va_end(parts);
    return unwanted && !strcmp(path, unwanted) ? NULL : dlopen(path, RTLD_LAZY);
}

static void *open_from_job(int major, const char *unwanted) {
    void *library = NULL;
    if (*job.packages)
        library = open_library(unwanted, "%s/nvidia/cu%d/lib/libcupti.so.%d", job.packages, major, major);
    if (!library && *job.packages)
        library = open_library(unwanted, "%s/nvidia/cuda_cupti/lib/libcupti.so.%d", job.packages, major);
    if (!library && *job.runtime_folder)
        library = open_library(unwanted, "%s/libcupti.so.%d", job.runtime_folder, major);
    return library;
}

static void *open_from_elsewhere(int major, const char *extra) {
    const char *home = getenv("CUDA_HOME");
    char name[32];
    snprintf(name, sizeof name, "libcupti.so.%d", major);
    void *library = extra && strstr(extra, name) ? dlopen(extra, RTLD_LAZY) : NULL;
    if (!library)
        library = dlopen(name, RTLD_LAZY);
    const char *toolkits[] = {home && *home ? home : NULL, "/usr/local/cuda"};
    for (size_t i = 0; i < sizeof toolkits / sizeof *toolkits && !library; i++)
        if (toolkits[i] && !(library = open_library(NULL, "%s/lib64/%s", toolkits[i], name)))
            library = open_library(NULL, "%s/extras/CUPTI/lib64/%s", toolkits[i], name);
    return library;
}

/* The job's own comes first, whatever its version: a later `import torch` would load it beside ours. */
void *nvtop_py_open_cupti(const char *extra, int newest) {
    dl_iterate_phdr(note_library, NULL);
    if (*job.cupti)
        return dlopen(job.cupti, RTLD_LAZY | RTLD_NOLOAD);
    void *library = job.runtime_major <= newest ? open_from_job(job.runtime_major, NULL) : NULL;
    for (int major = newest; major >= OLDEST_MAJOR && !library; major--)
        library = open_from_job(major, extra); /* which may be installed among the job's packages */
    for (int major = newest; major >= OLDEST_MAJOR && !library; major--)
        library = open_from_elsewhere(major, extra);
    /* CUDA 11 put its minor version in the name as well, so only the bare name is certain to match. */
    return library ? library : dlopen("libcupti.so", RTLD_LAZY);
}

int driver_major_version(void) {
    int version = 0, (*get_version)(int *) = driver_function("cuDriverGetVersion");
    return get_version && get_version(&version) == 0 ? version / 1000 : 0;
}

void redirect_calls(const char *library_name, const char *symbol, void *original, void *replacement) {
    struct link_map *library = dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD); /* glibc's handle is the map */
    struct object object;
    if (!library || !original || dlsym(library, symbol) != original || !find_object_at(library->l_ld, &object))
        return;
    const struct relocations lists[] = {object.calls, object.data};
    for (size_t i = 0; i < 2; i++)
        for (const Elf64_Rela *relocation = lists[i].first; relocation < lists[i].end; relocation++)
            if (!strcmp(object.strings + symbol_of(&object, relocation)->st_name, symbol))
                write_slot(&object, (void **)(object.base + relocation->r_offset), replacement);
}
