// Processes that register large or unusual memory, or take over mmap.
// flags: -libverbs -pthread -ldl
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "verbs.h"

#define LARGE (400 * MIB)

static struct endpoint from, to;

static struct ibv_context *open_and_connect(void)
{
    struct ibv_context *context = open_device();
    from = create_endpoint(context, NULL);
    to = create_endpoint(context, NULL);
    connect_endpoints(from, to);
    return context;
}

static void *register_large(void *memory)
{
    struct ibv_mr *mr = register_memory(to.pd, memory, LARGE);
    CHECK(mr);
    return mr;
}

// Whoever touches the page waits until the returned descriptor is closed.
static int hold_faults_on(void *page)
{
    int faults = syscall(SYS_userfaultfd, O_CLOEXEC);
    struct uffdio_register range = {{(uintptr_t)page, getpagesize()}, UFFDIO_REGISTER_MODE_MISSING, 0};
    CHECK(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    CHECK(ioctl(faults, UFFDIO_REGISTER, &range) == 0);
    return faults;
}

// The registration is held at its last page, so that the rest provably happens in the midst of it.
static void large_registration(void)
{
    struct ibv_context *context = open_and_connect();
    char *memory = map_memory(LARGE, 0);
    madvise(memory, LARGE, MADV_HUGEPAGE);
    int faults = hold_faults_on(memory + LARGE - getpagesize());

    pthread_t thread;
    struct uffd_msg fault;
    CHECK(pthread_create(&thread, NULL, register_large, memory) == 0);
    CHECK(read(faults, &fault, sizeof fault) == sizeof fault);
    transfer(from, to);
    puts("a doorbell rings meanwhile");
    check_traffic(context);
    puts("this process registers meanwhile");
    CHECK(system("lifecycle traffic >/dev/null") == 0);
    puts("another process registers meanwhile");

    void *mr;
    close(faults);
    CHECK(pthread_join(thread, &mr) == 0);
    to.mr = mr;
    transfer(from, to);
}

static void huge_pages(void)
{
    open_and_connect();
    void *transparent = aligned_alloc(2 * MIB, 4 * MIB);
    CHECK(madvise(transparent, 4 * MIB, MADV_HUGEPAGE) == 0);
    CHECK(from.mr = register_memory(from.pd, transparent, 4 * MIB));
    CHECK(to.mr = register_memory(to.pd, map_memory(4 * MIB, MAP_HUGETLB), 4 * MIB));
    transfer(from, to);
    transfer(to, from);
}

static int shared_mappings_seen;

static void *mmap_hook(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    shared_mappings_seen += fd != -1 && (flags & MAP_SHARED);
    return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
}

// Like UCX's memory hooks: the code of whatever exports mmap becomes a jump to ours.
static void overwrite_mmap(void)
{
    unsigned char jump[] = {0x48, 0xb8, [10] = 0xff, 0xe0}; // movabs $hook, %rax; jmp *%rax
    void *hook = mmap_hook;
    memcpy(jump + 2, &hook, sizeof hook);

    char *entry = dlsym(RTLD_DEFAULT, "mmap");
    char *page = entry - (uintptr_t)entry % getpagesize();
    CHECK(mprotect(page, entry + sizeof jump - page, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    memcpy(entry, jump, sizeof jump);
}

static void check_traffic_is_hooked(struct ibv_context *context)
{
    check_traffic(context);
    CHECK(shared_mappings_seen > 0);
}

static void overwrite_mmap_first(void)
{
    overwrite_mmap();
    check_traffic_is_hooked(open_device());
}

static void overwrite_mmap_later(void)
{
    struct ibv_context *context = open_and_use();
    overwrite_mmap();
    check_traffic_is_hooked(context);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"large-registration", large_registration},
        {"huge-pages", huge_pages},
        {"overwrite-mmap-first", overwrite_mmap_first},
        {"overwrite-mmap-later", overwrite_mmap_later},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
