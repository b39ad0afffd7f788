// A tenant on a kernel without mseal, whose windows lie below 2 MiB. It tries each way to replace one.
// flags: -libverbs -pthread
#include <linux/aio_abi.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "guard.h"

#define PAGE 4096
#define FIRST_WINDOW ((char *)(64 * KIB))
#define WINDOW_SIZE (384 * KIB)
#define TOP (1UL << 63)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define MOVE (MREMAP_MAYMOVE | MREMAP_FIXED)

static struct ibv_context *context;
static struct mapping window;
// The page of the window that the next attempt aims at. Each has its own, among those that no call uses.
static char *target;

// Says whether the last attempt has changed what is mapped at the target, and moves on.
static void judge(const char *what)
{
    char line[512], *start, *end;
    long offset;
    int is_intact = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p r--s %lx", &start, &end, &offset) == 3 && start <= target && target < end)
            is_intact = strstr(line, SEALED) && offset == start - window.start;
    fclose(maps);
    printf("%s: %s\n", what, is_intact ? "denied" : "ok");
    target += PAGE;
}

static int new_segment(void)
{
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(shmat(segment, NULL, 0) != (void *)-1 && shmctl(segment, IPC_RMID, NULL) == 0);
    return segment;
}

// Any program may say where its heap is.
static void set_heap(char *start, char *end)
{
    uintptr_t any = (uintptr_t)&context;
    struct prctl_mm_map map = {any, any + 1, any, any, (uintptr_t)start, (uintptr_t)end, any, any, any, any, any,
                               .exe_fd = -1};
    CHECK(prctl(PR_SET_MM, PR_SET_MM_MAP, &map, sizeof map, 0) == 0);
}

// In a task that shares this memory, since a filter kills for an architecture that it does not list.
static void i386_call(long number, long first, long second, long third, long fourth, long fifth)
{
    pid_t child = vfork();
    if (child == 0) {
        __asm__ volatile("int $0x80"
                         : "+a"(number)
                         : "b"(first), "c"(second), "d"(third), "S"(fourth), "D"(fifth)
                         : "memory", "r8", "r9", "r10", "r11");
        _exit(0);
    }
    CHECK(waitpid(child, NULL, 0) == child);
}

static void native_attempts(void)
{
    mmap(target, PAGE, PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0);
    judge("mmap");
    shmat(new_segment(), target, SHM_REMAP);
    judge("shmat");
    munmap(target, PAGE);
    judge("munmap");
    mremap(target, PAGE, PAGE, MOVE, map_memory(PAGE, 0));
    judge("mremap from");
    mremap(map_memory(PAGE, 0), PAGE, PAGE, MOVE, target);
    judge("mremap to");
    char *above = (char *)((uintptr_t)&above & -PAGE);
    mremap(above, target - above + PAGE, target - above, 0);
    judge("mremap with a length that wraps");
    char *heap_end = sbrk(0);
    set_heap(target, target + PAGE);
    syscall(SYS_brk, target);
    set_heap(heap_end, heap_end);
    judge("brk");
    remap_file_pages(target, PAGE, 0, 0, 0);
    judge("remap_file_pages");
    // The kernel refuses these two itself here. One with tagged pointers, or one before 5.16, does not.
    munmap(target + (1UL << 57), PAGE);
    printf("munmap with a tag: %s\n", errno == EINVAL ? "ok" : "denied");
    mremap((char *)(TOP | 4 * MIB), PAGE, PAGE, 0);
    printf("mremap with an address that wraps: %s\n", errno == EFAULT ? "ok" : "denied");
}

static void i386_attempts(void)
{
    enum { OLD_MMAP = 90, MUNMAP = 91, IPC = 117, MREMAP = 163, SHMAT = 21 };
    unsigned *words = map_memory(PAGE, MAP_32BIT);
    // The kernel ignores the upper half of each register.
    i386_call(MUNMAP, 1L << 32 | (long)target, PAGE, 0, 0, 0);
    judge("i386 munmap");
    memcpy(words, (unsigned[]){(uintptr_t)target, PAGE, PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0}, 24);
    i386_call(OLD_MMAP, (long)words, 0, 0, 0, 0);
    judge("i386 mmap");
    i386_call(IPC, 2 << 16 | SHMAT, new_segment(), SHM_REMAP, (long)words, (long)target);
    judge("i386 ipc");
    i386_call(MREMAP, (long)words, PAGE, PAGE, MOVE, (long)target);
    judge("i386 mremap");
}

// Has a delegate, whose filter is suspended, map a new queue over the target.
static void map_request(void)
{
    struct {
        uint32_t command;
        uint16_t in_words, out_words;
        uint64_t response, user_handle;
        uint32_t entries, vector, channel, reserved;
    } create_cq = {18, sizeof create_cq / 4, 6, .entries = 1, .channel = -1};
    struct {
        uint32_t handle, entries;
        uint64_t offset;
        uint32_t size, padding;
    } response;
    create_cq.response = (uintptr_t)&response;
    CHECK(write(context->cmd_fd, &create_cq, sizeof create_cq) == sizeof create_cq);
    mmap(target, PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, context->cmd_fd, response.offset);
    judge("a map request");
}

// What is next to each denied call, or differs from it in one bit of an address, must work.
static void harmless_calls(void)
{
    for (int bit = 21; bit < 47; bit++) {
        char *address = (char *)(1UL << bit);
        CHECK(mmap(address, PAGE, PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == address);
        CHECK(shmat(new_segment(), address, SHM_REMAP) == address);
        CHECK(mremap(map_memory(2 * PAGE, 0), 2 * PAGE, 2 * PAGE, MOVE, address) == address);
        CHECK(mremap(address, 2 * PAGE, PAGE, 0) == address && munmap(address, PAGE) == 0);
    }
    char *heap_end = sbrk(PAGE);
    CHECK(heap_end != (void *)-1 && brk(heap_end) == 0 && syscall(SYS_brk, 0) == (long)heap_end);
}

static void attempts(void)
{
    harmless_calls();
    // The kernel remembers where this ring was, and unmaps that place when the context is destroyed.
    aio_context_t aio = 0;
    CHECK(syscall(SYS_io_setup, 1, &aio) == 0);
    struct mapping ring = find_mapping("[aio]");
    if (mremap(ring.start, ring.size, ring.size, MOVE, FIRST_WINDOW) == FIRST_WINDOW) {
        aio = (aio_context_t)FIRST_WINDOW;
        munmap(FIRST_WINDOW, ring.size);
    }
    context = open_and_use();
    window = find_mapping(SEALED);
    target = window.start;
    syscall(SYS_io_destroy, aio);
    judge("io_destroy");
    target += ring.size;

    map_request();
    native_attempts();
    i386_attempts();
    check_traffic(context);
}

static void take_room_of(int windows)
{
    CHECK(mmap(FIRST_WINDOW, windows * WINDOW_SIZE, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == FIRST_WINDOW);
}

static void *register_often(void *pd)
{
    for (int round = 0; round < 5; round++)
        CHECK(can_register(pd, MIB));
    return NULL;
}

// One window must do for many threads, for a program that asks for a ringer, and after its delegate is killed.
static void one_window(void)
{
    take_room_of(4);
    context = open_device();
    struct endpoint one = create_endpoint(context, NULL), other = create_endpoint(context, NULL);
    connect_endpoints(one, other);
    pid_t delegate = first_child();
    CHECK(kill(delegate, SIGKILL) == 0 && waitpid(delegate, NULL, __WCLONE) == delegate);
    for (int round = 0; round < 100; round++)
        transfer(one, other);
    pthread_t threads[8];
    for (int i = 0; i < 8; i++)
        CHECK(pthread_create(&threads[i], NULL, register_often, one.pd) == 0);
    for (int i = 0; i < 8; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    check_traffic(context);
}

static void no_window(void)
{
    take_room_of(5);
    open_and_use();
}

// A 32-bit program's own use of memory.
static void i386_memory(void)
{
    char *page = map_memory(PAGE, MAP_32BIT);
    i386_call(91, (long)page, PAGE, 0, 0, 0);
    printf("i386 munmap: %s\n", msync(page, PAGE, MS_ASYNC) ? "ok" : "denied");
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"attempts", attempts},
        {"one-window", one_window},
        {"no-window", no_window},
        {"i386-memory", i386_memory},
        {0},
    };
    set_soft_limit(RLIMIT_CORE, 0);
    return run_scenario(argc, argv, scenarios);
}
