/* Runs a group's collectives in order, and makes them fail everywhere once they fail anywhere. */
#include "group/internal.h"

#include "base/clock.h"
#include "base/text.h"

#include <inttypes.h>

static struct collective *first(const struct group *group)
{
    return list_first(&group->queue, struct collective, node);
}

uint64_t queue_front(const struct group *group)
{
    return list_empty(&group->queue) ? group->next_sequence : first(group)->sequence;
}

bool queue_break(struct group *group, uint64_t sequence, const struct fault *fault)
{
    if (sequence >= group->broken_from)
        return false;
    /* Once a collective has failed, its cause stays the group's. */
    if (group->broken_from > queue_front(group))
        group->fault = *fault;
    group->broken_from = sequence;
    return true;
}

/* A disagreement would come again in every step, so it fails the commit too. A refusal does not:
 * the member that refused has an error of its own to act on. */
static void note_disagreement(struct group *group, const char *text)
{
    if (!group->mismatch[0])
        text_copy(group->mismatch, sizeof group->mismatch, text);
}

static void put_break(struct writer *message, uint64_t sequence, const struct fault *fault,
                      bool disagrees)
{
    put_u64(message, sequence);
    put_u8(message, fault->status);
    put_u64(message, fault->peer);
    put_text(message, fault->text);
    put_u8(message, disagrees);
}

static struct writer break_notice(const struct group *group, uint64_t sequence,
                                  const struct fault *fault)
{
    struct writer message = notice_begin(group, NOTICE_BREAK);
    put_break(&message, sequence, fault,
              fault->status == CONVOY_ERR_MISMATCH && group->mismatch[0]);
    return message;
}

struct writer group_veto(uint64_t id, const struct fault *fault)
{
    struct writer message = notice_header(NOTICE_BREAK, id, 0, 0);
    put_break(&message, 0, fault, false);
    return message;
}

void queue_break_all(struct group *group, uint64_t sequence, const struct fault *fault)
{
    if (!queue_break(group, sequence, fault))
        return;
    struct writer message = break_notice(group, sequence, fault);
    /* Word that this member has left could overtake a flood, but not what it said itself. */
    if (fault->status == CONVOY_ERR_MISMATCH && group->exchange.size <= FEW_RANKS)
        notice_send_all(group, &message);
    else
        notice_flood(group, &message);
}

void queue_describe_mismatch(struct group *group, convoy_id one, const struct frame *ones,
                             convoy_id other, const struct frame *others, struct fault *fault)
{
    fault_set(fault, CONVOY_ERR_MISMATCH, one,
              "members of %s disagree: %s called %s, but %s called %s", roster_title(group).text,
              roster_label(group, one).text, signature_describe(ones).text,
              roster_label(group, other).text, signature_describe(others).text);
}

static void break_on_mismatch(struct group *group, uint64_t sequence, const struct frame *mine,
                              convoy_id other, const struct frame *theirs)
{
    struct fault fault;
    bool same_place = (uint32_t)mine->tag == (uint32_t)theirs->tag;
    bool they_refused = theirs->variant == COLLECTIVE_REFUSED;
    if (same_place && (they_refused || mine->variant == COLLECTIVE_REFUSED)) {
        refusal_describe(group, they_refused ? other : group->self, they_refused ? theirs : mine,
                         &fault);
        text_append(fault.text, sizeof fault.text, "; %s called %s",
                    roster_label(group, they_refused ? group->self : other).text,
                    signature_describe(they_refused ? mine : theirs).text);
    } else {
        queue_describe_mismatch(group, other, theirs, group->self, mine, &fault);
        note_disagreement(group, fault.text);
    }
    queue_break_all(group, sequence, &fault);
}

static void break_on_dissent(struct group *group, const struct collective *collective)
{
    bool in_debt = group->debt.ranks_left > 0;
    struct frame mine = in_debt ? group->debt.signature : collective_frame(collective, 0);
    break_on_mismatch(group, in_debt ? group->debt.sequence : collective->sequence, &mine,
                      group->seats[collective->awaited].id, &collective->dissent);
}

static void break_on_dead_end(struct group *group, const struct collective *collective)
{
    const struct fault *fault;
    convoy_id id = group->seats[collective->awaited].id;
    if (group->port->standing(group, id, &fault) == STANDING_LIVE)
        group->unreachable = id;
    queue_break_all(group, collective->sequence, fault);
}

static void break_on_memory(struct group *group, const struct collective *collective)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_RESOURCE, group->self, "%s is out of memory",
              roster_label(group, group->self).text);
    queue_break_all(group, collective->sequence, &fault);
}

static void break_on_executor(struct group *group, const struct collective *collective)
{
    const struct fault *cause = collective->executor->fault;
    struct fault fault;
    fault_set(&fault, cause->status, group->self, "on %s, %s",
              roster_label(group, group->self).text, cause->text);
    queue_break_all(group, collective->sequence, &fault);
}

OUT_OF_LINE static void queue_start_first(struct group *group)
{
    collective_start(first(group), &group->exchange);
}

ALWAYS_INLINE void finish(struct group *group, struct collective *collective,
                          const struct fault *fault)
{
    list_remove(&collective->node);
    group->straggler = CONVOY_ANY_PEER;
    /* Nobody hears how a refusal's stand-in ends, so it leaves a debt to a call that can tell. */
    bool stands_in = collective == &group->refusals.stand_in;
    if (unlikely(stands_in)) {
        refusal_ended(group, !fault);
    } else {
        group->debt.ranks_left = 0;
        if (likely(!fault))
            collective_leave_debt(collective, &group->debt);
        else
            collective_revoke(collective, &group->exchange);
    }
    if (!list_empty(&group->queue))
        queue_start_first(group);
    if (collective == &group->commit.collective) {
        commit_collective_ended(group, !fault);
        return;
    }
    if (unlikely(collective->signature.variant == COLLECTIVE_SYNC)) {
        group->synced = !fault;
        group->torn |= fault && collective->wrote;
    }
    group->step_failed |= fault != NULL;
    if (likely(!stands_in))
        group->port->finished(group, collective, fault);
    if (unlikely(group->commit.phase == COMMIT_AGREE))
        agreement_advance(group);
}

void group_post(struct group *group, struct collective *collective)
{
    collective->wrote = false;
    if (unlikely(group_is_out(group))) {
        group->port->finished(group, collective, &group->fault);
        return;
    }
    collective->sequence = group->next_sequence++;
    collective->signature.tag |= (uint32_t)collective->sequence;
    if (list_empty(&group->queue))
        collective_start(collective, &group->exchange);
    list_append(&group->queue, &collective->node);
}

void group_confirm(struct group *group, struct collective *stand_in)
{
    *stand_in = (struct collective){.signature = group->debt.signature,
                                    .sequence = group->debt.sequence,
                                    .awaited = group->exchange.rank};
    list_append(&group->queue, &stand_in->node);
}

void group_forgo_confirming(struct group *group)
{
    struct collective *stand_in = first(group);
    list_remove(&stand_in->node);
    group->debt.ranks_left = 0;
    group->port->finished(group, stand_in, NULL);
}

ALWAYS_INLINE enum collective_state advance(struct group *group, struct collective *collective)
{
    if (group->debt.ranks_left > 0) {
        enum collective_state state =
            collective_collect_debt(collective, &group->exchange, &group->debt);
        if (state != COLLECTIVE_MOVED)
            return state;
        if (collective->sequence == group->debt.sequence)
            return COLLECTIVE_DONE;
    }
    return collective_advance(collective, &group->exchange);
}

OUT_OF_LINE static void fail_first(struct group *group)
{
    finish(group, first(group), &group->fault);
}

/* For a collective that cannot go on. */
OUT_OF_LINE static void break_on(struct group *group, const struct collective *collective,
                                 enum collective_state state)
{
    if (state == COLLECTIVE_BLOCKED)
        break_on_dead_end(group, collective);
    else if (state == COLLECTIVE_MISMATCHED)
        break_on_dissent(group, collective);
    else if (state == COLLECTIVE_NO_MEMORY)
        break_on_memory(group, collective);
    else
        break_on_executor(group, collective);
}

bool group_poll(struct group *group)
{
    bool moved = false;
    for (struct collective *collective; (collective = first(group)); moved = true) {
        if (unlikely(collective->sequence >= group->broken_from)) {
            fail_first(group);
            continue;
        }
        enum collective_state state = advance(group, collective);
        if (likely(state == COLLECTIVE_DONE))
            finish(group, collective, NULL);
        else if (state == COLLECTIVE_MOVED)
            return true;
        else if (state == COLLECTIVE_BLOCKED && !group->seats[collective->awaited].dead_end)
            return moved;
        else
            break_on(group, collective, state);
    }
    return moved;
}

LINKER_INLINE bool group_repeat(struct group *group, struct collective *collective, int looks)
{
    collective->sequence = group->next_sequence++;
    collective->signature.tag =
        (collective->signature.tag & ~(uint64_t)UINT32_MAX) | (uint32_t)collective->sequence;
    for (enum collective_state state; (state = advance(group, collective)) != COLLECTIVE_DONE;) {
        if (state > COLLECTIVE_DONE || looks-- == 0) {
            list_append(&group->queue, &collective->node);
            return false;
        }
    }
    collective_leave_debt(collective, &group->debt);
    return true;
}

void group_cancel(struct group *group, const struct collective *collective)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, group->self, "%s cancelled %s in %s",
              roster_label(group, group->self).text,
              signature_describe(&collective->signature).text, roster_title(group).text);
    /* Earlier collectives go too: a cancelled one must not have to wait for its turn. */
    queue_break_all(group, queue_front(group), &fault);
    group_poll(group);
}

convoy_id group_straggler(const struct group *group)
{
    if (list_empty(&group->queue))
        return agreement_straggler(group);
    return group->straggler != CONVOY_ANY_PEER ? group->straggler
                                               : group->seats[first(group)->awaited].id;
}

struct signature_text group_operation(const struct group *group)
{
    return list_empty(&group->queue) ? (struct signature_text){"commit"}
                                     : signature_describe(&first(group)->signature);
}

void group_time_out(struct group *group, int64_t waited)
{
    char how_long[64];
    struct fault fault = {.status = CONVOY_ERR_TIMEOUT};
    text_format(how_long, sizeof how_long,
                group->timeout ? "within the group's timeout of %g s"
                               : "within %g s (setting `timeout`)",
                clock_seconds(waited));
    fault.peer = group_explain_stall(group, how_long, fault.text);
    if (group->commit.phase != COMMIT_IDLE) {
        group_quit(group, &fault);
    } else {
        queue_break_all(group, queue_front(group), &fault);
        group_poll(group);
    }
}

/* Ranks that disagree may run different algorithms, and then wait without a frame ever crossing
 * between them. But some rank waits for one that disagrees, so asking the awaited rank is enough.
 */
static void queue_nudge(struct group *group)
{
    const struct collective *collective = first(group);
    if (collective->awaited == group->exchange.rank)
        return;
    struct writer message = notice_begin(group, NOTICE_CHECK);
    put_u64(&message, collective->sequence);
    signature_put(&message, &collective->signature);
    notice_send(group, group->seats[collective->awaited].id, &message);
}

void group_nudge(struct group *group)
{
    if (!list_empty(&group->queue))
        queue_nudge(group);
    else if (group->commit.phase == COMMIT_AGREE)
        agreement_nudge(group);
}

/* The cause may be known here alone. If it is that another member has cut this one off, then this
 * one is whom the others should name. */
static void answer_with_break(struct group *group, convoy_id to)
{
    struct fault fault = group->fault;
    int rank = fault.status == CONVOY_ERR_PEER_LOST ? group_rank_of(group, fault.peer) : -1;
    if (rank >= 0 && group->seats[rank].standing == STANDING_CUT)
        fault_set(&fault, CONVOY_ERR_PEER_LOST, group->self, "%s %s",
                  roster_label(group, group->self).text, standing_text(STANDING_SILENT));
    struct writer message = break_notice(group, group->broken_from, &fault);
    notice_send(group, to, &message);
}

static void receive_check(struct group *group, struct notice *notice)
{
    uint64_t sequence = get_u64(&notice->body);
    struct frame theirs = signature_get(&notice->body);
    const struct collective *mine = first(group);
    if (notice->body.failed)
        return;
    if (sequence >= group->broken_from) {
        answer_with_break(group, notice->from);
        return;
    }
    /* This rank only sent and went on, while the other waits for it to read. */
    if (debt_contradicts(&group->debt, sequence, &theirs))
        break_on_mismatch(group, sequence, &group->debt.signature, notice->from, &theirs);
    if (sequence < queue_front(group))
        return;
    if (mine && mine->sequence == sequence && !signature_equal(&mine->signature, &theirs)) {
        break_on_mismatch(group, sequence, &mine->signature, notice->from, &theirs);
        return;
    }
    struct writer message = notice_begin(group, NOTICE_WAITING);
    put_u64(&message, sequence);
    put_u64(&message, mine ? group_straggler(group) : group->self);
    notice_send(group, notice->from, &message);
}

static void receive_waiting(struct group *group, struct notice *notice)
{
    uint64_t sequence = get_u64(&notice->body);
    convoy_id straggler = get_u64(&notice->body);
    if (!notice->body.failed && !list_empty(&group->queue) && sequence == queue_front(group) &&
        straggler != group->self && group_rank_of(group, straggler) >= 0)
        group->straggler = straggler;
}

static void receive_break(struct group *group, struct notice *notice)
{
    struct fault fault;
    uint64_t sequence = get_u64(&notice->body);
    fault.status = (convoy_status)get_enum(&notice->body, CONVOY_ERR_DEVICE + 1);
    fault.peer = get_u64(&notice->body);
    get_text(&notice->body, fault.text, sizeof fault.text);
    bool disagrees = get_u8(&notice->body);
    if (notice->body.failed || fault.status == CONVOY_OK)
        return;
    if (disagrees)
        note_disagreement(group, fault.text);
    queue_break_all(group, sequence, &fault);
}

void queue_put_quit(struct writer *message, convoy_id id, uint64_t sequence)
{
    put_u64(message, id);
    put_u64(message, sequence);
}

static struct writer quit_notice(const struct group *group, convoy_id id, uint64_t instance,
                                 uint64_t sequence)
{
    struct writer message = notice_begin_for(group, NOTICE_QUIT, instance);
    queue_put_quit(&message, id, sequence);
    return message;
}

void queue_flood_quit(struct group *group)
{
    struct writer message = quit_notice(group, group->self, group->instance, group->next_sequence);
    notice_flood(group, &message);
}

/* Collectives that the member finished still succeed: their frames are on the way. */
static void receive_quit(struct group *group, struct notice *notice)
{
    convoy_id id = get_u64(&notice->body);
    uint64_t sequence = get_u64(&notice->body);
    int rank = notice->body.failed || id == group->self ? -1 : group_rank_of(group, id);
    if (rank < 0 || group->seats[rank].quit || group->seats[rank].since > notice->instance)
        return;
    if (notice->round < group->round)
        sequence = 0;
    group->seats[rank].quit = true;
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_PEER_LOST, id, "%s has left %s", roster_label(group, id).text,
              roster_title(group).text);
    queue_break(group, sequence, &fault);
    struct writer message = quit_notice(group, id, notice->instance, sequence);
    notice_flood(group, &message);
    agreement_seat_lost(group, rank);
}

void queue_receive(struct group *group, struct notice *notice)
{
    if (notice->type == NOTICE_QUIT)
        receive_quit(group, notice);
    else if (notice->round < group->round)
        return;
    else if (notice->type == NOTICE_BREAK)
        receive_break(group, notice);
    else if (notice->type == NOTICE_CHECK)
        receive_check(group, notice);
    else if (notice->type == NOTICE_WAITING)
        receive_waiting(group, notice);
    else
        roll_receive(group, notice);
}
