// Programs that use a node's mailbox, or misuse it. The worker listens there only from another CPU.
// flags: -libverbs -pthread
#include <pthread.h>
#include <sched.h>

#include "guard.h"

// The mailbox's states, and where its page and a message have their fields, in bytes.
enum { LISTENING = 1, POSTED = 2 };
enum { LENGTH = 4, MESSAGE = 8, ERRNO = 52, COPY = 120 };

static struct ibv_context *context;
static atomic_uint *state;
static atomic_int is_over;

static int query_port(void)
{
    struct ibv_port_attr attr;
    return (errno = ibv_query_port(context, PORT, &attr)) == 0 && attr.state == IBV_PORT_ACTIVE;
}

static void open_mailbox(void)
{
    context = open_and_use();
    for (int i = 0; i < 100; i++)
        CHECK(query_port());
    CHECK(state = (atomic_uint *)find_mapping(MAILBOX).start);
}

// Posts a call that has no pointer, and returns its error. Until the worker listens, it is kept busy.
static int post(struct call *call)
{
    char *message = (char *)state + MESSAGE;
    for (;;) {
        ioctl(context->cmd_fd, _IO(RDMA_IOCTL_MAGIC, 0xff));
        memset(message, 0, COPY);
        memcpy(message + COPY, call, call->length);
        state[LENGTH / 4] = COPY + call->length;
        if (!atomic_compare_exchange_strong(state, &(unsigned){LISTENING}, POSTED))
            continue;
        while (*state == POSTED)
            sched_yield();
        if ((errno = *(int *)(message + ERRNO)) != EBADR)
            return errno;
    }
}

static void post_by_hand(void)
{
    open_mailbox();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    struct call destroy = new_call(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
    add(&destroy, UVERBS_ATTR_DESTROY_PD_HANDLE, 0, pd->handle);
    report("a call that needs no caller", !post(&destroy));
    report("the same again", !post(&destroy));

    // This one would be charged to its caller's cgroup.
    struct call open = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
    report("a call that needs its caller", !post(&open));

    char secret[64];
    struct call query = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT);
    add(&query, UVERBS_ATTR_QUERY_PORT_PORT_NUM, 8, PORT);
    add(&query, UVERBS_ATTR_QUERY_PORT_RESP, sizeof(struct ib_uverbs_query_port_resp_ex), (uintptr_t)secret);
    report("a pointer out of the message", !post(&query));

    // Its output lies in the message itself, since the copy starts at the address 0.
    struct call gid = new_call(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY);
    add(&gid, UVERBS_ATTR_QUERY_GID_ENTRY_PORT, 8, PORT);
    add(&gid, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, 8, GID_INDEX);
    add(&gid, UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 4, 0);
    add(&gid, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, sizeof(struct ib_uverbs_gid_entry), 0);
    report("a call that depends on a namespace", !post(&gid));
}

static void *scribble(void *unused)
{
    for (unsigned seed = 1; !is_over; sched_yield())
        for (int i = 0; i < 8; i++)
            state[rand_r(&seed) % (i < 2 ? 2 : 64)] = rand_r(&seed) % (i % 2 ? 4 : 5000);
    return unused;
}

// Another context goes on working while a thread writes anything to this one's mailbox.
static void scribbled(void)
{
    pthread_t thread;
    open_mailbox();
    CHECK(pthread_create(&thread, NULL, scribble, NULL) == 0);
    for (int i = 0; i < 2000; i++)
        ioctl(context->cmd_fd, _IO(RDMA_IOCTL_MAGIC, 0xff));
    check_traffic(open_device());
    is_over = 1;
    CHECK(pthread_join(thread, NULL) == 0);
}

static void *query_often(void *unused)
{
    for (int i = 0; i < 500; i++) {
        struct ibv_port_attr attr;
        CHECK(query_port() && ibv_query_port(context, 9, &attr) == EINVAL);
    }
    return unused;
}

// Threads, and a fork, share one context and each get their own answers.
static void shared(void)
{
    pthread_t thread;
    open_mailbox();
    pid_t child = fork();
    CHECK(pthread_create(&thread, NULL, query_often, NULL) == 0);
    query_often(NULL);
    CHECK(pthread_join(thread, NULL) == 0);
    if (child == 0)
        _exit(0);
    expect_success_of(child);
}

static void *make_queues(void *size)
{
    for (int i = 0; i < 10; i++) {
        struct ibv_cq *cq = ibv_create_cq(context, (intptr_t)size, NULL, NULL, 0);
        CHECK(cq && cq->cqe == (intptr_t)size && query_port() && ibv_destroy_cq(cq) == 0);
    }
    return NULL;
}

// Under gVisor answers come in slots, of which there are fewer than these threads. A fork has slots of its own.
static void crowd(void)
{
    pthread_t threads[12];
    context = open_and_use();
    pid_t child = fork();
    if (child == 0)
        context = open_device();
    for (intptr_t i = 0; i < 12; i++)
        CHECK(pthread_create(&threads[i], NULL, make_queues, (void *)(((intptr_t)2 << i) - 1)) == 0);
    for (int i = 0; i < 12; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    if (child == 0)
        _exit(0);
    expect_success_of(child);
}

// The test kills the worker, which leaves the mailbox as it was while it listened.
static void abandoned(void)
{
    open_mailbox();
    wait_for_test();
    *state = LISTENING;
    report("a call", query_port());
    CHECK(*state != LISTENING);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"by-hand", post_by_hand}, {"scribbled", scribbled}, {"shared", shared}, {"crowd", crowd},
        {"abandoned", abandoned},  {0},
    };
    return run_scenario(argc, argv, scenarios);
}
