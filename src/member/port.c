/* Does for the links what needs a socket, a device or the clock. */
#include "member/peer.h"

#include "shm/ring.h"

static convoy_member *member_of(struct links *links)
{
    return container_of(links, convoy_member, links);
}

static void send_message(struct links *links, convoy_id to, enum topic topic,
                         const struct writer *message)
{
    control_send(member_of(links)->control, to, topic, message);
}

static void watch(struct links *links, convoy_id id)
{
    control_watch(member_of(links)->control, id);
}

static bool sound(struct links *links, convoy_id id)
{
    control_sound(member_of(links)->control, id);
    return control_reaches(member_of(links)->control, id);
}

static unsigned find_ways(struct links *links, const struct card *peer, int family,
                          struct way ways[MAX_ENDPOINTS])
{
    const convoy_member *member = member_of(links);
    return ways_toward(&member->settings, &member->card, peer, family, ways);
}

static bool allows(struct links *links, const struct ip *to)
{
    return ways_allow(&member_of(links)->settings, to);
}

static struct transport *open_transport(struct links *links, enum path path, const char *device,
                                        int family)
{
    const convoy_member *member = member_of(links);
    return transport_open(path, device, family, &member->settings, (int)member->peers.most_live);
}

static struct rail *open_loop(struct links *links)
{
    return ring_open_loop(member_of(links)->waiting.bell);
}

static int64_t now(struct links *links)
{
    (void)links;
    return clock_now();
}

static const struct port_ranking *rank_ports(struct links *links)
{
    convoy_member *member = member_of(links);
    if (member->ranking.near_count == 0)
        locals_rank_ports(member);
    return &member->ranking;
}

static uint64_t mark_port(struct links *links, const char *port)
{
    (void)links;
    return fabric_port_mark(FABRIC_SYSFS, port);
}

const struct link_port member_link_port = {send_message,   watch,     sound, find_ways,  allows,
                                           open_transport, open_loop, now,   rank_ports, mark_port};
