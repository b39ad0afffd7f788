// What a program meets when the proxy's parser crashes under it.
// flags: -libverbs -lpthread
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>

#include "verbs.h"

#define DEVICE "/sys/class/infiniband/rxe0"

struct connection {
    struct ibv_context *context;
    struct endpoint one, other;
};

// Opens the device, and carries one checked message on a new connection.
static struct connection connect_anew(void)
{
    struct connection made = {.context = open_device()};
    made.one = create_endpoint(made.context, NULL);
    made.other = create_endpoint(made.context, NULL);
    connect_endpoints(made.one, made.other);
    transfer(made.one, made.other);
    return made;
}

static void check_port_state(int descriptor)
{
    char state[32] = "";
    CHECK(pread(descriptor, state, sizeof state - 1, 0) > 0 && strstr(state, "ACTIVE"));
}

// Holds a context, files of /sys and a working directory while the test kills the parser.
static void survivor(void)
{
    struct connection old = connect_anew();
    int state = open(DEVICE "/ports/1/state", O_RDONLY);
    DIR *ports = opendir(DEVICE "/ports");
    CHECK(ports && chdir(DEVICE) == 0);
    wait_for_test();

    check_port_state(state);
    check_port_state(open("ports/1/state", O_RDONLY));
    check_port_state(openat(dirfd(ports), "1/state", O_RDONLY));
    report("the old context", can_register(old.one.pd, MESSAGE_SIZE));
    connect_anew();
    wait_for_test();
}

static void *send_for_ever(void *connection)
{
    for (struct connection *own = connection;;)
        transfer(own->one, own->other);
    return NULL;
}

// Sends, and registers memory meanwhile, until either fails.
static void stream(void)
{
    static struct connection connection;
    pthread_t sender;
    connection = connect_anew();
    CHECK(pthread_create(&sender, NULL, send_for_ever, &connection) == 0);
    puts("streaming");
    for (;;)
        CHECK(can_register(connection.one.pd, MIB));
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {{"survivor", survivor}, {"stream", stream}, {0}};
    return run_scenario(argc, argv, scenarios);
}
