/* For a rank that is about to spin in MPI for seconds: it still spins, but other tests get the core first.
 *
 * Hydra starts a session for each rank, and Linux shares the cores among sessions ("autogroups"). So neither
 * the rank's own nice value counts, nor how often it yields, but only the nice value of its session.
 * At 7 it weighs a fifth of a worker, and a second of sampling still finds it on a core. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static inline void give_way(void)
{
    int group = getsid(0) == getpid() ? open("/proc/self/autogroup", O_WRONLY) : -1;
    if (group >= 0) {
        dprintf(group, "7");
        close(group);
    }
}
