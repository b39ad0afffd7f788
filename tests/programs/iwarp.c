// Traffic between two QPs of siw0. Another process connects them, so that verbs are all this one uses.
// flags: -libverbs -lrdmacm
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "verbs.h"

// siw copies a message this short straight from the address space of the task that rings the doorbell.
#define SHORT_MESSAGE "sixteen letters."

static void send_short(struct endpoint from, struct endpoint to)
{
    memcpy(message_of(from), SHORT_MESSAGE, 16);
    struct ibv_sge source = {(uintptr_t)message_of(from), 16, from.mr->lkey};
    struct ibv_sge target = {(uintptr_t)message_of(to), 16, to.mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    CHECK(ibv_post_recv(to.qp, &receive, &bad_receive) == 0 && ibv_post_send(from.qp, &send, &bad_send) == 0);
    await_completion(from.cq);
    await_completion(to.cq);
    CHECK(memcmp(message_of(to), SHORT_MESSAGE, 16) == 0);
}

static void endpoints(void)
{
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (device && *device && strcmp(ibv_get_device_name(*device), "siw0") != 0)
        device++;
    CHECK(device && *device);
    struct ibv_context *context = ibv_open_device(*device);
    CHECK(context);
    struct endpoint active = create_endpoint(context, NULL), passive = create_endpoint(context, NULL);
    printf("%u %u\n", active.qp->qp_num, passive.qp->qp_num);
    wait_for_test();
    send_short(active, passive);
    transfer(passive, active);
}

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type wanted)
{
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event) == 0 && event->event == wanted);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

// Reads the device's address and the two QP numbers.
static void connect_them(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7471)};
    struct rdma_conn_param active = {0}, passive = {0};
    char text[16];
    CHECK(scanf("%15s %u %u%*c", text, &active.qp_num, &passive.qp_num) == 3 && inet_aton(text, &address.sin_addr));
    struct rdma_event_channel *near = rdma_create_event_channel(), *far = rdma_create_event_channel();
    struct rdma_cm_id *listener, *caller;
    CHECK(near && far && !rdma_create_id(far, &listener, NULL, RDMA_PS_TCP) && !rdma_create_id(near, &caller, NULL, RDMA_PS_TCP));
    CHECK(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0 && rdma_listen(listener, 1) == 0);
    CHECK(rdma_resolve_addr(caller, NULL, (struct sockaddr *)&address, 30000) == 0);
    CHECK(rdma_resolve_route(await(near, RDMA_CM_EVENT_ADDR_RESOLVED), 30000) == 0);
    CHECK(rdma_connect(await(near, RDMA_CM_EVENT_ROUTE_RESOLVED), &active) == 0);
    CHECK(rdma_accept(await(far, RDMA_CM_EVENT_CONNECT_REQUEST), &passive) == 0);
    await(far, RDMA_CM_EVENT_ESTABLISHED);
    await(near, RDMA_CM_EVENT_ESTABLISHED);
    wait_for_test();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {{"endpoints", endpoints}, {"connect", connect_them}, {0}};
    return run_scenario(argc, argv, scenarios);
}
