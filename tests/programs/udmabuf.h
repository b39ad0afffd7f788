// Memory that can be exported as a dma-buf, as a GPU's can. It is a memfd, and /dev/udmabuf exports it.
#pragma once

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "scenario.h"

struct exportable {
    unsigned char *start;
    size_t size;
    int file;
};

static inline size_t whole_pages(size_t size)
{
    return (size + 4 * KIB - 1) / (4 * KIB) * (4 * KIB);
}

static inline struct exportable map_exportable(size_t size)
{
    struct exportable memory = {.size = whole_pages(size), .file = memfd_create("exportable", MFD_ALLOW_SEALING)};
    CHECK(ftruncate(memory.file, memory.size) == 0 && fcntl(memory.file, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    memory.start = mmap(NULL, memory.size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.file, 0);
    CHECK(memory.start != MAP_FAILED);
    return memory;
}

// Returns a new dma-buf of `size` bytes from `offset`, which is that of a page.
static inline int export_dma_buf(const struct exportable *memory, size_t offset, size_t size)
{
    struct udmabuf_create request = {.memfd = memory->file, .offset = offset, .size = whole_pages(size)};
    int device = open("/dev/udmabuf", O_RDWR), buffer = ioctl(device, UDMABUF_CREATE, &request);
    CHECK(buffer >= 0 && close(device) == 0);
    return buffer;
}
