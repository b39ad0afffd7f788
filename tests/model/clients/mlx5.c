// libmlx5 without DEVX.
#include <infiniband/mlx5dv.h>
#include <pthread.h>

#include "common.h"

static struct ibv_context *context;
static struct ibv_pd *pd;

static void open_with_pd(void)
{
    CHECK(context = ibv_open_device(only_device()));
    CHECK(mlx5dv_is_supported(context->device));
    CHECK(pd = ibv_alloc_pd(context));
}

static void close_with_pd(void)
{
    CHECK(ibv_dealloc_pd(pd) == 0);
    CHECK(ibv_close_device(context) == 0);
}

static struct ibv_qp *new_qp(enum ibv_qp_type type, struct ibv_cq *cq, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = {.max_send_wr = 512, .max_recv_wr = srq ? 0 : 256, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = type,
    };
    return ibv_create_qp(pd, &attr);
}

static void to_init(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = PORT};
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
}

static void to_rts(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_4096,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.dlid = 1, .port_num = PORT},
    };
    int to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    int to_send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_receive) == EINVAL);
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_receive | IBV_QP_MIN_RNR_TIMER) == 0);
    attr.qp_state = IBV_QPS_RTS;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_send) == 0);
    CHECK(state_of(qp) == IBV_QPS_RTS);
}

static void post_write(struct ibv_qp *qp, struct ibv_mr *mr, enum ibv_wr_opcode opcode)
{
    struct ibv_sge source = {(uintptr_t)mr->addr, 64, mr->lkey};
    struct ibv_send_wr write = {.sg_list = &source, .num_sge = 1, .opcode = opcode}, *bad;
    CHECK(ibv_post_send(qp, &write, &bad) == 0);
}

static void queries(void)
{
    struct ibv_device_attr_ex device;
    struct ibv_port_attr port;
    struct ibv_gid_entry gids[2];
    struct mlx5dv_port vendor_port;
    struct mlx5dv_clock_info clock;
    CHECK(ibv_query_device_ex(context, NULL, &device) == 0 && device.orig_attr.vendor_part_id == 4129);
    CHECK(ibv_query_port(context, PORT, &port) == 0 && port.state == IBV_PORT_ACTIVE);
    CHECK(ibv_query_gid_table(context, gids, 2, 0) == 1);
    CHECK(mlx5dv_query_port(context, PORT, &vendor_port) == 0);
    CHECK(mlx5dv_get_clock_info(context, &clock) == 0);
}

static void memory(void)
{
    void *pages = map_memory(MIB, 0);
    report_region("region", ibv_reg_mr(pd, pages, MIB, READ_WRITE));
    struct ibv_mr *on_demand = ibv_reg_mr(pd, pages, MIB, READ_WRITE | IBV_ACCESS_ON_DEMAND);
    if (on_demand) {
        struct ibv_sge part = {(uintptr_t)pages, 4096, on_demand->lkey};
        CHECK(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &part, 1) == 0);
    }
    report_region("on demand", on_demand);
    munmap(pages, MIB);
    report_region("unmapped region", ibv_reg_mr(pd, pages, MIB, READ_WRITE));
    report_dma_bufs(pd);

    struct ibv_dm *dm = ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 8192});
    report("device memory", dm != NULL);
    if (dm) {
        char back[8] = "";
        CHECK(ibv_memcpy_to_dm(dm, 4096, "on chip", 8) == 0 && ibv_memcpy_from_dm(back, dm, 4096, 8) == 0);
        CHECK(strcmp(back, "on chip") == 0);
        struct ibv_mr *mr = ibv_reg_dm_mr(pd, dm, 0, 8192, IBV_ACCESS_ZERO_BASED);
        CHECK(mr && ibv_dereg_mr(mr) == 0 && ibv_free_dm(dm) == 0);
    }
}

static void queues(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(channel);
    struct ibv_cq *cq = ibv_create_cq(context, 100, NULL, channel, 0);
    CHECK(cq && ibv_resize_cq(cq, 1000) == 0 && cq->cqe == 1023);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 100, .max_sge = 1}});
    struct ibv_ah *ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = PORT});
    CHECK(srq && ah);
    struct ibv_qp *qp = new_qp(IBV_QPT_RC, cq, srq);
    CHECK(qp);
    to_init(qp);
    to_rts(qp);
    CHECK(ibv_destroy_srq(srq) == EBUSY);
    report("raw packet QP", new_qp(IBV_QPT_RAW_PACKET, cq, NULL) != NULL);

    struct ibv_async_event event;
    CHECK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
    CHECK(ibv_get_async_event(context, &event) == 0);
    CHECK(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && event.element.qp == qp);
    ibv_ack_async_event(&event);
    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_ah(ah) == 0 && ibv_destroy_srq(srq) == 0);
    CHECK(ibv_destroy_cq(cq) == 0 && ibv_destroy_comp_channel(channel) == 0);
}

static void verbs(void)
{
    open_with_pd();
    queries();
    memory();
    queues();
    close_with_pd();
}

static void *wait_for_events(void *unused)
{
    struct ibv_async_event event;
    CHECK(ibv_get_async_event(context, &event) != 0 && !"no event is due");
    return unused;
}

static void probe_data_direct(void)
{
#ifdef NEWEST
    char path[256];
    report_region("data-direct probe", mlx5dv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0, 0));
    int status = mlx5dv_get_data_direct_sysfs_path(context, path, sizeof path);
    report_status("data-direct path", status);
    CHECK(status || strcmp(path, "/devices/pci0000:00/0000:00:08.0") == 0);
    int buffer = new_dma_buf(MIB);
    report_region("data-direct", mlx5dv_reg_dmabuf_mr(pd, 0, MIB, 0, buffer, 0, MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT));
    close(buffer);
    uint64_t speed;
    CHECK(ibv_query_port_speed(context, PORT, &speed) == 0 && speed == 4000);
#endif
}

// The calls of NCCL's net_ib: initialisation, a connection, the registration of host and GPU memory, and
// traffic. The test stops the worker for the time between the two waits.
static void nccl(void)
{
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    union ibv_gid gid;
    pthread_t events;
    CHECK(ibv_fork_init() == 0);
    open_with_pd();
    probe_data_direct();
    CHECK(ibv_query_device(context, &device) == 0 && ibv_query_port(context, device.phys_port_cnt, &port) == 0);
    CHECK(pthread_create(&events, NULL, wait_for_events, NULL) == 0);
    report_region("dma-buf probe", ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0));

    struct ibv_cq *cq = ibv_create_cq(context, 512, NULL, NULL, 0);
    CHECK(cq && ibv_query_gid(context, PORT, 0, &gid) == 0);
    struct ibv_qp *qp = new_qp(IBV_QPT_RC, cq, NULL);
    struct ibv_ece ece = {0};
    CHECK(qp);
    to_init(qp);
    CHECK(ibv_query_ece(qp, &ece) == 0 && ece.options == 0x10000003);
    ece.options = 0x10000005;
    CHECK(ibv_set_ece(qp, &ece) == 0);
    to_rts(qp);
    CHECK(ibv_query_ece(qp, &ece) == 0);
    printf("agreed options: %#x\n", ece.options);

    void *pages = map_memory(MIB, 0);
    int buffer = new_dma_buf(2 * MIB), access = READ_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    struct ibv_mr *host = ibv_reg_mr_iova2(pd, pages, MIB, (uintptr_t)pages, access);
    struct ibv_mr *gpu = ibv_reg_dmabuf_mr(pd, 0, 2 * MIB, 0x7f0000000000, buffer, access);
    CHECK(host && gpu && close(buffer) == 0);

    struct ibv_recv_wr receive = {0}, *bad;
    struct ibv_wc completion;
    wait_for_test();
    CHECK(ibv_post_recv(qp, &receive, &bad) == 0);
    post_write(qp, host, IBV_WR_RDMA_WRITE);
    post_write(qp, host, IBV_WR_RDMA_WRITE_WITH_IMM);
    CHECK(ibv_poll_cq(cq, 1, &completion) == 0);
    puts("posted");
    wait_for_test();

    CHECK(pthread_cancel(events) == 0 && pthread_join(events, NULL) == 0);
    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0 && ibv_dereg_mr(host) == 0 && ibv_dereg_mr(gpu) == 0);
    close_with_pd();
}

// A NIC would write each completion. Here the program does, so that its send queue drains.
static void million_posts(void)
{
    open_with_pd();
    struct ibv_cq *cq = ibv_create_cq(context, 512, NULL, NULL, 0);
    struct ibv_qp *qp = new_qp(IBV_QPT_RC, cq, NULL);
    struct ibv_mr *mr = ibv_reg_mr(pd, map_memory(MIB, 0), MIB, READ_WRITE);
    struct mlx5dv_cq queue = {0};
    CHECK(qp && mr && mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &queue}}, MLX5DV_OBJ_CQ) == 0);
    to_init(qp);
    to_rts(qp);

    wait_for_test();
    for (uint32_t post = 0; post < 1000000; post++) {
        struct ibv_wc completion;
        post_write(qp, mr, IBV_WR_RDMA_WRITE);
        ((struct mlx5_cqe64 *)queue.buf)[post % queue.cqe_cnt] = (struct mlx5_cqe64){
            .sop_drop_qpn = htobe32(MLX5_OPCODE_RDMA_WRITE << 24 | qp->qp_num),
            .wqe_counter = htobe16(post),
            .op_own = MLX5_CQE_REQ << 4 | (post / queue.cqe_cnt & 1),
        };
        CHECK(ibv_poll_cq(cq, 1, &completion) == 1 && completion.status == IBV_WC_SUCCESS);
    }
    puts("posted");
    wait_for_test();

    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0 && ibv_dereg_mr(mr) == 0);
    puts("destroyed");
    wait_for_test();
    close_with_pd();
}

static void data_direct(void)
{
    open_with_pd();
    probe_data_direct();
    close_with_pd();
}

#ifdef NEWEST
// What kernels after 6.12 add. The test allows 2 MiB of pinned memory.
static void newest(void)
{
    open_with_pd();
    struct ibv_dmah_init_attr hints = {.comp_mask = 7, .ph = 1, .tph_mem_type = IBV_TPH_MEM_TYPE_PM};
    struct ibv_dmah *dmah = ibv_alloc_dmah(context, &hints);
    CHECK(dmah);
    struct ibv_mr_init_attr host = {
        .comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH,
        .addr = map_memory(4 * MIB, 0),
        .length = 2 * MIB,
        .dmah = dmah,
    };
    struct ibv_mr_init_attr gpu = {
        .comp_mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA,
        .fd = new_dma_buf(4 * MIB),
        .length = 4 * MIB,
    };
    report_region("within the limit", ibv_reg_mr_ex(pd, &host));
    report_region("again", ibv_reg_mr_ex(pd, &host));
    host.length = 4 * MIB;
    report_region("past the limit", ibv_reg_mr_ex(pd, &host));
    report_region("dma-buf past the limit", ibv_reg_mr_ex(pd, &gpu));

    struct ibv_dm *dm = ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 4096});
    CHECK(dm && close(ibv_dm_export_dmabuf_fd(dm)) == 0);
    CHECK(ibv_free_dm(dm) == 0 && ibv_dealloc_dmah(dmah) == 0);
    close_with_pd();
}
#endif

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"verbs", verbs},
        {"nccl", nccl},
        {"million-posts", million_posts},
        {"data-direct", data_direct},
#ifdef NEWEST
        {"newest", newest},
#endif
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
