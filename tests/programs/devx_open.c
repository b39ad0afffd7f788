// Opens the first device and insists on DEVX, as NVSHMEM does.
// flags: -libverbs -lmlx5
#include <infiniband/mlx5dv.h>

#include "scenario.h"

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && *devices);
    struct mlx5dv_context_attr attr = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    report("open", mlx5dv_open_device(*devices, &attr) != NULL);
    return 0;
}
