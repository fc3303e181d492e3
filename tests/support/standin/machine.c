/* Reads the file named by NVML_STANDIN, and reads it again whenever it has been replaced. */
#define _GNU_SOURCE
#include "machine.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Fills a struct that is all doubles. */
static void numbers(char *text, void *into, size_t size) {
    for (size_t i = 0; i < size / sizeof(double); i++) ((double *)into)[i] = strtod(text, &text);
}

static void take_for_gpu(Gpu *gpu, const char *key, char *value) {
#define TAKE(name) if (!strcmp(key, #name)) gpu->name = strtod(value, NULL);
    PROPERTIES(TAKE)
    if (!strcmp(key, "name")) snprintf(gpu->name, sizeof gpu->name, "%s", value);
    if (!strcmp(key, "uuid")) snprintf(gpu->uuid, sizeof gpu->uuid, "%s", value);
    if (!strcmp(key, "link") && gpu->links < MAX_LINKS) numbers(value, &gpu->link[gpu->links++], sizeof(Link));
    if (!strcmp(key, "user") && gpu->users < MAX_USERS) numbers(value, &gpu->user[gpu->users++], sizeof(User));
    if (!strcmp(key, "xid") && gpu->xids < MAX_XIDS) numbers(value, &gpu->xid[gpu->xids++], sizeof(double));
    if (!strcmp(key, "instance") && gpu->instances < MAX_INSTANCES)
        numbers(value, &gpu->instance[gpu->instances++], sizeof(Instance));
}

static Machine *parse(FILE *file) {
    Machine *read = calloc(1, sizeof *read);
    char line[1024];
    while (fgets(line, sizeof line, file)) {
        char *value = line + strcspn(line, " \n");
        *value++ = 0;
        value[strcspn(value, "\n")] = 0;
        if (!strcmp(line, "gpu") && read->gpus < MAX_GPUS) {
            Gpu *gpu = &read->gpu[read->gpus++];
#define CLEAR(name) gpu->name = NAN;
            PROPERTIES(CLEAR)
        } else if (read->gpus) take_for_gpu(&read->gpu[read->gpus - 1], line, value);
        else if (!strcmp(line, "driver")) snprintf(read->driver, sizeof read->driver, "%s", value);
        else if (!strcmp(line, "machine")) numbers(value, read, 5 * sizeof(double));
    }
    return read;
}

const Machine *machine(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Machine *current;
    static double checked_s;
    pthread_mutex_lock(&lock);
    /* Looking once in 5 ms keeps the stand-in's own cost out of the benchmarks. */
    if (!current || now_s() - checked_s > 0.005) {
        const char *path = getenv("NVML_STANDIN");
        FILE *file = path ? fopen(path, "re") : NULL;
        double epoch_s = 0;
        if (file && fscanf(file, "machine %lf", &epoch_s) == 1 && (!current || epoch_s != current->epoch_s)) {
            rewind(file);
            current = parse(file);
        }
        if (file) fclose(file);
        if (!current) abort();
        checked_s = now_s();
    }
    const Machine *result = current;
    pthread_mutex_unlock(&lock);
    return result;
}
