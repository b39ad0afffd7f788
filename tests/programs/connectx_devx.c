// libmlx5's DEVX on the emulated ConnectX cards, as UCX, NVSHMEM and NCCL's GDAKI use it.
// The numbers are offsets and widths in bits, in the structs of the kernel's mlx5_ifc.h that the comments name.
// flags: -libverbs -lmlx5
#include <infiniband/mlx5dv.h>
#include <sys/eventfd.h>

#include "connectx.h"

// The layout of the UMEM.
enum { CQ_RING = 0, SEND_RING = 4096, CQ_RECORD = 8192, QP_RECORD = 8192 + 64, MESSAGE = 12288, UMEM_SIZE = 16384 };
enum { SRQ_RECORD = 8192 + 128, SRQ_RING = 8192 + 1024 };
enum { MESSAGE_LENGTH = 1000, KEY_BYTE = 0x5a };
enum { CREATE_MKEY = 0x200, CREATE_CQ = 0x400, CREATE_QP = 0x500, RST2INIT_QP = 0x502, INIT2RTR_QP, RTR2RTS_QP };
enum { QUERY_HCA_CAP = 0x100, TO_ERR_QP = 0x507, QUERY_QP = 0x50b, QUERY_ROCE_ADDRESS = 0x760, ALLOC_PD = 0x800 };
enum { CREATE_SQ = 0x904, CREATE_RMP = 0x90c, CREATE_FLOW_TABLE = 0x930, ALLOW_OTHER_VHCA_ACCESS = 0xb16 };

static struct side sender, receiver;
static unsigned char command[0x110], reply[0x110];

static void set(unsigned offset, unsigned width, uint64_t value)
{
    for (unsigned bit = offset + width; bit-- > offset; value >>= 1)
        command[bit / 8] |= (value & 1) << (7 - bit % 8);
}

static void begin(unsigned opcode)
{
    memset(command, 0, sizeof command);
    set(0, 16, opcode);
}

// Starts a command on the object with this number.
static void begin_on(unsigned opcode, uint32_t number)
{
    begin(opcode);
    set(0x48, 24, number);
}

static struct mlx5dv_devx_obj *create(uint32_t *number)
{
    struct mlx5dv_devx_obj *object =
        mlx5dv_devx_obj_create(sender.context, command, sizeof command, reply, sizeof reply);
    *number = reply[9] << 16 | reply[10] << 8 | reply[11];
    return object;
}

static void describe_cq(uint32_t umem, uint32_t uar)
{
    const unsigned cqc = 0x80;
    uint32_t eq = 0;
    CHECK(!umem || mlx5dv_devx_query_eqn(sender.context, 0, &eq) == 0);
    begin(CREATE_CQ);
    set(cqc + 0x20, 32, umem);       // dbr_umem_id
    set(cqc + 0x63, 5, 6);           // log_cq_size
    set(cqc + 0x68, 24, uar);        // uar_page
    set(cqc + 0xa0, 32, eq);         // c_eqn_or_apu_element
    set(cqc + 0x1c0, 64, CQ_RECORD); // dbr_addr
    set(0x280, 64, CQ_RING);         // cq_umem_offset
    set(0x2c0, 32, umem);            // cq_umem_id
}

static void describe_key(uint32_t umem, uint32_t pd)
{
    const unsigned mkc = 0x80;
    begin(CREATE_MKEY);
    set(mkc + 0x15, 1, 1);               // lr
    set(mkc + 0x16, 2, 1);               // access_mode_1_0: pages
    set(mkc + 0x38, 8, KEY_BYTE);        // mkey_7_0
    set(mkc + 0x68, 24, pd);             // pd
    set(mkc + 0xc0, 64, MESSAGE_LENGTH); // len
    set(0x320, 32, umem);                // mkey_umem_id
    set(0x340, 64, MESSAGE);             // mkey_umem_offset
}

// An SRQ, or an Ethernet send queue. Only the latter has a CQ.
static void describe_work_queue(unsigned opcode, uint32_t umem, uint32_t pd, uint32_t cq)
{
    const unsigned context = 0x100, wq = context + 0x180;
    begin(opcode);
    set(context + 0x48, 24, cq);    // cqn
    set(wq + 0x48, 24, pd);         // pd
    set(wq + 0x80, 64, SRQ_RECORD); // dbr_addr
    set(wq + 0x10c, 4, 6);          // log_wq_stride
    set(wq + 0x11b, 5, 2);          // log_wq_sz
    set(wq + 0x140, 32, umem);      // dbr_umem_id
    set(wq + 0x160, 32, umem);      // wq_umem_id
    set(wq + 0x180, 64, SRQ_RING);  // wq_umem_offset
}

static const unsigned qpc = 0xc0;

static void describe_qp(uint32_t umem, uint32_t uar, uint32_t pd, uint32_t cq, uint32_t srq)
{
    begin(CREATE_QP);
    set(qpc + 0x28, 24, pd);         // pd
    set(qpc + 0x51, 4, 6);           // log_sq_size
    set(qpc + 0x68, 24, uar);        // uar_page
    set(qpc + 0x3e8, 24, cq);        // cqn_snd
    set(qpc + 0x4e8, 24, cq);        // cqn_rcv
    set(qpc + 0x500, 64, QP_RECORD); // dbr_addr
    set(qpc + 0x565, 3, 1);          // rq_type: shared
    set(qpc + 0x568, 24, srq);       // srqn_rmpn_xrqn
    set(qpc + 0x720, 32, umem);      // dbr_umem_id
    set(0x800, 64, SEND_RING);       // wq_umem_offset
    set(0x840, 32, umem);            // wq_umem_id
}

static void connect_sides(struct mlx5dv_devx_obj *qp, uint32_t qpn)
{
    renew_qp(&receiver, IBV_QPT_RC, NULL);
    connect_qp(receiver.qp, sender.lid, qpn, 0);
    for (unsigned opcode = RST2INIT_QP; opcode <= RTR2RTS_QP; opcode++) {
        begin_on(opcode, qpn);
        set(qpc + 0xa8, 24, receiver.qp->qp_num); // remote_qpn
        set(qpc + 0xc0 + 0x30, 16, receiver.lid); // primary_address_path.rlid
        CHECK(mlx5dv_devx_obj_modify(qp, command, sizeof command, reply, sizeof reply) == 0);
    }
}

static void check_send(unsigned char *memory, struct mlx5dv_devx_uar *uar, uint32_t qpn, uint32_t key)
{
    struct mlx5_wqe_ctrl_seg *control = (void *)(memory + SEND_RING);
    volatile struct mlx5_cqe64 *completion = (void *)(memory + CQ_RING);
    completion->op_own = MLX5_CQE_INVALID << 4;
    fill_randomly(memory + MESSAGE, MESSAGE_LENGTH);
    post_receive(&receiver, local_part(receiver.mr, 0, MESSAGE_LENGTH));
    mlx5dv_set_ctrl_seg(control, 0, MLX5_OPCODE_SEND, 0, qpn, MLX5_WQE_CTRL_CQ_UPDATE, 2, 0, 0);
    mlx5dv_set_data_seg((void *)(control + 1), MESSAGE_LENGTH, key << 8 | KEY_BYTE, 0);
    ((uint32_t *)(memory + QP_RECORD))[MLX5_SND_DBR] = htobe32(1);
    uint64_t doorbell;
    memcpy(&doorbell, control, sizeof doorbell);
    atomic_thread_fence(memory_order_seq_cst);
    *(volatile uint64_t *)uar->reg_addr = doorbell;

    CHECK(completion_on(receiver.cq).status == IBV_WC_SUCCESS);
    CHECK(memcmp(receiver.memory, memory + MESSAGE, MESSAGE_LENGTH) == 0);
    CHECK(completion->op_own >> 4 == MLX5_CQE_REQ);
}

static uint32_t pd_number(void)
{
    struct mlx5dv_pd pd = {0};
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {sender.pd, &pd}}, MLX5DV_OBJ_PD) == 0);
    return pd.pdn;
}

static void try_queries(struct mlx5dv_devx_obj *qp, uint32_t qpn)
{
    begin_on(QUERY_QP, qpn + 1);
    report("query of another QP", (errno = mlx5dv_devx_obj_query(qp, command, 16, reply, sizeof reply)) == 0);
    begin_on(QUERY_QP, qpn);
    CHECK(mlx5dv_devx_obj_query(qp, command, 16, reply, sizeof reply) == 0);
    printf("state: %d\n", reply[qpc / 8] >> 4);

    uint64_t answer[16];
    struct mlx5dv_devx_cmd_comp *answers = mlx5dv_devx_create_cmd_comp(sender.context);
    CHECK(answers && mlx5dv_devx_obj_query_async(qp, command, 16, 64, 88, answers) == 0);
    CHECK(is_readable(answers->fd, 60 * 1000));
    CHECK(mlx5dv_devx_get_async_cmd_comp(answers, (void *)answer, sizeof answer) == 0 && answer[0] == 88);
    mlx5dv_devx_destroy_cmd_comp(answers);
}

// Fails the QP, which then says that it will take no more from its SRQ.
static void try_events(struct mlx5dv_devx_obj *qp, uint32_t qpn)
{
    uint16_t last_wqe = 0x13;
    uint64_t event[16];
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(sender.context, 0);
    CHECK(channel && mlx5dv_devx_subscribe_devx_event(channel, qp, sizeof last_wqe, &last_wqe, 77) == 0);
    int counter = eventfd(0, 0), counts = (errno = mlx5dv_devx_subscribe_devx_event_fd(channel, counter, qp, last_wqe)) == 0;
    report("eventfd", counts);
    begin_on(TO_ERR_QP, qpn);
    CHECK(mlx5dv_devx_obj_modify(qp, command, sizeof command, reply, sizeof reply) == 0);
    CHECK(is_readable(channel->fd, 60 * 1000));
    CHECK(mlx5dv_devx_get_event(channel, (void *)event, sizeof event) >= 8 && event[0] == 77);
    CHECK(!counts || (eventfd_read(counter, event) == 0 && event[0] == 1));
    mlx5dv_devx_destroy_event_channel(channel);
}

// Makes a CQ, an SRQ, a QP and a memory key, all in the UMEM, and sends with them to a QP of plain verbs.
static void use_umem(struct mlx5dv_devx_umem *umem, unsigned char *memory)
{
    report("UMEM", umem != NULL);
    if (!umem)
        return;
    uint32_t pd = pd_number(), cqn, key, srqn, qpn;
    CHECK(mlx5dv_reserved_qpn_alloc(sender.context, &qpn) == 0 && mlx5dv_reserved_qpn_dealloc(sender.context, qpn) == 0);
    struct mlx5dv_devx_uar *uar = mlx5dv_devx_alloc_uar(sender.context, MLX5DV_UAR_ALLOC_TYPE_NC);
    CHECK(uar);

    struct mlx5dv_devx_obj *cq, *mkey, *srq, *qp;
    describe_cq(umem->umem_id + 1, uar->page_id);
    report("CQ in no UMEM", create(&cqn) != NULL);
    printf("status: %d\n", reply[0]);
    describe_cq(umem->umem_id, uar->page_id);
    CHECK(cq = create(&cqn));
    describe_key(umem->umem_id, pd);
    CHECK(mkey = create(&key));
    describe_work_queue(CREATE_RMP, umem->umem_id, pd, 0);
    CHECK(srq = create(&srqn));
    describe_qp(umem->umem_id, uar->page_id, pd, cqn, srqn);
    CHECK(qp = create(&qpn));
    connect_sides(qp, qpn);
    check_send(memory, uar, qpn, key);
    try_queries(qp, qpn);
    try_events(qp, qpn);

    report("freeing a UMEM in use", (errno = mlx5dv_devx_umem_dereg(umem)) == 0);
    for (struct mlx5dv_devx_obj **object = (struct mlx5dv_devx_obj *[]){qp, srq, mkey, cq, NULL}; *object; object++)
        CHECK(mlx5dv_devx_obj_destroy(*object) == 0);
    report("freeing it afterwards", (errno = mlx5dv_devx_umem_dereg(umem)) == 0);
    mlx5dv_devx_free_uar(uar);
}

static struct mlx5dv_devx_umem *new_umem(void *memory, size_t size)
{
    return mlx5dv_devx_umem_reg(sender.context, memory, size, IBV_ACCESS_LOCAL_WRITE);
}

static void objects(void)
{
    unsigned char *memory = map_memory(UMEM_SIZE, 0);
    open_sides(&sender, &receiver);
    use_umem(new_umem(memory, UMEM_SIZE), memory);
}

// The same in GPU memory.
static void objects_in_dma_buf(void)
{
    unsigned char *memory;
    struct mlx5dv_devx_umem_in in_gpu = {.size = UMEM_SIZE, .access = IBV_ACCESS_LOCAL_WRITE, .pgsz_bitmap = 4096,
                                         .comp_mask = MLX5DV_UMEM_MASK_DMABUF,
                                         .dmabuf_fd = new_dma_buf(UMEM_SIZE, &memory)};
    open_sides(&sender, &receiver);
    struct mlx5dv_devx_umem *umem = mlx5dv_devx_umem_reg_ex(sender.context, &in_gpu);
    CHECK(close(in_gpu.dmabuf_fd) == 0);
    use_umem(umem, memory);
}

static void report_command(const char *what, unsigned opcode)
{
    begin(opcode);
    report(what, (errno = mlx5dv_devx_general_cmd(sender.context, command, sizeof command, reply, sizeof reply)) == 0);
}

// Makes the object that the command describes, and gives its number. It lasts as long as the context.
static uint32_t report_object(const char *what)
{
    uint32_t number;
    report(what, create(&number) != NULL);
    return number;
}

// What each kind of call answers, in the context that every program gets.
static void survey(void)
{
    struct mlx5dv_context_attr insist = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    struct ibv_context *context = mlx5dv_open_device(first_device(), &insist);
    report("open for DEVX", context != NULL);
    CHECK(!context || ibv_close_device(context) == 0);
    sender = open_side(first_device());

    report_command("capabilities", QUERY_HCA_CAP);
    CHECK(reply[(0x80 + 0x1b8) / 8] == 1); // num_ports
    report_command("RoCE address", QUERY_ROCE_ADDRESS);
    report_command("access for another function", ALLOW_OTHER_VHCA_ACCESS);
    report("event channel", mlx5dv_devx_create_event_channel(sender.context, 0) != NULL);
    struct mlx5dv_devx_umem *umem = new_umem(map_memory(UMEM_SIZE, 0), UMEM_SIZE);
    report("UMEM", umem != NULL);
    struct mlx5dv_devx_uar *uar = umem ? mlx5dv_devx_alloc_uar(sender.context, MLX5DV_UAR_ALLOC_TYPE_NC) : NULL;
    uint32_t umem_id = umem ? umem->umem_id : 0;
    describe_cq(umem_id, uar ? uar->page_id : 0);
    uint32_t cqn = report_object("CQ");
    describe_work_queue(CREATE_RMP, umem_id, pd_number(), 0);
    report_object("RMP");
    describe_work_queue(CREATE_SQ, umem_id, pd_number(), cqn);
    report_object("Ethernet queue");
    begin(CREATE_FLOW_TABLE);
    report_object("flow table");
}

// Reports a UMEM, and frees it.
static void report_umem(const char *what, void *memory, size_t size)
{
    struct mlx5dv_devx_umem *umem = new_umem(memory, size);
    report(what, umem != NULL);
    CHECK(!umem || mlx5dv_devx_umem_dereg(umem) == 0);
}

// The test allows 2 MiB of pinned memory, and two objects.
static void limits(void)
{
    void *pages = map_memory(4 * MIB, 0);
    CHECK(sender.context = ibv_open_device(first_device()));
    report_umem("within the limit", pages, 2 * MIB);
    report_umem("again", pages, 2 * MIB);
    report_umem("past the limit", pages, 4 * MIB);
    uint32_t number;
    begin(ALLOC_PD);
    struct mlx5dv_devx_obj *first = create(&number);
    CHECK(first && create(&number));
    report_object("third object");
    CHECK(mlx5dv_devx_obj_destroy(first) == 0);
    report_object("in the first one's place");
}

int main(int argc, char **argv)
{
    return run_scenario(argc, argv, (const struct scenario[]){
        {"objects", objects},
        {"objects-in-dma-buf", objects_in_dma_buf},
        {"survey", survey},
        {"limits", limits},
        {0},
    });
}
