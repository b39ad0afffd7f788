// Walks the GID table as UCX and perftest do, while it changes.
//
// flags: -libverbs -pthread
#include "verbs.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>

static int is_filled(struct ibv_context *context, int index)
{
    struct ibv_gid_entry entry;
    int error = ibv_query_gid_ex(context, PORT, index, &entry, 0);
    CHECK(error == 0 || error == ENODATA);
    return error == 0;
}

static void walk(void)
{
    struct ibv_context *context = open_device();
    struct ibv_port_attr port;
    struct ibv_gid_entry entry;
    CHECK(ibv_query_port(context, PORT, &port) == 0);
    for (int index = 0; index < port.gid_tbl_len; index++)
        if (is_filled(context, index))
            printf("%d is filled\n", index);
    errno = ibv_query_gid_ex(context, PORT, port.gid_tbl_len, &entry, 0);
    report("past the end", errno == 0);
    errno = ibv_query_gid_ex(context, PORT + 1, 9, &entry, 0);
    report("on no port", errno == 0);
}

// How often the walk of a whole table sleeps, which a call to the worker does.
static void sleeps(void)
{
    struct ibv_context *context = open_device();
    struct rusage before, after;
    CHECK(getrusage(RUSAGE_THREAD, &before) == 0);
    for (int index = 0; index < 1024; index++) {
        CHECK(is_filled(context, GID_INDEX));
        is_filled(context, index);
    }
    CHECK(getrusage(RUSAGE_THREAD, &after) == 0);
    printf("%ld\n", after.ru_nvcsw - before.ru_nvcsw);
}

// Walks as NCCL does when it finds no GID: it compares each slot with the first, which is another namespace's.
static void none_of_its_own(void)
{
    struct ibv_context *context = open_device();
    for (int index = 1; index < 1024; index++)
        CHECK(!is_filled(context, 0) && !is_filled(context, index));
}

// Asks for one filled slot and no other, as mlx5 does when it makes address handles.
static void one_slot(void)
{
    struct ibv_context *context = open_device();
    for (int round = 0; round < 1024; round++)
        CHECK(is_filled(context, GID_INDEX));
}

// Keeps asking for the first empty slot. As soon as an event says that it has been filled, it must be.
static void follow(int reads_the_event)
{
    struct ibv_context *context = open_device();
    struct pollfd events = {context->async_fd, POLLIN, 0};
    int index = 0;
    while (is_filled(context, index))
        index++;
    puts("waiting");
    while (poll(&events, 1, 0) == 0)
        is_filled(context, index);
    if (reads_the_event) {
        struct ibv_async_event event;
        CHECK(ibv_get_async_event(context, &event) == 0 && event.event_type == IBV_EVENT_GID_CHANGE);
        ibv_ack_async_event(&event);
    }
    CHECK(is_filled(context, index));
}

// Asks as perftest does for one filled slot between the empty ones, until an event says that it is gone.
static void emptied(void)
{
    struct ibv_context *context = open_device();
    struct pollfd events = {context->async_fd, POLLIN, 0};
    union ibv_gid first, gid;
    CHECK(ibv_query_gid(context, PORT, 2, &first) == 0 && is_filled(context, 2));
    puts("waiting");
    while (poll(&events, 1, 0) == 0) {
        CHECK(!is_filled(context, 100) && ibv_query_gid(context, PORT, 2, &gid) == 0);
        CHECK(memcmp(&gid, &first, sizeof gid) == 0 || gid.global.interface_id == 0);
    }
    CHECK(!is_filled(context, 2));
}

// The host's GIDs are not those of a thread that has just left its network namespace.
static void elsewhere(void)
{
    struct ibv_context *context = open_device();
    int host = open("/proc/thread-self/ns/net", O_RDONLY);
    CHECK(unshare(CLONE_NEWNET) == 0);
    int other = open("/proc/thread-self/ns/net", O_RDONLY);
    for (int round = 0; round < 20; round++) {
        CHECK(setns(host, CLONE_NEWNET) == 0 && !is_filled(context, 100) && is_filled(context, GID_INDEX));
        CHECK(setns(other, CLONE_NEWNET) == 0 && !is_filled(context, GID_INDEX));
    }
}

static void event_pending(void)
{
    follow(0);
}

static void event_read(void)
{
    follow(1);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"walk", walk},
        {"sleeps", sleeps},
        {"none-of-its-own", none_of_its_own},
        {"one-slot", one_slot},
        {"event-pending", event_pending},
        {"event-read", event_read},
        {"emptied", emptied},
        {"elsewhere", elsewhere},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
