// An RC connection over InfiniBand from the first device to the last: between two cards, or from one to itself.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "udmabuf.h"
#include "verbs.h"

#define REGION_SIZE (2 * MIB)
#define QUEUE_DEPTH 64
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)

struct side {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *memory;
    uint16_t lid;
};

static inline void fill_randomly(unsigned char *memory, size_t size)
{
    static uint64_t state = 1;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        memory[i] = state >> 56;
    }
}

// A real dma-buf, as a GPU's driver would export. Unless `memory` is NULL, it gets a mapping of the same pages.
static inline int new_dma_buf(size_t size, unsigned char **memory)
{
    struct exportable pages = map_exportable(size);
    if (memory)
        *memory = pages.start;
    return export_dma_buf(&pages, 0, size);
}

static inline struct ibv_device *first_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    return devices[0];
}

// Has everything but a QP.
static inline struct side open_side(struct ibv_device *device)
{
    struct side side = {.memory = map_memory(REGION_SIZE, 0)};
    struct ibv_port_attr port;
    CHECK(side.context = ibv_open_device(device));
    CHECK(ibv_query_port(side.context, PORT, &port) == 0);
    side.lid = port.lid;
    CHECK(side.pd = ibv_alloc_pd(side.context));
    CHECK(side.channel = ibv_create_comp_channel(side.context));
    CHECK(side.cq = ibv_create_cq(side.context, QUEUE_DEPTH, NULL, side.channel, 0));
    CHECK(side.mr = ibv_reg_mr(side.pd, side.memory, REGION_SIZE, ALL_ACCESS));
    return side;
}

static inline void open_sides(struct side *first, struct side *last)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && count > 0);
    *first = open_side(devices[0]);
    *last = open_side(devices[count - 1]);
    ibv_free_device_list(devices);
}

// Replaces the side's QP. `srq` may be NULL.
static inline void renew_qp(struct side *side, enum ibv_qp_type type, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = side->cq,
        .recv_cq = side->cq,
        .srq = srq,
        .cap = {QUEUE_DEPTH, QUEUE_DEPTH, .max_send_sge = 3, .max_recv_sge = 3, .max_inline_data = 200},
        .qp_type = type,
    };
    CHECK(!side->qp || ibv_destroy_qp(side->qp) == 0);
    CHECK(side->qp = ibv_create_qp(side->pd, &attr));
}

// The QP gives up at once if its peer has no receive posted, and after a millisecond if the peer is silent.
static inline void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t peer, int access)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = PORT,
        .qp_access_flags = access,
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .path_mtu = IBV_MTU_4096,
        .dest_qp_num = peer,
        .timeout = 8,
        .ah_attr = {.dlid = lid, .port_num = PORT},
    };
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    move_to_rts(qp, attr);
}

// Makes a new connection. The receiver's QP allows `access`, and takes its receives from `srq` if that is not NULL.
static inline void reconnect(struct side *sender, struct side *receiver, int access, struct ibv_srq *srq)
{
    renew_qp(sender, IBV_QPT_RC, NULL);
    renew_qp(receiver, IBV_QPT_RC, srq);
    connect_qp(sender->qp, receiver->lid, receiver->qp->qp_num, 0);
    connect_qp(receiver->qp, sender->lid, sender->qp->qp_num, access);
}

static inline struct ibv_sge local_part(const struct ibv_mr *mr, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

// The length is that of the local part.
static inline struct ibv_sge remote_part(const struct ibv_mr *mr, size_t offset)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, 0, mr->rkey};
}

static inline void post_receive(struct side *side, struct ibv_sge target)
{
    struct ibv_recv_wr request = {.sg_list = &target, .num_sge = 1}, *bad;
    CHECK(ibv_post_recv(side->qp, &request, &bad) == 0);
}

static inline struct ibv_wc completion_on(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    time_t deadline = time(NULL) + 60;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &completion)) == 0)
        CHECK(time(NULL) < deadline);
    CHECK(count == 1);
    return completion;
}

// Posts a request, and gives the status of its completion.
static inline enum ibv_wc_status run_request(struct side *side, struct ibv_send_wr request)
{
    struct ibv_send_wr *bad;
    request.send_flags |= IBV_SEND_SIGNALED;
    CHECK(ibv_post_send(side->qp, &request, &bad) == 0);
    return completion_on(side->cq).status;
}

// Runs a request with one part on each side. An atomic adds 1.
static inline enum ibv_wc_status perform(struct side *side, enum ibv_wr_opcode opcode, struct ibv_sge local,
                                         struct ibv_sge remote)
{
    struct ibv_send_wr request = {.sg_list = &local, .num_sge = 1, .opcode = opcode,
                                  .wr.rdma = {remote.addr, remote.lkey}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.compare_add = 1;
        request.wr.atomic.rkey = remote.lkey;
    }
    return run_request(side, request);
}

static inline enum ibv_wc_status send_part(struct side *side, struct ibv_sge local)
{
    return perform(side, IBV_WR_SEND, local, (struct ibv_sge){0});
}

static inline int is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

static inline enum ibv_event_type next_event(struct ibv_context *context)
{
    struct ibv_async_event event;
    CHECK(is_readable(context->async_fd, 60 * 1000));
    CHECK(ibv_get_async_event(context, &event) == 0);
    ibv_ack_async_event(&event);
    return event.event_type;
}
