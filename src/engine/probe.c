/* Shows that a link carries bytes: before it opens, and while something waits on it.
 *
 * Time is counted in ticks of member_tend, so a stopped process blames no link for its own sleep.
 */
#include "engine/peer.h"

#include <string.h>

#define PROBE_BYTE 0xc5

/* Where another attempt remains, giving up costs only speed. All of rdma takes about 4 s. */
#define FIRST_PATIENCE (1500 * MILLISECOND)
#define PORTS_PATIENCE (2400 * MILLISECOND)
#define LAST_PATIENCE (3 * SECOND)

#define PING_INTERVAL SECOND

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

int64_t probe_patience(const struct peer *peer)
{
    unsigned turn = peer->negotiation.turn, turns = route_turns(peer, peer->path);
    bool last = turn + 1 == turns;
    for (unsigned path = peer->path + 1; path < PATH_COUNT; path++)
        last &= route_turns(peer, (enum path)path) == 0;
    if (last)
        return MAX(LAST_PATIENCE, peer->member->settings.peer_timeout / 2);
    if (peer->path == PATH_RDMA && turn > 0)
        return MIN(FIRST_PATIENCE, PORTS_PATIENCE / (turns - 1));
    return FIRST_PATIENCE;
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
    const struct transport *transport = peer->transport;
    if (!transport || transport->path == PATH_SHM || transport->confined)
        return;
    peer->unanswered += TEND_INTERVAL;
    if (peer->unanswered == PING_INTERVAL)
        peer_note(peer, FRAME_PING, 0, 0, 0);
    else if (peer->unanswered > PING_INTERVAL + SECOND + 2 * peer->member->settings.peer_timeout)
        path_break(peer, "it has stopped carrying data (a cable, a route or a firewall?)");
}
