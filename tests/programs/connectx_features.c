// What libmlx5 offers without DEVX, beyond plain traffic, on the emulated ConnectX cards.
// flags: -libverbs -lmlx5
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

#include "connectx.h"

static struct side sender, receiver;

// Reports a registration, and undoes it.
static void report_region(const char *what, struct ibv_mr *mr)
{
    report(what, mr != NULL);
    CHECK(!mr || ibv_dereg_mr(mr) == 0);
}

static void check_queries(void)
{
    struct ibv_device_attr_ex device;
    struct ibv_gid_entry gids[16];
    struct mlx5dv_port port;
    struct mlx5dv_clock_info clock;
    CHECK(ibv_query_device_ex(sender.context, NULL, &device) == 0 && device.orig_attr.vendor_part_id == 4129);
    CHECK(ibv_query_gid_table(sender.context, gids, 16, 0) > 0);
    CHECK(mlx5dv_query_port(sender.context, PORT, &port) == 0);
    CHECK(mlx5dv_get_clock_info(sender.context, &clock) == 0 && clock.mult != 0);
}

// The card has no page faults, so the write succeeds only if the advice has given it the page.
static void try_on_demand(void)
{
    unsigned char *page = map_memory(4 * KIB, 0);
    struct ibv_mr *mr = ibv_reg_mr(receiver.pd, page, 4 * KIB, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
    if (mr) {
        struct ibv_sge part = local_part(mr, 0, 4 * KIB), source = local_part(sender.mr, 0, KIB);
        CHECK(ibv_advise_mr(receiver.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &part, 1) == 0);
        fill_randomly(sender.memory, KIB);
        CHECK(perform(&sender, IBV_WR_RDMA_WRITE, source, remote_part(mr, 0)) == IBV_WC_SUCCESS);
        CHECK(memcmp(sender.memory, page, KIB) == 0);
    }
    report_region("on demand", mr);
    munmap(page, 4 * KIB);
    report_region("unmapped region", ibv_reg_mr(receiver.pd, page, 4 * KIB, ALL_ACCESS));
}

// The peer reads what the CPU has stored on the card, and the CPU loads what the peer has written.
static void try_device_memory(void)
{
    struct ibv_dm *dm = ibv_alloc_dm(receiver.context, &(struct ibv_alloc_dm_attr){.length = 8 * KIB});
    report("device memory", dm != NULL);
    if (!dm)
        return;
    char back[8];
    struct ibv_mr *mr = ibv_reg_dm_mr(receiver.pd, dm, 0, 8 * KIB, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(mr && ibv_memcpy_to_dm(dm, 4 * KIB, "on chip", 8) == 0);
    struct ibv_sge local = local_part(sender.mr, 0, 8);
    CHECK(perform(&sender, IBV_WR_RDMA_READ, local, (struct ibv_sge){4 * KIB, 0, mr->rkey}) == IBV_WC_SUCCESS);
    CHECK(perform(&sender, IBV_WR_RDMA_WRITE, local, (struct ibv_sge){64, 0, mr->rkey}) == IBV_WC_SUCCESS);
    CHECK(ibv_memcpy_from_dm(back, dm, 64, 8) == 0 && strcmp(back, "on chip") == 0);
    CHECK(ibv_dereg_mr(mr) == 0 && ibv_free_dm(dm) == 0);
}

// The card keeps the options of enhanced connection establishment that both it and the program have.
static void try_ece(void)
{
    struct ibv_ece ece = {0};
    renew_qp(&sender, IBV_QPT_RC, NULL);
    CHECK(ibv_query_ece(sender.qp, &ece) == 0);
    printf("offered options: %#x\n", ece.options);
    ece.options = 0x10000005;
    CHECK(ibv_set_ece(sender.qp, &ece) == 0);
    connect_qp(sender.qp, receiver.lid, receiver.qp->qp_num, 0);
    CHECK(ibv_query_ece(sender.qp, &ece) == 0);
    printf("agreed options: %#x\n", ece.options);
}

static void try_queues(void)
{
    struct ibv_srq *srq = ibv_create_srq(receiver.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 1}});
    CHECK(srq);
    renew_qp(&receiver, IBV_QPT_RC, srq);
    report("SRQ in use", (errno = ibv_destroy_srq(srq)) == 0);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    report("too few attributes", (errno = ibv_modify_qp(receiver.qp, &attr, IBV_QP_STATE)) == 0);
    struct ibv_qp_init_attr raw = {.send_cq = sender.cq, .recv_cq = sender.cq, .cap = {1, 1, 1, 1, 0},
                                   .qp_type = IBV_QPT_RAW_PACKET};
    report("raw packet QP", ibv_create_qp(sender.pd, &raw) != NULL);
}

static void verbs(void)
{
    open_sides(&sender, &receiver);
    reconnect(&sender, &receiver, REMOTE_ACCESS, NULL);
    check_queries();
    try_on_demand();
    try_device_memory();
    try_ece();
    try_queues();
}

static void dma_bufs(void)
{
    open_sides(&sender, &receiver);
    int buffer = new_dma_buf(MIB, NULL);
    report_region("dma-buf probe", ibv_reg_dmabuf_mr(sender.pd, 0, 0, 0, -1, 0));
    report_region("dma-buf", ibv_reg_dmabuf_mr(sender.pd, 0, MIB, 0x10000, buffer, ALL_ACCESS));
    report_region("not a dma-buf", ibv_reg_dmabuf_mr(sender.pd, 0, MIB, 0x10000, STDIN_FILENO, ALL_ACCESS));
    close(buffer);
    report_region("closed dma-buf", ibv_reg_dmabuf_mr(sender.pd, 0, MIB, 0x10000, buffer, ALL_ACCESS));
}

// Prints the keys of regions with and without relaxed ordering, and lets the test look at them.
static void ordering(void)
{
    open_sides(&sender, &receiver);
    int buffer = new_dma_buf(MIB, NULL), access = ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING;
    struct ibv_mr *host = ibv_reg_mr_iova2(sender.pd, sender.memory, MIB, (uintptr_t)sender.memory, access);
    struct ibv_mr *gpu = ibv_reg_dmabuf_mr(sender.pd, 0, MIB, 0x7f0000000000, buffer, access);
    CHECK(host && gpu && close(buffer) == 0);
    printf("strict: %u\nrelaxed: %u\nrelaxed dma-buf: %u\n", sender.mr->lkey, host->lkey, gpu->lkey);
    wait_for_test();
}

// NCCL's probes for the data-direct path. rdma-core 44 has neither function.
static void data_direct(void)
{
    const int through_data_direct = 1;
    struct ibv_mr *(*register_dma_buf)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int, int) =
        dlsym(RTLD_DEFAULT, "mlx5dv_reg_dmabuf_mr");
    int (*get_path)(struct ibv_context *, char *, size_t) = dlsym(RTLD_DEFAULT, "mlx5dv_get_data_direct_sysfs_path");
    char path[256];
    CHECK(register_dma_buf && get_path);
    open_sides(&sender, &receiver);
    report_region("probe", register_dma_buf(sender.pd, 0, 0, 0, -1, 0, 0));
    report("path", (errno = get_path(sender.context, path, sizeof path)) == 0);
    report_region("region", register_dma_buf(sender.pd, 0, MIB, 0, new_dma_buf(MIB, NULL), 0, through_data_direct));
}

// Readies a DC target as UCX's probe does, with each of the first GID indexes, and prints its number.
static void dc_sources(void)
{
    sender = open_side(first_device());
    struct ibv_srq *srq = ibv_create_srq(sender.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    for (int index = 0; index < 8; index++) {
        struct ibv_qp_init_attr_ex init = {.send_cq = sender.cq, .recv_cq = sender.cq, .srq = srq, .pd = sender.pd,
                                           .qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD};
        struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                         .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT};
        struct ibv_qp *qp = mlx5dv_create_qp(sender.context, &init, &dc);
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = PORT, .path_mtu = IBV_MTU_256,
                                   .ah_attr = {.is_global = 1, .port_num = PORT, .grh.sgid_index = index}};
        CHECK(qp && ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
        attr.qp_state = IBV_QPS_RTR;
        int error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MTU | IBV_QP_AV);
        if (error)
            printf("%d: %s\n", index, strerrorname_np(error));
        else
            printf("%d: %u\n", index, qp->qp_num);
    }
    wait_for_test();
}

int main(int argc, char **argv)
{
    return run_scenario(argc, argv, (const struct scenario[]){
        {"verbs", verbs},
        {"dma-bufs", dma_bufs},
        {"ordering", ordering},
        {"data-direct", data_direct},
        {"dc-sources", dc_sources},
        {0},
    });
}
