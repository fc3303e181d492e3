/* load_probe GLIBC_VERSION [LIBRARY SYMBOL]...: fails unless that glibc runs us and each library loads. */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc < 2 || strcmp(argv[1], gnu_get_libc_version())) {
        fprintf(stderr, "this is glibc %s\n", gnu_get_libc_version());
        return 1;
    }
    for (int i = 2; i + 1 < argc; i += 2) {
        void *library = dlopen(argv[i], RTLD_NOW);
        if (!library || !dlsym(library, argv[i + 1])) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
        printf("%s loads under glibc %s\n", argv[i], argv[1]);
    }
    return 0;
}
