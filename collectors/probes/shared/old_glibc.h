/* A probe loads into other people's programs, so it must not need a glibc newer than 2.17, wherever it
 * was built. glibc 2.34 moved these functions into libc under a new version; ask for the first one.
 * Include this in every file. Avoid the stat family (2.33) and strtol and scanf (2.38) altogether. */
#pragma once

#include <features.h>

#if defined(__GLIBC__) && defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#elif defined(__GLIBC__) && defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#endif

#ifdef FIRST_GLIBC
#define PIN(name) __asm__(".symver " #name "," #name "@" FIRST_GLIBC);
PIN(dladdr)
PIN(dlclose)
PIN(dlerror)
PIN(dlopen)
PIN(dlsym)
PIN(dlvsym)
PIN(pthread_create)
PIN(pthread_detach)
PIN(pthread_getspecific)
PIN(pthread_join)
PIN(pthread_key_create)
PIN(pthread_mutex_timedlock)
PIN(pthread_mutex_trylock)
PIN(pthread_once)
PIN(pthread_setspecific)
PIN(pthread_sigmask)
#undef PIN
#endif
