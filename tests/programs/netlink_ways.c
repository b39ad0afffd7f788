// Tries each way to open RDMA netlink, and prints what libibverbs has learnt from it.
// flags: -libverbs
#include <linux/netlink.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "verbs.h"

static void say(const char *way, long result)
{
    printf("%s: %s\n", way, result >= 0 ? "open" : "closed");
}

// In a child, since a filter kills for an architecture that it does not list.
static long i386_call(int number, unsigned first, unsigned second, unsigned third)
{
    int status;
    if (fork() == 0) {
        __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
        _exit(number < 0);
    }
    CHECK(wait(&status) > 0);
    return status == 0 ? 0 : -1;
}

int main(void)
{
    char parameters[120] = {0};
    unsigned *arguments = map_memory(4 * KIB, MAP_32BIT);
    memcpy(arguments, (unsigned[]){AF_NETLINK, SOCK_RAW, NETLINK_RDMA}, 12);
    setvbuf(stdout, NULL, _IOLBF, 0);
    say("socket", socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA));
    say("high bits", syscall(SYS_socket, 1L << 32 | AF_NETLINK, SOCK_RAW, 1L << 32 | NETLINK_RDMA));
    say("io_uring", syscall(SYS_io_uring_setup, 1, parameters));
    say("i386 socket", i386_call(359, AF_NETLINK, SOCK_RAW, NETLINK_RDMA));
    say("i386 socketcall", i386_call(102, 1, (uintptr_t)arguments, 0));
    CHECK(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE) >= 0 && socket(AF_INET6, SOCK_STREAM, 0) >= 0);

    struct ibv_device **devices = ibv_get_device_list(NULL);
    for (; devices && *devices; devices++)
        printf("%s: index %d\n", ibv_get_device_name(*devices), ibv_get_device_index(*devices));
    printf("copy on fork: %d\n", ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
}
