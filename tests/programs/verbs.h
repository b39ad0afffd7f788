// A checked RC connection from rxe0 to itself.
//
// rxe rings its doorbell by write(2), which the kernel refuses to a process whose credentials are not the
// opener's: after fork or setuid, an inherited context can receive but cannot send. Hence `check_receives`.
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#include "scenario.h"

#define PORT 1
#define GID_INDEX 1
#define MESSAGE_SIZE (8 * KIB)

struct endpoint {
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
};

static inline struct ibv_context *open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;
    CHECK(devices);
    for (struct ibv_device **device = devices; *device; device++)
        if (strcmp(ibv_get_device_name(*device), "rxe0") == 0)
            context = ibv_open_device(*device);
    CHECK(context);
    ibv_free_device_list(devices);
    return context;
}

static inline void *map_memory(size_t size, int flags)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline struct ibv_mr *register_memory(struct ibv_pd *pd, void *memory, size_t size)
{
    return ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
}

// Registers and deregisters fresh memory. Leaves errno set if that fails.
static inline int can_register(struct ibv_pd *pd, size_t size)
{
    void *memory = map_memory(size, 0);
    struct ibv_mr *mr = register_memory(pd, memory, size);
    int error = errno;
    CHECK(!mr || ibv_dereg_mr(mr) == 0);
    munmap(memory, size);
    errno = error;
    return mr != NULL;
}

// `channel` may be NULL.
static inline struct endpoint create_endpoint(struct ibv_context *context, struct ibv_comp_channel *channel)
{
    struct endpoint endpoint;
    CHECK(endpoint.pd = ibv_alloc_pd(context));
    CHECK(endpoint.mr = register_memory(endpoint.pd, map_memory(MESSAGE_SIZE, 0), MESSAGE_SIZE));
    CHECK(endpoint.cq = ibv_create_cq(context, 4, NULL, channel, 0));
    struct ibv_qp_init_attr attr = {
        .send_cq = endpoint.cq,
        .recv_cq = endpoint.cq,
        .cap = {.max_send_wr = 2, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    CHECK(endpoint.qp = ibv_create_qp(endpoint.pd, &attr));
    return endpoint;
}

static inline void destroy_endpoint(struct endpoint endpoint)
{
    void *memory = endpoint.mr->addr;
    CHECK(ibv_destroy_qp(endpoint.qp) == 0);
    CHECK(ibv_destroy_cq(endpoint.cq) == 0);
    CHECK(ibv_dereg_mr(endpoint.mr) == 0);
    CHECK(ibv_dealloc_pd(endpoint.pd) == 0);
    munmap(memory, MESSAGE_SIZE);
}

// Takes an RC QP from INIT through RTR to RTS, with the peer and the limits in `attr`.
static inline void move_to_rts(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
    attr.qp_state = IBV_QPS_RTR;
    CHECK(ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    attr.qp_state = IBV_QPS_RTS;
    CHECK(ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                            IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

// With 0 there is no retransmission, which would make up for a lost doorbell.
__attribute__((unused)) static int ack_timeout = 20;

static inline void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = PORT,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .min_rnr_timer = 12,
        .timeout = ack_timeout,
        .retry_cnt = 7,
        .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = PORT, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}},
    };
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    CHECK(ibv_query_gid(qp->context, PORT, GID_INDEX, &attr.ah_attr.grh.dgid) == 0);
    move_to_rts(qp, attr);
}

static inline void connect_endpoints(struct endpoint one, struct endpoint other)
{
    connect_to(one.qp, other.qp);
    connect_to(other.qp, one.qp);
}

static inline enum ibv_wc_status next_completion(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    time_t deadline = time(NULL) + 60;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &completion)) == 0) {
        CHECK(time(NULL) < deadline);
        usleep(500);
    }
    CHECK(count == 1);
    return completion.status;
}

static inline void await_completion(struct ibv_cq *cq)
{
    CHECK(next_completion(cq) == IBV_WC_SUCCESS);
}

// A message is the last bytes of an endpoint's region.
static inline unsigned char *message_of(struct endpoint endpoint)
{
    return (unsigned char *)endpoint.mr->addr + endpoint.mr->length - MESSAGE_SIZE;
}

// Sends bytes that no earlier message had, and checks that they arrive.
static inline void transfer(struct endpoint from, struct endpoint to)
{
    static atomic_uint messages;
    unsigned seed = ++messages;
    for (size_t i = 0; i < MESSAGE_SIZE; i++)
        message_of(from)[i] = rand_r(&seed);

    struct ibv_sge source = {(uintptr_t)message_of(from), MESSAGE_SIZE, from.mr->lkey};
    struct ibv_sge target = {(uintptr_t)message_of(to), MESSAGE_SIZE, to.mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    CHECK(ibv_post_recv(to.qp, &receive, &bad_receive) == 0);
    CHECK(ibv_post_send(from.qp, &send, &bad_send) == 0);
    await_completion(from.cq);
    await_completion(to.cq);
    CHECK(memcmp(message_of(from), message_of(to), MESSAGE_SIZE) == 0);
}

// Traffic both ways between new objects of one context. With a channel, it must raise an event there.
static inline void check_traffic_on(struct ibv_context *context, struct ibv_comp_channel *channel)
{
    struct endpoint one = create_endpoint(context, NULL), other = create_endpoint(context, channel);
    connect_endpoints(one, other);
    CHECK(!channel || ibv_req_notify_cq(other.cq, 0) == 0);
    transfer(one, other);
    transfer(other, one);
    if (channel) {
        struct ibv_cq *cq;
        void *cq_context;
        CHECK(ibv_get_cq_event(channel, &cq, &cq_context) == 0);
        CHECK(cq == other.cq);
        ibv_ack_cq_events(cq, 1);
    }
    destroy_endpoint(one);
    destroy_endpoint(other);
}

static inline void check_traffic(struct ibv_context *context)
{
    check_traffic_on(context, NULL);
}

// Traffic into new objects of `context`, from a context that is opened for the purpose.
static inline void check_receives(struct ibv_context *context)
{
    struct endpoint to = create_endpoint(context, NULL);
    struct ibv_context *sender = open_device();
    struct endpoint from = create_endpoint(sender, NULL);
    connect_endpoints(from, to);
    transfer(from, to);
    destroy_endpoint(to);
    destroy_endpoint(from);
    CHECK(ibv_close_device(sender) == 0);
}

// A context that has been used, so that whatever the proxy makes on demand exists.
static inline struct ibv_context *open_and_use(void)
{
    struct ibv_context *context = open_device();
    check_traffic(context);
    return context;
}
