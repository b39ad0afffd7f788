// Processes that close, exhaust or race on their descriptors.
// flags: -libverbs -pthread
#include <fcntl.h>
#include <pthread.h>

#include "verbs.h"

#define HIGH 5000
#define THREADS 4
#define CHANNELS_EACH 6

static struct ibv_context *context;

static void print_open_descriptors(const char *when)
{
    printf("%s:", when);
    for (int fd = 3; fd < 2 * HIGH; fd++) {
        int flags = fcntl(fd, F_GETFD);
        if (flags != -1)
            printf(" %d%s", fd, flags & FD_CLOEXEC ? "" : "(kept on exec)");
    }
    puts("");
}

static struct ibv_comp_channel *create_channel(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(channel);
    return channel;
}

static void check_events(void)
{
    struct ibv_comp_channel *channel = create_channel();
    check_traffic_on(context, channel);
    CHECK(ibv_destroy_comp_channel(channel) == 0);
}

static void nothing_hidden(void)
{
    print_open_descriptors("at the start");
    context = open_and_use();
    print_open_descriptors("with a context");
    struct ibv_comp_channel *channel = create_channel();
    check_traffic_on(context, channel);
    print_open_descriptors("with a channel");
    wait_for_test();
    CHECK(ibv_destroy_comp_channel(channel) == 0);
    CHECK(ibv_close_device(context) == 0);
    print_open_descriptors("at the end");
}

static void close_all(void)
{
    context = open_and_use();
    for (int fd = 3; fd < 1024; fd++)
        if (fd != context->cmd_fd && fd != context->async_fd)
            close(fd);
    check_events();

    // The device's old number now names another file.
    CHECK(close_range(3, ~0U, 0) == 0);
    CHECK(dup2(open("/dev/null", O_RDWR), context->cmd_fd) == context->cmd_fd);
    report("a call on the old context", ibv_alloc_pd(context) != NULL);
    context = open_and_use();
    check_events();
}

static void leave_spare(int spare)
{
    int limit = 32;
    set_soft_limit(RLIMIT_NOFILE, limit);
    while (dup(STDIN_FILENO) != -1) {
    }
    while (spare--)
        close(--limit);
}

static void few(void)
{
    leave_spare(6);
    context = open_and_use();
    check_events();
}

static void one_spare(void)
{
    context = open_and_use();
    leave_spare(1);
    check_events();
}

static void none_spare(void)
{
    context = open_and_use();
    leave_spare(0);
    check_traffic(context);
    report("a channel", ibv_create_comp_channel(context) != NULL);
    CHECK(close_range(20, HIGH, 0) == 0);
    check_events();
}

static void high(void)
{
    set_soft_limit(RLIMIT_NOFILE, 2 * HIGH);
    for (int fd = 3; fd < HIGH; fd++)
        CHECK(dup2(STDIN_FILENO, fd) == fd);
    context = open_and_use();
    CHECK(context->cmd_fd >= HIGH && context->async_fd >= HIGH);
    check_events();
}

static pthread_barrier_t together;

// A channel that got another's descriptor would get another's event.
static void *use_own_channels(void *unused)
{
    struct ibv_comp_channel *channels[CHANNELS_EACH];
    for (int i = 0; i < CHANNELS_EACH; i++) {
        pthread_barrier_wait(&together);
        channels[i] = create_channel();
    }
    for (int i = 0; i < CHANNELS_EACH; i++) {
        check_traffic_on(context, channels[i]);
        CHECK(ibv_destroy_comp_channel(channels[i]) == 0);
    }
    return unused;
}

static void channels_from_threads(void)
{
    pthread_t threads[THREADS];
    context = open_device();
    pthread_barrier_init(&together, NULL, THREADS);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, use_own_channels, NULL) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    print_open_descriptors("at the end");
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"nothing-hidden", nothing_hidden},
        {"close-all", close_all},
        {"few", few},
        {"one-spare", one_spare},
        {"none-spare", none_spare},
        {"high", high},
        {"channels-from-threads", channels_from_threads},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
