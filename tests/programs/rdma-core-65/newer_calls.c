// The calls of rdma-core 65 that the guest's kernel or its cards lack. tests/needs/newer-calls.sh builds this.
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>

#include "../udmabuf.h"
#include "../verbs.h"

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct exportable memory;
static int dma_buf;

static void open_first_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    CHECK(pd = ibv_alloc_pd(context));
    memory = map_exportable(MIB);
    dma_buf = export_dma_buf(&memory, 0, MIB);
}

// For the calls that return their error.
static void report_status(const char *what, int status)
{
    errno = status;
    report(what, status == 0);
}

// Stands for an object that the kernel cannot make, so that the library still sends the calls which name one. Each
// of the library's structs for those starts with the context.
static void *absent_object(void)
{
    struct ibv_context **object = calloc(1, 4 * KIB);
    CHECK(object);
    *object = context;
    return object;
}

static void query_port_speed(void)
{
    uint64_t speed;
    report_status("port speed", ibv_query_port_speed(context, PORT, &speed));
}

static void data_direct(void)
{
    char path[256];
    open_first_device();
    report("probe", mlx5dv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0, 0) != NULL);
    report_status("path", mlx5dv_get_data_direct_sysfs_path(context, path, sizeof path));
    report("region", mlx5dv_reg_dmabuf_mr(pd, 0, MIB, 0, dma_buf, 0, MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT) != NULL);
}

static void mlx5(void)
{
    open_first_device();
    query_port_speed();
    struct ibv_dmah_init_attr hints = {
        .comp_mask = IBV_DMAH_INIT_ATTR_MASK_CPU_ID | IBV_DMAH_INIT_ATTR_MASK_PH | IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE,
        .ph = 1,
        .tph_mem_type = IBV_TPH_MEM_TYPE_PM,
    };
    struct ibv_dmah *dmah = ibv_alloc_dmah(context, &hints);
    report("DMA handle", dmah != NULL);
    dmah = dmah ?: absent_object();
    struct ibv_mr_init_attr by_address = {
        .comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH,
        .addr = memory.start,
        .length = MIB,
        .dmah = dmah,
    };
    struct ibv_mr_init_attr by_descriptor = {
        .comp_mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA,
        .fd = dma_buf,
        .length = MIB,
    };
    report("region by address", ibv_reg_mr_ex(pd, &by_address) != NULL);
    report("region by descriptor", ibv_reg_mr_ex(pd, &by_descriptor) != NULL);
    report_status("freeing the DMA handle", ibv_dealloc_dmah(dmah));
    report("exporting device memory", ibv_dm_export_dmabuf_fd(absent_object()) >= 0);
}

static void completion_counters(void)
{
    struct ibv_comp_cntr_caps caps;
    report_status("counters' capabilities", ibv_query_comp_cntr_caps(context, &caps));
    struct ibv_comp_cntr *counter = ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){0});
    report("counter", counter != NULL);
    counter = counter ?: absent_object();
    report_status("setting it", ibv_set_comp_cntr(counter, 5));

    struct ibv_cq *cq = ibv_create_cq(context, 64, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {32, 32, 1, 1, 0}, .qp_type = IBV_QPT_UD};
    struct ibv_qp *qp = cq ? ibv_create_qp(pd, &attr) : NULL;
    struct ibv_qp_attach_comp_cntr_attr sends = {.op_mask = IBV_QP_ATTACH_COMP_CNTR_OP_SEND};
    CHECK(qp);
    report_status("attaching it", ibv_qp_attach_comp_cntr(qp, counter, &sends));
    report_status("destroying it", ibv_destroy_comp_cntr(counter));
}

static void efa(void)
{
    open_first_device();
    // The kernel has this one, but rdma-core 44 does not.
    struct efadv_mr_attr interconnects;
    struct ibv_mr *mr = register_memory(pd, memory.start, MIB);
    CHECK(mr && efadv_query_mr(mr, &interconnects, sizeof interconnects) == 0);

    query_port_speed();
    struct efadv_cq_init_attr buffer = {
        .flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
        .ext_mem_dmabuf = {.buffer = memory.start, .length = MIB, .fd = dma_buf},
    };
    struct ibv_cq_init_attr_ex size = {.cqe = 64};
    report("CQ in a dma-buf", efadv_create_cq(context, &size, &buffer, sizeof buffer) != NULL);
    completion_counters();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {{"data-direct", data_direct}, {"mlx5", mlx5}, {"efa", efa}, {0}};
    return run_scenario(argc, argv, scenarios);
}
