/* Allocations and IPC.
 *
 * Memory is part of one sparse file, mapped in two arenas. Callers get addresses in the first,
 * where device memory has no access rights. The stand-in uses the second. An address is reused at
 * once, but a part of the file never is, so a stale IPC mapping reads zeros. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)64 << 10)
#define PAGES ((size_t)1 << 18)
#define ARENA (PAGE * PAGES)

enum kind { DEVICE, POOLED, IMPORTED, MANAGED, PINNED };

/* Also the content of an IPC handle. */
struct origin {
    pid_t process;
    int file;
    off_t offset;
    size_t size;
    char *address;
};

struct allocation {
    enum kind kind;
    int device;
    char *address;
    unsigned long long id;
    struct origin origin;
};

static char *arena;
static struct allocation *pages[PAGES];
static size_t pages_used;
static int file;
static off_t file_size;
static unsigned long long last_id;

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
    return allocation && (const char *)address < allocation->address + allocation->origin.size
               ? allocation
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

void *memory_reach(const void *address, size_t size, int device)
{
    const struct allocation *allocation = find(address);
    if (!allocation ||
        size > allocation->origin.size - (size_t)((const char *)address - allocation->address))
        violation("the GPU touches %zu bytes at %p, which are not all allocated", size, address);
    if (device >= 0 && allocation->kind < MANAGED && allocation->device != device)
        violation("a kernel on device %d touches memory of device %d", device, allocation->device);
    return (char *)address + ARENA;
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
    size_t page = (size_t)(allocation->address - arena) / PAGE;
    size_t end = page + pages_for(allocation->origin.size);
    do
        pages[page] = value;
    while (++page < end);
    pages_used = end > pages_used ? end : pages_used;
}

static struct allocation *place(enum kind kind, struct origin origin, int descriptor)
{
    if (!arena)
        arena = map(NULL, 2 * ARENA, PROT_NONE, -1, 0);
    size_t count = pages_for(origin.size), end = 0;
    for (size_t run = 0; run < count; end++) {
        if (end == PAGES)
            return NULL;
        run = pages[end] ? 0 : run + 1;
    }
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return NULL;
    *allocation = (struct allocation){kind, current_context()->device, arena + (end - count) * PAGE,
                                      ++last_id, origin};
    set_pages(allocation, allocation);
    int access = PROT_READ | PROT_WRITE;
    map(allocation->address + ARENA, count * PAGE, access, descriptor, origin.offset);
    if (kind >= MANAGED)
        map(allocation->address, count * PAGE, access, descriptor, origin.offset);
    return allocation;
}

static CUresult allocate(enum kind kind, size_t size, void *result)
{
    if (size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (file_size == 0)
        file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    struct origin origin = {getpid(), file, file_size, size, NULL};
    file_size += (off_t)(pages_for(size) * PAGE);
    struct allocation *allocation = ftruncate(file, file_size) ? NULL : place(kind, origin, file);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocation->origin.address = allocation->address;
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
    size_t size = pages_for(allocation->origin.size) * PAGE;
    map(allocation->address, size, PROT_NONE, -1, 0);
    map(allocation->address + ARENA, size, PROT_NONE, -1, 0);
    if (allocation->kind != IMPORTED)
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, allocation->origin.offset,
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
    static const struct allocation unknown = {.kind = IMPORTED, .device = -2};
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
            *(CUcontext *)data[i] = found && it->kind != POOLED ? context_of(it->device) : NULL;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID)
            memcpy(data[i], &it->id, sizeof it->id);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            memcpy(data[i], &it->address, sizeof it->address);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)data[i] = it->origin.size;
        else
            violation("pointer attribute %d is not modelled", attributes[i]);
    }
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    CALL(true);
    const struct allocation *allocation = find(pointer_to(dptr));
    if (!allocation || allocation->kind != DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(pHandle, &allocation->origin, sizeof allocation->origin);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags)
{
    CALL(true);
    struct origin origin;
    memcpy(&origin, &handle, sizeof origin);
    if (origin.process == getpid() || Flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return CUDA_ERROR_INVALID_CONTEXT;
    for (size_t page = 0; page < pages_used; page++)
        if (pages[page] && pages[page]->origin.process == origin.process &&
            pages[page]->origin.address == origin.address &&
            pages[page]->origin.offset != origin.offset)
            return CUDA_ERROR_ALREADY_MAPPED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", origin.process, origin.file);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return CUDA_ERROR_INVALID_HANDLE;
    const struct allocation *allocation = place(IMPORTED, origin, descriptor);
    close(descriptor);
    *pdptr = allocation ? (CUdeviceptr)allocation->address : 0;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): `pages` holds it */
    return allocation ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    CALL(true);
    return release(pointer_to(dptr), 1 << IMPORTED, false);
}
