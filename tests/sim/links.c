/* Two ends of a link, on the shipped src/link, with made-up paths, control messages and time.
 *
 * Each attempt that the two could make works, or fails in one of several ways. On top of that come
 * an outage of the whole network, an end that is stopped, and the death of the open rail. */
#include "sim.h"

#include "base/text.h"
#include "link/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TIMEOUT (2 * SECOND)
#define PATIENCE (200 * SECOND) /* far beyond all attempts together */

enum { MAX_TURNS = 9, RAIL_FRAMES = 20, NOTES = 60 };

enum quality { WORKS, NO_RAIL, NO_CONNECTION, DEAF, DEAF_AT_ONE_END, SMALL_ONLY, RESET, QUALITIES };

/* A frame or a control message on its way. */
struct letter {
    struct list node;
    int64_t due;
    struct frame frame;
    struct writer bytes;
};

struct end {
    struct links links;
    struct link link;
    struct card card;
    struct fabric_plan plan;
    struct alarm alarm;
    struct transport shm, mpi;
    struct list messages;
    int64_t stopped_from, stopped_until;
    uint64_t notes_sent, notes_heard;
};

struct fake_rail {
    struct rail rail;
    struct end *end;
    struct fake_rail *other; /* NULL until both have connected, and once it has closed */
    struct list node, outbox;
    uint64_t number, their_number;
    enum quality quality;
    int queued;
    int64_t free_at;
    char room[FRAME_MAX];
};

static struct {
    struct end ends[2];
    struct settings settings;
    enum quality qualities[PATH_COUNT][MAX_TURNS];
    struct list rails;
    uint64_t seed, rails_made;
    int transports, unlucky; /* the end that suffers a fault of only one */
    int64_t now, latency, frame_time, outage_from, outage_until, backoff;
    bool is_dead;
} pair;

#define expect(condition, text) \
    require(condition, NULL, "links: %s (seed %" PRIu64 ")", text, pair.seed)

static struct end *end_of(struct links *links)
{
    return container_of(links, struct end, links);
}

static struct end *other_than(const struct end *end)
{
    return &pair.ends[end == pair.ends];
}

/* What is sent into an outage arrives after it, and on a rail as much later as TCP backs off. */
static struct letter *post(struct list *to, int64_t leaves, int64_t backoff)
{
    struct letter *letter = calloc(1, sizeof *letter);
    expect(letter, "the host has no memory");
    if (leaves >= pair.outage_from && leaves < pair.outage_until)
        leaves = pair.outage_until + backoff;
    letter->due = leaves + pair.latency;
    list_append(to, &letter->node);
    return letter;
}

static struct letter *first_due(const struct list *letters)
{
    struct letter *letter = list_first(letters, struct letter, node);
    return letter && letter->due <= pair.now ? letter : NULL;
}

static void drop(struct letter *letter)
{
    list_remove(&letter->node);
    writer_free(&letter->bytes);
    free(letter);
}

/* ---- Rails ---- */

static struct fake_rail *fake_of(struct rail *rail)
{
    return container_of(rail, struct fake_rail, rail);
}

static void *reserve(struct rail *rail, size_t length)
{
    (void)length;
    return fake_of(rail)->queued < RAIL_FRAMES ? fake_of(rail)->room : NULL;
}

static void commit(struct rail *base, const struct frame *frame)
{
    struct fake_rail *rail = fake_of(base);
    bool is_unlucky = rail->end == &pair.ends[pair.unlucky], is_large = frame->length == FRAME_MAX;
    if (rail->quality == RESET && is_unlucky)
        base->error = "reset";
    if (pair.is_dead || base->error || rail->quality == DEAF ||
        (rail->quality == DEAF_AT_ONE_END && is_unlucky) ||
        (rail->quality == SMALL_ONLY && is_large))
        return;
    rail->free_at = MAX(rail->free_at, pair.now) + (is_large ? pair.frame_time : 0);
    struct letter *letter = post(&rail->outbox, rail->free_at, pair.backoff);
    letter->frame = *frame;
    put_bytes(&letter->bytes, rail->room, MAX(frame->length, 1));
    rail->queued++;
}

static const void *peek(struct rail *base, struct frame *frame)
{
    const struct fake_rail *sender = fake_of(base)->other;
    const struct letter *letter = sender ? first_due(&sender->outbox) : NULL;
    if (!letter)
        return NULL;
    *frame = letter->frame;
    return letter->bytes.data;
}

static void consume(struct rail *base)
{
    struct fake_rail *sender = fake_of(base)->other;
    drop(first_due(&sender->outbox));
    sender->queued--;
}

static void close_rail(struct rail *base)
{
    struct fake_rail *rail = fake_of(base);
    if (rail->other)
        rail->other->other = NULL;
    list_each_safe (struct letter, letter, &rail->outbox, node)
        drop(letter);
    list_remove(&rail->node);
    free(rail);
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    static const struct rail_methods methods = {reserve, commit, peek, consume, close_rail};
    struct end *end = &pair.ends[!peer];
    enum quality quality = pair.qualities[transport->path][end->link.search.turn];
    if (quality == NO_RAIL && end == &pair.ends[pair.unlucky]) {
        error_record(peer, "no rail");
        return NULL;
    }
    struct fake_rail *rail = malloc(sizeof *rail);
    expect(rail, "the host has no memory");
    memset(rail, 0, offsetof(struct fake_rail, room));
    rail->rail.methods = &methods;
    rail->end = end;
    rail->quality = quality;
    rail->number = ++pair.rails_made;
    list_init(&rail->outbox);
    list_append(&pair.rails, &rail->node);
    put_u64(offer, rail->number);
    return &rail->rail;
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct fake_rail *rail = fake_of(base);
    if (rail->quality == NO_CONNECTION && rail->end == &pair.ends[pair.unlucky]) {
        error_record(CONVOY_ANY_PEER, "no connection");
        return false;
    }
    rail->their_number = get_u64(&offer);
    list_each (struct fake_rail, other, &pair.rails, node) {
        if (other->number == rail->their_number && other->their_number == rail->number) {
            rail->other = other;
            other->other = rail;
        }
    }
    return true;
}

static bool progress(struct transport *transport)
{
    (void)transport;
    return false;
}

static void destroy(struct transport *transport)
{
    expect(transport->rails == 0, "a transport is destroyed with a rail");
    if (transport->path == PATH_MPI)
        return;
    pair.transports--;
    free(transport);
}

static const struct transport_methods transport_methods = {
    .prepare = prepare, .connect = connect_rail, .progress = progress, .destroy = destroy};

/* ---- The port ---- */

static void send_message(struct links *links, convoy_id to, enum topic topic,
                         const struct writer *message)
{
    (void)links, (void)topic;
    put_bytes(&post(&pair.ends[to].messages, pair.now, 0)->bytes, message->data, message->size);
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
        ways[i] = (struct way){.interface = {'e', (char)('0' + i)}, .address = {.size = 4}};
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
    struct transport *transport = calloc(1, sizeof *transport);
    expect(transport, "the host has no memory");
    transport->methods = &transport_methods;
    pair.transports++;
    return transport;
}

static int64_t now(struct links *links)
{
    (void)links;
    return pair.now;
}

/* ---- One run ---- */

static void run_end(struct end *end)
{
    struct link *link = &end->link;
    if (pair.now >= end->stopped_from && pair.now < end->stopped_until)
        return;
    for (struct letter *letter; (letter = first_due(&end->messages)); drop(letter))
        link_receive(link, reader_of(letter->bytes.data, letter->bytes.size));
    while (links_advance(&end->links))
        continue;
    struct frame frame;
    for (const void *payload; link_is_open(link) && (payload = link_peek(link, &frame));) {
        if (link_owns_frame(&frame))
            expect(link_take_frame(link, &frame, payload), "a frame makes no sense");
        else
            expect(frame.count == end->notes_heard++, "a note is lost, repeated or late");
        link_consume(link, frame.length);
    }
    if (link_is_backlogged(link) && link_flush_notes(link))
        link_end_backlog(link);
    if (pair.now % TEND_INTERVAL != 0)
        return;
    if (link_is_open(link) && link_is_needed(link))
        link_check(link);
    links_tend(&end->links);
}

static void run_until(bool (*is_over)(const struct end *end), const char *complaint)
{
    for (int64_t deadline = pair.now + PATIENCE; !is_over(&pair.ends[0]) || !is_over(&pair.ends[1]);
         pair.now += MILLISECOND) {
        expect(pair.now < deadline, complaint);
        run_end(&pair.ends[0]);
        run_end(&pair.ends[1]);
    }
}

static bool is_settled(const struct end *end)
{
    return link_state(&end->link) >= LINK_OPEN && list_empty(&end->messages);
}

static bool has_heard_all(const struct end *end)
{
    return end->notes_heard == other_than(end)->notes_sent;
}

static bool is_calm(const struct end *end)
{
    return pair.now > MAX(end->stopped_until, pair.outage_until + pair.backoff) + 3 * TIMEOUT;
}

static bool is_idle(const struct end *end)
{
    return !links_have_work(&end->links);
}

static bool is_unreachable(const struct end *end)
{
    return link_state(&end->link) == LINK_UNREACHABLE;
}

static void begin_end(int index, unsigned paths, int addresses)
{
    static const struct link_port port = {send_message, watch,          sound, find_ways,
                                          allows,       open_transport, NULL,  now};
    struct end *end = &pair.ends[index];
    end->card = (struct card){.id = (convoy_id)index,
                              .network = (uint64_t)index,
                              .paths = (uint8_t)paths,
                              .ports = (uint8_t)random_between(1, 2)};
    for (int i = 0; i < addresses; i++)
        text_append(end->card.address, ADDRESS_SIZE, "%s10.%d.0.%d:1", i ? "," : "", i, index + 1);
    text_copy(end->plan.ports[1], PORT_NAME_SIZE, "second");
    end->shm = (struct transport){.methods = &transport_methods, .path = PATH_SHM};
    end->mpi = (struct transport){.methods = &transport_methods, .path = PATH_MPI};
    list_init(&end->mpi.node);
    list_init(&end->messages);
    links_init(&end->links, &(struct link_host){&port, &pair.settings, &end->card, &end->plan,
                                                &end->alarm, &end->shm, &end->mpi, NULL});
    links_set_allowance(&end->links, (size_t)index + 1);
    link_init(&end->link, &end->links, (convoy_id)!index, &other_than(end)->card);
    link_learn(&end->link);
}

/* Returns the first path that works, or PATH_COUNT. */
static enum path draw_pair(void)
{
    unsigned paths = (unsigned)random_between(1, (1 << PATH_COUNT) - 1);
    int addresses = (int)random_between(1, 3);
    pair.settings.peer_timeout = TIMEOUT;
    pair.unlucky = one_in(2);
    pair.latency = random_between(1, 3) * MILLISECOND;
    pair.frame_time = random_between(1, 4) * MILLISECOND;
    list_init(&pair.rails);
    begin_end(0, paths, addresses);
    begin_end(1, paths, addresses);
    int pairs = pair.ends[0].card.ports * pair.ends[1].card.ports;
    const int turns[PATH_COUNT] = {1, pairs > 1 ? 1 + pairs : 1, 1, addresses};
    enum path best = PATH_COUNT;
    for (enum path path = 0; path < PATH_COUNT; path++) {
        for (int turn = 0; turn < turns[path] && paths >> path & 1; turn++) {
            enum quality quality =
                one_in(4) ? WORKS : (enum quality)random_between(1, QUALITIES - 1);
            pair.qualities[path][turn] = quality;
            best = quality == WORKS ? MIN(best, path) : best;
        }
    }
    return best;
}

/* From some time soon. */
static void draw_trouble(int64_t within)
{
    int64_t from = pair.now + random_between(0, within / MILLISECOND) * MILLISECOND;
    if (one_in(2)) {
        int64_t length = random_between(1, TIMEOUT / MILLISECOND - 1) * MILLISECOND;
        pair.outage_from = from;
        pair.outage_until = from + length;
        pair.backoff = random_between(0, length);
    } else {
        struct end *end = &pair.ends[one_in(2)];
        end->stopped_from = from;
        end->stopped_until = from + random_between(1, 20) * SECOND;
    }
}

static void use_link(void)
{
    struct link *link = &pair.ends[0].link;
    expect(link->path == pair.ends[1].link.path, "the ends differ in their path");
    expect(link_allowances(link).got == 2 && link_allowances(link).given == 1,
           "an allowance is off");
    link_need(link);
    draw_trouble(20 * MILLISECOND);
    for (int i = 0; i < 2 * NOTES; i++)
        link_note(&pair.ends[i % 2].link, FRAME_CREDIT, 0, 0, pair.ends[i % 2].notes_sent++);
    run_until(has_heard_all, "notes do not arrive");
    run_until(is_calm, "time stands still");
    expect(link_is_open(link), "a short outage or a stopped end has closed the link");

    link_measure(link, pair.now + 10 * SECOND);
    run_until(is_idle, "a measurement does not end");
    struct speed speed = link_speed(link);
    double share = (double)speed.bandwidth * clock_seconds(pair.frame_time) / FRAME_MAX;
    expect(llabs(speed.latency - pair.latency) <= MILLISECOND && share > 0.8 && share <= 1,
           "a measurement is off");

    pair.is_dead = link->path != PATH_SHM;
    if (pair.is_dead)
        run_until(is_unreachable, "a dead rail goes unnoticed");
}

static void run_seed(uint64_t seed)
{
    memset(&pair, 0, sizeof pair);
    pair.seed = seed;
    pair.now = SECOND;
    random_seed(seed);
    enum path best = draw_pair();
    bool is_needed = !one_in(4), is_troubled = is_needed && one_in(2);
    if (is_troubled)
        draw_trouble(one_in(2) ? 20 * MILLISECOND : 4 * SECOND);
    for (int i = 0; i < 2; i++) {
        if (i == 1 && one_in(2))
            break;
        if (is_needed)
            link_need(&pair.ends[i].link);
        else
            link_explore(&pair.ends[i].link, NEVER);
    }
    run_until(is_settled, "a search does not end");
    enum link_state wanted = best < PATH_COUNT ? LINK_OPEN
                             : is_needed       ? LINK_UNREACHABLE
                                               : LINK_FAILED;
    for (int i = 0; i < 2; i++) {
        expect(link_state(&pair.ends[i].link) == wanted, "a search ends wrongly");
        expect(links_next_changed(&pair.ends[i].links), "the host does not hear of its end");
    }
    expect(wanted != LINK_OPEN || is_troubled || pair.ends[0].link.path == best,
           "a better path is passed over");
    if (wanted == LINK_OPEN) {
        run_until(is_calm, "time stands still");
        use_link();
    }
    for (struct end *end = pair.ends; end < pair.ends + 2; end++) {
        link_destroy(&end->link);
        links_destroy(&end->links);
        list_each_safe (struct letter, letter, &end->messages, node)
            drop(letter);
    }
    expect(list_empty(&pair.rails) && pair.transports == 0, "a rail or a transport is left");
}

void links_check(uint64_t seeds)
{
    for (uint64_t seed = 0; seed < seeds; seed++)
        run_seed(seed);
    printf("%" PRIu64 " links kept every promise\n", seeds);
}
