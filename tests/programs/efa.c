// Verbs on the emulated EFAs: from an SRD QP on the first device to one on the last.
// flags: -libverbs -lefa
#include <dlfcn.h>
#include <infiniband/efadv.h>

#include "connectx.h"
#include "udmabuf.h"

#define Q_KEY 0x1234
#define IMMEDIATE 0x12345678
#define READ_WRITE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

static struct side sender, receiver;
// Where the sender's requests go.
static struct {
    struct ibv_ah *ah;
    uint32_t qp, q_key;
} peer;
// libefa 44 has no RDMA write.
static int can_write;

// The QP gives up at once if its peer has no receive posted.
static void make_ready(struct ibv_qp *qp)
{
    const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY};
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state, .port_num = PORT, .qkey = Q_KEY};
        CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[state - IBV_QPS_INIT]) == 0);
    }
}

static struct ibv_qp *create_srd_qp(const struct side *side, uint64_t operations)
{
    struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = side->cq,
        .recv_cq = side->cq,
        .cap = {QUEUE_DEPTH / 2, QUEUE_DEPTH / 2, .max_send_sge = 2, .max_recv_sge = 2, .max_inline_data = 32},
        .qp_type = IBV_QPT_DRIVER,
        .sq_sig_all = 1,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = side->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | operations,
    };
    return efadv_create_qp_ex(side->context, &attr, &srd, sizeof srd);
}

static struct side open_efa(struct ibv_device *device)
{
    struct side side = {.memory = map_memory(REGION_SIZE, 0), .context = ibv_open_device(device)};
    CHECK(side.context && (side.pd = ibv_alloc_pd(side.context)));
    CHECK(side.mr = ibv_reg_mr(side.pd, side.memory, REGION_SIZE, READ_WRITE));
    CHECK(side.channel = ibv_create_comp_channel(side.context));
    CHECK(side.cq = ibv_create_cq(side.context, QUEUE_DEPTH, NULL, side.channel, 0));
    side.qp = create_srd_qp(&side, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
    can_write = side.qp != NULL;
    CHECK(can_write || (errno == EOPNOTSUPP && (side.qp = create_srd_qp(&side, 0))));
    make_ready(side.qp);
    return side;
}

static struct ibv_ah_attr address_of(const struct side *side)
{
    struct ibv_ah_attr address = {.is_global = 1, .port_num = PORT};
    CHECK(ibv_query_gid(side->context, PORT, 0, &address.grh.dgid) == 0);
    return address;
}

static void aim_at_receiver(void)
{
    struct ibv_ah_attr address = address_of(&receiver);
    CHECK(peer.ah = ibv_create_ah(sender.pd, &address));
    peer.qp = receiver.qp->qp_num;
    peer.q_key = Q_KEY;
}

static void open_both(void)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && count > 0);
    sender = open_efa(devices[0]);
    receiver = open_efa(devices[count - 1]);
    ibv_free_device_list(devices);
    aim_at_receiver();

    Dl_info library;
    CHECK(dladdr(efadv_query_device, &library));
    printf("library: %s\nwrites: %s\n", library.dli_fname, can_write ? "yes" : "no");
}

// Runs one request of the sender's, and gives the status of its completion. A local part without a key is inline.
static enum ibv_wc_status request(enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender.qp);
    ibv_wr_start(qp);
    qp->wr_id++;
    if (opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(qp, remote.lkey, remote.addr);
    else if (opcode == IBV_WR_RDMA_WRITE)
        ibv_wr_rdma_write(qp, remote.lkey, remote.addr);
    else if (opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        ibv_wr_rdma_write_imm(qp, remote.lkey, remote.addr, IMMEDIATE);
    else
        ibv_wr_send_imm(qp, IMMEDIATE);
    if (local.lkey)
        ibv_wr_set_sge(qp, local.lkey, local.addr, local.length);
    else
        ibv_wr_set_inline_data(qp, (void *)local.addr, local.length);
    ibv_wr_set_ud_addr(qp, peer.ah, peer.qp, peer.q_key);
    CHECK(ibv_wr_complete(qp) == 0);
    struct ibv_wc completion = completion_on(sender.cq);
    CHECK(completion.wr_id == qp->wr_id);
    return completion.status;
}

static enum ibv_wc_status send_from(struct ibv_sge local)
{
    return request(IBV_WR_SEND_WITH_IMM, local, (struct ibv_sge){0});
}

static void expect_receive(uint32_t length)
{
    struct ibv_wc completion = completion_on(receiver.cq);
    CHECK(completion.status == IBV_WC_SUCCESS && completion.byte_len == length);
    CHECK(completion.imm_data == IMMEDIATE && completion.src_qp == sender.qp->qp_num);
}

// Moves new bytes between the start of the sender's memory and `remote`, which this process has at `seen`.
static void check_request(enum ibv_wr_opcode opcode, struct ibv_sge remote, unsigned char *seen, uint32_t length)
{
    int needs_receive = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    struct ibv_sge local = local_part(sender.mr, 0, length);
    if (opcode == IBV_WR_SEND_WITH_IMM && length <= 32)
        local.lkey = 0;
    remote.length = length;
    fill_randomly(opcode == IBV_WR_RDMA_READ ? seen : sender.memory, length);
    // The card gives a region one key for both uses.
    if (needs_receive)
        post_receive(&receiver, remote);
    CHECK(request(opcode, local, remote) == IBV_WC_SUCCESS);
    if (needs_receive)
        expect_receive(length);
    CHECK(memcmp(sender.memory, seen, length) == 0);
}

static void check_send(uint32_t length)
{
    check_request(IBV_WR_SEND_WITH_IMM, remote_part(receiver.mr, 0), receiver.memory, length);
}

static void check_each_operation(struct ibv_sge remote, unsigned char *seen, uint32_t rdma_length)
{
    check_request(IBV_WR_SEND_WITH_IMM, remote, seen, 32);
    check_request(IBV_WR_SEND_WITH_IMM, remote, seen, 8 * KIB);
    check_request(IBV_WR_RDMA_READ, remote, seen, rdma_length);
    if (can_write) {
        check_request(IBV_WR_RDMA_WRITE, remote, seen, rdma_length);
        check_request(IBV_WR_RDMA_WRITE_WITH_IMM, remote, seen, rdma_length);
    }
}

static void operations(void)
{
    open_both();
    check_each_operation(remote_part(receiver.mr, 4001), receiver.memory + 4001, MIB);

    struct ibv_cq *cq;
    void *unused;
    CHECK(ibv_req_notify_cq(receiver.cq, 0) == 0 && !is_readable(receiver.channel->fd, 0));
    check_send(64);
    CHECK(is_readable(receiver.channel->fd, 60 * 1000));
    CHECK(ibv_get_cq_event(receiver.channel, &cq, &unused) == 0 && cq == receiver.cq);
    ibv_ack_cq_events(cq, 1);

    CHECK(ibv_destroy_qp(receiver.qp) == 0 && ibv_destroy_cq(cq) == 0 && ibv_dereg_mr(receiver.mr) == 0);
    CHECK(ibv_destroy_ah(peer.ah) == 0 && ibv_dealloc_pd(receiver.pd) == 0);
}

static void dma_buf(void)
{
    const size_t offset = 4 * KIB + 64, length = 256 * KIB;
    const uint64_t address = 0x7000000 + 64;
    struct exportable memory = map_exportable(MIB);
    int buffer = export_dma_buf(&memory, 0, MIB);
    open_both();
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(receiver.pd, offset, length, address, buffer, READ_WRITE);
    CHECK(mr && close(buffer) == 0);
    struct ibv_sge remote = {address, 0, mr->rkey};
    check_each_operation(remote, memory.start + offset, length);
    CHECK(ibv_dereg_mr(mr) == 0);
    CHECK(request(IBV_WR_RDMA_READ, local_part(sender.mr, 0, 64), remote) != IBV_WC_SUCCESS);
}

static void say(const char *what, enum ibv_wc_status status)
{
    printf("%s: %s\n", what, ibv_wc_status_str(status));
}

static struct ibv_mr *register_again(struct ibv_pd *pd, const struct side *side, int access)
{
    struct ibv_mr *mr = pd ? ibv_reg_mr(pd, side->memory, 4 * KIB, access) : NULL;
    CHECK(mr);
    return mr;
}

static void key_errors(void)
{
    const enum ibv_wr_opcode read = IBV_WR_RDMA_READ;
    struct ibv_sge local = local_part(sender.mr, 0, 64), remote = remote_part(receiver.mr, 0);
    struct ibv_mr *foreign = register_again(ibv_alloc_pd(receiver.context), &receiver, READ_WRITE);
    struct ibv_mr *private = register_again(receiver.pd, &receiver, IBV_ACCESS_LOCAL_WRITE);
    say("unknown remote key", request(read, local, (struct ibv_sge){remote.addr, 0, 1}));
    say("remote key of another PD", request(read, local, remote_part(foreign, 0)));
    say("past the remote end", request(read, local, remote_part(receiver.mr, REGION_SIZE - 63)));
    say("read without the right", request(read, local, remote_part(private, 0)));
    if (can_write)
        say("write without the right", request(IBV_WR_RDMA_WRITE, local, remote_part(private, 0)));

    foreign = register_again(ibv_alloc_pd(sender.context), &sender, READ_WRITE);
    say("unknown local key", send_from((struct ibv_sge){local.addr, 64, 1}));
    say("local key of another PD", send_from(local_part(foreign, 0, 64)));
    say("past the local end", send_from(local_part(sender.mr, REGION_SIZE - 63, 64)));
    say("read into a read-only region", request(read, local_part(register_again(sender.pd, &sender, 0), 0, 64), remote));
}

static void receive_errors(void)
{
    struct ibv_sge local = local_part(sender.mr, 0, 64);
    say("no receive", send_from(local));
    post_receive(&receiver, local_part(receiver.mr, 0, 63));
    say("send to a short receive", send_from(local));
    say("short receive", completion_on(receiver.cq).status);
    post_receive(&receiver, local_part(register_again(receiver.pd, &receiver, 0), 0, 64));
    say("send to a read-only receive", send_from(local));
    say("read-only receive", completion_on(receiver.cq).status);
    peer.q_key++;
    say("wrong Q_Key", send_from(local));
    aim_at_receiver();
}

static void errors(void)
{
    open_both();
    memset(sender.memory, 'S', 64);
    key_errors();
    receive_errors();
    for (int i = 0; i < 64; i++)
        CHECK(sender.memory[i] == 'S' && receiver.memory[i] == 0);
    check_send(64);
    post_receive(&receiver, local_part(receiver.mr, 0, 64));
    CHECK(ibv_modify_qp(receiver.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
    say("receive in the error state", completion_on(receiver.cq).status);
}

// Makes $MESSAGES sends, and then one control call.
static void steady(void)
{
    const char *messages = getenv("MESSAGES");
    CHECK(messages);
    open_both();
    wait_for_test();
    for (long left = atol(messages); left > 0; left--)
        check_send(64);
    puts("posted");
    getchar();
    CHECK(ibv_destroy_ah(peer.ah) == 0);
    puts("destroyed");
    getchar();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"operations", operations}, {"dma-buf", dma_buf}, {"errors", errors}, {"steady", steady}, {0},
    };
    return run_scenario(argc, argv, scenarios);
}
