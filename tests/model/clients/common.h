// What the clients of the model share. NEWEST is defined when they are built against current rdma-core.
#pragma once

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>

#include "verbs.h"

#define READ_WRITE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

static inline struct ibv_device *only_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && !devices[1]);
    return devices[0];
}

// A real dma-buf, as a GPU's driver would export.
static inline int new_dma_buf(size_t size)
{
    int memory = memfd_create("dma-buf", MFD_ALLOW_SEALING), device = open("/dev/udmabuf", O_RDWR);
    CHECK(memory >= 0 && device >= 0);
    CHECK(ftruncate(memory, size) == 0 && fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    int buffer = ioctl(device, UDMABUF_CREATE, &(struct udmabuf_create){.memfd = memory, .size = size});
    CHECK(buffer >= 0);
    close(memory);
    close(device);
    return buffer;
}

// Reports a registration, and undoes it.
static inline void report_region(const char *what, struct ibv_mr *mr)
{
    report(what, mr != NULL);
    CHECK(!mr || ibv_dereg_mr(mr) == 0);
}

// For the calls that return their error.
static inline void report_status(const char *what, int status)
{
    errno = status;
    report(what, status == 0);
}

static inline void report_dma_bufs(struct ibv_pd *pd)
{
    int buffer = new_dma_buf(MIB);
    report_region("dma-buf probe", ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0));
    report_region("dma-buf", ibv_reg_dmabuf_mr(pd, 0, MIB, 0x10000, buffer, READ_WRITE));
    report_region("not a dma-buf", ibv_reg_dmabuf_mr(pd, 0, MIB, 0x10000, STDIN_FILENO, READ_WRITE));
    close(buffer);
    report_region("closed dma-buf", ibv_reg_dmabuf_mr(pd, 0, MIB, 0x10000, buffer, READ_WRITE));
}

static inline enum ibv_qp_state state_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) == 0);
    return attr.qp_state;
}
