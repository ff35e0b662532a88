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

/* The host, as its members come to choose. */
struct host {
    hwloc_topology_t topology; /* NULL if it is not known */
    hwloc_obj_t gpus[MAX_GPUS], ports[MAX_PORTS];
    int gpu_count, users[MAX_GPUS];
    const struct fabric_plan *plan;
};

/* Members choose in turn, each among the least used GPUs, a near one if it can. Each works out the
 * choices of the others, so all agree without talking. -1 if there is none. */
static int choose_gpu(struct host *host, const cpu_set_t *processors)
{
    int best = INT_MAX, choice = -1;
    for (int i = 0; i < host->gpu_count; i++) {
        int cost = 2 * host->users[i] + !is_near(host->topology, host->gpus[i], processors);
        choice = cost < best ? i : choice;
        best = MIN(best, cost);
    }
    if (choice >= 0)
        host->users[choice]++;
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

static void survey(struct host *host, hwloc_topology_t topology, const struct fabric_plan *plan)
{
    *host = (struct host){.topology = topology, .plan = plan};
    host->gpu_count = topology ? list_gpus(topology, host->gpus) : 0;
    for (int i = 0; topology && i < plan->port_count; i++)
        host->ports[i] = find_port(topology, plan->ports[i]);
}

/* A port of half the speed or less, such as one for storage, is further than any other. Returns
 * the nearest ones, as a set of bits. */
static uint32_t measure(const struct host *host, int gpu, const cpu_set_t *processors,
                        int distances[MAX_PORTS])
{
    enum { UNKNOWN = 1000, SLOW = 2000 };
    const struct fabric_plan *plan = host->plan;
    int fastest = 0, least = INT_MAX;
    uint32_t nearest = 0;
    for (int i = 0; i < plan->port_count; i++)
        fastest = MAX(fastest, plan->rates[i]);
    for (int i = 0; i < plan->port_count; i++) {
        hwloc_obj_t port = host->ports[i];
        distances[i] = !port      ? UNKNOWN
                       : gpu >= 0 ? levels_up(host->gpus[gpu], port)
                                  : !is_near(host->topology, port, processors);
        distances[i] += plan->rates[i] > 0 && 2 * plan->rates[i] <= fastest ? SLOW : 0;
        least = MIN(least, distances[i]);
    }
    for (int i = 0; i < plan->port_count; i++)
        nearest |= (uint32_t)(distances[i] == least) << i;
    return nearest;
}

/* Returns this member's GPU. */
static int rank_ports(struct host *host, const struct locals *locals, struct port_ranking *ranking)
{
    int distances[MAX_PORTS], theirs[MAX_PORTS], count = host->plan->port_count, gpu = -1;
    for (int member = 0; member <= locals->own; member++)
        gpu = choose_gpu(host, &locals->processors[member]);
    uint32_t nearest = measure(host, gpu, &locals->processors[locals->own], distances);

    int rivals = 0, place = 0;
    memset(host->users, 0, sizeof host->users);
    for (int member = 0; member < locals->count; member++) {
        const cpu_set_t *processors = &locals->processors[member];
        place = member == locals->own ? rivals : place;
        rivals += measure(host, choose_gpu(host, processors), processors, theirs) == nearest;
    }
    int shares = MAX(MIN(rivals, __builtin_popcount(nearest)), 1), seen = 0;
    *ranking = (struct port_ranking){0};
    for (int i = 0; i < count; i++) {
        bool is_own = nearest >> i & 1 && seen++ % shares == place % shares;
        distances[i] = is_own ? -1 : distances[i];
        ranking->near_count += is_own;
    }
    /* Among equals each member begins elsewhere, so that they do not all fall back on one. */
    for (int i = 0; i < count; i++) {
        int port = (i + locals->own) % count, at = i;
        for (; at > 0 && distances[ranking->order[at - 1]] > distances[port]; at--)
            ranking->order[at] = ranking->order[at - 1];
        ranking->order[at] = (uint8_t)port;
    }
    return gpu;
}

void topo_rank_ports(const char *xml, const struct locals *locals, const struct fabric_plan *plan,
                     struct port_ranking *ranking)
{
    struct host host;
    survey(&host, plan->port_count > 1 ? load(xml, true) : NULL, plan);
    rank_ports(&host, locals, ranking);
    if (host.topology)
        hwloc_topology_destroy(host.topology);
}

convoy_status topo_place(const char *xml, const struct locals *locals,
                         const struct fabric_plan *plan, convoy_placement *placement)
{
    struct host host;
    struct port_ranking ranking;
    survey(&host, load(xml, true), plan);
    if (!host.topology)
        return fail(CONVOY_ERR_RESOURCE, "hwloc cannot describe this host: %s", text_errno(errno));
    placement->gpu = rank_ports(&host, locals, &ranking);
    if (placement->gpu >= 0) {
        const struct hwloc_pcidev_attr_s *pci = &host.gpus[placement->gpu]->attr->pcidev;
        text_format(placement->gpu_bus_id, sizeof placement->gpu_bus_id, "%04x:%02x:%02x.%x",
                    (unsigned)pci->domain, pci->bus, pci->dev, pci->func);
    }
    text_copy(placement->nic, sizeof placement->nic,
              plan->port_count > 0 ? plan->ports[ranking.order[0]] : "");
    hwloc_topology_destroy(host.topology);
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
