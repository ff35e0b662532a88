/* Allocations, and memory that is mapped by hand or shared.
 *
 * Memory lies in sparse files, mapped in two arenas. Callers get addresses in the first, where
 * device memory has no access rights. The stand-in uses the second. An address is reused at once.
 */
#include "standin.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE ((size_t)64 << 10)
#define PAGES ((size_t)1 << 18)
#define ARENA (PAGE * PAGES)

#define GRANULE ((size_t)2 << 20)

enum kind { DEVICE, POOLED, RESERVED, MANAGED, PINNED };

struct allocation {
    enum kind kind;
    int device;
    char *address;
    size_t size;
    off_t offset;
    unsigned long long id;
};

/* What cuMemCreate makes: a file of its own, with this after its bytes. */
struct physical {
    int device, descriptor;
    size_t size;
};

static char *arena;
static struct allocation *pages[PAGES];
static uint8_t readers[PAGES]; /* of a reserved page: a bit for each device that has access */
static int file;
static off_t file_size;
static unsigned long long last_id;
static _Atomic long host_bytes, mappings;

long standin_host_bytes(void)
{
    return host_bytes;
}

long standin_mappings(void)
{
    return mappings;
}

void count_host_bytes(size_t size)
{
    atomic_store_explicit(&host_bytes, host_bytes + (long)size, memory_order_relaxed);
}

static char *pointer_to(CUdeviceptr address)
{
    return (char *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static size_t pages_for(size_t size)
{
    return (size + PAGE - 1) / PAGE;
}

static struct allocation *find(const void *address)
{
    size_t offset = (uintptr_t)address - (uintptr_t)arena;
    struct allocation *allocation = arena && offset < ARENA ? pages[offset / PAGE] : NULL;
    return allocation && (const char *)address < allocation->address + allocation->size ? allocation
                                                                                        : NULL;
}

bool is_pageable(const void *address)
{
    return !arena || (uintptr_t)address - (uintptr_t)arena >= ARENA;
}

bool is_on_host(const void *address)
{
    const struct allocation *allocation = find(address);
    return !allocation || allocation->kind == PINNED;
}

static size_t page_of(const void *address)
{
    return (size_t)((const char *)address - arena) / PAGE;
}

void *standin_reach(const void *address, size_t size, int device, bool by_kernel)
{
    const struct allocation *allocation = find(address);
    if (!allocation ||
        size > allocation->size - (size_t)((const char *)address - allocation->address))
        violation("the GPU touches %zu bytes at %p, which are not all allocated", size, address);
    if (by_kernel && allocation->kind < RESERVED && allocation->device != device)
        violation("a kernel on device %d touches memory of device %d", device, allocation->device);
    for (size_t page = page_of(address), last = page_of((const char *)address + size - 1);
         allocation->kind == RESERVED && page <= last; page++)
        if (!(readers[page] >> device & 1))
            violation("device %d touches %p, to which it has no access", device, address);
    if (allocation->kind == PINNED)
        count_host_bytes(size);
    return (char *)address + ARENA;
}

void *standin_bus_address(const void *address)
{
    const struct allocation *allocation = find(address);
    return allocation && allocation->kind == RESERVED ? (char *)address + ARENA : NULL;
}

static void *map(void *address, size_t size, int protection, int descriptor, off_t offset)
{
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void *mapped =
        mmap(address, size, protection, flags | (address ? MAP_FIXED : 0), descriptor, offset);
    if (mapped == MAP_FAILED)
        violation("mmap of %zu bytes failed", size);
    return mapped;
}

static void set_pages(const struct allocation *allocation, struct allocation *value)
{
    size_t page = page_of(allocation->address);
    size_t end = page + pages_for(allocation->size);
    do
        pages[page] = value;
    while (++page < end);
}

static struct allocation *place(enum kind kind, size_t size)
{
    if (!arena)
        arena = map(NULL, 2 * ARENA, PROT_NONE, -1, 0);
    size_t count = pages_for(size), end = 0;
    for (size_t run = 0; run < count; end++) {
        if (end == PAGES)
            return NULL;
        run = pages[end] ? 0 : run + 1;
    }
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return NULL;
    *allocation = (struct allocation){
        kind, current_context()->device, arena + (end - count) * PAGE, size, file_size, ++last_id};
    set_pages(allocation, allocation);
    return allocation;
}

static CUresult allocate(enum kind kind, size_t size, void *result)
{
    if (size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (file_size == 0)
        file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    size_t length = pages_for(size) * PAGE;
    struct allocation *allocation =
        ftruncate(file, file_size + (off_t)length) ? NULL : place(kind, size);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    map(allocation->address + ARENA, length, PROT_READ | PROT_WRITE, file, file_size);
    if (kind >= MANAGED)
        map(allocation->address, length, PROT_READ | PROT_WRITE, file, file_size);
    file_size += (off_t)length;
    memcpy(result, &allocation->address, sizeof allocation->address);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): `pages` holds it */
    return CUDA_SUCCESS;
}

/* `kinds` has a bit for each that the caller may release. */
static CUresult release(const void *address, unsigned kinds, bool waits)
{
    struct allocation *allocation = find(address);
    if (!allocation || allocation->address != address || !(kinds >> allocation->kind & 1))
        violation("%p is released, but is no allocation of that kind", address);
    if (waits)
        context_finish(context_of(allocation->device));
    size_t size = pages_for(allocation->size) * PAGE;
    map(allocation->address, size, PROT_NONE, -1, 0);
    map(allocation->address + ARENA, size, PROT_NONE, -1, 0);
    if (allocation->kind != RESERVED)
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, allocation->offset,
                  (off_t)size);
    set_pages(allocation, NULL);
    free(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    CALL(true);
    return allocate(DEVICE, bytesize, dptr);
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    CALL(true);
    (void)hStream;
    return allocate(POOLED, bytesize, dptr);
}

CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytesize, unsigned flags)
{
    CALL(true);
    (void)flags;
    return allocate(MANAGED, bytesize, dptr);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    CALL(true);
    if (!(Flags & CU_MEMHOSTALLOC_PORTABLE))
        violation("only portable pinned memory is modelled");
    if (is_set("STANDIN_PINNING", "waits"))
        context_finish(current_context());
    return allocate(PINNED, bytesize, pp);
}

/* UCX calls this without a context. */
CUresult cuMemFree(CUdeviceptr dptr)
{
    CALL(false);
    return release(pointer_to(dptr), 1 << DEVICE | 1 << POOLED | 1 << MANAGED, true);
}

CUresult cuMemFreeHost(void *p)
{
    CALL(true);
    return release(p, 1 << PINNED, true);
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr)
{
    CALL(false);
    static const struct allocation unknown = {.kind = RESERVED, .device = -2};
    const struct allocation *found = find(pointer_to(ptr)), *it = found ? found : &unknown;
    for (unsigned i = 0; i < numAttributes; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)data[i] = !found               ? 0
                                   : it->kind == PINNED ? CU_MEMORYTYPE_HOST
                                                        : CU_MEMORYTYPE_DEVICE;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(bool *)data[i] = it->kind == MANAGED;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)data[i] = it->device;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(CUcontext *)data[i] =
                found && it->kind != POOLED && it->kind != RESERVED ? context_of(it->device) : NULL;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID)
            memcpy(data[i], &it->id, sizeof it->id);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            memcpy(data[i], &it->address, sizeof it->address);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)data[i] = it->size;
        else
            violation("pointer attribute %d is not modelled", attributes[i]);
    }
    return CUDA_SUCCESS;
}

/* ---- Memory that is mapped by hand ---- */

static struct physical *physical_of(CUmemGenericAllocationHandle handle)
{
    return (struct physical *)pointer_to(handle);
}

static CUresult hand_out(struct physical physical, CUmemGenericAllocationHandle *handle)
{
    struct physical *copy = physical.descriptor < 0 ? NULL : malloc(sizeof *copy);
    if (!copy)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *copy = physical;
    *handle = (uintptr_t)copy;
    return CUDA_SUCCESS; /* NOLINT(clang-analyzer-unix.Malloc): the handle holds it */
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    CALL(true);
    if (size % GRANULE || flags || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        prop->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    struct physical physical = {context_of(prop->location.id)->device,
                                memfd_create("cuda-stand-in", MFD_CLOEXEC), size};
    if (pwrite(physical.descriptor, &physical, sizeof physical, (off_t)size) < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    return hand_out(physical, handle);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    CALL(true);
    close(physical_of(handle)->descriptor);
    free(physical_of(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    CALL(true);
    if (handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || flags)
        return CUDA_ERROR_INVALID_VALUE;
    int descriptor = *(int *)shareableHandle = dup(physical_of(handle)->descriptor);
    return descriptor < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    CALL(true);
    int descriptor = (int)(uintptr_t)osHandle;
    struct physical physical;
    struct stat status;
    if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(descriptor, &status) ||
        pread(descriptor, &physical, sizeof physical, status.st_size - (off_t)sizeof physical) < 0)
        return CUDA_ERROR_INVALID_VALUE;
    physical.descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    return hand_out(physical, handle);
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    CALL(true);
    if (size % GRANULE || alignment || addr || flags)
        return CUDA_ERROR_INVALID_VALUE;
    const struct allocation *allocation = place(RESERVED, size);
    *ptr = allocation ? (CUdeviceptr)allocation->address : 0;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): `pages` holds it */
    return allocation ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    CALL(true);
    (void)size;
    return release(pointer_to(ptr), 1 << RESERVED, false);
}

static struct allocation *find_reserved(CUdeviceptr address, size_t size)
{
    struct allocation *allocation = find(pointer_to(address));
    if (!allocation || allocation->kind != RESERVED ||
        find(pointer_to(address) + size - 1) != allocation)
        violation("%p is no reserved range", (void *)pointer_to(address));
    return allocation;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    CALL(true);
    const struct physical *physical = physical_of(handle);
    if (size != physical->size || offset || flags)
        return CUDA_ERROR_INVALID_VALUE;
    find_reserved(ptr, size)->device = physical->device;
    bool is_garbage =
        physical->device != current_context()->device && is_set("STANDIN_PEERS", "garbage");
    map(pointer_to(ptr) + ARENA, size, PROT_READ | PROT_WRITE,
        is_garbage ? -1 : physical->descriptor, 0);
    mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    CALL(true);
    const struct allocation *allocation = find_reserved(ptr, size);
    if (count != 1 || desc->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        desc->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return CUDA_ERROR_INVALID_VALUE;
    if (desc->location.id != allocation->device && is_set("STANDIN_PEERS", "none"))
        return CUDA_ERROR_INVALID_DEVICE;
    for (size_t i = 0; i < size / PAGE; i++)
        readers[page_of(pointer_to(ptr)) + i] |= 1U << desc->location.id;
    return CUDA_SUCCESS;
}

/* It is documented that this may wait, but not that it does: work must be over before. */
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    CALL(true);
    find_reserved(ptr, size);
    memset(&readers[page_of(pointer_to(ptr))], 0, size / PAGE);
    map(pointer_to(ptr) + ARENA, size, PROT_NONE, -1, 0);
    mappings--;
    context_finish(current_context());
    return CUDA_SUCCESS;
}
