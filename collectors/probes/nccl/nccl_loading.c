/* NCCL loads one profiler plugin, and looks up ncclProfiler_vN in it, newest version first. Each of those symbols
 * is an indirect function here, so the lookup runs our code, which can answer with another plugin's or with none. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "nccl_probe.h"

struct nccl_file *file;

static bool stepped_aside;
static char other_name[sizeof file->facts.other_plugin];
static void *other_profilers[MAX_INTERFACE + 1];

__attribute__((constructor)) static void look_for_other_plugin(void) {
    void *library = NULL;
    stepped_aside = find_other_plugin(&library, other_name, sizeof other_name);
    for (int version = 1; library && version <= MAX_INTERFACE; version++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
        other_profilers[version] = dlsym(library, symbol);
    }
    dlerror();
}

__attribute__((destructor)) static void note_end(void) {
    if (file && probe_file_is_mine()) {
        STORE(file->facts.ended_ns, (int64_t)probe_monotonic_ns());
        probe_file_end();
    }
}

/* Also where the probe will measure nothing: the file then tells the monitor why. */
static void create_file(void) {
    file = probe_file_create("nccl", NCCL_FILE_VERSION, sizeof *file);
    if (!file)
        return;
    file->facts.mode = stepped_aside ? OFF_FOR_OTHER_PLUGIN : UNKNOWN_INTERFACE;
    file->facts.started_ns = (int64_t)probe_monotonic_ns();
    memcpy(file->facts.other_plugin, other_name, sizeof other_name);
    probe_file_publish();
}

/* The loader's lock is held here, so one thread runs this at a time. */
static const void *profiler_of(int version) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_file);
    bool has_file = file && probe_file_is_mine();
    if (has_file && version > file->facts.newest_interface)
        file->facts.newest_interface = version;
    if (stepped_aside)
        return other_profilers[version];
    return has_file && version == INTERFACE_VERSION ? &our_profiler : NULL;
}

typedef void function(void);

#define PROFILER(version)                             \
    static function *resolve_v##version(void) {       \
        return (function *)profiler_of(version);      \
    }                                                 \
    PROBE_EXPORT function ncclProfiler_v##version __attribute__((ifunc("resolve_v" #version)));

PROFILER(1) PROFILER(2) PROFILER(3) PROFILER(4) PROFILER(5) PROFILER(6)
PROFILER(7) PROFILER(8) PROFILER(9) PROFILER(10) PROFILER(11) PROFILER(12)
