// Moves checked messages through NCCL's own InfiniBand transport, on its first device. It needs no GPU.
//
//   nccl_transport receive|send host|dma-buf...    The receiver prints its address, and the sender reads it. Every size
//                                                  of message then goes between buffers of each kind that is named.
//   nccl_transport gin-type                        Prints NCCL_GIN_TYPE as NCCL reads it: -1 if it is not set.
#include "nccl.h"
#include "udmabuf.h"

#include <inttypes.h>

enum { HOST_MEMORY = 1, GPU_MEMORY = 2, DMA_BUF = 4 };
enum { TAG = 7 };

// ncclNetProperties_v12_t
struct properties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, is_registration_global, forces_flush, speed, port;
    char others[256];
};

// The start of ncclNet_v12_t.
static const struct {
    const char *name;
    int (*init)(void **context, uint64_t communicator, int *traffic_class, void *logger, void *profiler);
    int (*count_devices)(int *count);
    int (*get_properties)(int device, struct properties *);
    int (*listen)(void *context, int device, struct address *, void **listener);
    int (*connect)(void *context, int device, struct address *, void **connection, void **offload);
    int (*accept)(void *listener, void **connection, void **offload);
    int (*register_memory)(void *connection, void *start, size_t size, int kind, void **region);
    int (*register_dma_buf)(void *connection, void *start, size_t size, int kind, uint64_t offset, int, void **region);
    int (*deregister)(void *connection, void *region);
    int (*send)(void *connection, void *start, size_t size, int tag, void *region, void *profile, void **request);
    int (*receive)(void *connection, int count, void **starts, size_t *sizes, int *tags, void **regions,
                   void **profiles, void **request);
    void *flush;
    int (*test)(void *request, int *is_done, int *size);
    int (*close_sender)(void *connection);
    int (*close_receiver)(void *connection);
    int (*close_listener)(void *listener);
} *transport;

static int is_sender;

// NCCL's calls never block. The guest has one CPU, which the other side needs.
static void pause_briefly(void)
{
    usleep(2000);
}

static void *start_transport(void)
{
    void *context;
    int count, any_traffic_class = -1;
    transport = nccl_symbol("ncclNetIb");
    NCCL(transport->init(&context, 1, &any_traffic_class, NULL, NULL));
    NCCL(transport->count_devices(&count));
    for (int index = 0; index < count; index++) {
        struct properties device;
        NCCL(transport->get_properties(index, &device));
        printf("device %d: %s port %d at %s, GUID %" PRIx64 ", %d Mb/s\n", index, device.name, device.port,
               device.pci_path, device.guid, device.speed);
        printf("dma-buf %d: %s\n", index, device.memory_kinds & DMA_BUF ? "yes" : "no");
    }
    CHECK(count > 0);
    return context;
}

static void *connect_to_peer(void *context)
{
    void *listener, *connection = NULL, *offload = NULL;
    struct address address = {0};
    if (is_sender) {
        address = read_address();
        for (; !connection; pause_briefly())
            NCCL(transport->connect(context, 0, &address, &connection, &offload));
    } else {
        NCCL(transport->listen(context, 0, &address, &listener));
        print_address(&address);
        for (; !connection; pause_briefly())
            NCCL(transport->accept(listener, &connection, &offload));
        NCCL(transport->close_listener(listener));
    }
    return connection;
}

// Never 0, and different for each size, so that a stale or misplaced page shows.
static unsigned char expected_byte(size_t size, size_t index)
{
    return (index + size) % 251 + 1;
}

// Sends or receives one message. The receiver offers its whole buffer, of which the rest must stay untouched.
static void transfer(void *connection, unsigned char *buffer, void *region, size_t size)
{
    void *request = NULL, *profile = NULL;
    int is_done = 0, transferred = -1;
    memset(buffer, 0, MIB);
    for (size_t index = 0; is_sender && index < size; index++)
        buffer[index] = expected_byte(size, index);
    for (; !request; pause_briefly())
        NCCL(is_sender ? transport->send(connection, buffer, size, TAG, region, NULL, &request)
                       : transport->receive(connection, 1, &(void *){buffer}, &(size_t){MIB}, &(int){TAG}, &region,
                                            &profile, &request));
    for (; !is_done; pause_briefly())
        NCCL(transport->test(request, &is_done, &transferred));
    CHECK((size_t)transferred == size);
    for (size_t index = 0; index < MIB; index++)
        CHECK(buffer[index] == (index < size ? expected_byte(size, index) : 0));
}

static void transfer_all_sizes(void *connection, const char *kind)
{
    static const size_t sizes[] = {0, 1, 255, 4 * KIB, 4 * KIB + 1, 100000, MIB};
    unsigned char *buffer;
    void *region;
    size_t total = 0;
    if (strcmp(kind, "dma-buf") == 0) {
        struct exportable memory = map_exportable(MIB);
        int dma_buf = export_dma_buf(&memory, 0, MIB);
        buffer = memory.start;
        NCCL(transport->register_dma_buf(connection, buffer, MIB, GPU_MEMORY, 0, dma_buf, &region));
        CHECK(close(dma_buf) == 0);
    } else {
        CHECK(strcmp(kind, "host") == 0 && (buffer = aligned_alloc(4 * KIB, MIB)));
        NCCL(transport->register_memory(connection, buffer, MIB, HOST_MEMORY, &region));
    }
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        transfer(connection, buffer, region, sizes[index]);
        total += sizes[index];
    }
    // The buffer is kept, since NCCL would take another at the same address for the same memory.
    NCCL(transport->deregister(connection, region));
    printf("%s: %zu bytes\n", kind, total);
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    load_nccl();
    if (strcmp(argv[1], "gin-type") == 0) {
        int64_t (*gin_type)(void) = nccl_symbol("_Z16ncclParamGinTypev");
        printf("%" PRId64 "\n", gin_type());
        return 0;
    }
    is_sender = strcmp(argv[1], "send") == 0;
    void *connection = connect_to_peer(start_transport());
    for (char **kind = argv + 2; *kind; kind++)
        transfer_all_sizes(connection, *kind);
    // The peer may still need this side's acknowledgement.
    wait_for_test();
    NCCL(is_sender ? transport->close_sender(connection) : transport->close_receiver(connection));
    finish();
}
