/* The interfaces on which UCX's TCP could meet a peer on another host.
 *
 * The control plane listens on all addresses. UCX takes an interface, and listens on its first
 * address of a family, so it may miss a peer that the control plane reaches. */
#include "control/ways.h"

#include "base/text.h"

#include <string.h>

const char *caveat_text(enum caveat caveat)
{
    return caveat == CAVEAT_LINK_LOCAL
               ? "UCX does not use link-local addresses (fe80::/10, and from 1.21 on "
                 "169.254.0.0/16), so give the interface another as its first address"
               : "UCX uses only an interface's first address, so put the one that is to reach the "
                 "peer first, or on an interface of its own, such as a dummy";
}

struct search {
    struct interfaces interfaces;
    size_t size; /* of the family's addresses */
    struct way *ways;
    unsigned count;
};

/* The peer may know a route only to one of those. */
static bool has_further_addresses(const struct search *search, const struct interface *first)
{
    for (int i = 0; i < search->interfaces.count; i++) {
        const struct interface *item = &search->interfaces.items[i];
        if (item->address.size == search->size && item != first && item->rank < RANK_SCOPED &&
            (item->rank == RANK_ROUTED || strcmp(item->name, first->name) == 0))
            return true;
    }
    return false;
}

/* `first` is NULL if UCX has no address to take in place of `source`. */
static void add_way(struct search *search, const struct interface *source,
                    const struct interface *first)
{
    struct way way = {.refusal = "it has no address that UCX can use"};
    text_copy(way.interface, sizeof way.interface, first ? first->name : source->name);
    for (unsigned i = 0; i < search->count; i++)
        if (strcmp(search->ways[i].interface, way.interface) == 0)
            return;
    if (first) {
        way.address = first->address;
        way.refusal = first->allowed ? NULL : "UCX would leave the setting `interfaces`";
    }
    if (ip_is_link_local(first ? &first->address : &source->address))
        way.caveat = CAVEAT_LINK_LOCAL;
    else if (!first || has_further_addresses(search, first))
        way.caveat = CAVEAT_FIRST_ADDRESS;
    if (search->count < MAX_ENDPOINTS)
        search->ways[search->count++] = way;
}

/* To UCX, the loopback interface is 127.0.0.1. But the peer may reach a card's own address too. */
static void add_cards(struct search *search, const struct interface *source)
{
    unsigned before = search->count;
    for (enum rank rank = 0; rank < RANK_ROUTED; rank++) {
        for (int i = 0; i < search->interfaces.count; i++) {
            const struct interface *item = &search->interfaces.items[i];
            if (item->rank == rank && item->allowed && item->address.size == search->size)
                add_way(search, source, item);
        }
    }
    if (search->count == before)
        add_way(search, source, NULL);
}

unsigned ways_toward(const struct settings *settings, const struct card *self,
                     const struct card *peer, int family, struct way ways[MAX_ENDPOINTS])
{
    struct search search = {.size = family == AF_INET ? 4 : 16, .ways = ways};
    union endpoint endpoints[MAX_ENDPOINTS];
    int total = net_candidates(settings, self, peer, endpoints);
    /* The setting `listen` may hide a family from the card that the peer's interface has. */
    bool is_listed = net_count_distinct(peer, self, family) > 0;
    interfaces_scan(&search.interfaces, settings->interfaces);
    for (int i = 0; i < total; i++) {
        bool is_of_family = endpoints[i].any.sa_family == family;
        const struct interface *source =
            is_of_family || !is_listed ? net_source(&search.interfaces, &endpoints[i]) : NULL;
        if (!source)
            continue;
        const struct interface *first =
            interfaces_first(&search.interfaces, source->name, search.size);
        if (source->rank == RANK_ROUTED)
            add_cards(&search, source);
        else if (first || is_of_family)
            add_way(&search, source, first);
    }
    return search.count;
}

bool ways_allow(const struct settings *settings, const struct ip *to)
{
    struct interfaces interfaces;
    if (!settings->interfaces[0])
        return true;
    interfaces_scan(&interfaces, settings->interfaces);
    union endpoint endpoint = endpoint_of(to);
    const struct interface *source = net_source(&interfaces, &endpoint);
    return !interfaces.restricted || (source && source->allowed);
}
