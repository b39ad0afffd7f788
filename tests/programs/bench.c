// Times single verbs on the first device. Prints the median of each in microseconds, as `name value` lines.
//
// flags: -libverbs -lrdmacm -pthread
#include "verbs.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <sys/ioctl.h>

#define MOST_SAMPLES 4096
#define FEWEST_SAMPLES 5
// The microseconds after which a figure takes no more samples. Short runs keep the sides of a turn close in time.
#define TIME_FOR_SAMPLES 150e3
// How often a figure is taken among live objects, which are too slow to make again for each round.
#define REPEATS 5
// The IPv4 address of an emulated card with an Ethernet port.
#define CARD_GID_INDEX 3

static struct ibv_context *context;
static struct ibv_pd *pd;

static void open_first_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    CHECK(context = ibv_open_device(devices[0]));
    CHECK(pd = ibv_alloc_pd(context));
}

static int is_rxe(void)
{
    return strcmp(ibv_get_device_name(context->device), "rxe0") == 0;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *one, const void *other)
{
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static double median(void (*work)(void *), void *argument, int most)
{
    double samples[MOST_SAMPLES];
    int count = 0;
    work(argument);
    for (double first = now(), end = first; count < most; count++) {
        if (count >= FEWEST_SAMPLES && end - first > TIME_FOR_SAMPLES)
            break;
        double start = now();
        work(argument);
        end = now();
        samples[count] = end - start;
    }
    qsort(samples, count, sizeof *samples, ascending);
    return samples[count / 2];
}

struct buffer {
    void *memory;
    size_t size;
};

static struct buffer touched(size_t size)
{
    return (struct buffer){map_memory(size, MAP_POPULATE), size};
}

static void register_once(void *argument)
{
    struct buffer *buffer = argument;
    struct ibv_mr *mr = register_memory(pd, buffer->memory, buffer->size);
    CHECK(mr && ibv_dereg_mr(mr) == 0);
}

static void query_port(void *unused)
{
    struct ibv_port_attr attr;
    (void)unused;
    CHECK(ibv_query_port(context, PORT, &attr) == 0);
}

// Behind the proxy this goes to the worker and back, and does nothing there.
static void unknown_ioctl(void *unused)
{
    (void)unused;
    CHECK(ioctl(context->cmd_fd, _IO(0x1b, 0xff)) == -1 && errno == ENOTTY);
}

// Under gVisor the sentry answers this, with no call to the host.
static void system_call(void *unused)
{
    (void)unused;
    getppid();
}

static void calls(void)
{
    struct buffer page = touched(4 * KIB);
    printf("system_call %.2f\n", median(system_call, NULL, 2000));
    printf("empty %.1f\n", median(unknown_ioctl, NULL, 2000));
    printf("query_port %.1f\n", median(query_port, NULL, 2000));
    printf("register_4k %.1f\n", median(register_once, &page, 500));
}

static void large(void)
{
    struct buffer buffer = touched(256 * MIB);
    printf("register_256m %.1f\n", median(register_once, &buffer, 31));
}

static void sizes(void)
{
    struct buffer buffer = touched(1024 * MIB);
    for (size_t size = MIB; size <= buffer.size; size *= 32)
        printf("register_%zum %.1f\n", size / MIB, median(register_once, &(struct buffer){buffer.memory, size}, 200));
}

static void objects(void)
{
    struct buffer page = touched(4 * KIB);
    for (int live = 1; live <= 10000; live++) {
        CHECK(register_memory(pd, page.memory, page.size));
        for (int i = 0; i < REPEATS && (live == 100 || live == 10000); i++)
            printf("among_%d %.1f\n", live, median(register_once, &page, 500));
    }
}

static void *register_some(void *buffer)
{
    for (int i = 0; i < 4; i++)
        register_once(buffer);
    return NULL;
}

static void in_eight_threads(void *buffers)
{
    pthread_t threads[8];
    for (int i = 0; i < 8; i++)
        CHECK(pthread_create(&threads[i], NULL, register_some, (struct buffer *)buffers + i) == 0);
    for (int i = 0; i < 8; i++)
        pthread_join(threads[i], NULL);
}

static void in_one_thread(void *buffers)
{
    for (int i = 0; i < 8; i++)
        register_some((struct buffer *)buffers + i);
}

static void threads(void)
{
    struct buffer buffers[8];
    for (int i = 0; i < 8; i++)
        buffers[i] = touched(32 * MIB);
    printf("one_thread %.1f\n", median(in_one_thread, buffers, 3));
    printf("eight_threads %.1f\n", median(in_eight_threads, buffers, 3));
}

// The time for each registration while `count` processes make them at once.
static double in_processes(int count)
{
    const int each = 384 / count;
    pid_t children[count];
    pthread_barrierattr_t shared;
    pthread_barrier_t *barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(barrier != MAP_FAILED && pthread_barrierattr_init(&shared) == 0);
    CHECK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) == 0);
    CHECK(pthread_barrier_init(barrier, &shared, count) == 0);
    double *times = (double *)(barrier + 1);

    for (int child = 0; child < count; child++) {
        CHECK((children[child] = fork()) >= 0);
        if (children[child] == 0) {
            struct buffer page = touched(4 * KIB);
            open_first_device();
            register_once(&page);
            pthread_barrier_wait(barrier);
            times[2 * child] = now();
            for (int i = 0; i < each; i++)
                register_once(&page);
            times[2 * child + 1] = now();
            // No exit may slow the others down.
            pthread_barrier_wait(barrier);
            _exit(0);
        }
    }
    // The children are awaited in any order, since one that fails leaves the others at the barrier.
    for (int child = 0, status; child < count; child++)
        CHECK(wait(&status) > 0 && status == 0);
    qsort(times, 2 * count, sizeof *times, ascending);
    return (times[2 * count - 1] - times[0]) / (each * count);
}

static void processes(void)
{
    for (int count = 1; count <= 64; count *= 8)
        printf("processes_%d %.1f\n", count, in_processes(count));
}

static atomic_int finished;

static void *register_until_finished(void *buffer)
{
    while (!finished)
        register_once(buffer);
    return NULL;
}

// From the doorbell of an empty message to its completion.
static void send_nothing(void *argument)
{
    struct endpoint *ends = argument;
    struct ibv_recv_wr receive = {0}, *bad_receive;
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND}, *bad_send;
    CHECK(ibv_post_recv(ends[1].qp, &receive, &bad_receive) == 0);
    CHECK(ibv_post_send(ends[0].qp, &send, &bad_send) == 0);
    for (int i = 0; i < 2; i++) {
        struct ibv_wc completion;
        while (ibv_poll_cq(ends[i].cq, 1, &completion) == 0)
            sched_yield();
        CHECK(completion.status == IBV_WC_SUCCESS);
    }
}

static void doorbell(void)
{
    struct buffer buffer = touched(400 * MIB);
    struct endpoint ends[] = {create_endpoint(context, NULL), create_endpoint(context, NULL)};
    pthread_t thread;
    connect_endpoints(ends[0], ends[1]);
    printf("send %.1f\n", median(send_nothing, ends, 1000));
    CHECK(pthread_create(&thread, NULL, register_until_finished, &buffer) == 0);
    printf("send_while_registering %.1f\n", median(send_nothing, ends, 1000));
    finished = 1;
    pthread_join(thread, NULL);
}

static void make_cq(void *unused)
{
    struct ibv_cq *cq = ibv_create_cq(context, 16, unused, NULL, 0);
    CHECK(cq && ibv_destroy_cq(cq) == 0);
}

static struct ibv_qp *new_qp(struct ibv_cq *cq)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 16, .max_recv_wr = 16, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);
    CHECK(qp);
    return qp;
}

static void make_qp(void *cq)
{
    CHECK(ibv_destroy_qp(new_qp(cq)) == 0);
}

static void queues(void)
{
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    CHECK(cq);
    for (int live = 1; live <= 10000; live++) {
        new_qp(cq);
        for (int i = 0; i < REPEATS && (live == 10 || live == 100 || live == 10000); i++)
            printf("qp_among_%d %.1f\n", live, median(make_qp, cq, 100));
    }
}

static void make_address_handle(void *attr)
{
    struct ibv_ah *handle = ibv_create_ah(pd, attr);
    CHECK(handle && ibv_destroy_ah(handle) == 0);
}

static void open_and_close(void *device)
{
    struct ibv_context *other = ibv_open_device(device);
    CHECK(other && ibv_close_device(other) == 0);
}

// A call between two sends keeps their doorbells from a ringer.
static void send_and_query(void *ends)
{
    send_nothing(ends);
    query_port(NULL);
}

static void make_cm_id(void *channel)
{
    struct rdma_cm_id *id;
    CHECK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0 && rdma_destroy_id(id) == 0);
}

static void resolve_address(void *channel)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr("192.0.2.1")};
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    CHECK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000) == 0);
    CHECK(rdma_get_cm_event(channel, &event) == 0 && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(rdma_ack_cm_event(event) == 0 && rdma_destroy_id(id) == 0);
}

static void read_attribute(void *path)
{
    char text[64];
    int file = open(path, O_RDONLY);
    CHECK(read(file, text, sizeof text) > 0 && close(file) == 0);
}

// The figures that take rxe's doorbell, or its IP address.
static void control_on_rxe(void)
{
    struct endpoint ends[] = {create_endpoint(context, NULL), create_endpoint(context, NULL)};
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    connect_endpoints(ends[0], ends[1]);
    printf("send_and_query %.1f\n", median(send_and_query, ends, 200));
    printf("resolve %.1f\n", median(resolve_address, channel, 100));
    // A container's user may not make a namespace.
    if (geteuid() == 0) {
        CHECK(unshare(CLONE_NEWNET) == 0);
        printf("cm_id %.1f\n", median(make_cm_id, channel, 200));
    }
}

static void control(void)
{
    struct ibv_port_attr port;
    CHECK(ibv_query_port(context, PORT, &port) == 0);
    // These stay alive, so that no figure is that of a context's first queue.
    struct endpoint standing = create_endpoint(context, NULL);
    char *state;
    CHECK(asprintf(&state, "%s/ports/1/state", context->device->ibdev_path) > 0);
    printf("cq %.1f\n", median(make_cq, NULL, 150));
    printf("qp %.1f\n", median(make_qp, standing.cq, 100));
    // On InfiniBand, mlx5 makes an address handle with no system call.
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        int index = is_rxe() ? GID_INDEX : CARD_GID_INDEX;
        struct ibv_ah_attr address = {.is_global = 1, .port_num = PORT, .grh = {.sgid_index = index, .hop_limit = 1}};
        CHECK(ibv_query_gid(context, PORT, index, &address.grh.dgid) == 0);
        printf("address_handle %.1f\n", median(make_address_handle, &address, 200));
    }
    printf("open %.1f\n", median(open_and_close, context->device, 30));
    printf("sysfs %.1f\n", median(read_attribute, state, 200));
    if (is_rxe())
        control_on_rxe();
}

// Holds all that a busy program has had the proxy make, and does nothing.
static void idle(void)
{
    struct endpoint ends[] = {create_endpoint(context, NULL), create_endpoint(context, NULL)};
    if (is_rxe()) {
        connect_endpoints(ends[0], ends[1]);
        median(send_nothing, ends, 200);
    }
    wait_for_test();
}

int main(int argc, char **argv)
{
    static const struct scenario parts[] = {
        {"calls", calls}, {"control", control}, {"large", large}, {"sizes", sizes}, {"objects", objects},
        {"queues", queues}, {"threads", threads}, {"processes", processes}, {"doorbell", doorbell}, {"idle", idle}, {0},
    };
    open_first_device();
    return run_scenario(argc, argv, parts);
}
