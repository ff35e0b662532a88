/* Caches IPC handles and mappings. Both go by an allocation's id, since a freed address soon comes
 * back as other memory. */
#include "device/loans.h"

#include "base/clock.h"

#include <stdlib.h>

enum { IMPORTS_KEPT = 1024 };

/* The list has the most recently used first. */
struct import {
    struct list node;
    convoy_id lender;
    int gpu;
    struct allocation allocation;
    void *memory;
    int64_t used;
};

bool loan_make(struct devices *devices, int gpu, const void *address, size_t size,
               struct loan *loan)
{
    struct allocation *allocation = &loan->allocation;
    if (!devices->driver->identify(address, allocation))
        return false;
    loan->offset = (uintptr_t)address - allocation->base;
    loan->size = size;
    if (size > allocation->size - loan->offset)
        return false;
    struct allocation *kept = &devices->exports[allocation->id % EXPORTS_KEPT];
    if (kept->id == allocation->id && kept->base == allocation->base)
        *allocation = *kept;
    else if (devices->driver->export(devices->gpus[gpu].context, allocation) == 0)
        *kept = *allocation;
    else
        return false;
    return true;
}

static void unmap(struct devices *devices, struct import *import)
{
    struct context *context = devices->gpus[import->gpu].context;
    devices->driver->drain(context, LANE_IN);
    devices->driver->unmap(context, import->memory);
    list_remove(&import->node);
    devices->import_count--;
    free(import);
}

static bool overlap(const struct allocation *a, const struct allocation *b)
{
    return a->base < b->base + b->size && b->base < a->base + a->size;
}

/* Also unmaps what the lender must have freed, which the driver may refuse to map over. */
static struct import *find(struct devices *devices, int gpu, convoy_id lender,
                           const struct allocation *allocation)
{
    list_each_safe (struct import, import, &devices->imports, node) {
        if (import->lender != lender || !overlap(&import->allocation, allocation))
            continue;
        if (import->allocation.id != allocation->id)
            unmap(devices, import);
        else if (import->gpu == gpu)
            return import;
    }
    return NULL;
}

static struct import *add(struct devices *devices, int gpu, convoy_id lender,
                          const struct allocation *allocation, struct fault *fault)
{
    if (devices->import_count == IMPORTS_KEPT)
        unmap(devices, container_of(devices->imports.previous, struct import, node));
    struct import *import = malloc(sizeof *import);
    if (!import) {
        fault_set(fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
        return NULL;
    }
    *import = (struct import){.lender = lender, .gpu = gpu, .allocation = *allocation};
    int error = devices->driver->map(devices->gpus[gpu].context, allocation, &import->memory);
    if (!devices_check(devices, error, gpu, "map a peer's memory", fault)) {
        free(import);
        return NULL;
    }
    list_init(&import->node);
    devices->import_count++;
    return import;
}

void *loan_map(struct devices *devices, int gpu, convoy_id lender, const struct loan *loan,
               struct fault *fault)
{
    struct import *import = find(devices, gpu, lender, &loan->allocation);
    if (!import && !(import = add(devices, gpu, lender, &loan->allocation, fault)))
        return NULL;
    list_remove(&import->node);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed has left the list */
    list_append(devices->imports.next, &import->node);
    import->used = clock_now();
    return (char *)import->memory + loan->offset;
}

void loans_expire(struct devices *devices, convoy_id lender, int64_t time)
{
    list_each_safe (struct import, import, &devices->imports, node)
        if ((lender == CONVOY_ANY_PEER || import->lender == lender) && import->used < time)
            unmap(devices, import);
}
