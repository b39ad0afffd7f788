// Processes that change their user, limits or placement after opening a device.
// flags: -libverbs
#include <linux/capability.h>
#include <sched.h>
#include <sys/syscall.h>

#include "verbs.h"

#define USER 1000

static void become_user(void)
{
    CHECK(setgid(USER) == 0 && setuid(USER) == 0);
}

static void change_user(void)
{
    set_soft_limit(RLIMIT_MEMLOCK, MIB);
    struct ibv_context *context = open_and_use();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    report("root, over the limit", can_register(pd, 4 * MIB));
    CHECK(seteuid(USER) == 0);
    report("effective user, over the limit", can_register(pd, 4 * MIB));
    CHECK(seteuid(0) == 0);
    report("root again, over the limit", can_register(pd, 4 * MIB));
    become_user();
    report("user, over the limit", can_register(pd, 4 * MIB));
    report("user, within the limit", can_register(pd, 512 * KIB));
    check_receives(context);
}

static void change_memlock(void)
{
    become_user();
    set_soft_limit(RLIMIT_MEMLOCK, MIB);
    struct ibv_context *context = open_and_use();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    CHECK(pd);
    report("4 MiB of 1", can_register(pd, 4 * MIB));
    set_soft_limit(RLIMIT_MEMLOCK, 6 * MIB);
    report("4 MiB of 6", can_register(pd, 4 * MIB));
    CHECK(register_memory(pd, map_memory(4 * MIB, 0), 4 * MIB));
    report("another 4 MiB of 6", can_register(pd, 4 * MIB));
    check_traffic(context);
    set_soft_limit(RLIMIT_MEMLOCK, 0);
    report("4 KiB of none", can_register(pd, 4 * KIB));
}

static void set_capabilities(uint32_t effective)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    CHECK(syscall(SYS_capget, &header, sets) == 0);
    sets[0].effective = effective, sets[1].effective = 0;
    CHECK(syscall(SYS_capset, &header, sets) == 0);
}

// The user stays the same, and in the end so do the capabilities.
static void change_capabilities(void)
{
    set_soft_limit(RLIMIT_MEMLOCK, MIB);
    struct ibv_pd *pd = ibv_alloc_pd(open_and_use());
    CHECK(pd);
    set_capabilities(0);
    report("without IPC_LOCK", can_register(pd, 4 * MIB));
    set_capabilities(1 << CAP_IPC_LOCK);
    report("with it", can_register(pd, 4 * MIB));
    CHECK(unshare(CLONE_NEWUSER) == 0);
    set_capabilities(1 << CAP_IPC_LOCK);
    report("with it in a user namespace", can_register(pd, 4 * MIB));
}

static void change_affinity(void)
{
    struct ibv_context *context = open_and_use();
    cpu_set_t wanted, actual;
    CPU_ZERO(&wanted);
    CPU_SET(1, &wanted);
    CHECK(sched_setaffinity(0, sizeof wanted, &wanted) == 0);
    check_traffic(context);
    CHECK(sched_getaffinity(0, sizeof actual, &actual) == 0 && CPU_EQUAL(&wanted, &actual));
    wait_for_test();
}

// The test moves this process into a cgroup that allows few objects.
static void change_cgroup(void)
{
    struct ibv_context *context = open_and_use();
    struct ibv_pd *pds[50];
    int count = 0;
    wait_for_test();
    while (count < 50 && (pds[count] = ibv_alloc_pd(context)))
        count++;
    printf("%d PDs, then %s\n", count, strerrorname_np(errno));
    while (count)
        CHECK(ibv_dealloc_pd(pds[--count]) == 0);
    check_traffic(context);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        {"setuid", change_user},
        {"capset", change_capabilities},
        {"setrlimit", change_memlock},
        {"affinity", change_affinity},
        {"cgroup", change_cgroup},
        {0},
    };
    return run_scenario(argc, argv, scenarios);
}
