/* Two ranks that hang at once, each time for an everyday reason: hangs STORY. */
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "give_way.h"

static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold;
static volatile int ready;

void *writer(void *unused)
{
    pthread_mutex_lock(&first);
    pthread_barrier_wait(&both_hold);
    pthread_mutex_lock(&second);
    return unused;
}

void *reader(void *unused)
{
    pthread_mutex_lock(&second);
    pthread_barrier_wait(&both_hold);
    pthread_mutex_lock(&first);
    return unused;
}

void drain(void)
{
    pthread_t threads[2];
    pthread_barrier_init(&both_hold, NULL, 2);
    pthread_create(&threads[0], NULL, writer, NULL);
    pthread_create(&threads[1], NULL, reader, NULL);
    pthread_join(threads[0], NULL);
}

void send_to_viewer(void)
{
    static char block[1 << 20];
    if (write(fileno(popen("exec sleep 600", "w")), block, sizeof block) < 0)
        perror("write");
}

void lock_results(void) { flock(open("results.db", O_CREAT | O_RDWR, 0600), LOCK_EX); }

void spin_on_flag(void) { while (!ready) continue; }

int main(int argc, char **argv)
{
    const char *story = argv[1];
    int rank, word;
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0 || !strcmp(story, "wrong-tag"))
        give_way();
    if (!strcmp(story, "skips-write")) {
        MPI_File_open(MPI_COMM_WORLD, "slabs", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
        if (rank == 0)
            MPI_File_write_at_all(file, 0, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
        MPI_File_close(&file);
    }
    if (!strcmp(story, "all-lock"))
        lock_results();
    if (rank == 1) {
        if (!strcmp(story, "threads"))
            drain();
        if (!strcmp(story, "pipe"))
            send_to_viewer();
        if (!strcmp(story, "lock"))
            lock_results();
        if (!strcmp(story, "spin"))
            spin_on_flag();
        if (!strcmp(story, "wrong-tag"))
            MPI_Recv(&word, 1, MPI_INT, 0, 8, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == 0 || strcmp(story, "finalize"))
        MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
