// Registers descriptors of each kind as dma-bufs on the first device, and then waits with one dma-buf open.
// flags: -libverbs
#include "udmabuf.h"
#include "verbs.h"

static void try(struct ibv_pd *pd, const char *what, int descriptor)
{
    report(what, ibv_reg_dmabuf_mr(pd, 0, MIB, 0x10000, descriptor, IBV_ACCESS_LOCAL_WRITE) != NULL);
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
    struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
    CHECK(pd);
    struct exportable memory = map_exportable(MIB);
    int closed = export_dma_buf(&memory, 0, MIB), open = export_dma_buf(&memory, 0, MIB);
    CHECK(close(closed) == 0);
    try(pd, "no descriptor", -1);
    try(pd, "closed descriptor", closed);
    try(pd, "another kind of file", memory.file);
    try(pd, "dma-buf", open);
    wait_for_test();
}
