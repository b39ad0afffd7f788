// Makes a CQ, a QP and a memory key through DEVX, all in one UMEM, and sends with them to a QP of plain verbs.
// The numbers are offsets and widths in bits, in the structs of the kernel's mlx5_ifc.h that the comments name.
// flags: -libverbs -lmlx5
#include <infiniband/mlx5dv.h>

#include "connectx.h"

// The layout of the UMEM.
enum { CQ_RING = 0, SEND_RING = 4096, CQ_RECORD = 8192, QP_RECORD = 8192 + 64, MESSAGE = 12288, UMEM_SIZE = 16384 };
enum { MESSAGE_LENGTH = 1000, KEY_BYTE = 0x5a };
enum { CREATE_MKEY = 0x200, CREATE_CQ = 0x400, CREATE_QP = 0x500, RST2INIT_QP = 0x502, INIT2RTR_QP, RTR2RTS_QP };

static struct side sender, receiver;
static unsigned char command[0x110], reply[0x10];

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
    uint32_t eq;
    CHECK(mlx5dv_devx_query_eqn(sender.context, 0, &eq) == 0);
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

static const unsigned qpc = 0xc0;

static void describe_qp(uint32_t umem, uint32_t uar, uint32_t pd, uint32_t cq)
{
    begin(CREATE_QP);
    set(qpc + 0x28, 24, pd);         // pd
    set(qpc + 0x51, 4, 6);           // log_sq_size
    set(qpc + 0x68, 24, uar);        // uar_page
    set(qpc + 0x3e8, 24, cq);        // cqn_snd
    set(qpc + 0x500, 64, QP_RECORD); // dbr_addr
    set(qpc + 0x565, 3, 3);          // rq_type: none
    set(qpc + 0x720, 32, umem);      // dbr_umem_id
    set(0x800, 64, SEND_RING);       // wq_umem_offset
    set(0x840, 32, umem);            // wq_umem_id
}

static void connect_sides(struct mlx5dv_devx_obj *qp, uint32_t qpn)
{
    renew_qp(&receiver, IBV_QPT_RC, NULL);
    connect_qp(receiver.qp, sender.lid, qpn, 0);
    for (unsigned opcode = RST2INIT_QP; opcode <= RTR2RTS_QP; opcode++) {
        begin(opcode);
        set(0x48, 24, qpn);                       // qpn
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

int main(void)
{
    open_sides(&sender, &receiver);
    unsigned char *memory = map_memory(UMEM_SIZE, 0);
    struct mlx5dv_devx_umem *umem = mlx5dv_devx_umem_reg(sender.context, memory, UMEM_SIZE, IBV_ACCESS_LOCAL_WRITE);
    report("UMEM", umem != NULL);
    if (!umem)
        return 0;
    struct mlx5dv_devx_uar *uar = mlx5dv_devx_alloc_uar(sender.context, MLX5DV_UAR_ALLOC_TYPE_NC);
    struct mlx5dv_pd pd = {0};
    CHECK(uar && mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {sender.pd, &pd}}, MLX5DV_OBJ_PD) == 0);

    uint32_t cqn, key, qpn;
    struct mlx5dv_devx_obj *cq, *mkey, *qp;
    describe_cq(umem->umem_id + 1, uar->page_id);
    report("CQ in no UMEM", create(&cqn) != NULL);
    printf("status: %d\n", reply[0]);
    describe_cq(umem->umem_id, uar->page_id);
    CHECK(cq = create(&cqn));
    describe_key(umem->umem_id, pd.pdn);
    CHECK(mkey = create(&key));
    describe_qp(umem->umem_id, uar->page_id, pd.pdn, cqn);
    CHECK(qp = create(&qpn));
    connect_sides(qp, qpn);
    check_send(memory, uar, qpn, key);

    report("freeing a UMEM in use", (errno = mlx5dv_devx_umem_dereg(umem)) == 0);
    CHECK(mlx5dv_devx_obj_destroy(qp) == 0 && mlx5dv_devx_obj_destroy(mkey) == 0 && mlx5dv_devx_obj_destroy(cq) == 0);
    report("freeing it afterwards", (errno = mlx5dv_devx_umem_dereg(umem)) == 0);
    return 0;
}
