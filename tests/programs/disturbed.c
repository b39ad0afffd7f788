// A container's first process. It keeps a few programs busy with checked traffic, and signals, stops and kills them
// at random until it reads a line. It reaps only those programs. SEED seeds it.
// flags: -libverbs -lrdmacm -pthread
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>

#include "verbs.h"

#define PROGRAMS 3

static _Thread_local unsigned seed;

// When each program last started or sent a message, in memory that all share; and this program's entry.
static _Atomic time_t *last_progress, *own_progress;

static int below(int bound)
{
    return rand_r(&seed) % bound;
}

static void ignore(int signal)
{
    (void)signal;
}

// A process that has no delegate yet needs room for one, which a tight limit on tasks may deny.
static struct ibv_context *open_when_there_is_room(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    CHECK(devices && devices[0]);
    while (!(context = ibv_open_device(devices[0]))) {
        CHECK(errno == EAGAIN);
        usleep(100000);
    }
    ibv_free_device_list(devices);
    return context;
}

struct job {
    struct ibv_context *context;
    unsigned seed;
};

// Sometimes enough for a ringer.
static void *send_some(void *argument)
{
    struct job *job = argument;
    seed = job->seed;
    struct endpoint one = create_endpoint(job->context, NULL), other = create_endpoint(job->context, NULL);
    connect_endpoints(one, other);
    for (int left = below(3) ? 4 : 90; left; left--) {
        transfer(one, other);
        *own_progress = time(NULL);
    }
    CHECK(can_register(one.pd, (1 + below(2048)) * KIB));
    transfer(other, one);
    destroy_endpoint(one);
    destroy_endpoint(other);
    return NULL;
}

static void resolve_an_address(void)
{
    struct sockaddr_in peer = {AF_INET, htons(1), {inet_addr("192.0.2.1")}, {0}};
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;
    CHECK(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 60000) == 0);
    while (rdma_get_cm_event(channel, &event) != 0)
        CHECK(errno == EINTR);
    CHECK(event->event == RDMA_CM_EVENT_ADDR_RESOLVED && rdma_ack_cm_event(event) == 0 && rdma_destroy_id(id) == 0);
    rdma_destroy_event_channel(channel);
}

static void fork_and_wait(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        struct job job = {open_when_there_is_room(), seed};
        _exit(send_some(&job) != NULL);
    }
    CHECK(child > 0 || errno == EAGAIN);
    while (child > 0 && waitpid(child, &status, 0) < 0)
        CHECK(errno == EINTR);
    CHECK(child < 0 || status == 0);
}

static void run_program(void)
{
    for (int rounds = 1 + below(4); rounds; rounds--) {
        struct ibv_context *context = open_when_there_is_room();
        struct job jobs[] = {{context, rand_r(&seed)}, {context, rand_r(&seed)}};
        pthread_t thread;
        int has_thread = pthread_create(&thread, NULL, send_some, &jobs[0]) == 0;
        send_some(&jobs[1]);
        if (below(4) == 0)
            fork_and_wait();
        if (below(2) == 0)
            resolve_an_address();
        CHECK(!has_thread || pthread_join(thread, NULL) == 0);
        CHECK(write(STDOUT_FILENO, ".", 1) == 1);
        if (rounds > 1 || below(2))
            CHECK(ibv_close_device(context) == 0);
    }
    _exit(0);
}

static pid_t start_program(int index)
{
    rand_r(&seed);
    own_progress = &last_progress[index];
    *own_progress = time(NULL);
    pid_t pid = fork();
    if (pid == 0)
        run_program();
    CHECK(pid > 0 || errno == EAGAIN);
    return pid;
}

static int has_ended(pid_t pid, int options)
{
    int status;
    if (pid > 0 && waitpid(pid, &status, options) == 0)
        return 0;
    if (pid > 0 && status != 0 && status != SIGKILL) {
        fprintf(stderr, "failed: a program ended with the wait status %#x\n", status);
        _exit(1);
    }
    return 1;
}

// A signal to -1 reaches the delegates and the ringers too. A program that seems stuck is never killed, since that
// would hide a hang or a lost completion.
static void disturb(pid_t program, int seems_stuck)
{
    int choice = below(200);
    pid_t target = below(2) ? program : -1;
    if (choice == 0 && !seems_stuck) {
        kill(program, SIGKILL);
    } else if (choice < 12) {
        kill(target, SIGSTOP);
        usleep(below(100000));
        kill(target, SIGCONT);
    } else {
        kill(target, choice % 2 ? SIGUSR1 : SIGUSR2);
    }
}

int main(void)
{
    pid_t programs[PROGRAMS] = {0};
    last_progress = mmap(NULL, PROGRAMS * sizeof *last_progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(last_progress != MAP_FAILED);
    ack_timeout = 0;
    seed = atoi(getenv("SEED"));
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(sigaction(SIGUSR2, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    while (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, below(80)) <= 0) {
        int i = below(PROGRAMS);
        if (has_ended(programs[i], WNOHANG))
            programs[i] = start_program(i);
        else
            disturb(programs[i], time(NULL) - last_progress[i] > 1);
    }
    getchar();
    for (int i = 0; i < PROGRAMS; i++)
        has_ended(programs[i], 0);
    wait_for_test();
    finish();
}
