/* Loads the CUDA module, opens GPUs and pools their memory. */
#include "gpu/devices.h"

#include "base/text.h"
#include "gpu/work.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK_MIN (4 * KIB)
#define SLAB_MIN (4 * MIB)

/* One allocation, cut into blocks of one size. */
struct slab {
    struct slab *next;
    struct context *context;
    struct block blocks[];
};

/* The module lies beside this library, wherever that was installed. */
static void find_module(char path[PATH_MAX])
{
    static const char anchor;
    Dl_info self;
    const char *slash = dladdr(&anchor, &self) ? strrchr(self.dli_fname, '/') : NULL;
    text_format(path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - self.dli_fname) : 0,
                slash ? self.dli_fname : "", DRIVER_MODULE);
}

bool devices_have_module(void)
{
    char path[PATH_MAX];
    find_module(path);
    return access(path, R_OK) == 0;
}

/* It is never unloaded. */
static const struct driver *load_driver(struct fault *fault)
{
    char path[PATH_MAX];
    find_module(path);
    void *module = dlopen(path, RTLD_NOW);
    const struct driver *driver = module ? dlsym(module, DRIVER_SYMBOL) : NULL;
    if (driver && strcmp(driver->version, CONVOY_VERSION) == 0)
        return driver;
    fault_set(fault, CONVOY_ERR_UNSUPPORTED, CONVOY_ANY_PEER,
              "this build has no CUDA support (%s); configure it with --with-cuda",
              driver ? DRIVER_MODULE " is of another version" : dlerror());
    return NULL;
}

static void set_out_of_memory(struct fault *fault)
{
    fault_set(fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
}

struct devices *devices_create(const struct settings *settings, convoy_id self, struct fault *fault)
{
    const struct driver *driver = load_driver(fault);
    if (!driver)
        return NULL;
    struct devices *devices = calloc(1, sizeof *devices);
    if (!devices) {
        set_out_of_memory(fault);
        return NULL;
    }
    devices->driver = driver;
    devices->settings = settings;
    devices->self = self;
    list_init(&devices->views);
    list_init(&devices->delegates);
    for (int i = 0; i < BLOCK_CLASSES; i++)
        list_init(&devices->spare_blocks[i]);
    return devices;
}

bool devices_check(const struct devices *devices, int error, int gpu, const char *action,
                   struct fault *fault)
{
    if (likely(!error) || fault->status != CONVOY_OK)
        return !error;
    bool out_of_memory;
    const char *name = devices->driver->describe(error, &out_of_memory);
    fault_set(fault, out_of_memory ? CONVOY_ERR_RESOURCE : CONVOY_ERR_DEVICE, CONVOY_ANY_PEER,
              "GPU %d failed to %s: %s", gpu - 1, action, name);
    return false;
}

/* The driver's own error speaks only of a bad image, or of none for this GPU. */
static void explain_loading(const struct devices *devices, struct fault *fault)
{
    int driver, compiler;
    devices->driver->find_releases(&driver, &compiler);
    if (driver < compiler)
        text_append(fault->text, sizeof fault->text,
                    "; the driver, for CUDA %d.%d, is too old for code from CUDA %d.%d: update it, "
                    "or build Convoy with an older toolkit",
                    driver / 1000, driver % 1000 / 10, compiler / 1000, compiler % 1000 / 10);
    else
        text_append(fault->text, sizeof fault->text, " (see --with-cuda-arch)");
}

bool devices_open(struct devices *devices, int gpu, struct fault *fault)
{
    if (gpu < 1 || gpu >= GPU_LIMIT) {
        fault_set(fault, CONVOY_ERR_UNSUPPORTED, CONVOY_ANY_PEER,
                  "GPU %d is not among the first %d", gpu - 1, GPU_LIMIT - 1);
        return false;
    }
    struct context **context = &devices->gpus[gpu].context;
    if (*context || devices_check(devices, devices->driver->open(gpu - 1, context), gpu,
                                  "load Convoy's kernels", fault))
        return true;
    if (fault->status == CONVOY_ERR_DEVICE)
        explain_loading(devices, fault);
    return false;
}

int devices_copy(const struct devices *devices, int gpu, char *on_gpu, void *on_host, size_t size,
                 enum layout_access access)
{
    struct context *context = devices->gpus[gpu].context;
    struct layout place = {.contiguous = true};
    place.data = on_gpu;
    int error = devices->driver->copy(context, LANE_IN, &place, 0, size, on_host, access);
    return error ? error : devices->driver->drain(context, LANE_IN);
}

void devices_drain(struct devices *devices)
{
    for (int gpu = 1; gpu < GPU_LIMIT; gpu++)
        for (int lane = 0; lane < LANES && devices->gpus[gpu].context; lane++)
            devices->driver->drain(devices->gpus[gpu].context, (enum lane)lane);
}

void devices_destroy(struct devices *devices)
{
    const struct driver *driver = devices->driver;
    for (struct slab *slab; (slab = devices->slabs); free(slab)) {
        devices->slabs = slab->next;
        driver->release(slab->context, slab->blocks->memory);
    }
    for (struct gpu *gpu = devices->gpus; gpu < devices->gpus + GPU_LIMIT; gpu++) {
        for (struct mark *mark; (mark = gpu->spare_marks); free(mark)) {
            gpu->spare_marks = mark->next;
            if (mark->event)
                driver->destroy_event(gpu->context, mark->event);
        }
        if (gpu->context)
            driver->close(gpu->context);
    }
    free(devices);
}

static struct list *spares_of(struct devices *devices, size_t size)
{
    return &devices->spare_blocks[__builtin_ctzl(size)];
}

static void add_slab(struct devices *devices, size_t size, struct fault *fault)
{
    int gpu = 1;
    while (!devices->gpus[gpu].context)
        gpu++;
    size_t count = DIVIDE_UP(SLAB_MIN, size);
    struct slab *slab = malloc(sizeof *slab + count * sizeof *slab->blocks);
    if (!slab) {
        set_out_of_memory(fault);
        return;
    }
    void *memory;
    *slab = (struct slab){.context = devices->gpus[gpu].context};
    if (!devices_check(devices, devices->driver->allocate(slab->context, count * size, &memory),
                       gpu, "pin host memory", fault)) {
        free(slab);
        return;
    }
    slab->next = devices->slabs;
    devices->slabs = slab;
    for (size_t i = 0; i < count; i++) {
        slab->blocks[i] = (struct block){.memory = (char *)memory + i * size, .size = size};
        list_append(spares_of(devices, size), &slab->blocks[i].node);
    }
}

struct block *block_take(struct devices *devices, size_t size, struct fault *fault)
{
    size_t rounded = BLOCK_MIN;
    while (rounded < size)
        rounded *= 2;
    struct list *spares = spares_of(devices, rounded);
    if (list_empty(spares))
        add_slab(devices, rounded, fault);
    struct block *block = list_first(spares, struct block, node);
    if (!block)
        return NULL;
    list_remove(&block->node);
    devices->pinned_in_use += rounded;
    return block;
}

void block_give_back(struct devices *devices, struct block *block)
{
    list_remove(&block->node);
    list_prepend(spares_of(devices, block->size), &block->node); /* first: it is cached */
    devices->pinned_in_use -= block->size;
}
