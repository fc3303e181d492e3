/* Finds CUPTI, and shares it politely with other tools. */
#define _GNU_SOURCE
#include "cuda_cupti.h"

#include <dlfcn.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../shared/old_glibc.h"

#define OLDEST_MAJOR 11
#define PATH_BYTES 4096
#define PEER_COPY_KIND 22u /* CUPTI_ACTIVITY_KIND_MEMCPY2 */

struct cupti cupti;
static void *volatile *request_word;
static void *own_request;

void *driver_function(const char *name) {
    static void *driver;
    if (!driver)
        driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

struct loaded {
    char cupti[PATH_BYTES], runtime_folder[PATH_BYTES], packages[PATH_BYTES];
};

static int note_library(struct dl_phdr_info *library, size_t size, void *notes) {
    (void)size;
    struct loaded *loaded = notes;
    const char *path = library->dlpi_name, *at;
    if (strstr(path, "/libcupti") && strstr(path, ".so") && !*loaded->cupti)
        snprintf(loaded->cupti, PATH_BYTES, "%s", path);
    if ((at = strstr(path, "/libcudart.so")))
        snprintf(loaded->runtime_folder, PATH_BYTES, "%.*s", (int)(at - path), path);
    if ((at = strstr(path, "-packages/")))
        snprintf(loaded->packages, PATH_BYTES, "%.*s-packages", (int)(at - path), path);
    return 0;
}

__attribute__((format(printf, 1, 2))) static void *open_library(const char *format, ...) {
    char path[PATH_BYTES];
    va_list parts;
    va_start(parts, format);
    vsnprintf(path, sizeof path, format, parts);
    va_end(parts);
    return dlopen(path, RTLD_LAZY);
}

/* The job's own wheel comes first: once a libcupti is loaded, a later `import torch` is bound to it. */
static void *open_major(const struct loaded *loaded, int major) {
    const char *extra = getenv("NVTOP_PY_CUPTI"), *home = getenv("CUDA_HOME");
    char name[32];
    snprintf(name, sizeof name, "libcupti.so.%d", major);
    void *library = NULL;
    if (*loaded->packages)
        library = open_library("%s/nvidia/cu%d/lib/%s", loaded->packages, major, name);
    if (!library && *loaded->packages)
        library = open_library("%s/nvidia/cuda_cupti/lib/%s", loaded->packages, name);
    if (!library && *loaded->runtime_folder)
        library = open_library("%s/%s", loaded->runtime_folder, name);
    if (!library && extra && strstr(extra, name))
        library = open_library("%s", extra);
    if (!library)
        library = open_library("%s", name);
    const char *toolkits[] = {home && *home ? home : NULL, "/usr/local/cuda"};
    for (size_t i = 0; i < sizeof toolkits / sizeof *toolkits && !library; i++)
        if (toolkits[i] && !(library = open_library("%s/lib64/%s", toolkits[i], name)))
            library = open_library("%s/extras/CUPTI/lib64/%s", toolkits[i], name);
    return library;
}

static void *open_cupti(void) {
    static struct loaded loaded;
    dl_iterate_phdr(note_library, &loaded);
    if (*loaded.cupti)
        return dlopen(loaded.cupti, RTLD_LAZY | RTLD_NOLOAD);
    /* A CUPTI of a later major version than the driver's refuses to start. */
    int version = 0, (*driver_version)(int *) = driver_function("cuDriverGetVersion");
    if (driver_version)
        driver_version(&version);
    void *library = NULL;
    for (int major = version / 1000; major >= OLDEST_MAJOR && !library; major--)
        library = open_major(&loaded, major);
    /* CUDA 11 put its minor version in the name as well, so only the bare name is certain to match. */
    return library ? library : open_library("libcupti.so");
}

/* A record's size grows with CUPTI's version. CUPTI tells it by stepping over a made-up record. */
static size_t measure_record(void) {
    _Alignas(8) uint32_t words[512];
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = KERNEL_KIND;
    struct kernel_record *record = NULL;
    for (int step = 0; step < 2; step++)
        if (cupti.next_record((uint8_t *)words, sizeof words, &record) != 0)
            return 0;
    size_t bytes = (size_t)((char *)record - (char *)words);
    return bytes >= sizeof *record ? bytes : 0;
}

bool cupti_load(void) {
    void *library = open_cupti();
    bool found = library && (cupti.register_callbacks = dlsym(library, "cuptiActivityRegisterCallbacks")) &&
                 (cupti.enable = dlsym(library, "cuptiActivityEnable")) &&
                 (cupti.disable = dlsym(library, "cuptiActivityDisable")) &&
                 (cupti.flush = dlsym(library, "cuptiActivityFlushAll")) &&
                 (cupti.next_record = dlsym(library, "cuptiActivityGetNextRecord")) &&
                 (cupti.dropped_records = dlsym(library, "cuptiActivityGetNumDroppedRecords"));
    dlerror(); /* the misses above are not the program's to find */
    return found;
}

struct words {
    void **first;
    size_t count;
};

static int find_variables(struct dl_phdr_info *library, size_t size, void *found) {
    (void)size;
    bool is_cupti = false;
    struct words words = {0};
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type != PT_LOAD)
            continue;
        is_cupti |= start <= (uintptr_t)cupti.register_callbacks && (uintptr_t)cupti.register_callbacks < end;
        start = (start + 7) & ~(uintptr_t)7;
        if (segment->p_flags & PF_W && end > start)
            words = (struct words){(void **)start, (end - start) / sizeof(void *)};
    }
    if (is_cupti)
        *(struct words *)found = words;
    return is_cupti;
}

/* CUPTI has one pair of callbacks, and no call that tells whose they are. So we look for the words in which
 * it keeps ours: what they held before, and hold later, is another tool's. They are only ever read. */
int cupti_claim(buffer_request *request, buffer_return *give_back) {
    struct words words = {0};
    dl_iterate_phdr(find_variables, &words);
    void **before = words.count ? malloc(words.count * sizeof *before) : NULL;
    if (before)
        memcpy(before, words.first, words.count * sizeof *before);
    int result = cupti.register_callbacks(request, give_back);
    void *their_request = NULL, *their_return = NULL;
    own_request = request;
    for (size_t i = 0; before && i < words.count; i++) {
        if (words.first[i] == own_request)
            request_word = &words.first[i], their_request = before[i];
        else if (words.first[i] == (void *)give_back)
            their_return = before[i];
    }
    free(before);
    if (their_request && their_return)
        cupti.register_callbacks(their_request, their_return);
    if (result == 0)
        cupti.record_bytes = measure_record();
    return result;
}

bool cupti_taken(void) {
    return request_word && *request_word != own_request;
}

bool cupti_can_pause(void) {
    return request_word != NULL;
}

/* If tracing began before there was a context, a first pause that falls inside a launch ends that thread's
 * records for good, and a first resumption can leave a record without times. Neither happens, in any context,
 * once the tracing of some GPU work has been switched on while a context exists. Peer copies are the rarest. */
void cupti_prepare_to_pause(void) {
    static bool is_prepared;
    if (is_prepared || cupti_taken())
        return;
    is_prepared = true;
    cupti.enable(PEER_COPY_KIND);
    if (!cupti_taken())
        cupti.disable(PEER_COPY_KIND);
}
