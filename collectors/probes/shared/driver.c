#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>

struct driver driver;

/* The handle is never closed, so the driver stays for as long as a probe's thread may call it. */
void *driver_function(const char *name) {
    static void *_Atomic library;
    if (!library)
        library = dlopen(DRIVER_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function)
        dlerror(); /* the miss is not the program's to find */
    return function;
}

/* Threads that race here write the same values. A lock could deadlock with the loader's. */
bool driver_load(void) {
    static _Atomic bool is_loaded;
    if (is_loaded)
        return true;
    driver.context_id = driver_function("cuCtxGetId");
    return is_loaded = (driver.current_context = driver_function("cuCtxGetCurrent")) &&
                       (driver.stream_context = driver_function("cuStreamGetCtx")) &&
                       (driver.stream_is_capturing = driver_function("cuStreamIsCapturing")) &&
                       (driver.exchange_capture_mode = driver_function("cuThreadExchangeStreamCaptureMode")) &&
                       (driver.push_context = driver_function("cuCtxPushCurrent_v2")) &&
                       (driver.pop_context = driver_function("cuCtxPopCurrent_v2")) &&
                       (driver.create_event = driver_function("cuEventCreate")) &&
                       (driver.record_event = driver_function("cuEventRecord")) &&
                       (driver.query_event = driver_function("cuEventQuery")) &&
                       (driver.time_between = driver_function("cuEventElapsedTime")) &&
                       (driver.destroy_event = driver_function("cuEventDestroy_v2"));
}
