// Prints which of a device's first GID slots are filled, by each way of reading or using them.
// flags: -libverbs
#include <fcntl.h>

#include "verbs.h"

#define SLOTS 8

static const char *name, *only_way;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

// An empty slot gives ENODATA, and anything else is a failure.
static int is_filled(int error)
{
    errno = error;
    CHECK(error == 0 || error == ENODATA);
    return error == 0;
}

static int in_entry(int index)
{
    struct ibv_gid_entry entry;
    return is_filled(ibv_query_gid_ex(context, PORT, index, &entry, 0));
}

static int in_table(int index)
{
    struct ibv_gid_entry entries[SLOTS] = {0}, blank = {0};
    ssize_t count = ibv_query_gid_table(context, entries, SLOTS, 0), found = 0;
    CHECK(count >= 0);
    for (int i = 0; i < SLOTS; i++) {
        CHECK(i < count || memcmp(&entries[i], &blank, sizeof blank) == 0);
        found |= i < count && (int)entries[i].gid_index == index;
    }
    return found;
}

static int in_file(const char *directory, int index)
{
    char path[256], text[64] = "";
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/1/%s/%d", name, directory, index);
    int file = open(path, O_RDONLY);
    CHECK(file >= 0);
    CHECK(read(file, text, sizeof text - 1) > 0 || errno == EINVAL);
    close(file);
    return text[strspn(text, "0:\n")] != '\0';
}

static int in_sysfs(int index)
{
    int filled = in_file("gids", index);
    CHECK(in_file("gid_attrs/types", index) == filled && in_file("gid_attrs/ndevs", index) == filled);
    return filled;
}

// To a multicast group, which needs no neighbour.
static struct ibv_ah_attr vector_from(int index)
{
    return (struct ibv_ah_attr){
        .is_global = 1,
        .port_num = PORT,
        .grh = {.sgid_index = index, .hop_limit = 1, .dgid.raw = {0xff, 0x0e, [15] = 1}},
    };
}

static int as_handle_source(int index)
{
    struct ibv_ah_attr vector = vector_from(index);
    struct ibv_ah *handle = ibv_create_ah(pd, &vector);
    return is_filled(handle ? ibv_destroy_ah(handle) : errno);
}

static int connect_from(int index, int alternate)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = PORT,
        .path_mtu = IBV_MTU_1024,
        .ah_attr = vector_from(index),
        .alt_port_num = PORT,
        .alt_ah_attr = vector_from(alternate),
    };
    CHECK(qp && ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    attr.qp_state = IBV_QPS_RTR;
    int changes = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int error = ibv_modify_qp(qp, &attr, changes | (alternate < 0 ? 0 : IBV_QP_ALT_PATH));
    CHECK(ibv_destroy_qp(qp) == 0);
    return error;
}

static int as_qp_source(int index)
{
    return is_filled(connect_from(index, -1));
}

// The kernel has no alternate paths on RoCE, and says so once it has found both sources.
static int as_alternate_source(int index)
{
    int primary = 0;
    while (primary < SLOTS && !in_entry(primary))
        primary++;
    int error = connect_from(primary, index);
    return is_filled(error == EINVAL ? 0 : error);
}

static void list(const char *way, int (*has)(int))
{
    if (only_way && strcmp(way, only_way) != 0)
        return;
    printf("%s:", way);
    for (int index = 0; index < SLOTS; index++)
        if (has(index))
            printf(" %d", index);
    puts("");
}

// gid_slots DEVICE [WAY]. Again after each line of input.
int main(int argc, char **argv)
{
    CHECK(argc == 2 || argc == 3);
    name = argv[1];
    only_way = argv[2];
    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
        if (strcmp(ibv_get_device_name(*device), name) == 0)
            context = ibv_open_device(*device);
    CHECK(context && (pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 1, NULL, NULL, 0)));
    do {
        list("entry", in_entry);
        list("table", in_table);
        list("sysfs", in_sysfs);
        list("handle", as_handle_source);
        list("qp", as_qp_source);
        list("alternate", as_alternate_source);
        fflush(stdout);
    } while (getchar() != EOF);
}
