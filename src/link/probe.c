/* Shows that a link carries bytes: before it opens, and while something waits on it.
 *
 * Time counts against a link only while the peer answers over the control plane that it is polling.
 * So no link is blamed for an outage of the whole network, for a process that is stopped, or for
 * one that computes while MPI moves only inside its calls. */
#include "link/internal.h"

#include <string.h>

#define PROBE_BYTE 0xc5

/* Where another attempt remains, giving up costs only speed. All of rdma takes about 4 s. */
#define FIRST_PATIENCE (1500 * MILLISECOND)
#define PORTS_PATIENCE (2400 * MILLISECOND)
#define LAST_PATIENCE (3 * SECOND)

#define PING_INTERVAL SECOND
#define ASK_INTERVAL (5 * TEND_INTERVAL)

static const size_t probe_sizes[PROBES] = {8, FRAME_MAX};

bool probe_send(struct search *search)
{
    struct rail *rail = search->rail;
    if (search->probes_sent == PROBES)
        return false;
    size_t size = probe_sizes[search->probes_sent];
    void *payload = rail->methods->reserve(rail, size);
    if (!payload)
        return false;
    memset(payload, PROBE_BYTE, size);
    rail->methods->commit(rail, &(struct frame){.kind = FRAME_PROBE, .length = (uint32_t)size});
    search->probes_sent++;
    return true;
}

bool probe_hear(struct search *search)
{
    struct rail *rail = search->rail;
    struct frame frame;
    const unsigned char *payload =
        search->probes_heard < PROBES ? rail->methods->peek(rail, &frame) : NULL;
    if (!payload)
        return false;
    if (frame.kind != FRAME_PROBE || frame.length != probe_sizes[search->probes_heard] ||
        payload[0] != PROBE_BYTE || memcmp(payload, payload + 1, frame.length - 1) != 0) {
        rail->error = "a probe arrived damaged";
        return false;
    }
    rail->methods->consume(rail);
    search->probes_heard++;
    return true;
}

/* TCP doubles its pauses, and so may resume as long after an outage as that lasted. */
static int64_t longest_stall(const struct link *link)
{
    return 2 * host_of(link)->settings->peer_timeout + SECOND;
}

static int64_t patience_with(const struct link *link)
{
    unsigned turn = link->search.turn, turns = route_turns(link, link->path);
    bool last = turn + 1 == turns;
    for (unsigned path = link->path + 1; path < PATH_COUNT; path++)
        last &= route_turns(link, (enum path)path) == 0;
    if (last && link->path == PATH_MPI) /* which gets no second round */
        return longest_stall(link);
    if (last)
        return MAX(LAST_PATIENCE, host_of(link)->settings->peer_timeout / 2);
    if (link->path == PATH_RDMA && turn > 0)
        return MIN(FIRST_PATIENCE, PORTS_PATIENCE / (turns - 1));
    return FIRST_PATIENCE;
}

bool probe_is_overdue(struct link *link)
{
    struct search *search = &link->search;
    if (search->they_ticked) {
        /* If that gap was an outage, the connection needs as long again. */
        if (search->unheard >= ASK_INTERVAL)
            search->excused =
                MIN(search->excused + search->unheard, host_of(link)->settings->peer_timeout);
        search->waited += TEND_INTERVAL;
        search->unheard = 0;
    } else {
        search->unheard += TEND_INTERVAL;
    }
    search->they_ticked = false;
    if (search->connected && probe_is_attended(link->transport))
        search_ask(link);
    return search->probes_heard < PROBES && search->waited > patience_with(link) + search->excused;
}

/* A large frame that is lost can block the handshake of UCX, so that one end hears nothing. */
const char *probe_diagnosis(const struct search *search)
{
    bool only_small = search->probes_heard == 1 || search->probes_they_heard == 1;
    return only_small ? "small frames arrive but large ones do not (check the MTU)"
                      : "nothing arrives (a firewall or security group may drop it)";
}

/* The control plane finds a peer that has stopped. This finds a network that has. */
void link_check(struct link *link)
{
    struct search *search = &link->search;
    if (!link->transport || link->path == PATH_SHM || !probe_is_attended(link->transport))
        return;
    if (link->unanswered < PING_INTERVAL) {
        link->unanswered += TEND_INTERVAL;
        if (link->unanswered == PING_INTERVAL)
            link_note(link, FRAME_PING, 0, 0, 0);
        return;
    }
    search->unheard += TEND_INTERVAL;
    if (search->unheard < ASK_INTERVAL)
        return;
    link->unanswered += search->they_ticked ? ASK_INTERVAL : 0;
    search->unheard = 0;
    search->they_ticked = false;
    if (link->unanswered > PING_INTERVAL + longest_stall(link))
        link_break(link, "it has stopped carrying data (a cable, a route or a firewall?)");
    else
        search_ask(link);
}
