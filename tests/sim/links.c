/* A link's opening, its notes, its measuring and its end.
 *
 * Each cable that the two could try works, or fails in one of several ways. On top of that come an
 * outage of the whole network, an end that is stopped, and the death of every cable. */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>

enum { NOTES = 60 };

static uint64_t notes_sent[2], notes_heard[2];
static int64_t frame_time;

static bool read_frames(struct end *end)
{
    struct link *link = &end->link;
    struct frame frame;
    bool moved = false;
    for (const void *payload; link_is_open(link) && (payload = link_peek(link, &frame));
         moved = true) {
        if (link_owns_frame(&frame))
            expect(link_take_frame(link, &frame, payload), "a frame makes no sense");
        else
            expect(frame.count == notes_heard[index_of(end)]++, "a note is lost, repeated or late");
        link_consume(link, frame.length);
    }
    if (link_is_backlogged(link) && link_flush_notes(link))
        link_end_backlog(link);
    return moved;
}

static bool is_settled(const struct end *end)
{
    return link_state(&end->link) >= LINK_OPEN && list_empty(&end->messages);
}

static bool has_heard_all(const struct end *end)
{
    return notes_heard[index_of(end)] == notes_sent[!index_of(end)];
}

static bool is_calm(const struct end *end)
{
    return pair.now > MAX(end->stopped_until, pair.outage_until + pair.backoff) + 3 * TIMEOUT;
}

static bool has_measured(const struct end *end)
{
    return !end->link.measurement;
}

static bool is_unreachable(const struct end *end)
{
    return link_state(&end->link) == LINK_UNREACHABLE;
}

/* Returns the first path that works, or PATH_COUNT. */
static enum path draw_cables(void)
{
    enum path best = PATH_COUNT;
    frame_time = random_between(1, 4) * MILLISECOND;
    for (enum path path = 0; path < PATH_COUNT; path++) {
        bool *is_broken = pair.ends[pair.unlucky].is_broken[path];
        for (int device = 0; device < MAX_DEVICES; device++)
            is_broken[device] = one_in(6);
        for (int i = 0; i < MAX_DEVICES * MAX_DEVICES; i++) {
            int devices[2] = {i / MAX_DEVICES, i % MAX_DEVICES};
            struct cable *cable = &pair.cables[path][devices[0]][devices[1]];
            if (!pair_has_cable(path, devices[0], devices[1]))
                continue;
            cable->frame_time = frame_time;
            cable->quality = one_in(3) ? WORKS : (enum quality)random_between(1, QUALITIES - 1);
            if (cable->quality == WORKS && !is_broken[devices[pair.unlucky]])
                best = MIN(best, path);
        }
    }
    return best;
}

static void send_note(int from)
{
    link_note(&pair.ends[from].link, FRAME_CREDIT, 0, 0, notes_sent[from]++);
}

static void measure(struct link *link)
{
    link_measure(link, pair.now + 10 * SECOND);
    pair_run_until(has_measured, "a measurement does not end");
    struct speed speed = link_speed(link);
    double cables = (double)speed.bandwidth * clock_seconds(frame_time) / FRAME_MAX;
    expect(llabs(speed.latency - pair.latency) <= MILLISECOND && cables > 0.8 &&
               cables <= (link->stream ? link->stream->width : 1),
           "a measurement is off");
}

static void use_link(void)
{
    struct link *link = &pair.ends[0].link;
    expect(link->track->path == pair.ends[1].link.track->path, "the ends differ in their path");
    expect(link_allowances(link).got == 2 && link_allowances(link).given == 1,
           "an allowance is off");
    link_need(link);
    measure(link);
    pair_draw_trouble(20 * MILLISECOND);
    for (int i = 0; i < 2 * NOTES; i++)
        send_note(i % 2);
    pair_run_until(has_heard_all, "notes do not arrive");
    pair_run_until(is_calm, "time stands still");
    expect(link_is_open(link), "a short outage or a stopped end has closed the link");
    if (!link->stream)
        return;

    struct cable *cables = &pair.cables[0][0][0];
    for (size_t i = 0; i < sizeof pair.cables / sizeof *cables; i++)
        cables[i].quality = DEAF;
    send_note(one_in(2));
    int64_t died = pair.now;
    pair_run_until(is_unreachable, "a dead rail goes unnoticed");
    expect(pair.now - died > TIMEOUT && pair.now - died < TIMEOUT + 6 * SECOND,
           "a link is given up too soon or too late");
}

static void run_seed(uint64_t seed)
{
    random_seed(seed);
    pair_begin(seed, (unsigned)random_between(1, (1 << PATH_COUNT) - 1));
    pair.act = read_frames;
    notes_sent[0] = notes_sent[1] = notes_heard[0] = notes_heard[1] = 0;
    enum path best = draw_cables();
    bool is_needed = !one_in(4), is_troubled = is_needed && one_in(2);
    if (is_troubled)
        pair_draw_trouble(one_in(2) ? 20 * MILLISECOND : 4 * SECOND);
    for (int i = 0; i < 2; i++) {
        if (i == 1 && one_in(2))
            break;
        if (is_needed)
            link_need(&pair.ends[i].link);
        else
            link_explore(&pair.ends[i].link, NEVER);
    }
    pair_run_until(is_settled, "a search does not end");
    enum link_state wanted = best < PATH_COUNT ? LINK_OPEN
                             : is_needed       ? LINK_UNREACHABLE
                                               : LINK_FAILED;
    for (int i = 0; i < 2; i++) {
        expect(link_state(&pair.ends[i].link) == wanted, "a search ends wrongly");
        expect(links_next_changed(&pair.ends[i].links), "the host does not hear of its end");
    }
    expect(wanted != LINK_OPEN || is_troubled || pair.ends[0].link.track->path == best,
           "a better path is passed over");
    if (wanted == LINK_OPEN) {
        pair_run_until(is_calm, "time stands still");
        use_link();
    }
    pair_end();
}

void links_check(uint64_t first, uint64_t seeds)
{
    for (uint64_t seed = first; seed < first + seeds; seed++)
        run_seed(seed);
    printf("%" PRIu64 " links kept every promise\n", seeds);
}
