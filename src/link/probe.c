/* Shows that a new rail carries bytes.
 *
 * Time counts against it only while the peer answers over the control plane that it is polling.
 * So no rail is blamed for an outage of the whole network, for a process that is stopped, or for
 * one that computes while MPI moves only inside its calls. */
#include "link/internal.h"

#include <string.h>

#define PROBE_BYTE 0xc5

/* Where another attempt remains, giving up costs only speed. All of rdma takes about 4 s. */
#define FIRST_PATIENCE (1500 * MILLISECOND)
#define PORTS_PATIENCE (2400 * MILLISECOND)
#define LEAST_PATIENCE (300 * MILLISECOND)
#define LAST_PATIENCE (3 * SECOND)

#define OUTAGE_TIME (5 * TEND_INTERVAL)

static const uint32_t probe_sizes[PROBES] = {8, FRAME_MAX};

static bool send_probe(struct track *track, uint32_t size)
{
    struct rail *rail = track->rail;
    char *payload =
        rail->network ? block_find_room(track->link->stream, &track->link->stream->out.block, size)
                      : rail->methods->reserve(rail, size);
    if (!payload)
        return false;
    memset(payload, PROBE_BYTE, size);
    struct batch_header header = {.kind = BATCH_PROBE, .size = size};
    if (rail->network)
        return !rail->error && rail->network->send(rail, &header, sizeof header, payload, size);
    rail->methods->commit(rail, &(struct frame){.kind = FRAME_PROBE, .length = size});
    return true;
}

void probe_take(struct track *track, const char *bytes, size_t size)
{
    struct attempt *attempt = &track->attempt;
    if (attempt->probes_heard == PROBES || size != probe_sizes[attempt->probes_heard] ||
        (unsigned char)bytes[0] != PROBE_BYTE || memcmp(bytes, bytes + 1, size - 1) != 0)
        rail_fail(track->rail, "a probe arrived damaged");
    else
        attempt->probes_heard++;
}

bool probe_exchange(struct track *track)
{
    struct attempt *attempt = &track->attempt;
    struct rail *rail = track->rail;
    bool sent =
        attempt->probes_sent < PROBES && send_probe(track, probe_sizes[attempt->probes_sent]);
    attempt->probes_sent += sent;
    struct frame frame;
    const char *payload = !rail->network && attempt->probes_heard < PROBES && !rail->error
                              ? rail->methods->peek(rail, &frame)
                              : NULL;
    if (!payload)
        return sent;
    probe_take(track, payload, frame.kind == FRAME_PROBE ? frame.length : 0);
    rail->methods->consume(rail);
    return true;
}

static int64_t patience_with(const struct track *track)
{
    const struct link *link = track->link;
    int64_t timeout = host_of(link)->settings->peer_timeout;
    unsigned turns = link->turns[track->path];
    bool last = track->turn + 1 == turns;
    for (unsigned path = track->path + 1; path < PATH_COUNT; path++)
        last &= link->turns[path] == 0;
    /* It gets no second try, and TCP under it may resume as long after an outage as that lasted. */
    if (last && track->path == PATH_MPI)
        return 2 * timeout + SECOND;
    /* An open link tries again and again, so it waits long only on a rail that is merely slow. */
    if (link->rail ? track->attempt.probes_heard > 0 : last)
        return MAX(LAST_PATIENCE, timeout / 2);
    if (!link->rail && track->path == PATH_RDMA && track->turn > 0)
        return CLAMP(PORTS_PATIENCE / (turns - 1), LEAST_PATIENCE, FIRST_PATIENCE);
    return FIRST_PATIENCE;
}

bool probe_is_overdue(struct track *track)
{
    struct attempt *attempt = &track->attempt;
    if (track->they_ticked) {
        /* If that gap was an outage, the connection needs as long again. */
        if (attempt->unheard >= OUTAGE_TIME && !track->link->rail)
            attempt->excused = MIN(attempt->excused + attempt->unheard,
                                   host_of(track->link)->settings->peer_timeout);
        attempt->waited += TEND_INTERVAL;
        attempt->unheard = 0;
    } else {
        attempt->unheard += TEND_INTERVAL;
    }
    track->they_ticked = false;
    if (attempt->connected && probe_is_attended(track->transport))
        track_ask(track);
    return attempt->probes_heard < PROBES &&
           attempt->waited > patience_with(track) + attempt->excused;
}

/* A large frame that is lost can block the handshake of UCX, so that one end hears nothing. */
const char *probe_diagnosis(const struct attempt *attempt)
{
    bool only_small = attempt->probes_heard == 1 || attempt->probes_they_heard == 1;
    return only_small ? "small frames arrive but large ones do not (check the MTU)"
                      : "nothing arrives (a firewall or security group may drop it)";
}
