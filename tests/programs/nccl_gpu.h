// A stand-in for one NVIDIA GPU at the PCI address $GPU_ADDRESS: enough of CUDA and NVML for NCCL to make a
// communicator. Its memory is the host's, exported by udmabuf, and it runs no kernel.
//
// NCCL has CUDA's runtime built in, so `install_gpu` overwrites the start of those functions with jumps, in this
// process's memory. The program must be linked to export the NVML functions, under the name libnvidia-ml.so.1.
#pragma once

#include <pthread.h>

#include "nccl.h"
#include "udmabuf.h"

enum { CUDA_VERSION = 12090, CUDA_NOT_SUPPORTED = 801 };
// Those of an H100.
enum { COMPUTE_MAJOR = 9, SHARED_MEMORY = 227 * 1024, PCIE_GENERATION = 5, PCIE_LANES = 16 };

static struct allocation {
    struct exportable memory;
    struct allocation *next;
} *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

// Each function below returns CUDA's or NVML's status, and ignores the arguments after those that it declares.
static int succeed(void)
{
    return 0;
}

static int refuse(void)
{
    return CUDA_NOT_SUPPORTED;
}

// Defines a function that stores one value through its argument `out`.
#define ANSWER(name, value, ...) \
    int name(__VA_ARGS__)        \
    {                            \
        *out = value;            \
        return 0;                \
    }
#define UNUSED __attribute__((unused))

// Any handle but NULL will do for a device, context, stream, event or pool.
#define HANDLE ((void *)&allocations)

static ANSWER(get_zero, 0, int *out)
static ANSWER(get_one, 1, int *out)
static ANSWER(get_version, CUDA_VERSION, int *out)
static ANSWER(get_handle, HANDLE, void **out)
static ANSWER(get_capture_status, 0, void *stream UNUSED, int *out)
static ANSWER(get_device_pointer, host, void **out, void *host)
static ANSWER(get_driver_error, "the stand-in GPU lacks this", int error UNUSED, const char **out)

ANSWER(nvmlDeviceGetCount_v2, 1, unsigned *out)
ANSWER(nvmlDeviceGetHandleByIndex, HANDLE, unsigned index UNUSED, void **out)
ANSWER(nvmlDeviceGetHandleByPciBusId, HANDLE, const char *address UNUSED, void **out)
ANSWER(nvmlDeviceGetP2PStatus, 0, void *one UNUSED, void *other UNUSED, int capability UNUSED, int *out)
ANSWER(nvmlDeviceGetCurrPcieLinkGeneration, PCIE_GENERATION, void *device UNUSED, unsigned *out)
ANSWER(nvmlDeviceGetCurrPcieLinkWidth, PCIE_LANES, void *device UNUSED, unsigned *out)
int nvmlInit_v2(void) __attribute__((alias("succeed")));

const char *nvmlErrorString(void)
{
    return "the stand-in GPU lacks this";
}

int nvmlDeviceGetCudaComputeCapability(void *device UNUSED, int *major, int *minor)
{
    *major = COMPUTE_MAJOR;
    *minor = 0;
    return 0;
}

// nvmlPciInfo_t
struct pci_info {
    char short_address[16];
    unsigned domain, bus, slot, device_and_vendor, subsystem;
    char address[32];
};
ANSWER(nvmlDeviceGetPciInfo_v3, (struct pci_info){.device_and_vendor = 0x233010de}, void *device UNUSED,
       struct pci_info *out)

static int get_attribute(int *out, int attribute)
{
    enum { MAJOR = 75, MOST_SHARED_MEMORY = 97, GPU_DIRECT_RDMA = 116, EXPORTS_DMA_BUF = 124 };
    static const int values[] = {
        [MAJOR] = COMPUTE_MAJOR, [MOST_SHARED_MEMORY] = SHARED_MEMORY, [GPU_DIRECT_RDMA] = 1, [EXPORTS_DMA_BUF] = 1};
    *out = attribute <= EXPORTS_DMA_BUF ? values[attribute] : 0;
    return 0;
}

static int get_pci_address(char *out, int size)
{
    snprintf(out, size, "%s", getenv("GPU_ADDRESS"));
    return 0;
}

// NCCL refuses two ranks on one GPU, so each host's has its own UUID.
static int get_uuid(char out[16])
{
    strncpy(out, getenv("NCCL_HOSTID"), 15);
    return 0;
}

// The start of cudaDeviceProp, which is all that NCCL reads.
struct device_properties {
    char name[256], uuid_and_luid[32];
    size_t memory_size;
};
static ANSWER(get_properties, ((struct device_properties){"stand-in", "", 1024 * MIB}), struct device_properties *out)

// The start of cudaFuncAttributes.
struct kernel_sizes {
    size_t shared, constant, local;
};
static ANSWER(get_kernel_sizes, (struct kernel_sizes){0}, struct kernel_sizes *out)

static int copy_memory(void *to, const void *from, size_t size)
{
    memmove(to, from, size);
    return 0;
}

static int set_memory(void *start, int byte, size_t size)
{
    memset(start, byte, size);
    return 0;
}

static int allocate(void **out, size_t size)
{
    struct allocation *new = malloc(sizeof *new);
    new->memory = map_exportable(size ? size : 1);
    *out = new->memory.start;
    pthread_mutex_lock(&allocations_lock);
    new->next = allocations;
    allocations = new;
    return pthread_mutex_unlock(&allocations_lock);
}

// Returns the link to the allocation that holds `address`. The caller has the lock.
static struct allocation **allocation_of(const unsigned char *address)
{
    struct allocation **link = &allocations;
    while (*link && (size_t)(address - (*link)->memory.start) >= (*link)->memory.size)
        link = &(*link)->next;
    CHECK(*link);
    return link;
}

static int release(void *start)
{
    if (!start)
        return 0;
    pthread_mutex_lock(&allocations_lock);
    struct allocation **link = allocation_of(start), *old = *link;
    *link = old->next;
    CHECK(munmap(start, old->memory.size) == 0 && close(old->memory.file) == 0);
    free(old);
    return pthread_mutex_unlock(&allocations_lock);
}

static int export_range(int *out, unsigned char *start, size_t size)
{
    pthread_mutex_lock(&allocations_lock);
    const struct exportable *memory = &(*allocation_of(start))->memory;
    *out = export_dma_buf(memory, start - memory->start, size);
    return pthread_mutex_unlock(&allocations_lock);
}

static int get_entry_point(const char *name, void **out, uint64_t flags, int *status);

// Each function, and the names in CUDA's runtime or driver that it stands for. A name has a space on both sides.
static const struct {
    void *function;
    const char *names;
} stand_ins[] = {
    {succeed,
     " cudaSetDevice cudaGetLastError cudaDeviceSetLimit cudaDeviceSynchronize cudaFuncSetAttribute cudaHostRegister"
     " cudaHostUnregister cudaMemPoolSetAttribute cudaMemPoolDestroy cudaStreamSynchronize cudaStreamWaitEvent"
     " cudaStreamDestroy cudaEventRecord cudaEventQuery cudaEventSynchronize cudaEventDestroy"
     " cudaThreadExchangeStreamCaptureMode cuCtxSetCurrent "},
    {get_zero, " cudaGetDevice cudaDeviceGetByPCIBusId cuDeviceGet "},
    {get_one, " cudaGetDeviceCount "},
    {get_version, " cudaDriverGetVersion cudaRuntimeGetVersion "},
    {get_handle, " cudaStreamCreateWithFlags cudaEventCreate cudaEventCreateWithFlags cudaMemPoolCreate cuCtxGetCurrent "},
    {get_capture_status, " cudaStreamIsCapturing "},
    {get_device_pointer, " cudaHostGetDevicePointer "},
    {nvmlErrorString, " cudaGetErrorString "},
    {get_driver_error, " cuGetErrorString cuGetErrorName "},
    {get_attribute, " cudaDeviceGetAttribute cuDeviceGetAttribute "},
    {get_pci_address, " cudaDeviceGetPCIBusId "},
    {get_uuid, " cuDeviceGetUuid "},
    {get_properties, " cudaGetDeviceProperties_v2 "},
    {get_kernel_sizes, " cudaFuncGetAttributes "},
    {copy_memory, " cudaMemcpy cudaMemcpyAsync "},
    {set_memory, " cudaMemset cudaMemsetAsync "},
    {allocate, " cudaMalloc cudaHostAlloc "},
    {release, " cudaFree cudaFreeHost "},
    {export_range, " cuMemGetHandleForAddressRange "},
    {get_entry_point, " cudaGetDriverEntryPoint "},
};

// Returns the stand-in for a function of CUDA's, or NULL.
static void *stand_in_for(const char *name)
{
    char word[128];
    snprintf(word, sizeof word, " %s ", name);
    for (size_t index = 0; index < sizeof stand_ins / sizeof *stand_ins; index++)
        if (strstr(stand_ins[index].names, word))
            return stand_ins[index].function;
    return NULL;
}

static int get_entry_point(const char *name, void **out, uint64_t flags UNUSED, int *status)
{
    *out = stand_in_for(name) ?: refuse;
    if (status)
        *status = 0;
    return 0;
}

// Makes the function at `entry` jump to `target`.
static void divert(char *entry, void *target)
{
    // x86-64's `jmp *0(%rip)`, and the address that it reads.
    struct __attribute__((packed)) {
        unsigned char instruction[6];
        void *target;
    } jump = {{0xff, 0x25}, target};
    size_t offset = (uintptr_t)entry % (4 * KIB);
    CHECK(mprotect(entry - offset, offset + sizeof jump, PROT_READ | PROT_WRITE) == 0);
    memcpy(entry, &jump, sizeof jump);
    CHECK(mprotect(entry - offset, offset + sizeof jump, PROT_READ | PROT_EXEC) == 0);
}

static void install_gpu(void)
{
    CHECK(getenv("GPU_ADDRESS"));
    for (const ElfW(Sym) *symbol = nccl.symbols; symbol < nccl.end; symbol++) {
        const char *name = nccl.names + symbol->st_name;
        int is_cuda = ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && strncmp(name, "cuda", 4) == 0;
        void *stand_in = is_cuda ? stand_in_for(name) : NULL;
        if (stand_in)
            divert(nccl.base + symbol->st_value, stand_in);
    }
}
