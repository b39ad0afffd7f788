// Verbs on the emulated ConnectX cards.
// flags: -libverbs
#include "connectx.h"

#define IMMEDIATE 0x12345678
#define Q_KEY 0x1234
#define GRH_SIZE sizeof(struct ibv_grh)

static struct side sender, receiver;

static void open_and_connect(void)
{
    open_sides(&sender, &receiver);
    reconnect(&sender, &receiver, REMOTE_ACCESS, NULL);
}

static void expect_immediate(enum ibv_wc_opcode opcode, uint32_t length)
{
    struct ibv_wc completion = completion_on(receiver.cq);
    CHECK(completion.status == IBV_WC_SUCCESS && completion.opcode == opcode && completion.byte_len == length);
    CHECK(completion.wc_flags & IBV_WC_WITH_IMM && completion.imm_data == IMMEDIATE);
}

static void check_send(uint32_t length)
{
    fill_randomly(sender.memory + 3, length);
    post_receive(&receiver, local_part(receiver.mr, 4001, length));
    CHECK(send_part(&sender, local_part(sender.mr, 3, length)) == IBV_WC_SUCCESS);
    struct ibv_wc completion = completion_on(receiver.cq);
    CHECK(completion.status == IBV_WC_SUCCESS && completion.byte_len == length);
    CHECK(memcmp(sender.memory + 3, receiver.memory + 4001, length) == 0);
}

static void check_write_and_read(uint32_t length)
{
    struct ibv_sge remote = remote_part(receiver.mr, 77);
    fill_randomly(sender.memory, length);
    CHECK(perform(&sender, IBV_WR_RDMA_WRITE, local_part(sender.mr, 0, length), remote) == IBV_WC_SUCCESS);
    CHECK(memcmp(sender.memory, receiver.memory + 77, length) == 0);
    CHECK(perform(&sender, IBV_WR_RDMA_READ, local_part(sender.mr, 9, length), remote) == IBV_WC_SUCCESS);
    CHECK(memcmp(sender.memory + 9, receiver.memory + 77, length) == 0);
}

// Each of these takes four slots of the send ring, and the one before them one, so some cross the ring's end.
static void check_inline_sends(void)
{
    check_send(1);
    for (int round = 0; round < 3 * QUEUE_DEPTH; round++) {
        unsigned char unregistered[200];
        struct ibv_sge source = {(uintptr_t)unregistered, sizeof unregistered, 0};
        fill_randomly(unregistered, sizeof unregistered);
        post_receive(&receiver, local_part(receiver.mr, 0, KIB));
        struct ibv_send_wr request = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND_WITH_IMM,
                                      .send_flags = IBV_SEND_INLINE, .imm_data = IMMEDIATE};
        CHECK(run_request(&sender, request) == IBV_WC_SUCCESS);
        expect_immediate(IBV_WC_RECV, sizeof unregistered);
        CHECK(memcmp(unregistered, receiver.memory, sizeof unregistered) == 0);
    }
}

static void check_gathered_write_with_immediate(void)
{
    struct ibv_sge parts[] = {local_part(sender.mr, 5000, 100), local_part(sender.mr, 0, 5000)};
    struct ibv_send_wr request = {.sg_list = parts, .num_sge = 2, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                                  .imm_data = IMMEDIATE, .wr.rdma = {(uintptr_t)receiver.memory, receiver.mr->rkey}};
    fill_randomly(sender.memory, 5100);
    post_receive(&receiver, local_part(receiver.mr, 0, 0));
    CHECK(run_request(&sender, request) == IBV_WC_SUCCESS);
    expect_immediate(IBV_WC_RECV_RDMA_WITH_IMM, 5100);
    CHECK(memcmp(receiver.memory, sender.memory + 5000, 100) == 0);
    CHECK(memcmp(receiver.memory + 100, sender.memory, 5000) == 0);
}

static void check_atomics(void)
{
    uint64_t *found = (uint64_t *)sender.memory, *target = (uint64_t *)receiver.memory;
    struct ibv_sge local = local_part(sender.mr, 0, 8);
    *target = 255;
    CHECK(perform(&sender, IBV_WR_ATOMIC_FETCH_AND_ADD, local, remote_part(receiver.mr, 0)) == IBV_WC_SUCCESS);
    CHECK(*found == 255 && *target == 256);
    struct ibv_send_wr swap = {.sg_list = &local, .num_sge = 1, .opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
                               .wr.atomic = {(uintptr_t)target, .compare_add = 256, .swap = 7, receiver.mr->rkey}};
    CHECK(run_request(&sender, swap) == IBV_WC_SUCCESS && *found == 256 && *target == 7);
    swap.wr.atomic.swap = 8;
    CHECK(run_request(&sender, swap) == IBV_WC_SUCCESS && *found == 7 && *target == 7);
}

// The completions that wait in a CQ come through a resize.
static void check_resize(void)
{
    for (uint32_t length = 1; length <= 3; length++) {
        post_receive(&receiver, local_part(receiver.mr, 0, KIB));
        CHECK(send_part(&sender, local_part(sender.mr, 0, length)) == IBV_WC_SUCCESS);
    }
    CHECK(ibv_resize_cq(receiver.cq, 1000) == 0);
    for (uint32_t length = 1; length <= 3; length++)
        CHECK(completion_on(receiver.cq).byte_len == length);
    check_send(100);
}

// A datagram with a GRH arrives, and one before it with another Q_Key does not.
static void check_datagrams(void)
{
    for (struct side **side = (struct side *[]){&sender, &receiver, NULL}; *side; side++) {
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = Q_KEY};
        renew_qp(*side, IBV_QPT_UD, NULL);
        CHECK(ibv_modify_qp((*side)->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) == 0);
        attr.qp_state = IBV_QPS_RTR;
        CHECK(ibv_modify_qp((*side)->qp, &attr, IBV_QP_STATE) == 0);
        attr.qp_state = IBV_QPS_RTS;
        CHECK(ibv_modify_qp((*side)->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
    }
    union ibv_gid own;
    struct ibv_ah_attr path = {.dlid = receiver.lid, .is_global = 1, .port_num = PORT};
    CHECK(ibv_query_gid(sender.context, PORT, 0, &own) == 0);
    CHECK(ibv_query_gid(receiver.context, PORT, 0, &path.grh.dgid) == 0);
    struct ibv_sge source = local_part(sender.mr, 0, 10);
    struct ibv_send_wr request = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND,
                                  .wr.ud = {ibv_create_ah(sender.pd, &path), receiver.qp->qp_num, Q_KEY + 1}};
    CHECK(request.wr.ud.ah);
    fill_randomly(sender.memory, 4 * KIB);
    post_receive(&receiver, local_part(receiver.mr, 0, 8 * KIB));
    CHECK(run_request(&sender, request) == IBV_WC_SUCCESS);
    source.length = 4 * KIB;
    request.wr.ud.remote_qkey = Q_KEY;
    CHECK(run_request(&sender, request) == IBV_WC_SUCCESS);
    struct ibv_wc completion = completion_on(receiver.cq);
    CHECK(completion.status == IBV_WC_SUCCESS && completion.byte_len == GRH_SIZE + 4 * KIB);
    CHECK(completion.wc_flags & IBV_WC_GRH && completion.slid == sender.lid && completion.src_qp == sender.qp->qp_num);
    CHECK(memcmp(&((struct ibv_grh *)receiver.memory)->sgid, &own, sizeof own) == 0);
    CHECK(memcmp(receiver.memory + GRH_SIZE, sender.memory, 4 * KIB) == 0);
}

static void operations(void)
{
    open_and_connect();
    for (uint32_t *length = (uint32_t[]){1, 4096, MIB + 13, 0}; *length; length++) {
        check_send(*length);
        check_write_and_read(*length);
    }
    check_send(0);
    check_inline_sends();
    check_gathered_write_with_immediate();
    check_atomics();
    check_resize();
    check_datagrams();
}

static void report_status(const char *what, enum ibv_wc_status status)
{
    printf("%s: %s\n", what, ibv_wc_status_str(status));
}

// Runs one request on a new connection.
static void attempt(const char *what, enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
    reconnect(&sender, &receiver, REMOTE_ACCESS, NULL);
    report_status(what, perform(&sender, opcode, local, remote));
}

// A region of the first page of the side's memory.
static struct ibv_mr *first_page(struct side *side, struct ibv_pd *pd, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, side->memory, 4 * KIB, access);
    CHECK(mr);
    return mr;
}

static struct ibv_sge with_other_key_byte(struct ibv_sge part)
{
    part.lkey ^= 1;
    return part;
}

static void try_remote_keys(void)
{
    struct ibv_sge local = local_part(sender.mr, 0, 8);
    struct ibv_mr *page = first_page(&receiver, receiver.pd, ALL_ACCESS);
    struct ibv_mr *foreign = first_page(&receiver, ibv_alloc_pd(receiver.context), ALL_ACCESS);
    struct ibv_sge start = remote_part(page, 0);
    attempt("remote key byte", IBV_WR_RDMA_WRITE, local, with_other_key_byte(start));
    attempt("remote key of another PD", IBV_WR_RDMA_WRITE, local, remote_part(foreign, 0));
    attempt("past the remote end", IBV_WR_RDMA_WRITE, local, remote_part(page, 4 * KIB - 7));
    attempt("before the remote start", IBV_WR_RDMA_READ, local, remote_part(page, -1));
    attempt("misaligned atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, local, remote_part(page, 4));

    CHECK(ibv_rereg_mr(page, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE) == 0);
    attempt("write without the right", IBV_WR_RDMA_WRITE, local, start);
    attempt("read without the right", IBV_WR_RDMA_READ, local, start);
    attempt("atomic without the right", IBV_WR_ATOMIC_FETCH_AND_ADD, local, start);
    page = first_page(&receiver, receiver.pd, ALL_ACCESS);
    start = remote_part(page, 0);
    CHECK(ibv_dereg_mr(page) == 0);
    attempt("deregistered remote key", IBV_WR_RDMA_WRITE, local, start);

    reconnect(&sender, &receiver, IBV_ACCESS_REMOTE_READ, NULL);
    report_status("write that the QP forbids", perform(&sender, IBV_WR_RDMA_WRITE, local, remote_part(receiver.mr, 0)));
}

static void try_local_keys(void)
{
    struct ibv_sge remote = remote_part(receiver.mr, 0);
    struct ibv_mr *read_only = first_page(&sender, sender.pd, 0);
    struct ibv_mr *foreign = first_page(&sender, ibv_alloc_pd(sender.context), ALL_ACCESS);
    attempt("local key byte", IBV_WR_RDMA_WRITE, with_other_key_byte(local_part(sender.mr, 0, 8)), remote);
    attempt("local key of another PD", IBV_WR_RDMA_WRITE, local_part(foreign, 0, 8), remote);
    attempt("past the local end", IBV_WR_RDMA_WRITE, local_part(read_only, 1, 4 * KIB), remote);
    attempt("read into a read-only region", IBV_WR_RDMA_READ, local_part(read_only, 0, 8), remote);
    report_status("after an error", send_part(&sender, local_part(sender.mr, 0, 8)));
    post_receive(&sender, local_part(sender.mr, 0, 8));
    report_status("receive after an error", completion_on(sender.cq).status);
}

static void try_receives(void)
{
    struct ibv_sge local = local_part(sender.mr, 0, 8);
    attempt("no receive", IBV_WR_SEND, local, local);

    reconnect(&sender, &receiver, 0, NULL);
    post_receive(&receiver, local_part(receiver.mr, 0, 7));
    report_status("send to a short receive", send_part(&sender, local));
    report_status("short receive", completion_on(receiver.cq).status);

    reconnect(&sender, &receiver, 0, NULL);
    post_receive(&receiver, local_part(first_page(&receiver, receiver.pd, 0), 0, 8));
    report_status("send to a read-only receive", send_part(&sender, local));
    report_status("read-only receive", completion_on(receiver.cq).status);

    reconnect(&sender, &receiver, 0, NULL);
    renew_qp(&receiver, IBV_QPT_RC, NULL);
    report_status("no peer", send_part(&sender, local));
}

// No request that fails may change a byte on either side.
static void errors(void)
{
    open_sides(&sender, &receiver);
    memset(sender.memory, 's', 8 * KIB);
    memset(receiver.memory, 'r', 8 * KIB);
    try_remote_keys();
    try_local_keys();
    try_receives();
    for (size_t i = 0; i < 8 * KIB; i++)
        CHECK(sender.memory[i] == 's' && receiver.memory[i] == 'r');
}

static void events(void)
{
    open_sides(&sender, &receiver);
    struct ibv_sge local = local_part(sender.mr, 0, 8), target = local_part(receiver.mr, 0, 8);
    struct ibv_srq *srq = ibv_create_srq(receiver.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 1}});
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad;
    CHECK(srq && ibv_post_srq_recv(srq, &receive, &bad) == 0 && ibv_post_srq_recv(srq, &receive, &bad) == 0);
    CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) == 0);
    reconnect(&sender, &receiver, REMOTE_ACCESS, srq);
    CHECK(ibv_req_notify_cq(receiver.cq, 1) == 0);

    CHECK(send_part(&sender, local) == IBV_WC_SUCCESS);
    CHECK(next_event(receiver.context) == IBV_EVENT_SRQ_LIMIT_REACHED);
    CHECK(!is_readable(receiver.channel->fd, 0));
    struct ibv_send_wr solicited = {.sg_list = &local, .num_sge = 1, .opcode = IBV_WR_SEND,
                                    .send_flags = IBV_SEND_SOLICITED};
    CHECK(run_request(&sender, solicited) == IBV_WC_SUCCESS);
    CHECK(is_readable(receiver.channel->fd, 60 * 1000));

    // The kernel hands each of a QP's events to a worker of its own, so two can come in either order.
    CHECK(perform(&sender, IBV_WR_RDMA_WRITE, local, with_other_key_byte(target)) == IBV_WC_REM_ACCESS_ERR);
    unsigned seen = 1u << next_event(receiver.context);
    seen |= 1u << next_event(receiver.context);
    CHECK(seen == (1u << IBV_EVENT_QP_ACCESS_ERR | 1u << IBV_EVENT_QP_LAST_WQE_REACHED));

    CHECK(receiver.cq = ibv_create_cq(receiver.context, 1, NULL, NULL, 0));
    reconnect(&sender, &receiver, 0, NULL);
    for (int count = 0; count < receiver.cq->cqe + 2; count++) {
        post_receive(&receiver, target);
        CHECK(send_part(&sender, local) == IBV_WC_SUCCESS);
    }
    CHECK(next_event(receiver.context) == IBV_EVENT_CQ_ERR);
}

// The region starts within a page of the dma-buf, and has addresses of its own. It outlives the descriptor.
static void dma_buf(void)
{
    const size_t offset = 4 * KIB + 64, length = 256 * KIB;
    const uint64_t address = 0x7000000 + 64;
    unsigned char *memory;
    int buffer = new_dma_buf(MIB, &memory);

    open_and_connect();
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(receiver.pd, offset, length, address, buffer, ALL_ACCESS);
    CHECK(mr && close(buffer) == 0);
    struct ibv_sge local = local_part(sender.mr, 0, length), remote = {address, 0, mr->rkey};
    fill_randomly(sender.memory, length);
    CHECK(perform(&sender, IBV_WR_RDMA_WRITE, local, remote) == IBV_WC_SUCCESS);
    CHECK(memcmp(sender.memory, memory + offset, length) == 0);
    fill_randomly(memory + offset, length);
    CHECK(perform(&sender, IBV_WR_RDMA_READ, local, remote) == IBV_WC_SUCCESS);
    CHECK(memcmp(sender.memory, memory + offset, length) == 0);
    CHECK(ibv_dereg_mr(mr) == 0);
    CHECK(perform(&sender, IBV_WR_RDMA_READ, local, remote) == IBV_WC_REM_ACCESS_ERR);
}

// Makes $MESSAGES sends, and then one control call.
static void steady(void)
{
    CHECK(getenv("MESSAGES"));
    open_and_connect();
    wait_for_test();
    for (long left = atol(getenv("MESSAGES")); left > 0; left--)
        check_send(64);
    puts("posted");
    getchar();
    CHECK(ibv_destroy_qp(sender.qp) == 0);
    puts("destroyed");
    getchar();
}

// Says how a step ended, and lets the test look.
static void step(const char *what, int succeeded)
{
    report(what, succeeded);
    getchar();
}

// Makes queues of a megabyte or two each, and no region.
static void queues(void)
{
    struct ibv_context *context = ibv_open_device(first_device());
    struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
    CHECK(pd);
    struct ibv_cq *cq = ibv_create_cq(context, 16383, NULL, NULL, 0);
    CHECK(cq);
    step("CQ", 1);
    struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {4096, 4096, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);
    step("QP", qp != NULL);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 16383, .max_sge = 3}});
    step("SRQ", srq != NULL);
    step("resize", (errno = ibv_resize_cq(cq, 32767)) == 0);
    step("destroy", (!qp || ibv_destroy_qp(qp) == 0) && (!srq || ibv_destroy_srq(srq) == 0) && ibv_destroy_cq(cq) == 0);
}

// Writes to the last device until the kernel takes the first away.
static void until_unbound(void)
{
    open_and_connect();
    check_write_and_read(KIB);
    puts("streaming");
    struct ibv_sge local = local_part(sender.mr, 0, KIB);
    struct ibv_send_wr request = {.sg_list = &local, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.rdma = {(uintptr_t)receiver.memory, receiver.mr->rkey}}, *bad;
    struct ibv_wc completion;
    for (int idle = 1; !is_readable(sender.context->async_fd, 0); idle = ibv_poll_cq(sender.cq, 1, &completion) == 1)
        CHECK(!idle || ibv_post_send(sender.qp, &request, &bad) == 0);
    CHECK(next_event(sender.context) == IBV_EVENT_DEVICE_FATAL);
    step("fatal event", 1);

    // The doorbell page is no longer the card's, and a store to it must do no harm.
    ibv_post_send(sender.qp, &request, &bad);
    report("first device", can_register(sender.pd, KIB));
    report("last device", can_register(receiver.pd, KIB));
}

int main(int argc, char **argv)
{
    return run_scenario(argc, argv, (const struct scenario[]){
        {"operations", operations},
        {"errors", errors},
        {"events", events},
        {"dma-buf", dma_buf},
        {"steady", steady},
        {"queues", queues},
        {"until-unbound", until_unbound},
        {0},
    });
}
