// Tenants that keep going: steady traffic, rounds of opening and closing, and a flood of calls.
// flags: -libverbs -pthread
#include <poll.h>
#include <pthread.h>

#include "guard.h"

#define FLOODERS 24

static struct ibv_context *context;

static int stdin_is_open_after(int milliseconds)
{
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, milliseconds) == 0;
}

static struct ibv_context *open_only_device(void)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && count == 1);
    return ibv_open_device(devices[0]);
}

// Tries twice: a registration that is under way when its delegate is killed fails.
static int registers(struct ibv_pd *pd)
{
    return can_register(pd, 64 * KIB) || can_register(pd, 64 * KIB);
}

// Gives up once the device is out of reach, since the completion may then never come.
static int completes(struct endpoint endpoint)
{
    struct ibv_wc completion;
    for (int polls = 1; ibv_poll_cq(endpoint.cq, 1, &completion) == 0; polls++) {
        usleep(10000);
        if (polls % 50 == 0 && !registers(endpoint.pd))
            return 0;
    }
    return completion.status == IBV_WC_SUCCESS;
}

static int sends(struct endpoint from, struct endpoint to, unsigned char byte)
{
    struct ibv_sge source = {(uintptr_t)message_of(from), MESSAGE_SIZE, from.mr->lkey};
    struct ibv_sge target = {(uintptr_t)message_of(to), MESSAGE_SIZE, to.mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    memset(message_of(from), byte, MESSAGE_SIZE);
    return ibv_post_recv(to.qp, &receive, &bad_receive) == 0 && ibv_post_send(from.qp, &send, &bad_send) == 0 &&
           completes(from) && completes(to) && message_of(to)[MESSAGE_SIZE - 1] == byte;
}

// Prints a dot for each message and registration until stdin closes. Exits with 1 after an error.
static void stream(void)
{
    CHECK(context = open_only_device());
    struct endpoint one = create_endpoint(context, NULL), other = create_endpoint(context, NULL);
    connect_endpoints(one, other);
    unsigned char byte = 0;
    do {
        CHECK(sends(one, other, ++byte));
        CHECK(registers(one.pd));
        CHECK(write(STDOUT_FILENO, ".", 1) == 1);
    } while (stdin_is_open_after(atoi(getenv("PAUSE_MS") ?: "200")));
}

// The device repeats a send until a receive is posted. That, the data and the completions need no call.
static void unattended(void)
{
    context = open_device();
    struct endpoint from = create_endpoint(context, NULL), to = create_endpoint(context, NULL);
    connect_endpoints(from, to);
    struct ibv_sge source = {(uintptr_t)message_of(from), MESSAGE_SIZE, from.mr->lkey};
    struct ibv_sge target = {(uintptr_t)message_of(to), MESSAGE_SIZE, to.mr->lkey};
    struct ibv_send_wr send = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    struct ibv_recv_wr receive = {.sg_list = &target, .num_sge = 1}, *bad_receive;
    CHECK(ibv_post_send(from.qp, &send, &bad_send) == 0);
    wait_for_test();

    CHECK(!ibv_alloc_pd(context));
    memset(message_of(from), 'x', MESSAGE_SIZE);
    CHECK(ibv_post_recv(to.qp, &receive, &bad_receive) == 0);
    await_completion(from.cq);
    await_completion(to.cq);
    CHECK(message_of(to)[MESSAGE_SIZE - 1] == 'x');
}

// Every other round is a new process, which exits without closing anything.
static void run_rounds(long count)
{
    for (long round = 0; round < count; round += 2) {
        CHECK(ibv_close_device(open_and_use()) == 0);
        pid_t child = fork();
        if (child == 0) {
            create_endpoint(open_and_use(), NULL);
            _exit(0);
        }
        expect_success_of(child);
    }
}

static void rounds(void)
{
    run_rounds(10);
    wait_for_test();
    run_rounds(atol(getenv("ROUNDS")));
    wait_for_test();
}

static void refused_call(void)
{
    struct call call = new_call(UVERBS_OBJECT_DEVICE, 0x0ff0);
    CHECK(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &call) == -1 && errno == EPROTONOSUPPORT);
}

static void *call_for_ever(void *pd)
{
    for (;;) {
        for (int count = 0; count < 8; count++)
            refused_call();
        CHECK(can_register(pd, 4 * KIB));
    }
}

static void flood(void)
{
    context = open_and_use();
    pthread_t thread;
    for (int count = 0; count < FLOODERS; count++)
        CHECK(pthread_create(&thread, NULL, call_for_ever, ibv_alloc_pd(context)) == 0);
    wait_for_test();
    _exit(0);
}

static void refusals(void)
{
    context = open_and_use();
    for (int count = 0; count < 2000; count++)
        refused_call();
    check_traffic(context);
    wait_for_test();
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"stream", stream},
        {"unattended", unattended},
        {"rounds", rounds},
        {"flood", flood},
        {"refusals", refusals},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
