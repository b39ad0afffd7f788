// Makes malformed calls on its own context, prints each errno, and checks that the next call works.
// flags: -libverbs
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include "verbs.h"

#define UNASSIGNED_ID 0x0ff0

// struct ib_uverbs_ioctl_hdr, with room for attributes.
struct call {
    uint16_t length, object, method, attribute_count;
    uint64_t reserved1;
    uint32_t driver, reserved2;
    struct ib_uverbs_attr attributes[3];
};

static struct ibv_context *context;
static struct ib_uverbs_query_port_resp_ex port;
// The first byte after a mapping.
static char *unmapped;

static struct call new_call(uint16_t object, uint16_t method)
{
    return (struct call){offsetof(struct call, attributes), object, method, .driver = RDMA_DRIVER_RXE};
}

static void add(struct call *call, uint16_t id, uint16_t length, uint64_t data)
{
    call->attributes[call->attribute_count++] =
        (struct ib_uverbs_attr){.attr_id = id, .len = length, .flags = UVERBS_ATTR_F_MANDATORY, .data = data};
    call->length += sizeof call->attributes[0];
}

static struct call query_port_into(void *response)
{
    struct call call = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT);
    add(&call, UVERBS_ATTR_QUERY_PORT_PORT_NUM, 8, PORT);
    add(&call, UVERBS_ATTR_QUERY_PORT_RESP, sizeof port, (uintptr_t)response);
    return call;
}

static void report_and_go_on(const char *what, int succeeded)
{
    report(what, succeeded);
    struct call good = query_port_into(&port);
    port.legacy_resp.state = 0;
    CHECK(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &good) == 0);
    CHECK(port.legacy_resp.state == IBV_PORT_ACTIVE);
}

static void try_ioctl(const char *what, void *call)
{
    report_and_go_on(what, ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, call) == 0);
}

static void try_write(const char *what, const void *bytes, size_t size)
{
    report_and_go_on(what, write(context->cmd_fd, bytes, size) != -1);
}

static void begin(void)
{
    context = open_and_use();
    unmapped = (char *)map_memory(2 * MIB, 0) + MIB;
    CHECK(mprotect(unmapped, MIB, PROT_NONE) == 0);
}

static void unknown(void)
{
    begin();
    struct call call = new_call(UVERBS_OBJECT_DEVICE, UNASSIGNED_ID);
    try_ioctl("method", &call);
    call = new_call(UNASSIGNED_ID, 0);
    try_ioctl("object", &call);
    call = query_port_into(&port);
    add(&call, UNASSIGNED_ID, 0, 0);
    try_ioctl("mandatory attribute", &call);
    call.attributes[2].flags = 0;
    try_ioctl("optional attribute", &call);
    call = query_port_into(&port);
    call.driver = RDMA_DRIVER_MLX5;
    try_ioctl("driver", &call);
    call = new_call(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
    add(&call, UVERBS_ATTR_DESTROY_PD_HANDLE, 0, 12345);
    try_ioctl("handle", &call);
    struct ib_uverbs_cmd_hdr command = {.command = 99, .in_words = sizeof command / 4};
    try_write("written command", &command, sizeof command);
    check_traffic(context);
}

static void truncated(void)
{
    begin();
    struct call call = query_port_into(&port);
    try_ioctl("header cut by the end of memory", memcpy(unmapped - 16, &call, 16));
    try_ioctl("attributes cut by the end of memory", memcpy(unmapped - 32, &call, 32));
    call.length -= sizeof call.attributes[0];
    try_ioctl("length short of the attributes", &call);
    call.attribute_count--;
    try_ioctl("required attribute left out", &call);
    call = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT);
    call.length = 16;
    try_ioctl("length short of the header", &call);
    struct ib_uverbs_cmd_hdr command = {.command = IB_USER_VERBS_CMD_QUERY_PORT, .in_words = sizeof command / 4};
    try_write("written header", &command, 4);
    try_write("written request", &command, sizeof command);
    check_traffic(context);
}

static void bad_pointer(void)
{
    begin();
    try_ioctl("header", NULL);
    struct call call = query_port_into(unmapped);
    try_ioctl("output", &call);

    call = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
    add(&call, UVERBS_ATTR_WRITE_CMD, 8, IB_USER_VERBS_CMD_QUERY_PORT);
    add(&call, UVERBS_ATTR_CORE_IN, sizeof(struct ib_uverbs_query_port), (uintptr_t)unmapped);
    add(&call, UVERBS_ATTR_CORE_OUT, sizeof port.legacy_resp, (uintptr_t)&port);
    try_ioctl("input", &call);

    struct {
        struct ib_uverbs_cmd_hdr header;
        struct ib_uverbs_query_port request;
    } command = {
        {IB_USER_VERBS_CMD_QUERY_PORT, sizeof command / 4, sizeof port.legacy_resp / 4},
        {.response = (uintptr_t)unmapped, .port_num = PORT},
    };
    try_write("response to a write", &command, sizeof command);

    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    report_and_go_on("memory to register", register_memory(pd, unmapped, 4 * KIB) != NULL);
    check_traffic(context);
}

static void try_as_channel(const char *what, int fd)
{
    struct ibv_comp_channel channel = {.context = context, .fd = fd};
    report_and_go_on(what, ibv_create_cq(context, 4, NULL, &channel, 0) != NULL);
}

static void foreign_descriptor(void)
{
    begin();
    struct ibv_comp_channel *of_other_context = ibv_create_comp_channel(open_device());
    CHECK(of_other_context);
    try_as_channel("another context's channel", of_other_context->fd);
    try_as_channel("the event file", context->async_fd);
    try_as_channel("the device itself", context->cmd_fd);
    try_as_channel("an ordinary file", open("/dev/null", O_RDONLY));
    try_as_channel("a closed number", 900);
    check_traffic_on(context, ibv_create_comp_channel(context));
}

// Only under runsc may the worker make a context itself: it would escape the rdma cgroup.
static void tunnel_frame(void)
{
    struct {
        char magic[8];
        uint64_t argument;
        uint32_t kind, rest[3];
    } identify = {{'r', 'd', 'm', 'a', 't', 'u', 'n', 'l'}, .kind = 1};
    begin();
    report_and_go_on("frame", write(context->cmd_fd, &identify, sizeof identify) >= 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"unknown", unknown},
        {"truncated", truncated},
        {"bad-pointer", bad_pointer},
        {"foreign-descriptor", foreign_descriptor},
        {"tunnel", tunnel_frame},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
