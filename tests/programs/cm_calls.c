// rdma_cm without librdmacm, which would hide a foreign device by itself and prove nothing.
// It links libibverbs only so that the preload hooks its writes, as it does those of librdmacm.
// flags: -pthread -Wl,--no-as-needed -libverbs
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>

#include "scenario.h"

#define RXE0 "192.0.2.1"
#define RXE1 "198.18.1.1"
#define LISTENING_PORT 7471
#define PATIENCE_MS 60000
#define UID 0x1122334455667788
#define BLOCKED_THREADS 200

enum { ADDR_RESOLVED, ADDR_ERROR, ROUTE_RESOLVED, CONNECT_REQUEST = 4, MULTICAST_JOIN = 12 };
typedef struct __kernel_sockaddr_storage address;

static int send_command(int channel, unsigned number, const void *body, size_t size, size_t room)
{
    struct {
        struct rdma_ucm_cmd_hdr header;
        char body[512];
    } request = {.header = {number, size, room}};
    memcpy(request.body, body, size);
    size += sizeof request.header;
    return write(channel, &request, size) == (ssize_t)size;
}

#define CALL(channel, NAME, type, room, ...) \
    send_command(channel, RDMA_USER_CM_CMD_##NAME, &(struct type){__VA_ARGS__}, sizeof(struct type), room)

static int open_channel(void)
{
    struct stat status;
    int channel = open("/dev/infiniband/rdma_cm", O_RDWR | O_CLOEXEC);
    // As in librdmacm. This is where the preload attaches the program.
    CHECK(channel >= 0 && fstat(channel, &status) == 0);
    return channel;
}

static unsigned create_id_in(int channel, int port_space)
{
    unsigned id;
    CHECK(CALL(channel, CREATE_ID, rdma_ucm_create_id, 4, .uid = UID, .response = (uintptr_t)&id, .ps = port_space));
    return id;
}

static unsigned create_id(int channel)
{
    return create_id_in(channel, RDMA_PS_TCP);
}

// Returns how many events the id has delivered.
static unsigned destroy_id(int channel, unsigned id)
{
    unsigned events;
    CHECK(CALL(channel, DESTROY_ID, rdma_ucm_destroy_id, 4, .response = (uintptr_t)&events, .id = id));
    return events;
}

static address ip(const char *text, int port)
{
    address storage = {0};
    struct sockaddr_in in = {AF_INET, htons(port), {inet_addr(text)}, {0}};
    return *(address *)memcpy(&storage, &in, sizeof in);
}

// A `struct sockaddr_ib` for the default partition.
static address gid(const char *text)
{
    address storage = {.ss_family = AF_IB, .__data = {0xff, 0xff}};
    CHECK(inet_pton(AF_INET6, text, (char *)&storage + 8) == 1);
    return storage;
}

static int size_of(address any)
{
    return any.ss_family == AF_IB ? 48 : any.ss_family ? 16 : 0;
}

static int bind_to(int channel, unsigned id, address source)
{
    return CALL(channel, BIND, rdma_ucm_bind, 0, .id = id, .addr_size = size_of(source), .addr = source);
}

static int resolve_from(int channel, unsigned id, address source, address target)
{
    return CALL(channel, RESOLVE_ADDR, rdma_ucm_resolve_addr, 0, .id = id, .timeout_ms = PATIENCE_MS,
                .src_size = size_of(source), .src_addr = source, .dst_size = size_of(target), .dst_addr = target);
}

static int resolve(int channel, unsigned id, address target)
{
    return resolve_from(channel, id, (address){0}, target);
}

static int get_event(int channel, struct rdma_ucm_event_resp *event)
{
    return CALL(channel, GET_EVENT, rdma_ucm_get_event, sizeof *event, .response = (uintptr_t)event);
}

static struct rdma_ucm_event_resp expect_event(int channel, unsigned kind)
{
    struct rdma_ucm_event_resp event;
    CHECK(get_event(channel, &event) && event.event == kind);
    return event;
}

static int is_readable(int channel, int timeout_ms)
{
    return poll(&(struct pollfd){channel, POLLIN | POLLOUT, 0}, 1, timeout_ms) == 1;
}

static struct rdma_ucm_query_route_resp route_of(int channel, unsigned id)
{
    struct rdma_ucm_query_route_resp route;
    CHECK(CALL(channel, QUERY_ROUTE, rdma_ucm_query, sizeof route, .response = (uintptr_t)&route, .id = id));
    return route;
}

// Prints how an attempt ended, and the GUID of the device that the id is then on.
static void report_route(const char *what, int channel, unsigned id, int succeeded, int has_event)
{
    struct rdma_ucm_event_resp event = {0};
    int error = succeeded ? 0 : errno;
    if (succeeded && has_event) {
        CHECK(get_event(channel, &event) && event.id == id && event.uid == UID);
        CHECK(event.event == (event.status ? ADDR_ERROR : ADDR_RESOLVED));
        error = -event.status;
    }
    printf("%s: %s %016lx\n", what, error ? strerrorname_np(error) : "ok", be64toh(route_of(channel, id).node_guid));
}

// Every way to rxe0, which is the host's first device.
static void routes(void)
{
    int channel = open_channel();
    unsigned id;
#define TRY(what, attempt, has_event) (id = create_id(channel), report_route(what, channel, id, attempt, has_event))
    struct rdma_ucm_bind_ip old_bind = {0};
    struct rdma_ucm_resolve_ip old_resolve = {.timeout_ms = PATIENCE_MS};
    address target = ip(RXE0, 0);
    memcpy(&old_bind.addr, &target, sizeof old_bind.addr);
    memcpy(&old_resolve.dst_addr, &target, sizeof old_resolve.dst_addr);

    TRY("bind", bind_to(channel, id, target), 0);
    TRY("old bind", CALL(channel, BIND_IP, rdma_ucm_bind_ip, 0, .addr = old_bind.addr, .id = id), 0);
    TRY("source", resolve_from(channel, id, target, target), 1);
    TRY("route", resolve(channel, id, target), 1);
    TRY("old route",
        CALL(channel, RESOLVE_IP, rdma_ucm_resolve_ip, 0, .dst_addr = old_resolve.dst_addr, .id = id,
             .timeout_ms = PATIENCE_MS),
        1);
    TRY("AF_IB", resolve(channel, id, gid("::ffff:" RXE0)), 1);
    TRY("AF_IB loopback", resolve(channel, id, gid("::1")), 1);
    TRY("loopback", resolve(channel, id, ip("127.0.0.1", 0)), 1);
    TRY("wildcard", resolve(channel, id, ip("0.0.0.0", 0)), 1);
}

static void go_on_without_the_event(void)
{
    int channel = open_channel();
    unsigned ids[] = {create_id(channel), create_id(channel)};
    // The first id's event keeps the second's in the kernel.
    for (int i = 0; i < 2; i++)
        CHECK(resolve(channel, ids[i], ip(RXE0, 1)) && is_readable(channel, PATIENCE_MS));
    int succeeded;
    do
        succeeded = CALL(channel, RESOLVE_ROUTE, rdma_ucm_resolve_route, 0, .id = ids[1], .timeout_ms = PATIENCE_MS);
    while (!succeeded && errno == EINVAL);
    report("route", succeeded);
}

static void bind_to_each_device(void)
{
    int channel = open_channel(), on = 1;
    for (int i = 0; i < 2; i++) {
        unsigned id = create_id(channel);
        CHECK(CALL(channel, SET_OPTION, rdma_ucm_set_option, 0, .optval = (uintptr_t)&on, .id = id,
                   .optname = RDMA_OPTION_ID_REUSEADDR, .optlen = sizeof on));
        report("rxe0", bind_to(channel, id, ip(RXE0, LISTENING_PORT)));
        report("rxe1", bind_to(channel, id, ip(RXE1, LISTENING_PORT)));
    }
}

static void bind_to_low_port(void)
{
    int channel = open_channel();
    report("bind", bind_to(channel, create_id(channel), ip(RXE0, 80)));
}

// Prints the address that each caller asked for, and rejects it.
static void listen_everywhere(void)
{
    int channel = open_channel();
    unsigned id = create_id(channel);
    CHECK(bind_to(channel, id, ip("0.0.0.0", LISTENING_PORT)));
    CHECK(CALL(channel, LISTEN, rdma_ucm_listen, 0, .id = id));
    puts("listening");
    for (;;) {
        CHECK(is_readable(channel, -1));
        puts("readable");
        struct rdma_ucm_event_resp request = expect_event(channel, CONNECT_REQUEST);
        struct rdma_ucm_query_route_resp route = route_of(channel, request.id);
        CHECK(request.uid == UID);
        puts(inet_ntoa(((struct sockaddr_in *)&route.src_addr)->sin_addr));
        destroy_id(channel, request.id);
    }
}

static void *await_resolution(void *channel)
{
    expect_event((intptr_t)channel, ADDR_RESOLVED);
    return NULL;
}

static void ignore(int signal)
{
    (void)signal;
}

static int restarted_channel;

static void cause_an_event(int signal)
{
    (void)signal;
    CHECK(resolve(restarted_channel, create_id(restarted_channel), ip(RXE0, 1)));
}

static void waiting(void)
{
    int channel = open_channel();
    struct rdma_ucm_event_resp event;
    CHECK(fcntl(channel, F_SETFL, O_NONBLOCK) == 0);
    report("non-blocking", get_event(channel, &event));
    CHECK(fcntl(channel, F_SETFL, 0) == 0 && !is_readable(channel, 0));

    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200000}, {0, 200000}}, NULL) == 0);
    report("signal", get_event(channel, &event));
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);

    // Another signal's handler has no say in it.
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    restarted_channel = channel;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = cause_an_event, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 200000}}, NULL) == 0);
    report("with SA_RESTART", get_event(channel, &event));

    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, await_resolution, (void *)(intptr_t)channel) == 0);
    for (int i = 0; i < 4; i++)
        CHECK(resolve(channel, create_id(channel), ip(RXE0, 1)));
    for (int i = 0; i < 4; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void edges_and_bad_buffers(void)
{
    int channel = open_channel(), epoll = epoll_create1(0);
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel, &ready) == 0);
    for (int i = 0; i < 3; i++) {
        CHECK(epoll_wait(epoll, &ready, 1, 0) == 0);
        unsigned id = create_id(channel);
        CHECK(resolve(channel, id, ip(RXE0, 1)) && epoll_wait(epoll, &ready, 1, PATIENCE_MS) == 1);
        report("bad buffer", get_event(channel, (void *)8));
        if (i > 0)
            CHECK(expect_event(channel, ADDR_RESOLVED).id == id);
        printf("delivered: %u\n", destroy_id(channel, id));
    }
}

static void under_a_timer(void)
{
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL) == 0);
    for (time_t end = time(NULL) + 10; time(NULL) < end;) {
        int channel = open_channel();
        CHECK(resolve(channel, create_id(channel), ip(RXE0, 1)));
        expect_event(channel, ADDR_RESOLVED);
        CHECK(close(channel) == 0);
    }
}

// The address is on a link with no RDMA device, so each attempt ends in an event. EINVAL means that one is under way.
static int resolve_in_vain(int channel, unsigned id)
{
    while (!resolve(channel, id, ip("203.0.113.9", 1)))
        if (errno != EINVAL)
            return 0;
    return 1;
}

static void unread_events(void)
{
    int channel = open_channel(), queued = 0;
    unsigned id = create_id(channel);
    while (queued < 40 && resolve_in_vain(channel, id))
        queued++;
    printf("events queued: %d\n", queued);
    expect_event(channel, ADDR_ERROR);
    report("after reading", resolve_in_vain(channel, id));
}

static int migrate(int to, unsigned id, int from, unsigned *events)
{
    return CALL(to, MIGRATE_ID, rdma_ucm_migrate_id, 4, .response = (uintptr_t)events, .id = id, .fd = from);
}

static void migration(void)
{
    int from = open_channel(), to = open_channel();
    unsigned id = create_id(from), events;
    CHECK(resolve(from, id, ip(RXE0, 1)));
    expect_event(from, ADDR_RESOLVED);
    CHECK(CALL(from, RESOLVE_ROUTE, rdma_ucm_resolve_route, 0, .id = id, .timeout_ms = PATIENCE_MS));
    CHECK(is_readable(from, PATIENCE_MS));
    report("from a closed descriptor", migrate(to, id, 999, &events));
    report("from another file", migrate(to, id, STDOUT_FILENO, &events));
    CHECK(migrate(to, id, from, &events) && events == 1);
    CHECK(!is_readable(from, 0) && is_readable(to, 0) && close(from) == 0);
    CHECK(expect_event(to, ROUTE_RESOLVED).id == id);
    printf("delivered: %u\n", destroy_id(to, id));
}

static void multicast(void)
{
    int channel = open_channel();
    unsigned id = create_id_in(channel, RDMA_PS_UDP), group, events;
    CHECK(bind_to(channel, id, ip(RXE0, 0)));
    for (int is_read = 0; is_read < 2; is_read++) {
        CHECK(CALL(channel, JOIN_MCAST, rdma_ucm_join_mcast, 4, .response = (uintptr_t)&group, .uid = 9, .id = id,
                   .addr_size = 16, .addr = ip("239.1.2.3", 0)));
        CHECK(is_readable(channel, PATIENCE_MS));
        if (is_read) {
            struct rdma_ucm_event_resp event = expect_event(channel, MULTICAST_JOIN);
            CHECK(event.uid == 9 && event.id == group);
        }
        CHECK(CALL(channel, LEAVE_MCAST, rdma_ucm_destroy_id, 4, .response = (uintptr_t)&events, .id = group));
        printf("of the group: %u\n", events);
        CHECK(!is_readable(channel, 0));
    }
    printf("delivered: %u\n", destroy_id(channel, id));
}

static void bad_calls(void)
{
    int channel = open_channel();
    unsigned id = create_id(channel), word = 0;
    uintptr_t good = (uintptr_t)&word;
    report("short", write(channel, "", 1) == 1);
    report("unknown", send_command(channel, 99, &word, 4, 0));
    report("no room", CALL(channel, CREATE_ID, rdma_ucm_create_id, 3, .response = good, .ps = RDMA_PS_TCP));
    report("bad response", CALL(channel, CREATE_ID, rdma_ucm_create_id, 4, .response = 8, .ps = RDMA_PS_TCP));
    report("bad port space", CALL(channel, CREATE_ID, rdma_ucm_create_id, 4, .response = good));
    report("no such id", CALL(channel, LISTEN, rdma_ucm_listen, 0, .id = id + 1000));
    report("unbound", CALL(channel, DISCONNECT, rdma_ucm_disconnect, 0, .id = id));
    report("bad option", CALL(channel, SET_OPTION, rdma_ucm_set_option, 0, .optval = 8, .id = id, .optlen = 1));
    report("long option", CALL(channel, SET_OPTION, rdma_ucm_set_option, 0, .optval = good, .id = id, .optlen = ~0u));
    report("option", CALL(channel, SET_OPTION, rdma_ucm_set_option, 0, .optval = good, .id = id, .optlen = 1));
}

static void outlive_a_child(void)
{
    int channel = open_channel();
    unsigned id = create_id(channel);
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    expect_success_of(child);
    CHECK(resolve(channel, id, ip(RXE0, 1)));
    expect_event(channel, ADDR_RESOLVED);
}

static void block_many_threads(void)
{
    int channel = open_channel(), other = open_channel();
    pthread_t thread;
    for (int i = 0; i < BLOCKED_THREADS; i++)
        CHECK(pthread_create(&thread, NULL, await_resolution, (void *)(intptr_t)channel) == 0);
    wait_for_test();
    CHECK(resolve(other, create_id(other), ip(RXE0, 1)));
    expect_event(other, ADDR_RESOLVED);
    puts("served");
    pause();
}

static int make_several_and_bind(int channel, int count, int port_space)
{
    while (--count)
        create_id_in(channel, port_space);
    return bind_to(channel, create_id_in(channel, port_space), ip("0.0.0.0", LISTENING_PORT));
}

// The proxy makes ids ahead for another network namespace. Each namespace and port space has ports of its own.
static void bursts(void)
{
    int channel = open_channel();
    CHECK(unshare(CLONE_NEWNET) == 0);
    report("a port", make_several_and_bind(channel, 5, RDMA_PS_TCP));
    report("the same port", make_several_and_bind(channel, 1, RDMA_PS_TCP));
    report("in another port space", make_several_and_bind(channel, 1, RDMA_PS_IPOIB));
    report("in the first again", make_several_and_bind(channel, 4, RDMA_PS_TCP));
    CHECK(unshare(CLONE_NEWNET) == 0);
    report("in another namespace", make_several_and_bind(channel, 1, RDMA_PS_TCP));
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"routes", routes},
        {"unread-event", go_on_without_the_event},
        {"bind-each", bind_to_each_device},
        {"low-port", bind_to_low_port},
        {"listen", listen_everywhere},
        {"waiting", waiting},
        {"edges", edges_and_bad_buffers},
        {"under-a-timer", under_a_timer},
        {"unread-events", unread_events},
        {"migration", migration},
        {"bursts", bursts},
        {"multicast", multicast},
        {"bad-calls", bad_calls},
        {"fork", outlive_a_child},
        {"many-threads", block_many_threads},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
