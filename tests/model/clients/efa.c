// libefa, as libfabric's efa provider uses it.
#include <infiniband/efadv.h>

#include "common.h"

#define QKEY 0x1111

static void newest(struct ibv_qp *qp, struct ibv_mr *mr)
{
#ifdef NEWEST
    struct efadv_mr_attr interconnects = {0};
    CHECK(efadv_query_mr(mr, &interconnects, sizeof interconnects) == 0 && interconnects.recv_ic_id == 7);

    struct efadv_cq_init_attr in_gpu = {
        .flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
        .ext_mem_dmabuf = {.length = MIB, .fd = new_dma_buf(MIB)},
    };
    struct ibv_cq_ex *cq = efadv_create_cq(qp->context, &(struct ibv_cq_init_attr_ex){.cqe = 64}, &in_gpu, sizeof in_gpu);
    CHECK(cq && ibv_destroy_cq(ibv_cq_ex_to_cq(cq)) == 0 && close(in_gpu.ext_mem_dmabuf.fd) == 0);

    struct ibv_comp_cntr_caps caps;
    CHECK(ibv_query_comp_cntr_caps(qp->context, &caps) == 0 && caps.max_counters == 0x3f);
    struct ibv_comp_cntr *counter = ibv_create_comp_cntr(qp->context, &(struct ibv_comp_cntr_init_attr){0});
    CHECK(counter && ibv_set_comp_cntr(counter, 5) == 0);
    struct ibv_qp_init_attr plain = {.send_cq = qp->send_cq, .recv_cq = qp->recv_cq, .qp_type = IBV_QPT_UD};
    plain.cap = (struct ibv_qp_cap){.max_send_wr = 32, .max_recv_wr = 32, .max_send_sge = 1, .max_recv_sge = 1};
    struct ibv_qp *counted = ibv_create_qp(qp->pd, &plain);
    struct ibv_qp_attach_comp_cntr_attr sends = {.op_mask = IBV_QP_ATTACH_COMP_CNTR_OP_SEND};
    CHECK(counted && ibv_qp_attach_comp_cntr(counted, counter, &sends) == 0);
    CHECK(ibv_destroy_qp(counted) == 0 && ibv_destroy_comp_cntr(counter) == 0);
#endif
    (void)qp, (void)mr;
}

// The test stops the worker for the time between the two waits.
static void srd(void)
{
    struct ibv_context *context = ibv_open_device(only_device());
    struct efadv_device_attr device;
    CHECK(context && efadv_query_device(context, &device, sizeof device) == 0 && device.max_sq_wr == 4096);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(pd && channel);
    struct ibv_mr *mr = register_memory(pd, map_memory(MIB, 0), MIB);
    struct ibv_cq *cq = ibv_create_cq(context, 100, NULL, channel, 0);
    struct ibv_ah *ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = PORT});
    CHECK(mr && cq && ah);
    report_dma_bufs(pd);

    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_DRIVER, .sq_sig_all = 1};
    init.cap = (struct ibv_qp_cap){.max_send_wr = 128, .max_recv_wr = 128, .max_send_sge = 1, .max_recv_sge = 1};
    struct ibv_qp *qp = efadv_create_driver_qp(pd, &init, EFADV_QP_DRIVER_TYPE_SRD);
    CHECK(qp);
    int steps[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state, .port_num = PORT, .qkey = QKEY};
        CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[state - IBV_QPS_INIT]) == 0);
    }
    CHECK(state_of(qp) == IBV_QPS_RTS);
    newest(qp, mr);

    struct ibv_sge source = {(uintptr_t)mr->addr, 64, mr->lkey};
    struct ibv_send_wr send = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND, .wr.ud = {ah, 1, QKEY}}, *bad;
    wait_for_test();
    CHECK(ibv_post_send(qp, &send, &bad) == 0);
    puts("posted");
    wait_for_test();

    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_ah(ah) == 0 && ibv_destroy_cq(cq) == 0 && ibv_dereg_mr(mr) == 0);
    CHECK(ibv_destroy_comp_channel(channel) == 0 && ibv_dealloc_pd(pd) == 0 && ibv_close_device(context) == 0);
}

// For any device.
static void dma_bufs(void)
{
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    CHECK(pd);
    report_dma_bufs(pd);
    report_region("kept open", ibv_reg_dmabuf_mr(pd, 0, MIB, 0, new_dma_buf(MIB), READ_WRITE));
    wait_for_test();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {{"srd", srd}, {"dma-bufs", dma_bufs}, {0}};
    return run_scenario(argc, argv, scenarios);
}
