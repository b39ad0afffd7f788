// A tenant that lies to its own node: it rewrites calls under way, and forges what it names.
// flags: -libverbs -pthread
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "guard.h"

// The preload's messages: offer a child as a delegate, and wrap a call that makes a descriptor.
#define ADOPT _IOWR(RDMA_IOCTL_MAGIC, 0xe1, uint64_t)
#define OPEN_MAILBOX _IOWR(RDMA_IOCTL_MAGIC, 0xe3, int)

static struct ibv_context *context;
static atomic_bool is_over;

static struct ib_uverbs_create_qp request, forbidden;
static atomic_bool rewrites_slot;

// Flips the request between an allowed type and a forbidden one. At times it also turns the frame's spare
// output slot, which follows the 12 open bytes of the straddling one, into a second request.
static void *rewrite(void *outputs)
{
    const struct ib_uverbs_attr slot = attribute(UVERBS_ATTR_CORE_IN, sizeof forbidden, (uintptr_t)&forbidden);
    for (unsigned turn = 0; !is_over; turn++) {
        *(volatile uint8_t *)&request.qp_type = turn % 2 ? IBV_QPT_RC : IBV_QPT_RAW_PACKET;
        if (rewrites_slot)
            memcpy((char *)outputs + 12, &slot, sizeof slot);
        // Wakes at any point of a call. Spinning would only take the CPU from the calls.
        usleep(2000);
    }
    return NULL;
}

// rxe turns down the short driver response, so a call that gets that far makes nothing.
static void race(void)
{
    context = open_and_use();
    struct endpoint endpoint = create_endpoint(context, NULL);
    request = (struct ib_uverbs_create_qp){
        .pd_handle = endpoint.pd->handle,
        .send_cq_handle = endpoint.cq->handle,
        .recv_cq_handle = endpoint.cq->handle,
        .qp_type = IBV_QPT_RAW_PACKET,
    };
    forbidden = request;
    static char no_proxy[64];
    pthread_t rewriter;
    CHECK(pthread_create(&rewriter, NULL, rewrite, find_mapping(OUTPUTS).start ?: no_proxy) == 0);
    wait_for_test();

    for (long round = 0, rounds = atol(getenv("ROUNDS")); round < rounds; round++) {
        struct ib_uverbs_create_qp_resp response;
        uint64_t driver_response;
        struct call call = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
        add(&call, UVERBS_ATTR_WRITE_CMD, 8, IB_USER_VERBS_CMD_CREATE_QP);
        add(&call, UVERBS_ATTR_CORE_IN, sizeof request, (uintptr_t)&request);
        add(&call, UVERBS_ATTR_CORE_OUT, sizeof response, (uintptr_t)&response);
        add(&call, UVERBS_ATTR_UHW_OUT, sizeof driver_response, (uintptr_t)&driver_response);
        // Both types are sent even if the rewriter never gets a CPU.
        request.qp_type = round % 2 ? IBV_QPT_RC : IBV_QPT_RAW_PACKET;
        rewrites_slot = round % 8 >= 6;
        CHECK(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &call) == -1);
        CHECK(errno == EINVAL || errno == EOPNOTSUPP || errno == EFAULT || errno == EPROTONOSUPPORT);
    }
    is_over = 1;
    CHECK(pthread_join(rewriter, NULL) == 0);
    check_traffic(context);
}

static void raw_packet(void)
{
    context = open_device();
    struct endpoint endpoint = create_endpoint(context, NULL);
    struct ibv_qp_init_attr attr = {.send_cq = endpoint.cq, .recv_cq = endpoint.cq, .qp_type = IBV_QPT_RAW_PACKET};
    report("raw packet QP", ibv_create_qp(endpoint.pd, &attr) != NULL);
}

static volatile uint32_t *returned_handle;
static uint32_t forged_handle;

static void *forge(void *unused)
{
    while (!is_over)
        *returned_handle = forged_handle;
    return unused;
}

// Under a limit of 2 MiB, passes a large region off as a small one, and gives the small one back.
static void handle(void)
{
    context = open_device();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    struct ibv_pd foreign = {.context = open_device(), .handle = pd->handle};
    struct call call = new_call(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
    add(&call, UVERBS_ATTR_DESTROY_PD_HANDLE, 0, foreign.handle);
    report("another context's handle", ioctl(foreign.context->cmd_fd, RDMA_VERBS_IOCTL, &call) == 0);

    char *memory = map_memory(3 * MIB / 2, 0);
    struct ibv_mr *small = register_memory(pd, memory, 4 * KIB);
    CHECK(small);
    struct mapping outputs = find_mapping(OUTPUTS);
    const uint32_t response[] = {small->handle, small->lkey, small->rkey};
    CHECK(returned_handle = memmem(outputs.start, outputs.size, response, sizeof response));
    forged_handle = small->handle;

    pthread_t forger;
    CHECK(pthread_create(&forger, NULL, forge, NULL) == 0);
    for (;;) {
        struct ibv_mr *large = register_memory(pd, memory, 3 * MIB / 2);
        CHECK(large);
        if (large->handle == forged_handle)
            break;
        CHECK(ibv_dereg_mr(large) == 0);
    }
    is_over = 1;
    CHECK(pthread_join(forger, NULL) == 0);
    CHECK(ibv_dereg_mr(small) == 0);
    report("1 MiB more", can_register(pd, MIB));
    report("the rest", can_register(pd, MIB / 2));
}

// The worker and the delegate have had the channel under numbers of their own. None of those may count.
static void descriptor(void)
{
    context = open_and_use();
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(channel && dup2(channel->fd, 500) == 500 && close(channel->fd) == 0);
    channel->fd = 500;
    check_traffic_on(context, channel);
    for (int fd = 0; fd < 64; fd++) {
        struct ibv_comp_channel forged = {.context = context, .fd = fd};
        CHECK(!ibv_create_cq(context, 4, NULL, &forged, 0) && errno == EBADF);
    }
    int fd_socket = STDOUT_FILENO;
    report("a descriptor socket that is no socket pair", ioctl(context->cmd_fd, OPEN_MAILBOX, &fd_socket) == 0);
    check_traffic_on(context, channel);
}

static void offer(const char *what, uint64_t pid)
{
    report(what, ioctl(context->cmd_fd, ADOPT, &pid) == 0);
}

static void delegate(void)
{
    context = open_and_use();
    pid_t child = fork();
    while (child == 0)
        pause();
    offer("a child with memory of its own", child);
    offer("itself", getpid());
    offer("its parent", getppid());
    offer("nobody", (uint64_t)1 << 40);
    offer("its delegate", first_child());
    CHECK(waitpid(child, NULL, WNOHANG | WUNTRACED) == 0);
    CHECK(kill(child, SIGKILL) == 0);
    check_traffic(context);
}

static int spin(void *has_started)
{
    *(atomic_bool *)has_started = 1;
    for (;;)
        ;
    return 0;
}

static void *offer_silent_task(void *unused)
{
    static atomic_bool has_started;
    pid_t task = clone(spin, (char *)map_memory(MIB, 0) + MIB, CLONE_VM, &has_started);
    CHECK(task > 0 && setpriority(PRIO_PROCESS, task, 19) == 0);
    while (!has_started)
        usleep(1000);
    offer("a task that makes no system call", task);
    int status;
    CHECK(waitpid(task, &status, __WALL) == task && WTERMSIG(status) == SIGKILL);
    is_over = 1;
    return unused;
}

static void silent(void)
{
    context = open_and_use();
    pthread_t offerer;
    CHECK(pthread_create(&offerer, NULL, offer_silent_task, NULL) == 0);
    int rounds = 0;
    for (; !is_over; rounds++, usleep(200000))
        check_traffic(context);
    // The first may have come before the offer, and the last may have waited for its end.
    CHECK(rounds > 2);
    CHECK(pthread_join(offerer, NULL) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"race", race},
        {"raw-packet", raw_packet},
        {"handle", handle},
        {"descriptor", descriptor},
        {"delegate", delegate},
        {"silent", silent},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
