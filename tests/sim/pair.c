/* The two ends' host: their control messages, their polls and their ticks. */
#include "pair.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define PATIENCE (400 * SECOND) /* far beyond all attempts together */

struct pair pair;

struct message {
    struct list node;
    int64_t due;
    struct writer bytes;
};

static struct end *end_of(struct links *links)
{
    return container_of(links, struct end, links);
}

static void drop(struct message *message)
{
    list_remove(&message->node);
    writer_free(&message->bytes);
    free(message);
}

/* ---- The port ---- */

static void send_message(struct links *links, convoy_id to, enum topic topic,
                         const struct writer *bytes)
{
    (void)links, (void)topic;
    struct message *message = allocate(1, sizeof *message);
    message->due = pair_delay(pair.now, pair.latency, 0);
    put_bytes(&message->bytes, bytes->data, bytes->size);
    list_append(&pair.ends[to].messages, &message->node);
}

static void watch(struct links *links, convoy_id id)
{
    (void)links, (void)id;
}

static bool sound(struct links *links, convoy_id id)
{
    (void)links, (void)id;
    return pair.now < pair.outage_from || pair.now >= pair.outage_until;
}

static unsigned find_ways(struct links *links, const struct card *peer, int family,
                          struct way ways[MAX_ENDPOINTS])
{
    unsigned count = net_count_distinct(&end_of(links)->card, peer, family);
    for (unsigned i = 0; i < count; i++)
        ways[i] = (struct way){.interface = {(char)('0' + i)}, .address = {.size = 4}};
    return count;
}

static bool allows(struct links *links, const struct ip *to)
{
    (void)links, (void)to;
    return true;
}

static struct transport *open_transport(struct links *links, enum path path, const char *device,
                                        int family)
{
    (void)links, (void)path, (void)device, (void)family;
    struct transport *transport = allocate(1, sizeof *transport);
    transport->methods = &cable_methods;
    pair.transports++;
    return transport;
}

static int64_t now(struct links *links)
{
    (void)links;
    return pair.now;
}

static const struct port_ranking *rank_ports(struct links *links)
{
    return &end_of(links)->ranking;
}

static uint64_t mark_port(struct links *links, const char *port)
{
    return end_of(links)->marks[port[0] - '0'];
}

/* ---- Time ---- */

static bool is_stopped(const struct end *end)
{
    return pair.now >= end->stopped_from && pair.now < end->stopped_until;
}

static bool poll_end(struct end *end)
{
    struct link *link = &end->link;
    bool moved = false;
    for (struct message *message;
         (message = list_first(&end->messages, struct message, node)) && message->due <= pair.now;
         drop(message), moved = true)
        link_receive(link, reader_of(message->bytes.data, message->bytes.size));
    moved |= links_progress(&end->links, pair.reader);
    moved |= pair.act && pair.act(end);
    moved |= links_advance(&end->links);
    if (pair.now >= end->next_tick) {
        links_tend(&end->links);
        end->next_tick = pair.now + TEND_INTERVAL;
        moved = true;
    }
    links_flush(&end->links);
    expect(!link_is_open(link) || !link_error(link), "a stream breaks");
    return moved;
}

static int64_t next_event(const struct end *end)
{
    const struct message *message = list_first(&end->messages, struct message, node);
    int64_t next = MIN(end->next_tick, message ? message->due : NEVER);
    int64_t arrival = cables_next_arrival(end);
    return is_stopped(end) ? end->stopped_until : MIN(next, arrival);
}

void pair_run_until(bool (*is_over)(const struct end *end), const char *complaint)
{
    int64_t deadline = pair.now + PATIENCE;
    while (!is_over(&pair.ends[0]) || !is_over(&pair.ends[1])) {
        expect(pair.now < deadline, complaint);
        bool moved = false;
        for (struct end *end = pair.ends; end < pair.ends + 2; end++)
            moved |= !is_stopped(end) && poll_end(end);
        int64_t first = next_event(&pair.ends[0]), second = next_event(&pair.ends[1]);
        int64_t next = MIN(MIN(first, second), pair.acts_at > pair.now ? pair.acts_at : NEVER);
        pair.now = moved ? pair.now + 1 : MAX(next, pair.now + 1);
    }
}

void pair_draw_trouble(int64_t within)
{
    int64_t from = pair.now + random_between(0, within);
    if (one_in(2)) {
        int64_t length = random_between(1, TIMEOUT - MILLISECOND);
        pair.outage_from = from;
        pair.outage_until = from + length;
        pair.backoff = random_between(0, length);
    } else {
        struct end *end = &pair.ends[one_in(2)];
        end->stopped_from = from;
        end->stopped_until = from + random_between(1, 20) * SECOND;
    }
}

/* ---- Beginning and end ---- */

static void begin_end(int index, unsigned paths)
{
    static const struct link_port port = {send_message,   watch, sound, find_ways,  allows,
                                          open_transport, NULL,  now,   rank_ports, mark_port};
    struct end *end = &pair.ends[index];
    int ports = pair.devices[PATH_RDMA][index], first = (int)random_between(0, ports - 1);
    end->card = (struct card){.id = (convoy_id)index,
                              .network = (uint64_t)index,
                              .paths = (uint8_t)paths,
                              .ports = (uint8_t)ports};
    for (int i = 0; i < pair.devices[PATH_TCP][index]; i++)
        text_append(end->card.address, ADDRESS_SIZE, "%s10.%d.0.%d:1", i ? "," : "", i, index + 1);
    for (int i = 0; i < ports; i++) {
        end->plan.ports[i][0] = (char)('0' + i);
        end->ranking.order[i] = (uint8_t)((first + i) % ports);
        end->marks[i] = 1;
    }
    end->ranking.near_count = (int)random_between(1, ports);
    end->shm = (struct transport){.methods = &cable_methods, .path = PATH_SHM};
    end->mpi = (struct transport){.methods = &cable_methods, .path = PATH_MPI};
    end->next_tick = pair.now + random_between(0, TEND_INTERVAL);
    list_init(&end->mpi.node);
    list_init(&end->messages);
    links_init(&end->links, &(struct link_host){&port, &pair.settings, &end->card, &end->plan,
                                                &end->alarm, &end->shm, &end->mpi, NULL});
    links_set_allowance(&end->links, (size_t)index + 1);
    link_init(&end->link, &end->links, (convoy_id)!index, &other_than(end)->card);
    link_learn(&end->link);
}

void pair_begin(uint64_t seed, unsigned paths)
{
    int addresses = (int)random_between(1, MAX_DEVICES);
    memset(&pair, 0, sizeof pair);
    pair.seed = seed;
    pair.now = SECOND;
    pair.acts_at = NEVER;
    pair.rail_bytes = 600 * KIB;
    pair.settings.peer_timeout = TIMEOUT;
    pair.unlucky = one_in(2);
    pair.latency = random_between(1, 3) * MILLISECOND;
    list_init(&pair.connections);
    list_init(&pair.pins);
    for (int i = 0; i < 2; i++) {
        pair.devices[PATH_SHM][i] = pair.devices[PATH_MPI][i] = 1;
        pair.devices[PATH_RDMA][i] = (int)random_between(1, 2);
        pair.devices[PATH_TCP][i] = addresses;
        begin_end(i, paths);
    }
    struct cable *cables = &pair.cables[0][0][0];
    for (size_t i = 0; i < sizeof pair.cables / sizeof *cables; i++)
        cables[i] = (struct cable){.quality = DEAF, .latency = pair.latency};
}

bool pair_has_cable(enum path path, int first, int second)
{
    return pair.ends[0].card.paths >> path & 1 && first < pair.devices[path][0] &&
           second < pair.devices[path][1] && (path != PATH_TCP || first == second);
}

void pair_end(void)
{
    for (struct end *end = pair.ends; end < pair.ends + 2; end++) {
        link_destroy(&end->link);
        expect(end->links.window_grants == 0 && end->links.reads == 0,
               "a link leaves something on its member's account");
        links_destroy(&end->links);
    }
    for (struct end *end = pair.ends; end < pair.ends + 2; end++)
        list_each_safe (struct message, message, &end->messages, node)
            drop(message);
    expect(list_empty(&pair.connections) && list_empty(&pair.pins) && pair.transports == 0,
           "a rail, a pin or a transport is left");
}
