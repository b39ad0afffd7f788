// Times single verbs. Prints the median of each in microseconds, as `name value` lines.
//
// flags: -libverbs -pthread
#include "verbs.h"

#include <pthread.h>
#include <sys/ioctl.h>

#define MOST_SAMPLES 4096

static struct ibv_context *context;
static struct ibv_pd *pd;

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

static double median(void (*work)(void *), void *argument, int count)
{
    double samples[MOST_SAMPLES];
    work(argument);
    for (int i = 0; i < count; i++) {
        double start = now();
        work(argument);
        samples[i] = now() - start;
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

static void calls(void)
{
    struct buffer page = touched(4 * KIB);
    printf("empty %.1f\n", median(unknown_ioctl, NULL, 2000));
    printf("query_port %.1f\n", median(query_port, NULL, 2000));
    printf("register_4k %.1f\n", median(register_once, &page, 500));
}

static void large(void)
{
    struct buffer buffer = touched(256 * MIB);
    printf("register_256m %.1f\n", median(register_once, &buffer, 31));
}

static void objects(void)
{
    struct buffer page = touched(4 * KIB);
    for (int live = 1; live <= 10000; live++) {
        CHECK(register_memory(pd, page.memory, page.size));
        if (live == 100 || live == 10000)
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

static void calls_and_posts(void)
{
    struct endpoint ends[] = {create_endpoint(context, NULL), create_endpoint(context, NULL)};
    connect_endpoints(ends[0], ends[1]);
    calls();
    printf("send %.1f\n", median(send_nothing, ends, 1000));
}

int main(int argc, char **argv)
{
    static const struct scenario parts[] = {
        {"calls", calls}, {"large", large}, {"objects", objects}, {"threads", threads}, {"doorbell", doorbell},
        {"calls-and-posts", calls_and_posts}, {0},
    };
    context = open_device();
    CHECK(pd = ibv_alloc_pd(context));
    return run_scenario(argc, argv, parts);
}
