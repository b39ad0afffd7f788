// Loads the released NCCL that $NCCL_LIBRARY names, and reaches the symbols that it does not export.
// Two processes in different sandboxes meet through the test, which passes on a line of hexadecimal.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "scenario.h"

// NCCL's functions return 0 for success.
#define NCCL(call) CHECK((call) == 0)

// The size of both a listener's handle and a communicator's id.
struct address {
    unsigned char bytes[128];
};

static struct {
    void *handle;
    char *base;
    // The file's full symbol table, which the loader does not map.
    const ElfW(Sym) *symbols, *end;
    const char *names;
} nccl;

static inline void load_nccl(void)
{
    const char *path = getenv("NCCL_LIBRARY");
    struct link_map *loaded;
    struct stat status;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(path && (nccl.handle = dlopen(path, RTLD_LAZY)));
    CHECK(dlinfo(nccl.handle, RTLD_DI_LINKMAP, &loaded) == 0);
    nccl.base = (char *)loaded->l_addr;

    int file = open(path, O_RDONLY);
    CHECK(file >= 0 && fstat(file, &status) == 0);
    const char *image = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(image != MAP_FAILED && close(file) == 0);
    const ElfW(Ehdr) *header = (const void *)image;
    const ElfW(Shdr) *sections = (const void *)(image + header->e_shoff), *table = sections;
    while (table->sh_type != SHT_SYMTAB)
        CHECK(++table < sections + header->e_shnum);
    nccl.symbols = (const void *)(image + table->sh_offset);
    nccl.end = (const void *)(image + table->sh_offset + table->sh_size);
    nccl.names = image + sections[table->sh_link].sh_offset;
}

// The address of a function or variable of NCCL's, exported or not.
static inline void *nccl_symbol(const char *name)
{
    for (const ElfW(Sym) *symbol = nccl.symbols; symbol < nccl.end; symbol++)
        if (symbol->st_shndx != SHN_UNDEF && strcmp(nccl.names + symbol->st_name, name) == 0)
            return nccl.base + symbol->st_value;
    fprintf(stderr, "NCCL has no symbol %s\n", name);
    exit(1);
}

static inline void print_address(const struct address *address)
{
    char text[2 * sizeof *address + 1];
    for (size_t index = 0; index < sizeof *address; index++)
        sprintf(text + 2 * index, "%02x", address->bytes[index]);
    printf("address: %s\n", text);
}

// Reads from stdin what the other process's `print_address` printed after the colon.
static inline struct address read_address(void)
{
    struct address address;
    for (size_t index = 0; index < sizeof address; index++)
        CHECK(scanf("%2hhx", &address.bytes[index]) == 1);
    CHECK(getchar() == '\n');
    return address;
}
