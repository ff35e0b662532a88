/* Shows that a link carries bytes: before it opens, and while something waits on it.
 *
 * Time counts against a link only while the peer answers over the control plane that it is polling.
 * So no link is blamed for an outage of the whole network, for a process that is stopped, or for
 * one that computes while MPI moves only inside its calls. */
#include "engine/peer.h"

#include <string.h>

#define PROBE_BYTE 0xc5

/* Where another attempt remains, giving up costs only speed. All of rdma takes about 4 s. */
#define FIRST_PATIENCE (1500 * MILLISECOND)
#define PORTS_PATIENCE (2400 * MILLISECOND)
#define LAST_PATIENCE (3 * SECOND)

#define PING_INTERVAL SECOND
#define ASK_INTERVAL (5 * TEND_INTERVAL)

static const size_t probe_sizes[PROBES] = {8, FRAME_MAX};

bool probe_send(struct negotiation *negotiation)
{
    struct link *link = negotiation->link;
    if (negotiation->probes_sent == PROBES)
        return false;
    size_t size = probe_sizes[negotiation->probes_sent];
    void *payload = link->methods->reserve(link, size);
    if (!payload)
        return false;
    memset(payload, PROBE_BYTE, size);
    link->methods->commit(link, &(struct frame){.kind = FRAME_PROBE, .length = (uint32_t)size});
    negotiation->probes_sent++;
    return true;
}

bool probe_hear(struct negotiation *negotiation)
{
    struct link *link = negotiation->link;
    struct frame frame;
    const unsigned char *payload =
        negotiation->probes_heard < PROBES ? link->methods->peek(link, &frame) : NULL;
    if (!payload)
        return false;
    if (frame.kind != FRAME_PROBE || frame.length != probe_sizes[negotiation->probes_heard] ||
        payload[0] != PROBE_BYTE || memcmp(payload, payload + 1, frame.length - 1) != 0) {
        link->error = "a probe arrived damaged";
        return false;
    }
    link->methods->consume(link);
    negotiation->probes_heard++;
    return true;
}

/* TCP doubles its pauses, and so may resume as long after an outage as that lasted. */
static int64_t longest_stall(const struct peer *peer)
{
    return 2 * peer->member->settings.peer_timeout + SECOND;
}

static int64_t patience_with(const struct peer *peer)
{
    unsigned turn = peer->negotiation.turn, turns = route_turns(peer, peer->path);
    bool last = turn + 1 == turns;
    for (unsigned path = peer->path + 1; path < PATH_COUNT; path++)
        last &= route_turns(peer, (enum path)path) == 0;
    if (last && peer->path == PATH_MPI) /* which gets no second round */
        return longest_stall(peer);
    if (last)
        return MAX(LAST_PATIENCE, peer->member->settings.peer_timeout / 2);
    if (peer->path == PATH_RDMA && turn > 0)
        return MIN(FIRST_PATIENCE, PORTS_PATIENCE / (turns - 1));
    return FIRST_PATIENCE;
}

bool probe_is_overdue(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (negotiation->they_ticked) {
        /* If that gap was an outage, the connection needs as long again. */
        if (negotiation->unheard >= ASK_INTERVAL)
            negotiation->excused = MIN(negotiation->excused + negotiation->unheard,
                                       peer->member->settings.peer_timeout);
        negotiation->waited += TEND_INTERVAL;
        negotiation->unheard = 0;
    } else {
        negotiation->unheard += TEND_INTERVAL;
    }
    negotiation->they_ticked = false;
    if (negotiation->connected && probe_is_attended(peer->transport))
        path_ask(peer);
    return negotiation->probes_heard < PROBES &&
           negotiation->waited > patience_with(peer) + negotiation->excused;
}

/* A large frame that is lost can block the handshake of UCX, so that one end hears nothing. */
const char *probe_diagnosis(const struct negotiation *negotiation)
{
    bool only_small = negotiation->probes_heard == 1 || negotiation->probes_they_heard == 1;
    return only_small ? "small frames arrive but large ones do not (check the MTU)"
                      : "nothing arrives (a firewall or security group may drop it)";
}

/* The control plane finds a peer that has stopped. This finds a network that has. */
void probe_open_link(struct peer *peer)
{
    struct negotiation *negotiation = &peer->negotiation;
    if (!peer->transport || peer->path == PATH_SHM || !probe_is_attended(peer->transport))
        return;
    if (peer->unanswered < PING_INTERVAL) {
        peer->unanswered += TEND_INTERVAL;
        if (peer->unanswered == PING_INTERVAL)
            peer_note(peer, FRAME_PING, 0, 0, 0);
        return;
    }
    negotiation->unheard += TEND_INTERVAL;
    if (negotiation->unheard < ASK_INTERVAL)
        return;
    peer->unanswered += negotiation->they_ticked ? ASK_INTERVAL : 0;
    negotiation->unheard = 0;
    negotiation->they_ticked = false;
    if (peer->unanswered > PING_INTERVAL + longest_stall(peer))
        path_break(peer, "it has stopped carrying data (a cable, a route or a firewall?)");
    else
        path_ask(peer);
}
