/* The ways in which programs reach the driver. Each word of the command line is one, and prints what it saw.
 *
 * With -DLINKED it calls the driver by name. With -DPLUGIN it is a library that does so, and with -DINTERPOSER one
 * that stands in for cuLaunchKernel, and for dlsym too with -DOWN_DLSYM. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef int launcher(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                     void **);
typedef int finder(const char *, void *, int, uint64_t, int *);
launcher cuLaunchKernel;

static void *driver(const char *name) {
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

#ifdef INTERPOSER
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                   unsigned shared, void *stream, void **values, void **extra) {
    launcher *next = getenv("BY_HANDLE") ? driver("cuLaunchKernel") : dlsym(RTLD_NEXT, "cuLaunchKernel");
    puts("interposed");
    return next(function, x, y, z, a, b, c, shared, stream, values, extra);
}

int puts(const char *text) {
    return ((int (*)(const char *))dlsym(RTLD_NEXT, "puts"))(text);
}

#ifdef OWN_DLSYM
void *dlsym(void *handle, const char *name) {
    if (!strcmp(name, "cuInit"))
        printf("asked for cuInit\n");
    return ((void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(handle, name);
}
#endif

#else
static void launch(launcher *how, const char *maker) {
    void *function;
    uint64_t time_ns = 1000;
    ((int (*)(unsigned))driver("cuInit"))(0);
    ((int (*)(void **, void *, const char *))driver(maker))(&function, NULL, "kernel");
    printf("launched: %d\n", how ? how(function, 1, 2, 3, 4, 5, 6, 7, NULL, (void *[]){&time_ns}, NULL) : -1);
}

#if defined(LINKED) || defined(PLUGIN)
static int call_by_name(void *function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                        unsigned shared, void *stream, void **values, void **extra) {
    return cuLaunchKernel(function, x, y, z, a, b, c, shared, stream, values, extra);
}

void linked(void) {
    launch(call_by_name, "cuModuleGetFunction");
#ifdef TAKES_ADDRESS
    launch(cuLaunchKernel, "cuModuleGetFunction");
#endif
}

/* Both searches start from this library, which the program may have loaded for itself alone. */
void own_scope(void) {
    printf("default %d, next %d\n", dlsym(RTLD_DEFAULT, "linked") == linked, !!dlsym(RTLD_NEXT, "cuLaunchKernel"));
    printf("default %d\n", !!dlsym(RTLD_DEFAULT, "cuLaunchKernel"));
}
#else
extern launcher cuLaunchKernel __attribute__((weak));
#endif

#ifndef PLUGIN
/* As the CUDA runtime does, whether it is static or shared. */
static launcher *from_runtime(int version, uint64_t flags) {
    finder *find = driver("cuGetProcAddress_v2");
    launcher *found;
    find("cuGetProcAddress", &find, version, 0, NULL);
    find("cuLaunchKernel", &found, version, flags, NULL);
    return found;
}

static void look_for_absent(void) {
    errno = 77;
    void *any = dlsym(RTLD_DEFAULT, "cuLaunchKernel");
    printf("found %d, errno %d, %s\n", !!any, errno, strstr(dlerror(), "undefined"));
    printf("weak %d, next %d\n", !!cuLaunchKernel, !!dlsym(RTLD_NEXT, "cuInit"));
    void *libc = dlsym(RTLD_NEXT, "getpid");
    printf("libc %d, error %d\n", libc == getpid, !!dlerror());
}

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IONBF, 0);
    for (char **word = words + 1; *word; word++) {
        if (!strcmp(*word, "handle"))
            launch(driver("cuLaunchKernel"), "cuModuleGetFunction");
        else if (!strcmp(*word, "runtime") || !strcmp(*word, "per-thread"))
            launch(from_runtime(13000, **word == 'p' ? 2 : 0), "cuLibraryGetKernel");
        else if (!strcmp(*word, "later-runtime"))
            launch(from_runtime(14000, 0), "cuLibraryGetKernel");
        else if (!strcmp(*word, "default"))
            launch(dlsym(RTLD_DEFAULT, "cuLaunchKernel"), "cuModuleGetFunction");
        else if (!strcmp(*word, "absent"))
            look_for_absent();
        else if (!strcmp(*word, "fork") && fork())
            wait(&count), exit(count != 0);
#ifdef LINKED
        else if (!strcmp(*word, "linked"))
            linked();
#endif
        else if (!strcmp(*word, "lazy") || !strcmp(*word, "now")) {
            void *plugin = dlopen(word[1], **word == 'l' ? RTLD_LAZY : RTLD_NOW);
            ((void (*)(void))dlsym(plugin, "own_scope"))();
            ((void (*)(void))dlsym(plugin, "linked"))();
            dlclose(plugin);
            word++;
        }
    }
    return 0;
}
#endif
#endif
