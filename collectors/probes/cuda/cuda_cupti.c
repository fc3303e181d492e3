/* Shares CUPTI with other tools. From 13.3 on it tells what is being traced; before, we look in its memory. */
#define _GNU_SOURCE
#include "cuda_cupti.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_libraries.h"
#include "../shared/probe_file.h"

#define PEER_COPY_KIND 22u /* CUPTI_ACTIVITY_KIND_MEMCPY2 */
#define BUFFER_SIZE_ATTRIBUTE 0u
#define POOL_LIMIT_ATTRIBUTE 2u
/* CUPTI 13.0 has been reported never to reuse the GPU's buffers for the records of graphs. Each holds 100,000
 * records in about 4 MB, and without this limit it takes 250 of them from the job. */
#define POOL_LIMIT 32
#define SET_CLOCK "cuptiActivityRegisterTimestampCallback"

struct cupti cupti;
static int (*register_callbacks)(buffer_request *, buffer_return *);
static int (*enable)(uint32_t kind), (*disable)(uint32_t kind);
static int (*get_attribute)(uint32_t attribute, size_t *bytes, void *value);
static int (*set_attribute)(uint32_t attribute, size_t *bytes, void *value);
static int (*set_clock)(void *clock);
static int (*get_enabled_kinds)(void *subscriber, uint32_t *kinds, uint32_t *bytes, uint32_t *count); /* 13.3 */
static int (*get_struct_size)(uint32_t kind, uint32_t version, size_t *bytes); /* 13.2 */

static void *volatile *request_word; /* where a CUPTI before 13.3 keeps the callback that lends buffers */
static void *own_request;
static atomic_bool is_tracing, is_taken;
static pthread_mutex_t switching = PTHREAD_MUTEX_INITIALIZER; /* held to switch any tracing on or off */

/* A record's size grows with CUPTI's version. An old one tells it only by stepping over a made-up record. */
static size_t measure_record(void) {
    size_t bytes;
    if (get_struct_size && get_struct_size(KERNEL_KIND, 0, &bytes) == 0)
        return bytes >= sizeof(struct kernel_record) ? bytes : 0;
    _Alignas(8) uint32_t words[512];
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = KERNEL_KIND;
    struct kernel_record *record = NULL;
    for (int step = 0; step < 2; step++)
        if (cupti.next_record((uint8_t *)words, sizeof words, &record) != 0)
            return 0;
    bytes = (size_t)((char *)record - (char *)words);
    return bytes >= sizeof *record ? bytes : 0;
}

bool cupti_load(const char *extra_path) {
    void *library = nvtop_py_open_cupti(extra_path, driver_major_version());
    bool found = library && (register_callbacks = dlsym(library, "cuptiActivityRegisterCallbacks")) &&
                 (enable = dlsym(library, "cuptiActivityEnable")) &&
                 (disable = dlsym(library, "cuptiActivityDisable")) &&
                 (cupti.flush = dlsym(library, "cuptiActivityFlushAll")) &&
                 (cupti.next_record = dlsym(library, "cuptiActivityGetNextRecord")) &&
                 (cupti.dropped_records = dlsym(library, "cuptiActivityGetNumDroppedRecords"));
    if (found) {
        get_attribute = dlsym(library, "cuptiActivityGetAttribute");
        set_attribute = dlsym(library, "cuptiActivitySetAttribute");
        set_clock = dlsym(library, SET_CLOCK);
        /* 13.2 has the call too, but lists kinds that are not enabled. This other one came with 13.3. */
        if (dlsym(library, "cuptiIsTracingSessionRunning"))
            get_enabled_kinds = dlsym(library, "cuptiActivityGetEnabledKinds");
        get_struct_size = dlsym(library, "cuptiActivityGetStructSize");
    }
    dlerror(); /* the misses above are not the program's to find */
    return found;
}

struct words {
    void **first;
    size_t count;
};

static int find_variables(struct dl_phdr_info *library, size_t size, void *found) {
    (void)size;
    bool is_cupti = false;
    struct words words = {0};
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type != PT_LOAD)
            continue;
        is_cupti |= start <= (uintptr_t)register_callbacks && (uintptr_t)register_callbacks < end;
        start = (start + 7) & ~(uintptr_t)7;
        if (segment->p_flags & PF_W && end > start)
            words = (struct words){(void **)start, (end - start) / sizeof(void *)};
    }
    if (is_cupti)
        *(struct words *)found = words;
    return is_cupti;
}

/* CUPTI has one pair of callbacks, and no call that tells whose they are. So we look for the words in which
 * it keeps ours: what they held before, and hold later, is another tool's. They are only ever read. */
static int claim_by_search(buffer_request *request, buffer_return *give_back) {
    struct words words = {0};
    dl_iterate_phdr(find_variables, &words);
    void **before = words.count ? malloc(words.count * sizeof *before) : NULL;
    if (before)
        memcpy(before, words.first, words.count * sizeof *before);
    int result = register_callbacks(request, give_back);
    void *their_request = NULL, *their_return = NULL;
    own_request = request;
    for (size_t i = 0; before && i < words.count; i++) {
        if (words.first[i] == own_request)
            request_word = &words.first[i], their_request = before[i];
        else if (words.first[i] == (void *)give_back)
            their_return = before[i];
    }
    free(before);
    if (their_request && their_return)
        register_callbacks(their_request, their_return);
    return result;
}

/* Any other kind of record than ours, or kernels switched on or off by somebody else. */
static bool kinds_are_anothers(void) {
    /* Unlike the question, this initializes CUPTI, which another tool may have shut down. */
    size_t value, value_bytes = sizeof value;
    if (get_attribute(BUFFER_SIZE_ATTRIBUTE, &value_bytes, &value) != 0)
        return false;
    uint32_t first = 0, bytes = sizeof first, count = 0;
    if (get_enabled_kinds(NULL, &first, &bytes, &count) != 0)
        return false;
    return is_tracing ? count != 1 || first != KERNEL_KIND : count != 0;
}

bool cupti_look_for_takeover(void) {
    if (!is_taken && (get_enabled_kinds ? kinds_are_anothers() : request_word && *request_word != own_request))
        is_taken = true;
    return is_taken;
}

bool cupti_taken(void) {
    return is_taken;
}

void cupti_note_lost_buffers(void) {
    if (request_word)
        return; /* the word is the better witness */
    if (!is_taken && !is_tracing)
        enable(KERNEL_KIND); /* our pause has cut its trace */
    is_taken = true;
}

bool cupti_can_pause(void) {
    return get_enabled_kinds || request_word;
}

/* If tracing began before there was a context, a first pause that falls inside a launch ends that thread's
 * records for good, also for the next tool. That does not happen, in any context, once the tracing of some GPU
 * work has been switched on while a context exists. Peer copies are the rarest. */
static int stop_tracing(void) {
    enable(PEER_COPY_KIND);
    disable(PEER_COPY_KIND);
    return disable(KERNEL_KIND);
}

void cupti_pause(void) {
    pthread_mutex_lock(&switching);
    if (is_tracing && !cupti_look_for_takeover()) {
        is_tracing = stop_tracing() != 0;
        if (cupti_look_for_takeover()) /* in this very moment: what we switched off was already theirs */
            enable(KERNEL_KIND);
    }
    pthread_mutex_unlock(&switching);
}

int cupti_resume(void) {
    int result = 0;
    pthread_mutex_lock(&switching);
    if (!is_tracing && !cupti_look_for_takeover())
        is_tracing = (result = enable(KERNEL_KIND)) == 0;
    pthread_mutex_unlock(&switching);
    return result;
}

/* torch.profiler begins by giving CUPTI its own clock. From 13.4 on that is refused while anything is traced,
 * and the profile would come out empty. So PyTorch's call comes here first, on its own thread. */
static int step_aside_and_set_clock(void *clock) {
    if (probe_file_is_mine()) {
        pthread_mutex_lock(&switching);
        bool was_ours = !cupti_look_for_takeover();
        is_taken = true;
        if (was_ours) {
            stop_tracing();
            cupti.flush(FLUSH_FORCED); /* or the profiler would be handed our buffers */
        }
        pthread_mutex_unlock(&switching);
    }
    return set_clock(clock);
}

int cupti_claim(buffer_request *request, buffer_return *give_back) {
    if (cupti_look_for_takeover() || request_word)
        return 0;
    int result = get_enabled_kinds ? register_callbacks(request, give_back) : claim_by_search(request, give_back);
    if (result != 0)
        return result;
    cupti.record_bytes = measure_record();
    if (set_attribute && !cupti_look_for_takeover())
        set_attribute(POOL_LIMIT_ATTRIBUTE, &(size_t){sizeof(size_t)}, &(size_t){POOL_LIMIT});
    if (get_enabled_kinds)
        redirect_calls("libtorch_cpu.so", SET_CLOCK, set_clock, step_aside_and_set_clock);
    dlerror();
    return 0;
}
