/* See routes.h. */
#include "feed/routes.h"

#include <stdlib.h>

enum { SLOWER_BY = 4 }; /* than the fastest, for a host to be slow */

static uint64_t key_of(struct end end)
{
    return hash_mix(hash_mix(0, end.id), end.inbox);
}

struct party *routes_find(const struct routes *routes, struct end end)
{
    return table_get(&routes->by_end, key_of(end));
}

static bool comes_after(const struct party *one, const struct party *other)
{
    return one->machine != other->machine ? one->machine > other->machine : one->host > other->host;
}

struct party *routes_add(struct routes *routes, struct end end, const convoy_member_info *info)
{
    struct party **parties =
        reallocarray(routes->parties, routes->count + 1, sizeof(struct party *));
    struct party *party = parties ? malloc(sizeof *party) : NULL;
    routes->parties = parties ? parties : routes->parties;
    if (!party || !table_put(&routes->by_end, key_of(end), party)) {
        free(party);
        return NULL;
    }
    *party = (struct party){end, info->machine, info->host, .avoids = CONVOY_ANY_PEER};
    size_t index = routes->count++;
    for (; index > 0 && comes_after(parties[index - 1], party); index--)
        parties[index] = parties[index - 1];
    parties[index] = party;
    if (!routes->publisher)
        routes->publisher = party;
    return party;
}

void routes_destroy(struct routes *routes)
{
    for (size_t i = 0; i < routes->count; i++)
        free(routes->parties[i]);
    free(routes->parties);
    table_free(&routes->by_end);
}

/* ---- Reports ---- */

static bool crosses_network(const struct party *party)
{
    return party->source && party->source->host != party->host;
}

/* One that keeps up with its source shows only that it is at least so fast. */
static void measure(struct party *party, int64_t now)
{
    const struct party *source = party->source;
    uint64_t moved = party->bytes - MIN(party->first_bytes, party->bytes);
    if (!crosses_network(party) || (moved < WINDOW * PIECE && now - party->ordered_at < SILENCE))
        return;
    uint64_t ahead = source->has >= party->target ? party->size : source->bytes;
    double rate = (double)moved / (double)MAX(now - party->ordered_at, 1);
    bool lags = ahead > party->bytes + 2 * (WINDOW * PIECE);
    party->is_held_back |= lags;
    party->rate = lags ? rate : MAX(rate, party->rate);
}

bool routes_take_report(struct party *party, const struct note *report, uint64_t has, int64_t now)
{
    bool is_news = now - party->heard > SILENCE || has != party->has;
    party->heard = now;
    party->has = has;
    struct party *source = party->source;
    if (!source || report->serial != party->serial)
        return is_news;
    party->bytes = has == party->target ? party->size : report->bytes;
    measure(party, now);
    if (report->state == ORDER_UNDER_WAY)
        return is_news;
    /* The source has most likely died, and is passed over unless it reports again. */
    if (report->state == ORDER_LOST_ITS_SOURCE && party->avoids != source->end.id) {
        party->avoids = source->end.id;
        source->heard = MIN(source->heard, now - SILENCE - 1);
    }
    party->source = NULL;
    return true;
}

/* ---- Planning ---- */

/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared. */
#define each_party(name, routes)                       \
    for (struct party **at = (routes)->parties, *name; \
         at < (routes)->parties + (routes)->count && (name = *at); at++)
/* NOLINTEND(bugprone-macro-parentheses) */

static struct party *host_of(const struct routes *routes, const struct party *party)
{
    return routes->parties[party->first];
}

static bool is_up(const struct party *party, int64_t now)
{
    return now - party->heard <= SILENCE;
}

/* How many relays lie between it and a whole copy of this version, or -1 if the way is broken. */
static int count_hops(struct routes *routes, const struct party *party, uint64_t number)
{
    if (party == routes->publisher)
        return routes->size_of(routes, number) ? 0 : -1;
    if (party->has > number)
        return -1;
    int hops = 0;
    for (; party->has < number; party = party->source, hops++)
        if (!party->source || party->target != number)
            return -1;
    return hops;
}

static void drop_the_silent(struct routes *routes, int64_t now)
{
    size_t kept = 0;
    each_party (party, routes)
        if (party->source && (!is_up(party, now) || !is_up(party->source, now)))
            party->source = NULL;
    each_party (party, routes) {
        if (now - party->heard <= STALL) {
            routes->parties[kept++] = party;
            continue;
        }
        table_remove(&routes->by_end, key_of(party->end));
        free(party);
    }
    routes->count = kept;
}

static void find_hosts(struct routes *routes, int64_t now)
{
    struct party **parties = routes->parties;
    double fastest = 0;
    routes->host_count = 0;
    for (size_t i = 0; i < routes->count; i++) {
        bool is_first = i == 0 || parties[i]->host != parties[i - 1]->host;
        parties[i]->first = is_first ? i : parties[i - 1]->first;
        parties[i]->readers = parties[i]->side_readers = parties[i]->is_slow = 0;
        host_of(routes, parties[i])->after = i + 1;
        routes->host_count += is_first;
        fastest = MAX(fastest, is_up(parties[i], now) ? parties[i]->rate : 0);
    }
    each_party (party, routes)
        host_of(routes, party)->is_slow |=
            is_up(party, now) && party->is_held_back && party->rate * SLOWER_BY < fastest;
    host_of(routes, routes->publisher)->is_slow = false;
}

static bool holds_round_open(const struct routes *routes, const struct party *party)
{
    return crosses_network(party) && party->target == routes->round &&
           party->round == routes->round && !host_of(routes, party)->is_slow;
}

static void count_reader(const struct routes *routes, const struct party *party)
{
    if (holds_round_open(routes, party))
        host_of(routes, party->source)->readers++;
    else if (crosses_network(party))
        host_of(routes, party->source)->side_readers++;
}

static void give_order(struct routes *routes, struct party *party, struct party *source,
                       uint64_t number, uint64_t size, int64_t now)
{
    party->bytes = party->first_bytes = party->target == number ? party->bytes : 0;
    party->source = source;
    party->target = number;
    party->size = size;
    party->serial = ++routes->serials;
    party->ordered_at = now;
    count_reader(routes, party);
    routes->order(routes, party);
}

static bool can_serve(const struct party *source, const struct party *party, int64_t now)
{
    return source != party && is_up(source, now) && source->end.id != party->avoids;
}

static bool pull_on_host(struct routes *routes, struct party *party, int64_t now)
{
    struct party *best = NULL;
    uint64_t newest = party->has;
    int fewest = 0;
    for (size_t i = party->first; i < host_of(routes, party)->after; i++) {
        struct party *mate = routes->parties[i];
        uint64_t number = mate->source ? mate->target : mate->has;
        bool is_publisher = mate == routes->publisher;
        int hops = number >= newest && (is_publisher || can_serve(mate, party, now)) &&
                           (is_publisher || number == mate->target)
                       ? count_hops(routes, mate, number)
                       : -1;
        if (hops >= 0 && (number > newest || hops < fewest)) {
            best = mate;
            newest = number;
            fewest = hops;
        }
        if (is_publisher)
            break;
    }
    if (best)
        give_order(routes, party, best, newest,
                   best == routes->publisher ? routes->size_of(routes, newest) : best->size, now);
    return best;
}

static void pull_over_network(struct routes *routes, struct party *party, int64_t now)
{
    /* A state of few pieces is through a tree sooner than through a chain. */
    int width = routes->round_size / PIECE < routes->host_count ? 2 : 1;
    struct party *best = NULL;
    int64_t least = INT64_MAX;
    each_party (source, routes) {
        const struct party *host = host_of(routes, source);
        int64_t cost = (int64_t)(host->readers / width) << 40 | (int64_t)host->side_readers << 20;
        if (cost >= least || host->is_slow || source->host == party->host ||
            (source != routes->publisher && !can_serve(source, party, now)))
            continue;
        int hops = count_hops(routes, source, routes->round);
        if (hops >= 0 && cost + hops < least) {
            best = source;
            least = cost + hops;
        }
    }
    if (!best)
        return;
    if (routes->round == routes->publisher->has)
        party->round = routes->round;
    give_order(routes, party, best, routes->round, routes->round_size, now);
}

static void find_source(struct routes *routes, struct party *party, int64_t now)
{
    if (party->source || party->has >= routes->publisher->has || !is_up(party, now))
        return;
    if (!pull_on_host(routes, party, now) && party->has < routes->round &&
        party->host != routes->publisher->host)
        pull_over_network(routes, party, now);
}

static bool is_round_open(struct routes *routes)
{
    each_party (party, routes)
        if (holds_round_open(routes, party) && count_hops(routes, party, routes->round) >= 0)
            return true;
    return false;
}

static void begin_round(struct routes *routes)
{
    routes->round = routes->publisher->has;
    routes->round_size = routes->size_of(routes, routes->round);
    routes->rounds++;
    each_party (party, routes) {
        party->side_readers += party->readers;
        party->readers = 0;
    }
}

void routes_plan(struct routes *routes, int64_t now)
{
    routes->publisher->heard = now;
    drop_the_silent(routes, now);
    find_hosts(routes, now);
    each_party (party, routes) {
        if (crosses_network(party) && host_of(routes, party->source)->is_slow)
            party->source = NULL;
        count_reader(routes, party);
    }
    /* A broken chain is mended first, so that a loss costs nobody what it has got. */
    each_party (party, routes)
        if (party->round == routes->round && party->has < routes->round)
            find_source(routes, party, now);
    if (routes->round < routes->publisher->has && routes->size_of(routes, routes->publisher->has) &&
        !is_round_open(routes))
        begin_round(routes);
    /* The chain begins with another host each time, which shows up a slow one at its head. */
    size_t start = 0;
    for (size_t skipped = routes->rounds % MAX(routes->host_count, 1); skipped > 0; skipped--)
        start = routes->parties[start]->after;
    for (size_t i = 0; i < routes->count; i++)
        find_source(routes, routes->parties[(start + i) % routes->count], now);
}
