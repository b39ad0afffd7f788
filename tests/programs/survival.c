// Programs that meet a limit, a pause or a crowd, and must go on as on the bare device.
// flags: -libverbs -pthread
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>

#include "verbs.h"

#define THREADS 8

static struct ibv_context *context;
static struct ibv_pd *pd;
static pthread_barrier_t start;
static void *buffer;
static int rounds = 3;
static atomic_int is_finished;

static int makes_a_qp(struct ibv_context *in)
{
    struct ibv_pd *own = ibv_alloc_pd(in);
    struct ibv_cq *cq = ibv_create_cq(in, 4, NULL, NULL, 0);
    CHECK(own && cq);
    return ibv_create_qp(own, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC}) != NULL;
}

static void unmap_queues(void)
{
    char line[512], *first, *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "rw-s") && !strstr(line, "memfd:") && sscanf(line, "%p-%p", &first, &end) == 2)
            CHECK(munmap(first, end - first) == 0);
    fclose(maps);
}

// A mapped queue keeps its context alive in the kernel.
static void close_while_mapped(void)
{
    int made = 0;
    for (int i = 0; i < 5; i++) {
        context = open_device();
        made += makes_a_qp(context);
        CHECK(close(context->cmd_fd) == 0);
    }
    printf("QPs made: %d\n", made);
    wait_for_test();
    unmap_queues();
    report("after unmapping", makes_a_qp(open_device()));
}

static void in_threads(int count, void *(*work)(void *), void (*meanwhile)(void))
{
    pthread_t threads[THREADS];
    CHECK(pthread_barrier_init(&start, NULL, count + 1) == 0);
    for (int i = 0; i < count; i++)
        CHECK(pthread_create(&threads[i], NULL, work, NULL) == 0);
    meanwhile();
    for (int i = 0; i < count; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void *open_and_make_objects(void *unused)
{
    while (!is_finished) {
        struct ibv_context *own = open_device();
        for (int i = 0; i < 4; i++)
            destroy_endpoint(create_endpoint(own, NULL));
        CHECK(ibv_close_device(own) == 0 && write(STDOUT_FILENO, ".", 1) == 1);
    }
    return unused;
}

static void until_stdin_closes(void)
{
    getchar();
    is_finished = 1;
}

static void make_objects(void)
{
    in_threads(3, open_and_make_objects, until_stdin_closes);
}

static void *register_at_once(void *unused)
{
    // Registrations of one address and length take turns.
    static atomic_int threads;
    size_t size = 32 * MIB - threads++ * 4 * KIB;
    pthread_barrier_wait(&start);
    for (int i = 0; i < rounds; i++) {
        struct ibv_mr *mr = register_memory(pd, buffer, size);
        CHECK(mr && ibv_dereg_mr(mr) == 0);
    }
    // One that ended would make room for a task.
    pthread_barrier_wait(&start);
    return unused;
}

static void go(void)
{
    pthread_barrier_wait(&start);
    pthread_barrier_wait(&start);
}

static void go_after_the_test(void)
{
    wait_for_test();
    go();
}

static void share_a_buffer(void)
{
    buffer = mmap(NULL, 32 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    CHECK(buffer != MAP_FAILED);
}

static void threads_register(void)
{
    rounds = 10;
    share_a_buffer();
    CHECK(pd = ibv_alloc_pd(open_device()));
    in_threads(THREADS, register_at_once, go_after_the_test);
}

// RANKS processes register in all their threads, and each keeps its context until the last has finished.
static void ranks_register(void)
{
    int count = atoi(getenv("RANKS")), finished[2], released[2];
    pid_t ranks[count];
    char byte;
    share_a_buffer();
    CHECK(pipe(finished) == 0 && pipe(released) == 0);
    for (int rank = 0; rank < count; rank++) {
        if ((ranks[rank] = fork()) == 0) {
            close(released[1]);
            CHECK(pd = ibv_alloc_pd(open_device()));
            in_threads(THREADS, register_at_once, go);
            close(finished[1]);
            _exit(read(released[0], &byte, 1));
        }
    }
    close(finished[1]);
    CHECK(read(finished[0], &byte, 1) == 0 && close(released[1]) == 0);
    while (count--)
        expect_success_of(ranks[count]);
}

static void many_files(void)
{
    set_soft_limit(RLIMIT_NOFILE, 2048);
    for (int i = 0; i < 1100; i++)
        CHECK(open("/dev/infiniband/uverbs0", O_RDONLY) >= 0);
    check_traffic(open_device());
}

static void register_twice(void)
{
    CHECK(pd = ibv_alloc_pd(open_device()));
    wait_for_test();
    report("a registration", can_register(pd, 4 * KIB));
    wait_for_test();
}

// An inaccessible mapping stands in for a GPU's.
static void gpu_address(void)
{
    CHECK(pd = ibv_alloc_pd(open_device()));
    for (size_t size = MIB; size <= 2 * MIB; size += MIB) {
        void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        report("a registration", register_memory(pd, memory, size) != NULL);
    }
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"close-while-mapped", close_while_mapped},
        {"make-objects", make_objects},
        {"threads-register", threads_register},
        {"ranks-register", ranks_register},
        {"many-files", many_files},
        {"register-twice", register_twice},
        {"gpu-address", gpu_address},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
