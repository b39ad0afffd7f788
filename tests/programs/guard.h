// What the guard tests need to see the proxy's traces in their own process, and to make raw calls.
#pragma once

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include "verbs.h"

// The halves of the window.
#define SEALED "rdmaproxy-window"
#define OUTPUTS "rdmaproxy-outputs"
// The code of a delegate's sealed loop, and a node's mailbox.
#define LOOP "rdmaproxy-loop"
#define MAILBOX "rdmaproxy-mailbox"

struct mapping {
    char *start;
    size_t size;
    char file[64];
};

// The first mapping whose name holds `name`, or zeros.
static inline struct mapping find_mapping(const char *name)
{
    struct mapping found = {0};
    char line[512], *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (!found.start && fgets(line, sizeof line, maps)) {
        if (strstr(line, name) && sscanf(line, "%p-%p", &found.start, &end) == 2) {
            found.size = end - found.start;
            sprintf(found.file, "/proc/self/map_files/%lx-%lx", (long)found.start, (long)end);
        }
    }
    fclose(maps);
    return found;
}

// The delegate, in a process that has forked none before it.
static inline pid_t first_child(void)
{
    pid_t child;
    FILE *children = fopen("/proc/thread-self/children", "r");
    CHECK(children && fscanf(children, "%d", &child) == 1);
    fclose(children);
    return child;
}

struct call {
    uint16_t length, object, method, attribute_count;
    uint64_t reserved1;
    uint32_t driver, reserved2;
    struct ib_uverbs_attr attributes[4];
};

static inline struct call new_call(uint16_t object, uint16_t method)
{
    return (struct call){offsetof(struct call, attributes), object, method, .driver = RDMA_DRIVER_RXE};
}

static inline struct ib_uverbs_attr attribute(uint16_t id, uint16_t length, uint64_t data)
{
    return (struct ib_uverbs_attr){.attr_id = id, .len = length, .flags = UVERBS_ATTR_F_MANDATORY, .data = data};
}

static inline void add(struct call *call, uint16_t id, uint16_t length, uint64_t data)
{
    call->attributes[call->attribute_count++] = attribute(id, length, data);
    call->length += sizeof call->attributes[0];
}
