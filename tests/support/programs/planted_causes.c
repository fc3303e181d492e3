/* planted_causes CASE: an MPI job whose last rank is late, or stands still, for a known reason.
 * It runs until it is ended, and makes its files in the working folder. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "give_way.h"

#define WORLD MPI_COMM_WORLD
#define STEP 4000000
#define SPIN(count) for (long turn = 0; turn < (count); turn++) sum = sum * 0.5 + 1

static const char *planted;
static volatile double sum;
static char block[8 << 20];

static int is(const char *name) {
    return !strcmp(planted, name);
}

__attribute__((noinline)) static void smooth(void) {
    SPIN(2 * STEP);
}

/* Inlined, and less busy than `smooth`. */
static inline __attribute__((always_inline)) void refine_mesh(void) {
    SPIN(3 * STEP / 2);
}

__attribute__((noinline)) static void wait_for_licence(void) {
    usleep(30000);
    sum++;
}

__attribute__((noinline)) static void write_checkpoint(const char *path) {
    int file = open(path, O_WRONLY | O_CREAT | O_DSYNC, 0600);
    for (int part = 0; part < 4; part++)
        sum += write(file, block, sizeof block);
    close(file);
}

int main(int argc, char **argv) {
    int rank, size, word = 0, total;
    planted = argv[1];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    int last = rank == size - 1;
    if (last && is("stuck"))
        mkfifo("pipe", 0600);
    MPI_Barrier(WORLD);
    puts("ready");
    fflush(stdout);
    for (;;) {
        if (!is("benchmark"))
            smooth();
        if (last && is("more-work"))
            refine_mesh();
        if (last && is("blocked"))
            wait_for_licence();
        if (last && is("file-io"))
            write_checkpoint("checkpoint");
        if (last && is("stuck"))
            write_checkpoint("pipe");
        while (last && is("long-checkpoint"))
            write_checkpoint("checkpoint");
        if (is("stuck"))
            give_way();
        if (is("deadlock"))
            MPI_Recv(&word, 1, MPI_INT, (rank + 1) % size, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(&word, &total, 1, MPI_INT, MPI_SUM, WORLD);
    }
}
