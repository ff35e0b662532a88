/* What is near what on this host. hwloc is slow to load on a large one, so init never waits for it.
 */
#include "topo/topo.h"

#include "base/macros.h"
#include "base/text.h"

#include <errno.h>
#include <hwloc.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

enum { MAX_GPUS = 64, VENDOR_NVIDIA = 0x10de, CLASS_DISPLAY = 0x03 };

bool topo_is_oversubscribed(const struct locals *locals, int quota)
{
    cpu_set_t contested = locals->processors[locals->own], shared;
    int rivals = 0;
    for (int i = 0; i < locals->count; i++) {
        CPU_AND(&shared, &locals->processors[i], &locals->processors[locals->own]);
        if (CPU_COUNT(&shared) == 0)
            continue;
        CPU_OR(&contested, &contested, &locals->processors[i]);
        rivals++;
    }
    return rivals > CPU_COUNT(&contested) || (quota > 0 && locals->count > quota);
}

/* NULL on failure. */
static hwloc_topology_t load(const char *xml, bool with_devices)
{
    /* These would start the vendors' drivers, and x86 would move this thread from core to core. */
    static const char *const intrusive[] = {"cuda", "nvml",      "opencl", "gl",
                                            "rsmi", "levelzero", "x86"};
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(intrusive); i++)
        hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                      intrusive[i]);
    if (with_devices)
        hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if ((xml && hwloc_topology_set_xml(topology, xml) != 0) || hwloc_topology_load(topology) != 0) {
        int error = errno;
        hwloc_topology_destroy(topology);
        errno = error;
        return NULL;
    }
    return topology;
}

static bool is_near(hwloc_topology_t topology, hwloc_obj_t device, const cpu_set_t *processors)
{
    hwloc_const_cpuset_t near = hwloc_get_non_io_ancestor_obj(topology, device)->cpuset;
    for (unsigned processor = 0; processor < CPU_SETSIZE; processor++)
        if (CPU_ISSET(processor, processors) && hwloc_bitmap_isset(near, processor))
            return true;
    return false;
}

static unsigned long bus_order(hwloc_obj_t device)
{
    const struct hwloc_pcidev_attr_s *pci = &device->attr->pcidev;
    return (unsigned long)pci->domain << 16 | (unsigned)(pci->bus << 8 | pci->dev << 3 | pci->func);
}

static int list_gpus(hwloc_topology_t topology, hwloc_obj_t gpus[MAX_GPUS])
{
    int count = 0;
    for (hwloc_obj_t device = NULL;
         count < MAX_GPUS && (device = hwloc_get_next_pcidev(topology, device));) {
        const struct hwloc_pcidev_attr_s *pci = &device->attr->pcidev;
        if (pci->vendor_id != VENDOR_NVIDIA || pci->class_id >> 8 != CLASS_DISPLAY)
            continue;
        int at = count++;
        for (; at > 0 && bus_order(gpus[at - 1]) > bus_order(device); at--)
            gpus[at] = gpus[at - 1];
        gpus[at] = device;
    }
    return count;
}

/* Members choose in turn, each among the least used GPUs, a near one if it can. Each works out the
 * choices of those before it, so all agree without talking. */
static int choose_gpu(hwloc_topology_t topology, hwloc_obj_t *gpus, int count,
                      const struct locals *locals)
{
    int users[MAX_GPUS] = {0}, choice = 0;
    for (int member = 0; member <= locals->own; member++) {
        int best = INT_MAX;
        for (int i = 0; i < count; i++) {
            int cost = 2 * users[i] + !is_near(topology, gpus[i], &locals->processors[member]);
            choice = cost < best ? i : choice;
            best = MIN(best, cost);
        }
        users[choice]++;
    }
    return choice;
}

static hwloc_obj_t find_port(hwloc_topology_t topology, const char *port)
{
    size_t length = strcspn(port, ":");
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));)
        if (device->name && strlen(device->name) == length && !strncmp(device->name, port, length))
            return device;
    return NULL;
}

/* The number of bridges and other levels between `from` and the first that also holds `to`. */
static int levels_up(hwloc_obj_t from, hwloc_obj_t to)
{
    int levels = 0;
    for (; from; from = from->parent, levels++)
        for (hwloc_obj_t above = to; above; above = above->parent)
            if (above == from)
                return levels;
    return levels;
}

/* Members take turns among ports that are equally near. */
static int choose_port(hwloc_topology_t topology, hwloc_obj_t gpu, const struct locals *locals,
                       const struct fabric_plan *plan)
{
    int nearest[MAX_PORTS] = {0}, count = 0, best = INT_MAX;
    for (int i = 0; i < plan->port_count; i++) {
        hwloc_obj_t device = find_port(topology, plan->ports[i]);
        int distance = !device ? INT_MAX
                       : gpu   ? levels_up(gpu, device)
                               : !is_near(topology, device, &locals->processors[locals->own]);
        if (distance < best)
            count = 0;
        best = MIN(best, distance);
        if (distance == best)
            nearest[count++] = i;
    }
    return count ? nearest[locals->own % count] : -1;
}

convoy_status topo_place(const char *xml, const struct locals *locals,
                         const struct fabric_plan *plan, convoy_placement *placement)
{
    hwloc_topology_t topology = load(xml, true);
    if (!topology)
        return fail(CONVOY_ERR_RESOURCE, "hwloc cannot describe this host: %s", text_errno(errno));
    hwloc_obj_t gpus[MAX_GPUS], gpu = NULL;
    int count = list_gpus(topology, gpus);
    placement->gpu = count ? choose_gpu(topology, gpus, count, locals) : -1;
    if (count) {
        gpu = gpus[placement->gpu];
        const struct hwloc_pcidev_attr_s *pci = &gpu->attr->pcidev;
        text_format(placement->gpu_bus_id, sizeof placement->gpu_bus_id, "%04x:%02x:%02x.%x",
                    (unsigned)pci->domain, pci->bus, pci->dev, pci->func);
    }
    int port = choose_port(topology, gpu, locals, plan);
    text_copy(placement->nic, sizeof placement->nic, port < 0 ? "" : plan->ports[port]);
    hwloc_topology_destroy(topology);
    return CONVOY_OK;
}

static hwloc_topology_t numa_topology; /* NULL if the host has one node; never freed */

static void load_numa_topology(void)
{
    if (access("/sys/devices/system/node/node1", F_OK) == 0)
        numa_topology = load(NULL, false);
}

void topo_prefer_local_memory(void *address, size_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_numa_topology);
    hwloc_bitmap_t processors = numa_topology ? hwloc_bitmap_alloc() : NULL;
    if (!processors)
        return;
    /* Without HWLOC_MEMBIND_STRICT this is a preference, so a full node is no error. */
    if (hwloc_get_cpubind(numa_topology, processors, HWLOC_CPUBIND_THREAD) == 0)
        hwloc_set_area_membind(numa_topology, address, size, processors, HWLOC_MEMBIND_BIND, 0);
    hwloc_bitmap_free(processors);
}
