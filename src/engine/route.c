/* The attempts that a pair of members makes at a link, in order, and the transports behind them.
 *
 *   shm    once, if they share memory
 *   rdma   with all working ports, among which UCX chooses; then port by port
 *   mpi    once
 *   tcp    interface by interface, over IPv4 and then over IPv6
 *
 * Both ends count the same attempts, since the count follows from their two cards. */
#include "engine/peer.h"

#include "base/text.h"
#include "engine/regions.h"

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
static unsigned count_addresses(const struct peer *peer, int family)
{
    const struct card *self = &peer->member->card, *other = &peer->card;
    unsigned own = net_count_distinct(self, other, family);
    unsigned theirs = net_count_distinct(other, self, family);
    return own && theirs ? MIN(MAX(own, theirs), MAX_FAMILY_ATTEMPTS) : 0;
}

static int other_family(int family)
{
    return family == AF_INET ? AF_INET6 : AF_INET;
}

/* Cards with no family in common may still belong to interfaces that have one. */
static unsigned family_turns(const struct peer *peer, int family)
{
    unsigned count = count_addresses(peer, family);
    return count > 0 ? count : count_addresses(peer, other_family(family)) == 0;
}

unsigned route_turns(const struct peer *peer, enum path path)
{
    const struct card *self = &peer->member->card, *other = &peer->card;
    unsigned pairs = (unsigned)self->ports * other->ports;
    if (!((self->paths & other->paths) >> path & 1))
        return 0;
    if (path == PATH_SHM)
        return self->memory == other->memory;
    if (path == PATH_RDMA)
        return pairs <= 1 ? pairs : 1 + MIN(pairs, MAX_PORT_PAIRS);
    if (path == PATH_TCP && self->network != other->network)
        return family_turns(peer, AF_INET) + family_turns(peer, AF_INET6);
    /* What an earlier attempt left in MPI would be taken for this one's. */
    return path != PATH_MPI || !peer->negotiation.shuns_mpi;
}

/* Ports of the same position come first, since they are usually on the same rail. */
static void choose_ports(const struct peer *peer, char device[DEVICE_LIST_SIZE])
{
    const convoy_member *member = peer->member;
    unsigned own = member->card.ports, theirs = peer->card.ports, turn = peer->negotiation.turn;
    if (turn == 0) {
        for (unsigned i = 0; i < own; i++)
            text_append(device, DEVICE_LIST_SIZE, "%s%s", i ? "," : "", member->plan.ports[i]);
        return;
    }
    bool leads = own > theirs || (own == theirs && member->card.id < peer->id);
    unsigned most = MAX(own, theirs), index = (turn - 1) % most, shift = (turn - 1) / most;
    text_copy(device, DEVICE_LIST_SIZE, member->plan.ports[leads ? index : (index + shift) % own]);
}

static unsigned find_ways(const struct peer *peer, int family, struct way ways[MAX_ENDPOINTS])
{
    const convoy_member *member = peer->member;
    return family_turns(peer, family) == 0
               ? 0
               : ways_toward(&member->settings, &member->card, &peer->card, family, ways);
}

static bool choose_interface(struct peer *peer, char device[DEVICE_LIST_SIZE])
{
    struct negotiation *negotiation = &peer->negotiation;
    if (peer->member->card.network == peer->card.network) {
        text_copy(device, DEVICE_LIST_SIZE, "lo");
        return true;
    }
    unsigned turn = negotiation->turn, ipv4_turns = family_turns(peer, AF_INET);
    int family = turn < ipv4_turns ? AF_INET : AF_INET6;
    struct way ways[MAX_ENDPOINTS];
    unsigned count = find_ways(peer, family, ways),
             index = family == AF_INET ? turn : turn - ipv4_turns;
    if (count == 0) {
        negotiation->repeats = find_ways(peer, other_family(family), ways) > 0;
        error_record(peer->id, "no %sinterface leads to %s",
                     peer->member->settings.interfaces[0] ? "allowed " : "", peer->card.address);
        return false;
    }
    const struct way *way = &ways[MIN(index, count - 1)];
    negotiation->repeats = index >= count;
    negotiation->address = way->address;
    negotiation->caveat = way->caveat;
    text_copy(device, DEVICE_LIST_SIZE, way->interface);
    if (way->refusal)
        error_record(peer->id, "%s", way->refusal);
    return !way->refusal;
}

static struct transport *open_transport(const struct peer *peer, const char *device)
{
    convoy_member *member = peer->member;
    enum path path = peer->path;
    list_each (struct dead_end, dead_end, &member->dead_ends, node) {
        if (dead_end->path == path && strcmp(dead_end->device, device) == 0) {
            error_record(CONVOY_ANY_PEER, "%s", dead_end->reason);
            return NULL;
        }
    }
    struct transport *transport = transport_open(
        path, peer->negotiation.device, peer->negotiation.address.size == 16 ? AF_INET6 : AF_INET,
        &member->settings);
    if (transport) {
        transport->path = path;
        text_copy(transport->device, sizeof transport->device, device);
        list_append(&member->networks, &transport->node);
        return transport;
    }
    /* TCP fails for passing reasons, such as a lack of descriptors or ports. */
    struct dead_end *dead_end = path == PATH_RDMA ? malloc(sizeof *dead_end) : NULL;
    if (dead_end) {
        dead_end->path = path;
        text_copy(dead_end->device, sizeof dead_end->device, device);
        text_copy(dead_end->reason, sizeof dead_end->reason, convoy_last_error());
        list_append(&member->dead_ends, &dead_end->node);
    }
    return NULL;
}

/* UCX is bound to its devices and address, so each choice of them has a transport. */
struct transport *route_transport(struct peer *peer)
{
    convoy_member *member = peer->member;
    char *device = peer->negotiation.device;
    device[0] = '\0';
    peer->negotiation.repeats = false;
    peer->negotiation.address.size = 0;
    if (peer->path == PATH_SHM) {
        if (!member->shm)
            fault_raise(&member->shm_fault);
        return member->shm;
    }
    if (peer->path == PATH_MPI) {
        if (list_empty(&member->mpi->node))
            list_append(&member->networks, &member->mpi->node);
        return member->mpi;
    }
    if (peer->path == PATH_RDMA)
        choose_ports(peer, device);
    else if (!choose_interface(peer, device))
        return NULL;
    char name[DEVICE_LIST_SIZE];
    text_copy(name, sizeof name, device);
    if (peer->negotiation.address.size > 0)
        text_append(name, sizeof name, " %s", ip_format(&peer->negotiation.address).text);
    list_each (struct transport, transport, &member->networks, node)
        if (transport->path == peer->path && !transport->spent &&
            strcmp(transport->device, name) == 0)
            return transport;
    return open_transport(peer, name);
}

void route_tend(convoy_member *member)
{
    /* One whose probes failed would cost every poll a call for nothing. */
    list_each_safe (struct transport, transport, &member->networks, node) {
        transport->attended = false;
        if (transport->links > 0 || (transport->proven && !transport->spent) ||
            transport->unfinished > 0)
            continue;
        list_remove(&transport->node);
        if (transport != member->mpi)
            transport->methods->destroy(transport);
    }
}

void route_destroy(convoy_member *member)
{
    list_each_safe (struct transport, transport, &member->networks, node)
        if (transport != member->mpi)
            transport->methods->destroy(transport);
    list_each_safe (struct dead_end, dead_end, &member->dead_ends, node)
        free(dead_end);
    if (member->mpi)
        member->mpi->methods->destroy(member->mpi);
    list_init(&member->networks);
    regions_destroy(member);
    if (member->shm)
        member->shm->methods->destroy(member->shm);
}

static const char *why_not_tried(const struct peer *peer, enum path path)
{
    const convoy_member *member = peer->member;
    if (!(member->card.paths >> path & 1) || route_turns(peer, path) > 0)
        return member->plan.reasons[path];
    if (path == PATH_MPI && peer->negotiation.shuns_mpi)
        return "it has failed once, and is not tried twice";
    if (peer->card.paths >> path & 1)
        return "the peer is on another host, or in another IPC namespace";
    return "the peer does not offer it";
}

void route_explain(const struct peer *peer, char *text, size_t size)
{
    text[0] = '\0';
    for (unsigned path = 0; path <= peer->path && path < PATH_COUNT; path++) {
        const char *reason = why_not_tried(peer, (enum path)path);
        if (reason[0])
            text_append(text, size, "%s%s: %s", text[0] ? "; " : "", path_names[path], reason);
    }
    if (peer->negotiation.failures[0])
        text_append(text, size, "%s%s", text[0] ? "; " : "", peer->negotiation.failures);
}
