/* What a link makes of its cables, in virtual time: it adds their speeds up, is not held back by a
 * slow one, fills a long one, leaves a dead one soon, and tires of one that flaps. */
#include "pair.h"

#include "link/internal.h"

#include <stdio.h>
#include <stdlib.h>

#define TENSOR (16 * MIB)

static char *tensor;
static size_t sent, received, wanted;
static struct lender lender;

static bool act(struct end *end)
{
    struct link *link = &end->link;
    struct frame frame = {.kind = FRAME_DATA, .length = FRAME_MAX};
    size_t before = sent + received;
    if (!link_is_open(link))
        return false;
    while (end == pair.ends && sent < wanted && link_can_lend(link, tensor, FRAME_MAX) &&
           link_lend(link, &frame,
                     (struct loan){tensor + sent % TENSOR,
                                   &(struct region){.base = tensor, .size = TENSOR},
                                   .lender = &lender}))
        sent += FRAME_MAX;
    for (; link_peek(link, &frame); link_consume(link, frame.length))
        received += frame.length;
    return sent + received > before;
}

static bool has_all(const struct end *end)
{
    return link_is_open(&end->link) && received == wanted;
}

static bool has_waited(const struct end *end)
{
    (void)end;
    return pair.now >= pair.acts_at;
}

static void pause_for(int64_t time)
{
    pair.acts_at = pair.now + time;
    pair_run_until(has_waited, "time stands still");
}

/* Returns how long that takes. */
static int64_t transfer(size_t size)
{
    int64_t start = pair.now;
    wanted += size;
    pair_run_until(has_all, "a transfer does not end");
    return pair.now - start;
}

static struct cable *cable_at(int index)
{
    return &pair.cables[PATH_TCP][index][index];
}

/* The second cable may take 0, for none. */
static void begin(uint64_t seed, int64_t latency, int64_t first_time, int64_t second_time)
{
    random_seed(seed);
    pair_begin(seed, 1U << PATH_TCP);
    while (pair.devices[PATH_TCP][0] < 2) {
        pair_end();
        pair_begin(seed, 1U << PATH_TCP);
    }
    *cable_at(0) = (struct cable){.latency = latency, .frame_time = first_time};
    if (second_time)
        *cable_at(1) = (struct cable){.latency = latency, .frame_time = second_time};
    pair.act = act;
    pair.rail_bytes = HOLD_LIMIT;
    sent = received = wanted = 0;
    lender.mark = 0;
    link_need(&pair.ends[0].link);
    for (int i = 0; i < 6; i++) {
        transfer(TENSOR / 4);
        pause_for(TEND_INTERVAL);
    }
}

static void check_sum(uint64_t seed)
{
    random_seed(seed);
    int64_t times[] = {20 * MICROSECOND << random_between(0, 7),
                       20 * MICROSECOND << random_between(0, 7)};
    int64_t latency = 10 * MICROSECOND, best = MIN(times[0], times[1]);
    begin(seed, latency, times[0], times[1]);
    for (size_t size = FRAME_MAX; size <= TENSOR; size *= 4) {
        double frames = (double)size / FRAME_MAX, took = (double)(transfer(size) - latency);
        expect(took <= 1.03 * frames * (double)best, "two cables are slower than the better one");
        expect(size < TENSOR ||
                   frames / took >= 0.9 * (1 / (double)times[0] + 1 / (double)times[1]),
               "two cables do not add up");
        pause_for(10 * MILLISECOND);
    }
    pair_end();
}

/* Both send, and as in an allreduce neither gets further ahead of the other than the depth. */
static size_t exchanged[2], taken[2];

static bool exchange(struct end *end)
{
    struct link *link = &end->link;
    struct frame frame = {.kind = FRAME_DATA, .length = FRAME_MAX};
    size_t *out = &exchanged[index_of(end)], *in = &taken[index_of(end)], before = *out + *in;
    for (; *out < wanted && *out <= *in + (size_t)MAX(link_depth(link), 3) &&
           link_reserve(link, FRAME_MAX);
         ++*out)
        link_commit(link, &frame);
    for (; link_peek(link, &frame); link_consume(link, frame.length))
        ++*in;
    return *out + *in > before;
}

static bool has_exchanged(const struct end *end)
{
    return taken[index_of(end)] == wanted;
}

/* Answers then wait behind the other end's batches, which must not pass for a slow rail. */
static void check_both_ways(uint64_t seed)
{
    int64_t time = MILLISECOND, took = 0;
    begin(seed, 10 * MICROSECOND, time, time);
    pair.act = exchange;
    exchanged[0] = exchanged[1] = taken[0] = taken[1] = wanted = 0;
    for (int round = 0; round < 3; round++) {
        int slow = one_in(2);
        int64_t start = pair.now;
        for (int i = 0; i < 2 && round == 1; i++) {
            struct track *track = track_find(&pair.ends[i].link, PATH_TCP, (unsigned)(slow ^ i));
            track->flow.speed /= 20;
        }
        wanted += TENSOR / FRAME_MAX;
        pair_run_until(has_exchanged, "an exchange does not end");
        took = pair.now - start;
    }
    expect(took <= time * (int64_t)(TENSOR / FRAME_MAX) / 2 * 115 / 100,
           "two cables do not add up both ways");
    pair_end();
}

static void check_distance(uint64_t seed)
{
    random_seed(seed);
    int64_t latency = random_between(1, 3) * MILLISECOND,
            time = random_between(50, 200) * MICROSECOND;
    begin(seed, latency, time, 0);
    expect(transfer(TENSOR) - latency <= time * (int64_t)(TENSOR / FRAME_MAX) * 11 / 10,
           "a long cable is not filled");
    expect(link_depth(&pair.ends[1].link) >= latency / time,
           "collectives would not fill a long cable");
    pause_for(11 * SECOND);
    expect(pair.ends[0].links.window_grants == 0, "an idle link keeps its share of the budget");
    pair_end();
}

static bool uses(int index)
{
    const struct track *track = track_find(&pair.ends[0].link, PATH_TCP, (unsigned)index);
    return track && track->flow.is_used;
}

static void trickle_for(int64_t time)
{
    for (int64_t end = pair.now + time; pair.now < end; pause_for(TEND_INTERVAL))
        transfer(FRAME_MAX);
}

static void check_absence(uint64_t seed)
{
    begin(seed, 10 * MICROSECOND, 50 * MICROSECOND, 50 * MICROSECOND);
    int dead = one_in(2);
    cable_at(dead)->quality = DEAF;
    expect(transfer(TENSOR) < SECOND / 2, "a dead cable holds a transfer up");
    trickle_for(SECOND);
    expect(!uses(dead), "a dead cable is not given up within a second");
    trickle_for(30 * SECOND);
    pair.now += SECOND * 3600 * 24 * 3;
    cable_at(dead)->quality = WORKS;
    trickle_for(10 * SECOND);
    expect(uses(dead), "a cable that is back is not used again");

    int returns = 0;
    for (int64_t end = pair.now + 120 * SECOND; pair.now < end; trickle_for(SECOND / 4)) {
        returns += uses(dead);
        cable_at(dead)->resets += uses(dead);
    }
    expect(returns >= 4 && returns <= 7, "a cable that flaps is not held off");
    pair_end();
}

void speeds_check(uint64_t first, uint64_t seeds)
{
    tensor = allocate(TENSOR, 1);
    for (uint64_t seed = first; seed < first + seeds; seed++) {
        check_sum(seed);
        check_both_ways(seed);
        check_distance(seed);
        check_absence(seed);
    }
    free(tensor);
    printf("%" PRIu64 " links made the most of their cables\n", seeds);
}
