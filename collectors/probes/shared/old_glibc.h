/* A probe loads into other people's programs, so it must not need a glibc newer than 2.17, wherever it
 * was built. glibc 2.34 moved these functions into libc from libdl and libpthread. A reference with a version
 * also names its library, and an old loader holds us to that. So these have none, which only a weak one may.
 * Include this in every file. Avoid the stat family (2.33) and strtol and scanf (2.38) altogether. */
#pragma once

#include <features.h>

#if defined(__GLIBC__) && defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#elif defined(__GLIBC__) && defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#endif

#ifdef FIRST_GLIBC
#if !__GLIBC_PREREQ(2, 34)
#define PIN(name)
#elif defined(__clang__) /* its assembler cannot leave the version out, so its build needs glibc 2.30 */
#define PIN(name) __asm__(".symver " #name "," #name "@" FIRST_GLIBC);
#else
#define PIN(name) __asm__(".weak " #name "\n.symver " #name "," #name "@");
#endif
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
/* An image with musl gets the probes preloaded too, and would not start if a name or a library were missing.
 * A weak __tls_get_addr keeps glibc's loader off the list of libraries. */
__asm__(".weak __tls_get_addr");
#endif
