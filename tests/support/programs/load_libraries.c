/* load_libraries [HOW LIBRARY]...: opens each library and calls its `work`. At the end it calls them all again.
 * HOW holds any of: lazy, global, deep, unused, and unload, which closes it again unused.
 * The program has no MPI of its own. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int MPI_Init(int *, char ***) __attribute__((weak));

int main(int argc, char **argv) {
    void (*works[8])(void);
    int count = 0;
    printf("MPI_Init %s\n", MPI_Init ? "present" : "absent");
    for (int i = 1; i < argc; i += 2) {
        int mode = strstr(argv[i], "lazy") ? RTLD_LAZY : RTLD_NOW;
        mode |= (strstr(argv[i], "global") ? RTLD_GLOBAL : 0) | (strstr(argv[i], "deep") ? RTLD_DEEPBIND : 0);
        void *library = dlopen(argv[i + 1], mode);
        const char *error = dlerror();
        if (error) {
            puts(error);
            return 1;
        }
        if (strstr(argv[i], "unload")) {
            dlclose(library);
        } else if (!strstr(argv[i], "unused")) {
            works[count] = dlsym(library, "work");
            works[count++]();
        }
    }
    for (int i = 0; i < count; i++)
        works[i]();
}
