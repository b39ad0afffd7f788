// What becomes of registered memory when a program forks, unmaps, protects, moves or drops it.
// A peer in a second context writes to that memory by key, and reads it.
// flags: -libverbs -pthread
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>

#include "verbs.h"

#define SIZE (64 * KIB)
#define REMOTE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define BY_PEER 0x5a

static struct ibv_context *context, *peer_context;
static struct ibv_pd *pd;

static void begin(void)
{
    context = open_device();
    peer_context = open_device();
    CHECK(pd = ibv_alloc_pd(context));
}

static int is_filled(const void *memory, size_t size, int byte)
{
    for (const volatile unsigned char *at = memory; size--; at++)
        if (*at != byte)
            return 0;
    return 1;
}

static struct ibv_mr *register_filled(void *memory, size_t size, int byte)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, memset(memory, byte, size), size, REMOTE);
    CHECK(mr);
    return mr;
}

// The peer writes BY_PEER to the start of a region, or reads it, over a new connection: a failure ends one.
// Returns -1 if the region's owner turned it down, and otherwise the byte that went over the wire.
static int by_peer(enum ibv_wr_opcode opcode, const struct ibv_mr *mr)
{
    struct endpoint peer = create_endpoint(peer_context, NULL);
    struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK(init.send_cq = init.recv_cq = ibv_create_cq(context, 4, NULL, NULL, 0));
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp);
    connect_to(qp, peer.qp);
    connect_to(peer.qp, qp);

    size_t size = mr->length < MESSAGE_SIZE ? mr->length : MESSAGE_SIZE;
    struct ibv_sge own = {(uintptr_t)memset(message_of(peer), BY_PEER, size), size, peer.mr->lkey};
    struct ibv_send_wr *bad, request = {
        .sg_list = &own, .num_sge = 1, .opcode = opcode, .wr.rdma = {(uintptr_t)mr->addr, mr->rkey}};
    CHECK(ibv_post_send(peer.qp, &request, &bad) == 0);
    enum ibv_wc_status status = next_completion(peer.cq);
    CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_REM_ACCESS_ERR);
    int byte = *message_of(peer);
    CHECK(is_filled(message_of(peer), size, byte));

    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(init.send_cq) == 0);
    destroy_endpoint(peer);
    return status == IBV_WC_SUCCESS ? byte : -1;
}

// The device and the program must see the same bytes, both ways.
static void check_shared_with_device(struct ibv_mr *mr)
{
    memset(mr->addr, 'w', mr->length);
    CHECK(by_peer(IBV_WR_RDMA_READ, mr) == 'w');
    CHECK(by_peer(IBV_WR_RDMA_WRITE, mr) == BY_PEER && *(volatile char *)mr->addr == BY_PEER);
}

static void check_revoked(struct ibv_mr *mr)
{
    CHECK(by_peer(IBV_WR_RDMA_WRITE, mr) == -1 && by_peer(IBV_WR_RDMA_READ, mr) == -1);
    CHECK(ibv_dereg_mr(mr) == 0);
}

static void fork_with_heap_buffer(void)
{
    begin();
    char *before = strdup("before"), *buffer = malloc(5000), *after = strdup("after");
    struct ibv_mr *mr = register_filled(buffer, 5000, 'o');
    int written[2], checked[2];
    CHECK(pipe(written) == 0 && pipe(checked) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(is_filled(buffer, 5000, 'o') && !strcmp(before, "before") && !strcmp(after, "after"));
        memset(buffer, 'c', 5000);
        CHECK(write(written[1], "", 1) == 1 && read(checked[0], after, 1) == 1);
        CHECK(is_filled(buffer, 5000, 'c'));
        free(before);
        check_traffic(open_device());
        _exit(0);
    }
    memset(buffer, 'p', 5000);
    CHECK(read(written[0], after, 1) == 1);
    CHECK(by_peer(IBV_WR_RDMA_READ, mr) == 'p');
    check_shared_with_device(mr);
    CHECK(write(checked[1], "", 1) == 1);
    expect_success_of(child);
    CHECK(system("true") == 0);
    check_shared_with_device(mr);
}

// glibc resets the locks of a thread's arena, and of each open stream, before it runs a child's handlers.
static void *register_beside_libcs_locks(void *unused)
{
    FILE *stream = tmpfile();
    struct ibv_mr *mr = register_filled(malloc(64), 64, 'o');
    pid_t child = fork();
    if (child == 0) {
        CHECK(is_filled(mr->addr, 64, 'o') && fputs("text", stream) >= 0 && fclose(stream) == 0);
        _exit(0);
    }
    expect_success_of(child);
    check_shared_with_device(mr);
    return unused;
}

static void fork_from_a_thread(void)
{
    pthread_t thread;
    struct sigaction action;
    begin();
    CHECK(pthread_create(&thread, NULL, register_beside_libcs_locks, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(sigaction(SIGSEGV, NULL, &action) == 0 && action.sa_handler == SIG_DFL);
}

// Shared memory stays shared. Memory that a fork left copy-on-write can be registered, also only for reading.
static void fork_with_other_memory(void)
{
    begin();
    char *shared = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *private = memset(map_memory(SIZE, 0), 'o', SIZE);
    struct ibv_mr *mr = register_filled(shared, SIZE, 'o');
    pid_t child = fork();
    if (child == 0) {
        memset(shared, 'c', SIZE);
        kill(getpid(), SIGSTOP);
        _exit(0);
    }
    CHECK(waitpid(child, NULL, WUNTRACED) == child);
    CHECK(by_peer(IBV_WR_RDMA_READ, mr) == 'c');
    CHECK(mr = ibv_reg_mr(pd, private, SIZE, IBV_ACCESS_REMOTE_READ));
    memset(private, 'p', SIZE);
    CHECK(by_peer(IBV_WR_RDMA_READ, mr) == 'p');
    kill(child, SIGCONT);
    expect_success_of(child);
}

// A fork that runs no handlers must not pin its parent's pages for its own. It has what is no longer pinned.
static void bare_clone(void)
{
    begin();
    char *unpinned = map_memory(SIZE, 0), *later = map_memory(SIZE, 0);
    struct ibv_mr *mr = register_filled(map_memory(SIZE, 0), SIZE, 'o');
    CHECK(ibv_dereg_mr(register_filled(unpinned, SIZE, 'u')) == 0);
    memset(later, 'o', SIZE);
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        CHECK(is_filled(unpinned, SIZE, 'u'));
        begin();
        check_shared_with_device(register_filled(later, SIZE, 'c'));
        _exit(0);
    }
    expect_success_of(child);
    CHECK(is_filled(later, SIZE, 'o'));
    check_shared_with_device(mr);
}

// Another process takes as many pages as it can, and this one too, before the peer writes to the old key.
static void write_to_unmapped(void)
{
    begin();
    int go[2], ready[2];
    CHECK(pipe(go) == 0 && pipe(ready) == 0);
    pid_t child = fork();
    char byte;
    if (child == 0) {
        CHECK(read(go[0], &byte, 1) == 1);
        void *taken = memset(map_memory(16 * MIB, 0), 'c', 16 * MIB);
        CHECK(write(ready[1], "", 1) == 1 && read(go[0], &byte, 1) == 1);
        _exit(!is_filled(taken, 16 * MIB, 'c'));
    }
    struct ibv_mr *mr = register_filled(map_memory(4 * MIB, 0), 4 * MIB, 'o');
    check_shared_with_device(mr);
    CHECK(munmap(mr->addr, 4 * MIB) == 0);
    CHECK(mmap(mr->addr, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == mr->addr);
    void *taken = memset(mr->addr, 'p', 4 * MIB);
    CHECK(write(go[1], "", 1) == 1 && read(ready[0], &byte, 1) == 1);
    check_revoked(mr);
    CHECK(is_filled(taken, 4 * MIB, 'p') && write(go[1], "", 1) == 1);
    expect_success_of(child);
}

// As a registration cache does: the kernel has given each old handle to a new region by the time it is used.
static void deregister_late(void)
{
    begin();
    struct ibv_mr *old[20], *live;
    for (int i = 0; i < 20; i++) {
        old[i] = register_filled(map_memory(SIZE, 0), SIZE, 'o');
        CHECK(munmap(old[i]->addr, SIZE) == 0);
    }
    live = register_filled(map_memory(SIZE, 0), SIZE, 'o');
    for (int i = 0; i < 20; i++)
        CHECK(ibv_dereg_mr(old[i]) == 0);
    check_shared_with_device(live);
    CHECK(ibv_dereg_mr(live) == 0 && ibv_dealloc_pd(pd) == 0);
}

// Each change takes one page of a region. The regions beside it are not harmed.
static void change_mappings(void)
{
    begin();
    for (int change = 0; change < 5; change++) {
        char *memory = map_memory(3 * SIZE, 0), *page = memory + SIZE + 4 * KIB;
        struct ibv_mr *below = register_filled(memory, SIZE, 'o'), *mr = register_filled(memory + SIZE, SIZE, 'o');
        struct ibv_mr *above = register_filled(memory + 2 * SIZE, SIZE, 'o');
        if (change == 0)
            CHECK(munmap(page, 4 * KIB) == 0);
        if (change == 1)
            CHECK(mprotect(page, 4 * KIB, PROT_READ) == 0 && mprotect(page, 4 * KIB, PROT_READ | PROT_WRITE) == 0);
        if (change == 2)
            CHECK(madvise(page, 4 * KIB, MADV_DONTNEED) == 0);
        if (change == 3)
            CHECK(mremap(page, 4 * KIB, 4 * KIB, MREMAP_MAYMOVE | MREMAP_FIXED, map_memory(4 * KIB, 0)) != MAP_FAILED);
        if (change == 4) {
            CHECK(madvise(page, 4 * KIB, MADV_DOFORK) == 0);
            if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0)
                _exit(0);
            CHECK(wait(NULL) > 0);
        }
        check_revoked(mr);
        check_shared_with_device(below);
        check_shared_with_device(above);
        CHECK(ibv_dereg_mr(below) == 0 && ibv_dereg_mr(above) == 0);
    }
}

// The sentry maps a heap again, whole, each time that it grows.
static void grow_the_heap(void)
{
    begin();
    struct ibv_mr *mr = register_filled(malloc(SIZE), SIZE, 'o');
    for (int i = 0; i < 100; i++)
        memset(malloc(SIZE), 1, SIZE);
    check_shared_with_device(mr);
    CHECK(madvise((void *)(((uintptr_t)mr->addr + 4 * KIB) & -4096), 4 * KIB, MADV_DONTNEED) == 0);
    check_revoked(mr);
}

static void register_odd_memory(void)
{
    static char data[SIZE] = {1};
    char stack[256];
    begin();
    check_shared_with_device(register_filled(data, SIZE, 'o'));
    check_shared_with_device(register_filled(stack, sizeof stack, 'o'));
    char *memory = map_memory(3 * SIZE, 0);
    CHECK(mprotect(memory, SIZE, PROT_READ) == 0 && munmap(memory + 2 * SIZE, SIZE) == 0);
    report("read-only, for reading", !!ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_REMOTE_READ));
    report("read-only, for writing", !!ibv_reg_mr(pd, memory, SIZE, REMOTE));
    report("past the end", !!ibv_reg_mr(pd, memory + SIZE, 2 * SIZE, REMOTE));
    report("untouched", !!ibv_reg_mr(pd, memory + SIZE, SIZE, REMOTE));
    report("above the application", !!ibv_reg_mr(pd, (void *)0x7f8000000000, 4 * KIB, REMOTE));
}

// A queue's mapping that the sentry has dropped must not come back as some other memory.
static void protect_a_queue(void)
{
    begin();
    struct endpoint endpoint = create_endpoint(context, NULL);
    char line[256];
    void *start, *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "uverbs") && sscanf(line, "%p-%p", &start, &end) == 2)
            CHECK(mprotect(start, end - start, PROT_READ) == 0 && mprotect(start, end - start, PROT_READ | PROT_WRITE) == 0);
    ibv_poll_cq(endpoint.cq, 1, &(struct ibv_wc){0});
}

// Holds a region, a queue and a channel, and then ends in the way that the test says.
static void hold(void)
{
    begin();
    create_endpoint(context, ibv_create_comp_channel(context));
    struct ibv_mr *mr = register_filled(map_memory(MIB, 0), MIB, 'o');
    puts("waiting");
    switch (getchar()) {
    case 'x':
        execlp("sh", "sh", "-c", "echo executed; cat", NULL);
        break;
    case 'f':
        // The child keeps the context open.
        if (fork() == 0) {
            puts("forked");
            getchar();
        }
        _exit(0);
    case 'u':
        munmap(mr->addr, MIB);
        puts("unmapped");
    }
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"fork-with-heap-buffer", fork_with_heap_buffer},
        {"fork-from-a-thread", fork_from_a_thread},
        {"fork-with-other-memory", fork_with_other_memory},
        {"bare-clone", bare_clone},
        {"write-to-unmapped", write_to_unmapped},
        {"deregister-late", deregister_late},
        {"change-mappings", change_mappings},
        {"grow-the-heap", grow_the_heap},
        {"register-odd-memory", register_odd_memory},
        {"protect-a-queue", protect_a_queue},
        {"hold", hold},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
