// libmlx5's DEVX, as UCX, NVSHMEM and NCCL's GDAKI use it.
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <sys/eventfd.h>

#include "common.h"

enum {
    QUERY_HCA_CAP = 0x100,
    CREATE_CQ = 0x400,
    CREATE_QP = 0x500,
    RST2INIT_QP = 0x502,
    RTR2RTS_QP = 0x504,
    QUERY_QP = 0x50b,
    QUERY_ROCE_ADDRESS = 0x760,
    CREATE_SQ = 0x904,
    CREATE_RMP = 0x90c,
    CREATE_FLOW_TABLE = 0x930,
    ALLOW_OTHER_VHCA_ACCESS = 0xb16,
};

// Big-endian words. The third has an object's number, in a command and in an answer.
struct mailbox {
    uint32_t word[80];
};

static struct ibv_context *context;
static struct mailbox answer;

static struct mailbox command(uint16_t opcode, uint32_t number)
{
    return (struct mailbox){{htobe32((uint32_t)opcode << 16), 0, htobe32(number)}};
}

static int general(uint16_t opcode)
{
    struct mailbox in = command(opcode, 0);
    return mlx5dv_devx_general_cmd(context, &in, sizeof in, &answer, sizeof answer);
}

static struct mlx5dv_devx_obj *create(uint16_t opcode, uint32_t umem)
{
    struct mailbox in = command(opcode, 0);
    in.word[0x108 / 4] = htobe32(umem);
    return mlx5dv_devx_obj_create(context, &in, sizeof in, &answer, sizeof answer);
}

static void report_object(const char *what, uint16_t opcode)
{
    struct mlx5dv_devx_obj *object = create(opcode, 0);
    report(what, object != NULL);
    CHECK(!object || mlx5dv_devx_obj_destroy(object) == 0);
}

static void report_umem(const char *what, struct mlx5dv_devx_umem *umem)
{
    report(what, umem != NULL);
    CHECK(!umem || mlx5dv_devx_umem_dereg(umem) == 0);
}

// What each kind of call answers, in the context that every program gets.
static void survey(void)
{
    struct mlx5dv_context_attr insist = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    context = mlx5dv_open_device(only_device(), &insist);
    report("open for DEVX", context != NULL);
    CHECK(!context || ibv_close_device(context) == 0);
    CHECK(context = ibv_open_device(only_device()));

    report_status("capabilities", general(QUERY_HCA_CAP));
    CHECK(answer.word[(16 + 128) / 4] != 0);
    report_status("RoCE address", general(QUERY_ROCE_ADDRESS));
    report_umem("UMEM", mlx5dv_devx_umem_reg(context, map_memory(4096, 0), 4096, IBV_ACCESS_LOCAL_WRITE));
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(context, 0);
    report("event channel", channel != NULL);
    if (channel)
        mlx5dv_devx_destroy_event_channel(channel);
    report_object("CQ", CREATE_CQ);
    report_object("RMP", CREATE_RMP);
    report_object("Ethernet queue", CREATE_SQ);
    report_object("flow table", CREATE_FLOW_TABLE);
    report_status("access for another function", general(ALLOW_OTHER_VHCA_ACCESS));
    CHECK(ibv_close_device(context) == 0);
}

static void events(struct mlx5dv_devx_obj *qp, uint32_t number)
{
    struct mlx5dv_devx_event_channel *channel = mlx5dv_devx_create_event_channel(context, 0);
    uint16_t last_wqe = 0x13;
    uint64_t event[16];
    CHECK(channel && mlx5dv_devx_subscribe_devx_event(channel, qp, sizeof last_wqe, &last_wqe, 77) == 0);
    CHECK(mlx5dv_devx_get_event(channel, (void *)event, sizeof event) >= 8 && event[0] == 77);
    int counter = eventfd(0, EFD_NONBLOCK);
    CHECK(mlx5dv_devx_subscribe_devx_event_fd(channel, counter, qp, last_wqe) == 0);
    CHECK(eventfd_read(counter, event) == 0 && event[0] == 1);
    mlx5dv_devx_destroy_event_channel(channel);

    struct mlx5dv_devx_cmd_comp *answers = mlx5dv_devx_create_cmd_comp(context);
    struct mailbox in = command(QUERY_QP, number);
    CHECK(answers && mlx5dv_devx_obj_query_async(qp, &in, sizeof in, 64, 88, answers) == 0);
    CHECK(mlx5dv_devx_get_async_cmd_comp(answers, (void *)event, sizeof event) == 0 && event[0] == 88);
    mlx5dv_devx_destroy_cmd_comp(answers);
}

// A queue pair in GPU memory, with a doorbell page of its own.
static void gdaki(void)
{
    uint32_t eqn, reserved;
    CHECK(context = ibv_open_device(only_device()));
    CHECK(mlx5dv_devx_query_eqn(context, 0, &eqn) == 0 && eqn == 7);
    CHECK(mlx5dv_reserved_qpn_alloc(context, &reserved) == 0 && mlx5dv_reserved_qpn_dealloc(context, reserved) == 0);
    struct mlx5dv_devx_uar *uar = mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_BF);
    CHECK(uar);
    *(volatile uint64_t *)uar->reg_addr = 1;
    struct mlx5dv_devx_umem_in in_gpu = {
        .size = MIB,
        .access = IBV_ACCESS_LOCAL_WRITE,
        .pgsz_bitmap = 4096,
        .comp_mask = MLX5DV_UMEM_MASK_DMABUF,
        .dmabuf_fd = new_dma_buf(MIB),
    };
    struct mlx5dv_devx_umem *umem = mlx5dv_devx_umem_reg_ex(context, &in_gpu);
    CHECK(umem && close(in_gpu.dmabuf_fd) == 0);

    report("QP without memory", create(CREATE_QP, 0) != NULL);
    printf("syndrome: %#x\n", be32toh(answer.word[1]));
    struct mlx5dv_devx_obj *qp = create(CREATE_QP, umem->umem_id);
    CHECK(qp);
    uint32_t number = be32toh(answer.word[2]);
    for (uint16_t step = RST2INIT_QP; step <= RTR2RTS_QP; step++) {
        struct mailbox in = command(step, number);
        CHECK(mlx5dv_devx_obj_modify(qp, &in, sizeof in, &answer, sizeof answer) == 0);
    }
    struct mailbox own = command(QUERY_QP, number), foreign = command(QUERY_QP, number + 1);
    CHECK(mlx5dv_devx_obj_query(qp, &own, sizeof own, &answer, sizeof answer) == 0);
    CHECK(mlx5dv_devx_obj_query(qp, &foreign, sizeof foreign, &answer, sizeof answer) == EINVAL);
    events(qp, number);
    CHECK(mlx5dv_devx_obj_destroy(qp) == 0 && mlx5dv_devx_umem_dereg(umem) == 0);
    mlx5dv_devx_free_uar(uar);
    CHECK(ibv_close_device(context) == 0);
}

// The test allows 2 MiB of pinned memory, and two objects.
static void limits(void)
{
    void *pages = map_memory(4 * MIB, 0);
    CHECK(context = ibv_open_device(only_device()));
    report_umem("within the limit", mlx5dv_devx_umem_reg(context, pages, 2 * MIB, 0));
    report_umem("again", mlx5dv_devx_umem_reg(context, pages, 2 * MIB, 0));
    report_umem("past the limit", mlx5dv_devx_umem_reg(context, pages, 4 * MIB, 0));
    struct mlx5dv_devx_obj *first = create(CREATE_CQ, 0), *second = create(CREATE_CQ, 0);
    CHECK(first && second);
    report_object("third object", CREATE_CQ);
    CHECK(mlx5dv_devx_obj_destroy(first) == 0);
    report_object("in the first one's place", CREATE_CQ);
    CHECK(mlx5dv_devx_obj_destroy(second) == 0 && ibv_close_device(context) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {{"survey", survey}, {"gdaki", gdaki}, {"limits", limits}, {0}};
    return run_scenario(argc, argv, scenarios);
}
