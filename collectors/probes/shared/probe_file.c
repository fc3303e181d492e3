#define _GNU_SOURCE
#include "probe_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "self_report.h"

#define KEEP_S 60
#define ENDED_MODE 0400     /* marks a file whose writer was gone by its modification time */
#define HIGH_DESCRIPTOR 200 /* out of the way of programs that count on the low ones */
#define STAT_PARENT 4
#define STAT_START 22

_Static_assert(sizeof(struct probe_header) <= PROBE_HEADER_BYTES, "the header must fit its page");

/* As JOB_VARIABLES in collectors/processes/job_evidence.py. */
static const char *const job_variables[] = {
    "NVTOP_PY_RUN",
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_orte_precondition_transports",
    "PMIX_NAMESPACE", "PMIX_RANK",
    "PMI_RANK", "PMI_ID", "PMI_SIZE", "MPI_LOCALNRANKS", "I_MPI_HYDRA_UUID",
    "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MPIRUN_ID",
    "PALS_APID", "PALS_RANKID",
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
    "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID",
};

static struct probe_header *header;
static pid_t writer;
static unsigned long tracer_pid;
static char own_path[4096];

uint64_t probe_monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

size_t probe_read_text(const char *path, char *text, size_t capacity) {
    size_t length = 0;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        for (ssize_t got; (got = read(file, text + length, capacity - 1 - length)) > 0;)
            length += (size_t)got;
        close(file);
    }
    text[length] = 0;
    return length;
}

static int64_t take_number(const char **text) {
    uint64_t number = 0;
    const char *first = *text;
    for (; **text >= '0' && **text <= '9'; ++*text)
        number = number * 10 + (uint64_t)(**text - '0');
    return *text == first ? -1 : (int64_t)number;
}

int64_t probe_number_after(const char *text, const char *label) {
    const char *at = strstr(text, label);
    if (!at)
        return -1;
    at += strlen(label);
    at += strspn(at, " \t");
    return take_number(&at);
}

/* A field of /proc/PID/stat, numbered as in proc(5); -1 for a process that is gone or a zombie. */
static int64_t stat_field(const char *process, int field) {
    char path[64], text[1024];
    snprintf(path, sizeof path, "/proc/%s/stat", process);
    probe_read_text(path, text, sizeof text);
    const char *at = strrchr(text, ')');
    if (!at || strlen(at) < 3 || at[2] == 'Z')
        return -1;
    for (int passed = 2; at && passed < field; passed++)
        at = strchr(at + 1, ' ');
    return at ? probe_number_after(at, "") : -1;
}

#ifdef FIRST_GLIBC
/* glibc's pthread_atfork is a stub that is linked into us, and musl lacks the function that it calls. */
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));
#endif

bool probe_on_fork(void (*in_child)(void)) {
#ifdef FIRST_GLIBC
    return __register_atfork && __register_atfork(NULL, NULL, in_child, NULL) == 0;
#else
    return pthread_atfork(NULL, NULL, in_child) == 0;
#endif
}

static void name_tracer(void) {
    int callers_errno = errno;
    prctl(PR_SET_PTRACER, tracer_pid, 0UL, 0UL, 0UL);
    errno = callers_errno;
}

/* PID:START_TICKS, since a launcher may pass the variable on to a node where that pid is somebody else. */
void probe_allow_tracer(void) {
    const char *tracer = getenv("NVTOP_PY_TRACER");
    if (!tracer)
        return;
    int callers_errno = errno;
    int64_t pid = probe_number_after(tracer, ""), start_ticks = probe_number_after(tracer, ":");
    char process[24];
    snprintf(process, sizeof process, "%lld", (long long)pid);
    if (pid > 1 && start_ticks >= 0 && stat_field(process, STAT_START) == start_ticks) {
        tracer_pid = (unsigned long)pid;
        name_tracer();
        /* A forked child, such as a DataLoader's worker, starts with no tracer, so this displaces nobody's. */
        probe_on_fork(name_tracer);
    }
    errno = callers_errno;
}

static void note_launcher(struct probe_header *facts) {
    char process[24] = "self", path[64];
    for (int above = 0; above < 8; above++) {
        int64_t parent = stat_field(process, STAT_PARENT);
        if (parent <= 0)
            break;
        snprintf(process, sizeof process, "%lld", (long long)parent);
        snprintf(path, sizeof path, "/proc/%s/cmdline", process);
        char words[2048];
        size_t length = probe_read_text(path, words, sizeof words);
        const char *option = memmem(words, length, "--control-port", sizeof "--control-port");
        if (option) {
            size_t rest = length - (size_t)(option - words);
            memcpy(facts->launcher, option, rest < sizeof facts->launcher ? rest : sizeof facts->launcher - 1);
            break;
        }
    }
}

/* From /proc and not from getenv: a collector sees a live process's environment as it was at exec. */
static void note_environment(struct probe_header *facts) {
    FILE *environment = fopen("/proc/self/environ", "re");
    char *entry = NULL;
    size_t capacity = 0, used = 0;
    while (environment && getdelim(&entry, &capacity, 0, environment) > 0) {
        size_t name_length = strcspn(entry, "="), bytes = strlen(entry) + 1;
        for (size_t i = 0; i < sizeof job_variables / sizeof *job_variables; i++) {
            bool named = strlen(job_variables[i]) == name_length && !memcmp(job_variables[i], entry, name_length);
            if (named && used + bytes < sizeof facts->environment) {
                memcpy(facts->environment + used, entry, bytes);
                used += bytes;
            }
        }
    }
    free(entry);
    if (environment)
        fclose(environment);
}

static void note_identity(struct probe_header *facts) {
    char link[64] = "";
    int64_t space = readlink("/proc/self/ns/pid", link, sizeof link - 1) > 0 ? probe_number_after(link, "[") : 0;
    int64_t start_ticks = stat_field("self", STAT_START);
    facts->pid = (uint64_t)getpid();
    facts->pid_namespace = space < 0 ? 0 : (uint64_t)space;
    facts->start_ticks = start_ticks < 0 ? 0 : (uint64_t)start_ticks;
    probe_read_text("/proc/sys/kernel/random/boot_id", facts->boot, 37);
}

static bool status_of(int file, struct stat *status) {
    return syscall(SYS_fstat, file, status) == 0;
}

/* Files are named KIND-NAMESPACE-PID-START. Their writer holds a lock, unless it closed the descriptor. */
static bool writer_lives(int file, const char *identity, uint64_t own_namespace) {
    struct flock lock = {.l_type = F_WRLCK};
    if (fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
        return true;
    int64_t numbers[3];
    for (int i = 0; i < 3; i++)
        numbers[i] = *identity == '-' ? (identity++, take_number(&identity)) : -1;
    char process[24];
    snprintf(process, sizeof process, "%lld", (long long)numbers[1]);
    return (uint64_t)numbers[0] == own_namespace && numbers[2] >= 0 && stat_field(process, STAT_START) == numbers[2];
}

static bool is_probe_name(const char *name) {
    const char *identity = strchr(name, '-');
    bool known_kind = !strncmp(name, "mpi-", 4) || !strncmp(name, "cuda-", 5) || !strncmp(name, "nccl-", 5);
    return known_kind && !identity[strspn(identity, "-0123456789")];
}

static void sweep(int folder, const char *own_identity, uint64_t own_namespace) {
    int listed = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = listed < 0 ? NULL : fdopendir(listed);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        const char *identity = strchr(entry->d_name, '-');
        /* Closing the other probe's file in this process would release its lock. */
        if (!is_probe_name(entry->d_name) || !strcmp(identity, own_identity))
            continue;
        int file = openat(folder, entry->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (file < 0)
            continue;
        struct stat status;
        if (status_of(file, &status) && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
            status.st_nlink == 1 && !writer_lives(file, identity, own_namespace)) {
            if ((status.st_mode & 0777) != ENDED_MODE) {
                futimens(file, NULL);
                fchmod(file, ENDED_MODE);
            } else if (time(NULL) - status.st_mtime >= KEEP_S) {
                unlinkat(folder, entry->d_name, 0);
            }
        }
        close(file);
    }
    if (listing)
        closedir(listing);
}

/* Leaves the folder's path in `own_path`. */
static int open_folder(struct stat *status) {
    const char *chosen = getenv("NVTOP_PY_PROBE_DIR");
    bool is_chosen = chosen && *chosen;
    if (is_chosen)
        snprintf(own_path, sizeof own_path, "%s", chosen);
    else
        snprintf(own_path, sizeof own_path, "/dev/shm/nvtop-py-%u", (unsigned)geteuid());
    mkdir(own_path, 0700);
    int folder = open(own_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (is_chosen ? 0 : O_NOFOLLOW));
    /* Anyone can make a folder of the default name before we do. */
    if (folder >= 0 && (!status_of(folder, status) || (!is_chosen && status->st_uid != geteuid()))) {
        close(folder);
        return -1;
    }
    return folder;
}

/* Allocated in full: touching a page that a full file system cannot supply would be a SIGBUS. */
static void *map_new_file(int folder, const char *name, size_t bytes, uid_t reader) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) /* or SIGXFSZ ends the job */
        return NULL;
    int file = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0)
        return NULL;
    int high = fcntl(file, F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR);
    if (high >= 0) {
        close(file);
        file = high;
    }
    /* The lock ends with this process and is not inherited, and asking for it gives a collector our pid. */
    fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK});
    /* Root in a container writes into the folder of the user who started it. */
    bool failed = geteuid() == 0 && reader != 0 && fchown(file, reader, (gid_t)-1) != 0;
    failed = failed || posix_fallocate(file, 0, (off_t)bytes) != 0;
    void *mapping = failed ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping != MAP_FAILED)
        return mapping;
    unlinkat(folder, name, 0);
    close(file);
    return NULL;
}

void *probe_file_create(const char *kind, uint32_t body_version, size_t body_bytes) {
    int callers_errno = errno;
    struct stat status;
    int folder = open_folder(&status);
    header = NULL;
    if (folder >= 0) {
        struct probe_header facts = {.header_version = PROBE_HEADER_VERSION, .body_version = body_version};
        note_identity(&facts);
        char name[96];
        snprintf(name, sizeof name, "%s-%llu-%llu-%llu", kind, (unsigned long long)facts.pid_namespace,
                 (unsigned long long)facts.pid, (unsigned long long)facts.start_ticks);
        sweep(folder, strchr(name, '-'), facts.pid_namespace);
        size_t report_bytes, report_at = PROBE_HEADER_BYTES + body_bytes;
        char *report = self_report(&report_bytes);
        header = map_new_file(folder, name, report_at + report_bytes, status.st_uid);
        close(folder);
        if (header && report)
            memcpy((char *)header + report_at, report, report_bytes);
        free(report);
        if (header) {
            probe_read_text("/proc/self/cmdline", facts.command, sizeof facts.command);
            note_environment(&facts);
            if (getenv("MPI_LOCALNRANKS"))
                note_launcher(&facts);
            *header = facts;
            writer = getpid();
            size_t length = strlen(own_path);
            snprintf(own_path + length, sizeof own_path - length, "/%s", name);
        }
    }
    errno = callers_errno;
    return header ? (char *)header + PROBE_HEADER_BYTES : NULL;
}

void probe_file_publish(void) {
    __atomic_store_n(&header->magic, PROBE_MAGIC, __ATOMIC_RELEASE);
}

bool probe_file_is_mine(void) {
    return header && writer == getpid();
}

/* By name, since the program may have closed our descriptor and be using its number. */
void probe_file_end(void) {
    if (probe_file_is_mine() && utimensat(AT_FDCWD, own_path, NULL, AT_SYMLINK_NOFOLLOW) == 0)
        chmod(own_path, ENDED_MODE);
}
