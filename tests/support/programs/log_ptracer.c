/* Preloaded, it prints each PR_SET_PTRACER. As a program, it sets that slot in main, as MPI_Init does under Yama. */
#include <stdio.h>
#ifdef PROGRAM
#include <sys/prctl.h>

int main(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    return 0;
}
#else
#include <linux/prctl.h>

int prctl(int option, long tracer) {
    if (option == PR_SET_PTRACER)
        printf("%ld\n", tracer);
    return 0;
}
#endif
