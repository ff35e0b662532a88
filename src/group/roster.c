/* Who is in a group: founding it, entering it, leaving it, and who holds its state. */
#include "group/internal.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WELCOME_SEAT_SIZE = 26, WELCOME_ENTRANT_SIZE = sizeof(struct entrant) };

int group_rank_of(const struct group *group, convoy_id id)
{
    if (id < (convoy_id)group->exchange.size && group->seats[id].id == id)
        return (int)id;
    for (int rank = 0; rank < group->exchange.size; rank++)
        if (group->seats[rank].id == id)
            return rank;
    return -1;
}

struct label roster_label(struct group *group, convoy_id id)
{
    struct label label;
    text_format(label.text, sizeof label.text, "rank %d (member %" PRIu64 ", %s)",
                group_rank_of(group, id), id, group->port->name_of(group, id));
    return label;
}

struct label roster_title(const struct group *group)
{
    struct label label = {"an unnamed group"};
    if (group->name[0])
        text_format(label.text, sizeof label.text, "group \"%s\"", group->name);
    return label;
}

void roster_refresh_seat(struct group *group, int rank)
{
    struct seat *seat = &group->seats[rank];
    const struct fault *fault;
    enum standing standing = group->port->standing(group, seat->id, &fault);
    /* One that was lost stays in the count though it exits: it may have decided in between. */
    if (seat->standing == STANDING_LIVE)
        seat->standing = (uint8_t)standing;
    seat->dead_end = fault != NULL;
    /* Each member hears of a loss by itself. One that left has delivered all it owed, so it fails
     * only the collectives that come to need more. */
    if (fault && seat->standing != STANDING_LIVE && seat->standing != STANDING_LEFT)
        queue_break(group, queue_front(group), fault);
}

/* Of all ranks, or with a `source` only of that and those that a sync copies to. */
static bool draw_atlas(const struct group *group, struct atlas *atlas, int source)
{
    uint64_t *hosts = calloc((size_t)group->exchange.size + 1, sizeof *hosts);
    if (!hosts)
        return false;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        bool absent = source >= 0 && rank != source && group->seeded && seat->holder;
        hosts[rank] = absent ? ATLAS_ABSENT : MIN(seat->host, ATLAS_ABSENT - 1);
    }
    atlas_free(atlas);
    bool drawn = atlas_build(atlas, hosts, group->exchange.size);
    free(hosts);
    return drawn;
}

bool roster_draw_atlas(struct group *group)
{
    atlas_free(&group->sync_atlas);
    exchange_forget_programs(&group->exchange);
    return draw_atlas(group, &group->exchange.atlas, -1);
}

bool group_locate(struct group *group, const uint64_t *hosts)
{
    for (int rank = 0; rank < group->exchange.size; rank++)
        group->seats[rank].host = hosts[rank];
    return roster_draw_atlas(group);
}

/* Of those that were lost before the round began, the later may only have followed the first. */
static void name_first_loss(struct group *group)
{
    uint64_t earliest = UINT64_MAX;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        const struct fault *fault;
        if (!seat->dead_end || seat->standing == STANDING_LIVE || seat->standing == STANDING_LEFT)
            continue;
        uint64_t order = group->port->loss_order(group, seat->id);
        group->port->standing(group, seat->id, &fault);
        if (fault && order < earliest) {
            earliest = order;
            group->fault = *fault;
        }
    }
}

void roster_begin_round(struct group *group)
{
    group->debt = (struct debt){0};
    group->next_sequence = group->exchange.votes_from = 0;
    group->broken_from = UINT64_MAX;
    group->straggler = group->unreachable = CONVOY_ANY_PEER;
    group->mismatch[0] = '\0';
    roll_reset(group);
    for (int rank = 0; rank < group->exchange.size; rank++) {
        roster_refresh_seat(group, rank);
        if (!group->seats[rank].quit)
            continue;
        struct fault fault;
        fault_set(&fault, CONVOY_ERR_PEER_LOST, group->seats[rank].id, "%s has left %s",
                  roster_label(group, group->seats[rank].id).text, roster_title(group).text);
        queue_break(group, 0, &fault);
    }
    if (group->broken_from == 0 && group->port->loss_order)
        name_first_loss(group);
}

void group_note_peer(struct group *group, convoy_id id)
{
    int rank = group_is_out(group) ? -1 : group_rank_of(group, id);
    if (rank < 0)
        return;
    roster_refresh_seat(group, rank);
    if (seat_is_gone(&group->seats[rank]))
        agreement_seat_lost(group, rank);
}

static bool allocate_seats(struct group *group, size_t size)
{
    list_init(&group->queue);
    commit_reset(&group->commit);
    group->exchange.rank = -1;
    group->seats = size > 0 && size <= INT32_MAX ? calloc(size, sizeof *group->seats) : NULL;
    group->exchange.size = group->seats ? (int)size : 0;
    return group->seats != NULL;
}

static bool take_seat(struct group *group)
{
    group->exchange.rank = group_rank_of(group, group->self);
    if (group_is_out(group) || !roster_draw_atlas(group))
        return false;
    group->first_instance = group->instance;
    roster_begin_round(group);
    return true;
}

bool group_found(struct group *group, uint64_t id, const char *name, const convoy_id *members,
                 const uint64_t *hosts, int size)
{
    group->id = id;
    text_copy(group->name, sizeof group->name, name);
    if (!allocate_seats(group, (size_t)size))
        return false;
    for (int rank = 0; rank < size; rank++)
        group->seats[rank] =
            (struct seat){.id = members[rank], .host = hosts[rank], .holder = true};
    return take_seat(group);
}

static void send_welcome(struct group *group, const struct entrant *to)
{
    struct writer message = notice_begin(group, NOTICE_WELCOME);
    put_u64(&message, to->wish);
    put_u32(&message, (uint32_t)group->exchange.size);
    for (int rank = 0; rank < group->exchange.size; rank++) {
        put_u64(&message, group->seats[rank].id);
        put_u64(&message, group->seats[rank].host);
        put_u64(&message, group->seats[rank].since);
        put_u8(&message, group->seats[rank].holder);
        put_u8(&message, group->seats[rank].quit);
    }
    put_text(&message, group->name);
    put_u64(&message, group->epoch);
    put_u8(&message, group->seeded);
    put_u32(&message, (uint32_t)(group->newcomers.size / WELCOME_ENTRANT_SIZE));
    put_bytes(&message, group->newcomers.data, group->newcomers.size);
    notice_send(group, to->id, &message);
}

bool group_enter(struct group *group, struct reader welcome)
{
    struct notice notice;
    notice_parse(&notice, CONVOY_ANY_PEER, welcome);
    struct reader *body = &notice.body;
    group->id = notice.group;
    group->round = notice.round;
    group->instance = notice.instance;
    get_u64(body); /* the wish, which the host has checked */
    if (!allocate_seats(group, get_count(body, WELCOME_SEAT_SIZE)))
        return false;
    for (int rank = 0; rank < group->exchange.size; rank++) {
        group->seats[rank].id = get_u64(body);
        group->seats[rank].host = get_u64(body);
        group->seats[rank].since = get_u64(body);
        group->seats[rank].holder = get_u8(body);
        group->seats[rank].quit = get_u8(body) && group->seats[rank].id != group->self;
    }
    get_text(body, group->name, sizeof group->name);
    group->epoch = get_u64(body);
    group->seeded = get_u8(body);
    size_t size = get_count(body, WELCOME_ENTRANT_SIZE) * WELCOME_ENTRANT_SIZE;
    put_bytes(&group->newcomers, get_span(body, size), size);
    if (body->failed || group->newcomers.failed || !take_seat(group))
        return false;
    roster_send_welcomes(group, false);
    return true;
}

/* The leader that decided welcomes the newcomers. It may die first, so the senior member does too,
 * and whoever becomes the senior. A newcomer cannot count on another having heard. */
void roster_send_welcomes(struct group *group, bool decided_here)
{
    if (group->newcomers.size == 0)
        return;
    for (int rank = 0; !decided_here && rank < group->exchange.size; rank++) {
        const struct seat *seat = &group->seats[rank];
        if (seat->id == group->self)
            break;
        if (!seat_is_gone(seat) && seat->since < group->instance)
            return;
    }
    const struct entrant *newcomers = (const void *)group->newcomers.data;
    for (size_t i = 0; i < group->newcomers.size / sizeof *newcomers; i++)
        if (newcomers[i].id != group->self)
            send_welcome(group, &newcomers[i]);
    writer_free(&group->newcomers);
}

void group_quit(struct group *group, const struct fault *why)
{
    if (group_is_out(group))
        return;
    uint64_t front = MIN(queue_front(group), group->broken_from);
    if (why->status == CONVOY_ERR_EXPELLED || group->commit.phase != COMMIT_IDLE)
        group->commit.result = *why;
    group->commit.phase = COMMIT_IDLE;
    group->fault = *why;
    group->broken_from = 0;
    group_poll(group);
    group->next_sequence = front;
    group->has_quit = true;
    queue_flood_quit(group);
    group->exchange.rank = -1;
    group->port->renewed(group);
}

bool roster_quit_without_memory(struct group *group)
{
    const struct commit *commit = &group->commit;
    if (!commit->accepted.decision.failed && !commit->highest.decision.failed &&
        !commit->entrants.failed && !group->deferred.failed)
        return false;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
    group_quit(group, &fault);
    return true;
}

void group_destroy(struct group *group)
{
    commit_reset(&group->commit);
    writer_free(&group->newcomers);
    writer_free(&group->deferred);
    roll_reset(group);
    exchange_destroy(&group->exchange);
    atlas_free(&group->sync_atlas);
    free(group->seats);
    group->exchange.size = 0;
    group->seats = NULL;
}

bool group_sync_needed(const struct group *group)
{
    for (int rank = 0; rank < group->exchange.size; rank++)
        if (!group->seats[rank].holder || (rank > 0 && !group->seeded))
            return true;
    return false;
}

convoy_status group_plan_sync(struct group *group, struct collective *sync,
                              const struct layout *state, size_t count)
{
    int root = 0;
    group->uses_state = true;
    while (root < group->exchange.size && !group->seats[root].holder)
        root++;
    if (root == group->exchange.size) {
        group->step_failed = true;
        return CONVOY_ERR_STATE_LOST;
    }
    struct atlas *atlas = &group->sync_atlas;
    if (!atlas->ranks && !draw_atlas(group, atlas, root))
        return CONVOY_ERR_RESOURCE;
    bool takes_part = atlas->positions[group->exchange.rank] >= 0;
    collective_describe(sync, PATTERN_SPREAD, state, state, takes_part ? count : 0);
    sync->task.atlas = atlas;
    sync->task.root = root;
    return CONVOY_OK;
}
