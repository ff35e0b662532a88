/* The attempts that a pair of members makes at a link, in order, and the transports behind them.
 *
 *   shm    once, if they share memory
 *   rdma   with all working ports, among which UCX chooses; then port by port
 *   mpi    once
 *   tcp    interface by interface, over IPv4 and then over IPv6
 *
 * Both ends count the same attempts, since the count follows from their two cards. */
#include "link/internal.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_PORT_PAIRS = 8, MAX_FAMILY_ATTEMPTS = 4 };

/* A transport that could not be opened, kept so that each peer does not cost another try. */
struct dead_end {
    struct list node;
    enum path path;
    char device[DEVICE_LIST_SIZE];
    char reason[ERROR_TEXT_SIZE];
};

/* 0 unless both list the family. */
static unsigned count_addresses(const struct link *link, int family)
{
    const struct card *self = host_of(link)->card, *other = link->card;
    unsigned own = net_count_distinct(self, other, family);
    unsigned theirs = net_count_distinct(other, self, family);
    return own && theirs ? MIN(MAX(own, theirs), MAX_FAMILY_ATTEMPTS) : 0;
}

static int other_family(int family)
{
    return family == AF_INET ? AF_INET6 : AF_INET;
}

/* Cards with no family in common may still belong to interfaces that have one. */
static unsigned family_turns(const struct link *link, int family)
{
    unsigned count = count_addresses(link, family);
    return count > 0 ? count : count_addresses(link, other_family(family)) == 0;
}

unsigned route_turns(const struct link *link, enum path path)
{
    const struct card *self = host_of(link)->card, *other = link->card;
    unsigned pairs = (unsigned)self->ports * other->ports;
    if (!((self->paths & other->paths) >> path & 1))
        return 0;
    if (path == PATH_SHM)
        return self->memory == other->memory;
    if (path == PATH_RDMA)
        return pairs <= 1 ? pairs : 1 + MIN(pairs, MAX_PORT_PAIRS);
    if (path == PATH_TCP && self->network != other->network)
        return family_turns(link, AF_INET) + family_turns(link, AF_INET6);
    /* What an earlier attempt left in MPI would be taken for this one's. */
    return path != PATH_MPI || !link->search.shuns_mpi;
}

/* Ports of the same position come first, since they are usually on the same rail. */
static void choose_ports(const struct link *link, char device[DEVICE_LIST_SIZE])
{
    unsigned own = host_of(link)->card->ports, theirs = link->card->ports, turn = link->search.turn;
    if (turn == 0) {
        for (unsigned i = 0; i < own; i++)
            text_append(device, DEVICE_LIST_SIZE, "%s%s", i ? "," : "",
                        host_of(link)->plan->ports[i]);
        return;
    }
    bool leads = own > theirs || (own == theirs && host_of(link)->card->id < link->id);
    unsigned most = MAX(own, theirs), index = (turn - 1) % most, shift = (turn - 1) / most;
    text_copy(device, DEVICE_LIST_SIZE,
              host_of(link)->plan->ports[leads ? index : (index + shift) % own]);
}

static unsigned find_ways(const struct link *link, int family, struct way ways[MAX_ENDPOINTS])
{
    return family_turns(link, family) == 0
               ? 0
               : host_of(link)->port->find_ways(link->links, link->card, family, ways);
}

static bool choose_interface(struct link *link, char device[DEVICE_LIST_SIZE])
{
    struct search *search = &link->search;
    if (host_of(link)->card->network == link->card->network) {
        text_copy(device, DEVICE_LIST_SIZE, "lo");
        return true;
    }
    unsigned turn = search->turn, ipv4_turns = family_turns(link, AF_INET);
    int family = turn < ipv4_turns ? AF_INET : AF_INET6;
    struct way ways[MAX_ENDPOINTS];
    unsigned count = find_ways(link, family, ways),
             index = family == AF_INET ? turn : turn - ipv4_turns;
    if (count == 0) {
        search->repeats = find_ways(link, other_family(family), ways) > 0;
        error_record(link->id, "no %sinterface leads to %s",
                     host_of(link)->settings->interfaces[0] ? "allowed " : "", link->card->address);
        return false;
    }
    const struct way *way = &ways[MIN(index, count - 1)];
    search->repeats = index >= count;
    search->address = way->address;
    search->caveat = way->caveat;
    text_copy(device, DEVICE_LIST_SIZE, way->interface);
    if (way->refusal)
        error_record(link->id, "%s", way->refusal);
    return !way->refusal;
}

static struct transport *open_transport(const struct link *link, const char *device)
{
    enum path path = link->path;
    list_each (struct dead_end, dead_end, &link->links->dead_ends, node) {
        if (dead_end->path == path && strcmp(dead_end->device, device) == 0) {
            error_record(CONVOY_ANY_PEER, "%s", dead_end->reason);
            return NULL;
        }
    }
    struct transport *transport =
        host_of(link)->port->open_transport(link->links, path, link->search.device,
                                            link->search.address.size == 16 ? AF_INET6 : AF_INET);
    if (transport) {
        transport->path = path;
        text_copy(transport->device, sizeof transport->device, device);
        list_append(&link->links->networks, &transport->node);
        return transport;
    }
    /* TCP fails for passing reasons, such as a lack of descriptors or ports. */
    struct dead_end *dead_end = path == PATH_RDMA ? malloc(sizeof *dead_end) : NULL;
    if (dead_end) {
        dead_end->path = path;
        text_copy(dead_end->device, sizeof dead_end->device, device);
        text_copy(dead_end->reason, sizeof dead_end->reason, convoy_last_error());
        list_append(&link->links->dead_ends, &dead_end->node);
    }
    return NULL;
}

/* UCX is bound to its devices and address, so each choice of them has a transport. */
struct transport *route_transport(struct link *link)
{
    char *device = link->search.device;
    device[0] = '\0';
    link->search.repeats = false;
    link->search.address.size = 0;
    if (link->path == PATH_SHM) {
        if (!host_of(link)->shm)
            fault_raise(host_of(link)->shm_fault);
        return host_of(link)->shm;
    }
    if (link->path == PATH_MPI) {
        if (list_empty(&host_of(link)->mpi->node))
            list_append(&link->links->networks, &host_of(link)->mpi->node);
        return host_of(link)->mpi;
    }
    if (link->path == PATH_RDMA)
        choose_ports(link, device);
    else if (!choose_interface(link, device))
        return NULL;
    char name[DEVICE_LIST_SIZE];
    text_copy(name, sizeof name, device);
    if (link->search.address.size > 0)
        text_append(name, sizeof name, " %s", ip_format(&link->search.address).text);
    list_each (struct transport, transport, &link->links->networks, node)
        if (transport->path == link->path && !transport->spent &&
            strcmp(transport->device, name) == 0)
            return transport;
    return open_transport(link, name);
}

void route_tend(struct links *links)
{
    /* One whose probes failed would cost every poll a call for nothing. */
    list_each_safe (struct transport, transport, &links->networks, node) {
        transport->attended = false;
        if (transport->rails > 0 || (transport->proven && !transport->spent) ||
            transport->unfinished > 0)
            continue;
        list_remove(&transport->node);
        if (transport != links->host.mpi)
            transport->methods->destroy(transport);
    }
}

void route_destroy(struct links *links)
{
    list_each_safe (struct transport, transport, &links->networks, node)
        if (transport != links->host.mpi)
            transport->methods->destroy(transport);
    list_each_safe (struct dead_end, dead_end, &links->dead_ends, node)
        free(dead_end);
    if (links->host.mpi)
        links->host.mpi->methods->destroy(links->host.mpi);
}

static const char *why_not_tried(const struct link *link, enum path path)
{
    if (!(host_of(link)->card->paths >> path & 1) || route_turns(link, path) > 0)
        return host_of(link)->plan->reasons[path];
    if (path == PATH_MPI && link->search.shuns_mpi)
        return "it has failed once, and is not tried twice";
    if (link->card->paths >> path & 1)
        return "the peer is on another host, or in another IPC namespace";
    return "the peer does not offer it";
}

void route_explain(const struct link *link, char *text, size_t size)
{
    text[0] = '\0';
    for (unsigned path = 0; path <= link->path && path < PATH_COUNT; path++) {
        const char *reason = why_not_tried(link, (enum path)path);
        if (reason[0])
            text_append(text, size, "%s%s: %s", text[0] ? "; " : "", path_names[path], reason);
    }
    if (link->search.failures[0])
        text_append(text, size, "%s%s", text[0] ? "; " : "", link->search.failures);
}
