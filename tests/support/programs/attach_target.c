/* A process to attach to. Its "driver's thread" polls, and checks after each poll that nothing of its state has
 * changed. Other threads allocate, load libraries, send signals and fork. At the end of its input it prints
 * how many faults it found. x86-64 only. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) || (faults++, fprintf(stderr, "failed: %s\n", #condition)))

static atomic_long faults, sent, handled, polls;
static atomic_int is_over, is_quiet;
static pthread_t driver;
static int wake[2];

struct state {
    uint64_t vectors[16][4], words[8], red_zone;
    uint32_t mxcsr;
};

/* Loads every register that the system call leaves alone from `state`, and stores them back afterwards. */
long poll_with(struct pollfd *watched, long count, long timeout_ms, struct state *state);
__asm__(".macro vectors op\n"
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
        ".ifc \\op,load\n vmovdqu 32*\\n(%rbx),%ymm\\n\n .else\n vmovdqu %ymm\\n,32*\\n(%rbx)\n .endif\n"
        ".endr\n.endm\n"
        ".macro words op\n .set at,512\n"
        ".irp r,rbp,r8,r9,r10,r12,r13,r14,r15\n"
        ".ifc \\op,load\n mov at(%rbx),%\\r\n .else\n mov %\\r,at(%rbx)\n .endif\n .set at,at+8\n"
        ".endr\n.endm\n"
        ".text\npoll_with:\n"
        ".irp r,rbx,rbp,r12,r13,r14,r15\n push %\\r\n .endr\n"
        "mov %rcx,%rbx\n vectors load\n words load\n mov 576(%rbx),%rax\n mov %rax,-128(%rsp)\n ldmxcsr 584(%rbx)\n"
        "mov $7,%eax\n syscall\n"
        "vectors store\n words store\n mov -128(%rsp),%rcx\n mov %rcx,576(%rbx)\n stmxcsr 584(%rbx)\n"
        ".irp r,r15,r14,r13,r12,rbp,rbx\n pop %\\r\n .endr\n ret\n");

static void *drive(void *unused) {
    prctl(PR_SET_NAME, "cuda00001400006");
    static char alternate[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigset_t blocked, now;
    sigemptyset(&blocked), sigemptyset(&now), sigaddset(&blocked, SIGUSR2);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    for (long result = 0; result != 1; polls++) {
        struct state before, after;
        for (size_t i = 0; i < sizeof before; i++)
            ((uint8_t *)&before)[i] = (uint8_t)(i * 7 + polls);
        before.mxcsr = 0x7f80; /* round towards zero */
        memcpy(&after, &before, sizeof before);
        long handled_before = handled;
        result = poll_with(&(struct pollfd){wake[0], POLLIN}, 1, -1, &after);
        CHECK(result == 1 ? is_over : result == -EINTR && handled > handled_before);
        CHECK(!memcmp(&before, &after, sizeof before));
        stack_t stack;
        CHECK(!sigaltstack(NULL, &stack) && stack.ss_sp == alternate && !stack.ss_flags);
        CHECK(!pthread_sigmask(SIG_SETMASK, NULL, &now) && !memcmp(&now, &blocked, 8));
    }
    return unused;
}

static void count_signal(int number) {
    handled++;
}

static void allocate(void) {
    for (size_t bytes = 16; bytes < 1 << 20; bytes *= 3) {
        char *volatile block = memset(malloc(bytes), 42, bytes);
        CHECK(block[bytes - 1] == 42);
        free(block);
    }
}

static void load(void) {
    void *library = dlopen("libm.so.6", RTLD_NOW);
    CHECK(library && ((double (*)(double))dlsym(library, "sqrt"))(9) == 3 && !dlclose(library));
}

static void send_signal(void) { /* real-time signals queue, so each must arrive */
    sent += !pthread_kill(driver, SIGRTMIN);
}

static void fork_child(void) {
    int status;
    pid_t child = fork();
    if (!child)
        allocate(), _exit(7);
    CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
    usleep(10000);
}

static void *repeat(void *action) {
    while (!is_quiet)
        ((void (*)(void))action)(), usleep(1500);
    return NULL;
}

int main(void) {
    void (*actions[])(void) = {allocate, load, send_signal, fork_child};
    pthread_t threads[4];
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_ONSTACK}, NULL);
    CHECK(!pipe(wake) && !pthread_create(&driver, NULL, drive, NULL));
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, repeat, actions[i]);
    while (!polls)
        usleep(1000);
    puts("ready"), fflush(stdout);
    while (getchar() != EOF)
        continue;
    is_quiet = 1;
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    is_over = 1;
    CHECK(write(wake[1], "", 1) == 1 && !pthread_join(driver, NULL));
    printf("%ld faults, %ld signals lost\n", faults, sent - handled);
}
