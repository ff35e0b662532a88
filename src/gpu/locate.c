/* Asks the application's own CUDA driver about pointers. That takes one function and no header, so
 * even a build without CUDA knows a device pointer when it gets one. */
#include "gpu/locate.h"

#include "base/macros.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

/* From the driver's ABI. */
enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8, ATTRIBUTE_DEVICE_ORDINAL = 9 };
enum { TYPE_HOST = 1, TYPE_DEVICE = 2 };
typedef int get_attributes_function(unsigned count, int *names, void **values, uint64_t address);

_Atomic bool cuda_is_possible;

static get_attributes_function *_Atomic get_attributes;
static _Atomic unsigned long long loads_seen;

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

bool cuda_is_loaded(void)
{
    if (get_attributes)
        return true;
    /* A search by name opens files, so it is repeated only once the loader has added something. */
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads != loads_seen) {
        void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
        if (driver)
            get_attributes = (get_attributes_function *)dlsym(driver, "cuPointerGetAttributes");
        loads_seen = loads;
    }
    return get_attributes;
}

void locate_prepare(void)
{
    /* The last two are of WSL and of Tegra. */
    static const char *const signs[] = {"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg",
                                        "/dev/nvmap"};
    bool possible = cuda_is_loaded();
    for (size_t i = 0; i < COUNT_OF(signs) && !possible; i++)
        possible = access(signs[i], F_OK) == 0;
    if (possible)
        cuda_is_possible = true;
}

enum memory_kind locate(const void *address, int *ordinal)
{
    unsigned type = 0, managed = 0;
    int names[] = {ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED, ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&type, &managed, ordinal};
    /* It fails if nobody has initialised the driver. */
    if (!cuda_is_loaded() || get_attributes(COUNT_OF(names), names, values, (uintptr_t)address))
        return MEMORY_PAGEABLE;
    if (managed || type == TYPE_DEVICE)
        return managed ? MEMORY_MANAGED : MEMORY_DEVICE;
    return type == TYPE_HOST ? MEMORY_PINNED : MEMORY_PAGEABLE;
}
