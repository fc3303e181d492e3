/* A hello-world that forks and looks a name up, which are the two things that the probes step into. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    int status = 1;
    if (fork() == 0)
        _exit(0);
    wait(&status);
    puts(dlsym(RTLD_DEFAULT, "MPI_Init") ? "the probe is loaded" : "no probe");
    return status != 0;
}
