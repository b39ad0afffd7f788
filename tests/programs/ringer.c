// Programs that send enough to be given a ringer, and a tenant that has one run code of its own.
// flags: -libverbs
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#include "guard.h"

#define RING _IOWR(0x1b, 0xe5, struct ring)
#define ENOUGH 100

struct link {
    struct ibv_context *context;
    struct endpoint from, to;
};

static void send_some(struct link link, int count)
{
    while (count--)
        transfer(link.from, link.to);
}

static struct link busy_link(void)
{
    struct link link = {.context = open_device()};
    link.from = create_endpoint(link.context, NULL);
    link.to = create_endpoint(link.context, NULL);
    connect_endpoints(link.from, link.to);
    send_some(link, ENOUGH);
    return link;
}

static int post_nothing(struct endpoint from)
{
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND}, *bad;
    return errno = ibv_post_send(from.qp, &send, &bad);
}

static void send_200_when_told(struct link link)
{
    wait_for_test();
    send_some(link, 200);
    puts("sent");
    wait_for_test();
}

static void steady(void)
{
    send_200_when_told(busy_link());
}

// The second ringer takes over the first one's window. Closing another file makes the worker check every ringer.
static void second_ringer(void)
{
    struct link link = busy_link();
    destroy_endpoint(link.from);
    destroy_endpoint(link.to);
    CHECK(ibv_close_device(link.context) == 0);
    link = busy_link();
    CHECK(ibv_close_device(open_device()) == 0);
    // The first doorbell after another call goes through the worker.
    send_some(link, 1);
    send_200_when_told(link);
}

static void after_the_worker(void)
{
    struct link link = busy_link();
    wait_for_test();
    report("a post", post_nothing(link.from) == 0);
}

static void reset(void)
{
    struct link link = busy_link();
    CHECK(ibv_modify_qp(link.from.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE) == 0);
    report("a post after a reset", post_nothing(link.from) == 0);
}

// The first context stays open under another number, and the second gets its number and its handles.
static void reused_number(void)
{
    int number = busy_link().context->cmd_fd;
    CHECK(dup2(number, 100) == 100 && close(number) == 0);
    CHECK(busy_link().context->cmd_fd == number);
}

static void forked(void)
{
    struct link link = busy_link();
    pid_t child = fork();
    if (child == 0) {
        CHECK(close(link.context->cmd_fd) == 0);
        CHECK(busy_link().context->cmd_fd == link.context->cmd_fd);
        _exit(0);
    }
    expect_success_of(child);
    send_some(link, ENOUGH);
}

static void signal_children(int number)
{
    FILE *children = fopen("/proc/thread-self/children", "r");
    for (pid_t child; fscanf(children, "%d", &child) == 1;)
        CHECK(kill(child, number) == 0);
    fclose(children);
}

static void signalled(void)
{
    struct link link = busy_link();
    signal_children(SIGSTOP);
    send_some(link, 2);
    for (int round = 0; round < 3; round++) {
        signal_children(SIGKILL);
        send_some(link, ENOUGH);
    }
}

// The test freezes the ringer.
static void in_order(void)
{
    struct link link = busy_link();
    struct ibv_port_attr port;
    wait_for_test();
    puts("posting");
    CHECK(post_nothing(link.from) == 0 && ibv_query_port(link.context, PORT, &port) == 0);
}

// The test freezes the ringer, and kills it while this polls.
static void killed(void)
{
    ack_timeout = 0;
    struct link link = busy_link();
    wait_for_test();
    puts("posting");
    send_some(link, 1);
}

static void closed(void)
{
    CHECK(ibv_close_device(busy_link().context) == 0);
    wait_for_test();
}

struct ring {
    uint64_t pid, entry, stack, state, descriptor, requests, stride, count;
};

static struct ring ring;
static atomic_int order;
static long wish[7], outcome;

// It has our TLS, so its errno is ours. We wait meanwhile.
static void obey(void)
{
    for (;;) {
        while (!order)
            ;
        outcome = syscall(wish[0], wish[1], wish[2], wish[3], wish[4], wish[5], wish[6]);
        order = 0;
    }
}

static void try_call(const char *what, long number, long a, long b, long c)
{
    memcpy(wish, (long[]){number, a, b, c, MAP_SHARED, ring.descriptor, 0}, sizeof wish);
    for (order = 1; order;)
        sched_yield();
    report(what, outcome != -1);
}

static int doze(void *unused)
{
    for (;;)
        syscall(SYS_nanosleep, &(struct timespec){60, 0}, unused);
    return 0;
}

static void hostile(void)
{
    static int is_alive;
    struct ibv_context *context = open_and_use();
    pid_t seed = clone(doze, (char *)map_memory(MIB, 0) + MIB, CLONE_VM, NULL);
    ring = (struct ring){seed, (uintptr_t)obey, (uintptr_t)map_memory(MIB, 0) + MIB - 8, .state = (uintptr_t)&is_alive};
    CHECK(ioctl(context->cmd_fd, RING, &ring) == 0);

    long node = ring.descriptor, first = ring.requests, end = first + ring.count * ring.stride;
    void *copy = memcpy(map_memory(MIB, 0), (void *)first, ring.stride);
    // No QP has these handles, which is for the kernel to say.
    try_call("the first request", SYS_ioctl, node, RDMA_VERBS_IOCTL, first);
    try_call("the last request", SYS_ioctl, node, RDMA_VERBS_IOCTL, end - ring.stride);
    try_call("before the first", SYS_ioctl, node, RDMA_VERBS_IOCTL, first - ring.stride);
    try_call("after the last", SYS_ioctl, node, RDMA_VERBS_IOCTL, end);
    try_call("inside one", SYS_ioctl, node, RDMA_VERBS_IOCTL, first + 24);
    try_call("4 GiB on", SYS_ioctl, node, RDMA_VERBS_IOCTL, first + (1L << 32));
    try_call("a copy", SYS_ioctl, node, RDMA_VERBS_IOCTL, (long)copy);
    try_call("another ioctl", SYS_ioctl, node, FIONBIO, first);
    try_call("another descriptor", SYS_ioctl, node + 1, RDMA_VERBS_IOCTL, first);
    try_call("write", SYS_write, node, first, 32);
    try_call("mmap", SYS_mmap, 0, 4096, PROT_READ);
    try_call("dup", SYS_dup, node, 0, 0);
    try_call("sendmsg", SYS_sendmsg, 0, (long)copy, 0);
    try_call("another futex call", SYS_futex, (long)&is_alive, 1, 1);
    report("writing a request", read(open("/dev/zero", O_RDONLY), (void *)first, 1) == 1);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"steady", steady},
        {"second-ringer", second_ringer},
        {"after-the-worker", after_the_worker},
        {"reset", reset},
        {"reused-number", reused_number},
        {"forked", forked},
        {"signalled", signalled},
        {"in-order", in_order},
        {"killed", killed},
        {"closed", closed},
        {"hostile", hostile},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
