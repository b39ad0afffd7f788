// Does what a program does that has NCCL built in: it loads libibverbs, opens a device, and then reads NCCL_GIN_TYPE.
#include <dlfcn.h>

#include "scenario.h"

int main(void)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    CHECK(verbs);
    void **(*list_devices)(int *) = dlvsym(verbs, "ibv_get_device_list", "IBVERBS_1.1");
    void *(*open_device)(void *) = dlvsym(verbs, "ibv_open_device", "IBVERBS_1.1");
    void **devices = list_devices(NULL);
    CHECK(devices && *devices && open_device(*devices));
    puts(getenv("NCCL_GIN_TYPE") ?: "unset");
    return 0;
}
