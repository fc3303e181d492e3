/* Finds the profiler plugin that NCCL would have used had NCCL_PROFILER_PLUGIN not named ours. NCCL takes the one
 * that its configuration files name, or else libnccl-profiler.so, or else the one inside its network plugin. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "nccl_probe.h"

#define SETTING "NCCL_PROFILER_PLUGIN="
#define OUR_NAME "libnvtop_py_nccl.so"
#define MAX_PATH 4096

static bool read_setting(const char *path, char *value) {
    FILE *settings = fopen(path, "re");
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;
    while (settings && !found && getline(&line, &capacity, settings) > 0) {
        found = !strncmp(line, SETTING, strlen(SETTING));
        if (found)
            snprintf(value, MAX_PATH, "%.*s", (int)strcspn(line + strlen(SETTING), "\n"), line + strlen(SETTING));
    }
    free(line);
    if (settings)
        fclose(settings);
    return found;
}

static void read_configured_plugin(char *value) {
    char path[MAX_PATH] = "", strings[MAX_PATH];
    const char *chosen = getenv("NCCL_CONF_FILE");
    struct passwd entry, *user = NULL;
    if (chosen && *chosen)
        snprintf(path, sizeof path, "%s", chosen);
    else if (getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        snprintf(path, sizeof path, "%s/.nccl.conf", user->pw_dir);
    if (!read_setting(path, value))
        read_setting("/etc/nccl.conf", value);
}

static bool has_profiler(void *library) {
    for (int version = 1; version <= MAX_INTERFACE; version++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
        if (dlsym(library, symbol))
            return true;
    }
    return false;
}

/* A plugin is named by its file, or by the NAME in libnccl-KIND-NAME.so. */
static void *open_plugin(const char *kind, const char *given, int flags, char *name, size_t capacity) {
    char path[MAX_PATH + 32];
    if (*given)
        snprintf(path, sizeof path, "%s", given);
    else
        snprintf(path, sizeof path, "libnccl-%s.so", kind);
    void *library = dlopen(path, flags);
    if (!library && *given && !strchr(given, '/')) {
        snprintf(path, sizeof path, "libnccl-%s-%s.so", kind, given);
        library = dlopen(path, flags);
    }
    if (library && !has_profiler(library)) {
        dlclose(library);
        return NULL;
    }
    if (library)
        snprintf(name, capacity, "%s", basename(path));
    return library;
}

/* NCCL has loaded its network plugin by now, so a library that is not loaded is not in use. */
static void *open_network_plugin(char *name, size_t capacity) {
    const char *list = getenv("NCCL_NET_PLUGIN") ?: "";
    void *library = NULL;
    do {
        char given[MAX_PATH];
        size_t length = strcspn(list, ",");
        snprintf(given, sizeof given, "%.*s", (int)length, list);
        library = open_plugin("net", given, RTLD_NOW | RTLD_NOLOAD, name, capacity);
        list += length;
    } while (!library && *list++);
    return library;
}

bool find_other_plugin(void **library, char *name, size_t capacity) {
    char configured[MAX_PATH] = "";
    read_configured_plugin(configured);
    if (strstr(configured, OUR_NAME))
        return false;
    if (!strcasecmp(configured, "none")) {
        snprintf(name, capacity, "none");
        return true;
    }
    *library = open_plugin("profiler", configured, RTLD_NOW, name, capacity) ?: open_network_plugin(name, capacity);
    return *library != NULL;
}
