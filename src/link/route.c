/* The tracks that a pair of members has, in order, and the transports behind them.
 *
 *   shm    one, if they share memory
 *   rdma   each end's nearest port, then each end's second nearest...; then ports by position
 *   mpi    one
 *   tcp    interface by interface, over IPv4 and then over IPv6
 *
 * Both ends count the same *turns* on each path, since the count follows from their two cards. */
#include "link/internal.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define DEAD_END_TIME (300 * SECOND)

enum { MAX_RANKED_PORTS = 4, MAX_PORT_PAIRS = 8, MAX_FAMILY_ATTEMPTS = 4 };

/* A port that could not be opened, kept so that each peer does not cost another try. */
struct dead_end {
    struct list node;
    char device[PORT_NAME_SIZE];
    uint64_t mark;
    int64_t until;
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

static unsigned count_ranked_turns(const struct link *link)
{
    return MIN(MAX(host_of(link)->card->ports, link->card->ports), MAX_RANKED_PORTS);
}

static unsigned count_turns(const struct link *link, enum path path)
{
    const struct card *self = host_of(link)->card, *other = link->card;
    unsigned pairs = (unsigned)self->ports * other->ports, ranked = count_ranked_turns(link);
    if (!((self->paths & other->paths) >> path & 1))
        return 0;
    if (path == PATH_SHM)
        return self->memory == other->memory;
    if (path == PATH_RDMA)
        return pairs <= ranked && MIN(self->ports, other->ports) <= 1
                   ? pairs
                   : ranked + MIN(pairs, MAX_PORT_PAIRS);
    if (path == PATH_TCP && self->network != other->network)
        return family_turns(link, AF_INET) + family_turns(link, AF_INET6);
    /* What an earlier attempt left in MPI would be taken for this one's. */
    return path != PATH_MPI || !link->search.shuns_mpi;
}

void route_count_turns(struct link *link)
{
    for (unsigned path = 0; path < PATH_COUNT; path++)
        link->turns[path] = (uint8_t)count_turns(link, (enum path)path);
    link->ipv4_turns = link->turns[PATH_TCP] > 1 ? (uint8_t)family_turns(link, AF_INET) : 0;
}

/* A far port is another rank's, and is slow to reach. IPv6 would use IPv4's cards over again. */
bool route_is_spare(const struct link *link, enum path path, unsigned turn)
{
    if (path == PATH_RDMA)
        return turn >= MIN((unsigned)host_of(link)->port->rank_ports(link->links)->near_count,
                           count_ranked_turns(link));
    return path == PATH_TCP && link->ipv4_turns > 0 && turn >= link->ipv4_turns;
}

/* Where each rail is a network of its own, only ports of the same position meet. Pairs of members
 * begin at different positions, so that they do not all settle on the first. */
static unsigned choose_by_position(const struct link *link, unsigned turn)
{
    const struct card *self = host_of(link)->card;
    unsigned own = self->ports, theirs = link->card->ports, most = MAX(own, theirs);
    bool leads = own > theirs || (own == theirs && self->id < link->id);
    unsigned index = (unsigned)((turn + hash_mix(0, self->id + link->id) % most) % most);
    return leads ? index : (index + turn / most) % own;
}

static void choose_port(struct track *track)
{
    const struct link *link = track->link;
    const uint8_t *order = host_of(link)->port->rank_ports(link->links)->order;
    unsigned own = host_of(link)->card->ports, ranked = count_ranked_turns(link);
    unsigned port = track->turn < ranked ? order[track->turn % own]
                                         : choose_by_position(link, track->turn - ranked);
    for (unsigned turn = 0; turn < MIN(track->turn, ranked); turn++)
        track->attempt.twins |= (uint32_t)(order[turn % own] == port) << turn;
    text_copy(track->device, sizeof track->device, host_of(link)->plan->ports[port]);
}

static unsigned find_ways(const struct link *link, int family, struct way ways[MAX_ENDPOINTS])
{
    return family_turns(link, family) == 0
               ? 0
               : host_of(link)->port->find_ways(link->links, link->card, family, ways);
}

/* A track that has worked keeps to its interface, though the ways shift as others come and go. */
static bool choose_interface(struct track *track)
{
    const struct link *link = track->link;
    if (host_of(link)->card->network == link->card->network) {
        text_copy(track->device, sizeof track->device, "lo");
        return true;
    }
    unsigned ipv4_turns = family_turns(link, AF_INET);
    int family = track->turn < ipv4_turns ? AF_INET : AF_INET6;
    struct way ways[MAX_ENDPOINTS];
    unsigned count = find_ways(link, family, ways),
             index = family == AF_INET ? track->turn : track->turn - ipv4_turns;
    if (track->has_worked)
        for (index = 0; index < count && strcmp(ways[index].interface, track->device) != 0;)
            index++;
    if (track->has_worked && index == count) {
        error_record(link->id, "it is down, or no longer leads to the peer");
        return false;
    }
    if (count == 0) {
        track->attempt.twins = find_ways(link, other_family(family), ways) > 0;
        track->device[0] = '\0';
        error_record(link->id, "no %sinterface leads to %s",
                     host_of(link)->settings->interfaces[0] ? "allowed " : "", link->card->address);
        return false;
    }
    const struct way *way = &ways[MIN(index, count - 1)];
    track->attempt.twins = index >= count;
    track->attempt.caveat = way->caveat;
    track->address = way->address;
    text_copy(track->device, sizeof track->device, way->interface);
    if (way->refusal)
        error_record(link->id, "%s", way->refusal);
    return !way->refusal;
}

static bool is_dead_end(const struct track *track, uint64_t mark)
{
    list_each_safe (struct dead_end, dead_end, &track->link->links->dead_ends, node) {
        if (strcmp(dead_end->device, track->device) != 0)
            continue;
        if (dead_end->mark == mark && now_of(track->link) < dead_end->until) {
            error_record(CONVOY_ANY_PEER, "%s", dead_end->reason);
            return true;
        }
        list_remove(&dead_end->node);
        free(dead_end);
    }
    return false;
}

static void add_transport(struct links *links, struct transport *transport)
{
    list_init(&transport->pins);
    list_append(&links->networks, &transport->node);
}

/* TCP fails for passing reasons, such as a lack of descriptors or ports, and so has no dead end. */
static struct transport *open_transport(const struct track *track, const char *name, uint64_t mark)
{
    struct links *links = track->link->links;
    if (track->path == PATH_RDMA && is_dead_end(track, mark))
        return NULL;
    struct transport *transport = links->host.port->open_transport(
        links, track->path, track->device, track->address.size == 16 ? AF_INET6 : AF_INET);
    if (transport) {
        transport->path = track->path;
        transport->mark = mark;
        text_copy(transport->device, sizeof transport->device, name);
        add_transport(links, transport);
        return transport;
    }
    struct dead_end *dead_end = track->path == PATH_RDMA ? malloc(sizeof *dead_end) : NULL;
    if (dead_end) {
        dead_end->mark = mark;
        dead_end->until = now_of(track->link) + DEAD_END_TIME;
        text_copy(dead_end->device, sizeof dead_end->device, track->device);
        text_copy(dead_end->reason, sizeof dead_end->reason, convoy_last_error());
        list_append(&links->dead_ends, &dead_end->node);
    }
    return NULL;
}

/* UCX keeps the addresses that a port had, so a port that comes back with others needs a new one.
 */
static struct transport *find_transport(const struct list *transports, const struct track *track,
                                        const char *name, uint64_t mark)
{
    list_each (struct transport, transport, transports, node) {
        if (transport->path != track->path || strcmp(transport->device, name) != 0)
            continue;
        transport->spent |= transport->mark != mark;
        if (!transport->spent)
            return transport;
    }
    return NULL;
}

/* UCX is bound to its device and address, so each choice of them has a transport. */
struct transport *route_transport(struct track *track)
{
    struct links *links = track->link->links;
    uint64_t mark = 0;
    track->address.size = 0;
    if (track->path == PATH_SHM) {
        if (!links->host.shm)
            fault_raise(links->host.shm_fault);
        return links->host.shm;
    }
    if (track->path == PATH_MPI) {
        if (list_empty(&links->host.mpi->node))
            add_transport(links, links->host.mpi);
        return links->host.mpi;
    }
    if (track->path == PATH_RDMA) {
        choose_port(track);
        if (!(mark = links->host.port->mark_port(links, track->device))) {
            error_record(CONVOY_ANY_PEER, "the port is down");
            return NULL;
        }
    } else if (!choose_interface(track)) {
        return NULL;
    }
    char name[DEVICE_SIZE];
    text_copy(name, sizeof name, track->device);
    if (track->address.size > 0)
        text_append(name, sizeof name, " %s", ip_format(&track->address).text);
    struct transport *transport = find_transport(&links->resting, track, name, mark);
    if (transport)
        list_move(&links->networks, &transport->node);
    else
        transport = find_transport(&links->networks, track, name, mark);
    return transport ? transport : open_transport(track, name, mark);
}

static void destroy_transport(struct transport *transport)
{
    pins_undo(transport);
    transport->methods->destroy(transport);
}

/* One that has no rail would cost every poll a call for nothing. RDMA's close in the background. */
void route_tend(struct links *links)
{
    list_each_safe (struct transport, transport, &links->networks, node) {
        bool is_kept = transport->proven && !transport->spent;
        transport->attended = false;
        if (transport->rails > 0 || transport->unfinished > 0 ||
            (is_kept && transport->path != PATH_TCP))
            continue;
        list_remove(&transport->node);
        if (is_kept)
            list_append(&links->resting, &transport->node);
        else if (transport != links->host.mpi)
            destroy_transport(transport);
    }
}

void route_destroy(struct links *links)
{
    list_splice(&links->networks, &links->resting);
    list_each_safe (struct transport, transport, &links->networks, node)
        if (transport != links->host.mpi)
            destroy_transport(transport);
    list_each_safe (struct dead_end, dead_end, &links->dead_ends, node)
        free(dead_end);
    if (links->host.mpi)
        links->host.mpi->methods->destroy(links->host.mpi);
}

static const char *why_not_tried(const struct link *link, enum path path)
{
    if (!(host_of(link)->card->paths >> path & 1) || count_turns(link, path) > 0)
        return host_of(link)->plan->reasons[path];
    if (path == PATH_MPI && link->search.shuns_mpi)
        return "it has failed once, and is not tried twice";
    if (link->card->paths >> path & 1)
        return "the peer is on another host, or in another IPC namespace";
    return "the peer does not offer it";
}

void route_explain(const struct link *link, char *text, size_t size)
{
    unsigned last = link->track ? link->track->path : link->search.path;
    text[0] = '\0';
    for (unsigned path = 0; path <= last && path < PATH_COUNT; path++) {
        const char *reason = why_not_tried(link, (enum path)path);
        if (reason[0])
            text_append(text, size, "%s%s: %s", text[0] ? "; " : "", path_names[path], reason);
    }
    if (link->search.failures[0])
        text_append(text, size, "%s%s", text[0] ? "; " : "", link->search.failures);
}
