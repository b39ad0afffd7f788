// Runs the whole of ncclCommInitRank with a stand-in GPU: the bootstrap, the topology from /sys, the search for rings
// and trees, and their connections over InfiniBand. No collective can follow, since that takes a real GPU.
//
//   nccl_init RANK RANKS
//
// Rank 0 prints the communicator's address, and the others read it. Each rank then waits for a line, so that all can
// begin together, prints how long the call took, and waits again before it destroys the communicator. With
// $PRINT_XML, rank 0 also prints the topology and the graph that NCCL found. With $NO_DMA_BUF, NCCL takes the NIC
// for one that cannot register dma-bufs, for which it has no variable of its own.
//
// flags: -pthread -rdynamic -Wl,-soname,libnvidia-ml.so.1
#include "nccl_gpu.h"

#include <time.h>

static const char *const dump_variables[] = {"NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", NULL};

static double milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void configure(const char *rank)
{
    // Ranks on different hosts must use the network, and a failure of InfiniBand must not fall back to sockets.
    setenv("NCCL_HOSTID", rank, 1);
    setenv("NCCL_NET", "IB", 1);
    // Connect now, and not at the first collective.
    setenv("NCCL_RUNTIME_CONNECT", "0", 1);
    // The stand-in GPU has only cudaMalloc.
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    setenv("NCCL_CUMEM_HOST_ENABLE", "0", 1);
}

static void ask_for_dumps(void)
{
    for (const char *const *variable = dump_variables; *variable; variable++) {
        char path[32];
        sprintf(path, "/proc/self/fd/%d", memfd_create(*variable, 0));
        setenv(*variable, path, 1);
    }
}

static void print_dumps(void)
{
    for (const char *const *variable = dump_variables; *variable; variable++) {
        FILE *file = fopen(getenv(*variable), "r");
        CHECK(file);
        for (int byte; (byte = getc(file)) != EOF;)
            putchar(byte);
        fclose(file);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    int rank = atoi(argv[1]), ranks = atoi(argv[2]), prints_xml = rank == 0 && getenv("PRINT_XML");
    configure(argv[1]);
    if (prints_xml)
        ask_for_dumps();
    load_nccl();
    install_gpu();
    if (getenv("NO_DMA_BUF"))
        divert(nccl_symbol("_Z19ncclIbDmaBufSupporti"), refuse);
    int (*get_unique_id)(struct address *) = dlsym(nccl.handle, "ncclGetUniqueId");
    int (*init_rank)(void **communicator, int ranks, struct address, int rank) = dlsym(nccl.handle, "ncclCommInitRank");
    int (*destroy)(void *communicator) = dlsym(nccl.handle, "ncclCommDestroy");

    struct address address;
    if (rank == 0) {
        NCCL(get_unique_id(&address));
        print_address(&address);
    } else {
        address = read_address();
    }
    puts("ready");
    getchar();

    void *communicator;
    double start = milliseconds();
    NCCL(init_rank(&communicator, ranks, address, rank));
    printf("ncclCommInitRank: %.0f ms\n", milliseconds() - start);
    wait_for_test();
    NCCL(destroy(communicator));
    if (prints_xml)
        print_dumps();
    finish();
}
