#define _GNU_SOURCE
#include "probe_thread.h"

#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

#include "old_glibc.h"

static void *name_and_run(void *run) {
    prctl(PR_SET_NAME, "nvtop-py");
    ((void (*)(void))run)();
    return NULL;
}

bool probe_start_thread(void (*run)(void)) {
    sigset_t all, callers;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    bool started = pthread_create(&thread, NULL, name_and_run, (void *)run) == 0 && pthread_detach(thread) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return started;
}
