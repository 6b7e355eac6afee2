// Lends an emulated process to the tests. It maps the file that holds their buffers, tells where
// that and its function `find` are, and then makes each call that arrives on its input.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32

#include <fcntl.h>
#include <io.h>
#include <windows.h>

static void *map_file(const char *path, size_t bytes) {
    const HANDLE file = CreateFileA(path, GENERIC_READ | GENERIC_WRITE,
                                    FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_EXISTING, 0, 0);
    const HANDLE mapping = CreateFileMappingA(file, NULL, PAGE_READWRITE, 0, 0, NULL);
    return MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, bytes);
}

static void *find(const char *path, const char *name) {
    return (void *)GetProcAddress(LoadLibraryA(path), name);
}

#else

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

static void *map_file(const char *path, size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    return start == MAP_FAILED ? NULL : start;
}

static void *find(const char *path, const char *name) {
    void *library = dlopen(path, RTLD_NOW);
    return library ? dlsym(library, name) : NULL;
}

#endif

typedef uint64_t Function(uint64_t, uint64_t, uint64_t, uint64_t);

static void answer(uint64_t word) {
    fwrite(&word, sizeof word, 1, stdout);
    fflush(stdout);
}

int main(int count, char **arguments) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    void *memory = count == 3 ? map_file(arguments[1], strtoull(arguments[2], NULL, 10)) : NULL;
    if (!memory)
        return 1;
    answer((uintptr_t)memory);
    answer((uintptr_t)find);
    for (uint64_t call[5]; fread(call, sizeof call, 1, stdin);)
        answer(((Function *)call[0])(call[1], call[2], call[3], call[4]));
    return 0;
}
