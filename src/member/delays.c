/* Charges the time for which a call is blocked to the peer and the group that hold it up. */
#include "member/delays.h"

#include "base/text.h"
#include "member/request.h"

#include <inttypes.h>

#define CHARGE_INTERVAL (10 * MILLISECOND) /* so that counters move during a long wait */

static void find_in_group(const convoy_group *group, struct hindrance *hindrance)
{
    hindrance->peer =
        group_is_busy(&group->core) ? group_straggler(&group->core) : group->core.self;
    hindrance->needs_call =
        hindrance->peer != group->core.self && hindrance->peer != CONVOY_ANY_PEER;
}

static void find_in_request(const convoy_request *request, struct hindrance *hindrance)
{
    describe_operation(&hindrance->operation, request);
    if (request->kind == REQUEST_COLLECTIVE) {
        find_in_group(request->group, hindrance);
        return;
    }
    const struct transfer *transfer = &request->errand.transfer;
    const struct peer *peer = hindrance->operation.peer;
    hindrance->peer = peer ? peer->id : CONVOY_ANY_PEER;
    hindrance->needs_call = request->kind == REQUEST_SEND
                                ? transfer->stage == SEND_HELD || transfer->stage == SEND_OFFERED
                                : !transfer->message && !transfer->sender.mailbox;
}

bool interest_next(const struct interest *interest, size_t *cursor, struct hindrance *hindrance)
{
    if (interest && interest->commit && (*cursor)++ == 0) {
        hindrance->operation = operation_of_commit(interest->commit);
        find_in_group(interest->commit, hindrance);
        return true;
    }
    while (interest && *cursor < interest->count) {
        const convoy_request *request = interest->requests[(*cursor)++];
        if (request && !request->done && request->kind != REQUEST_FIND &&
            !request_is_layers(request)) {
            find_in_request(request, hindrance);
            return true;
        }
    }
    return false;
}

/* A member that waits for its own GPU is not waiting for the others, but they for it. */
static void charge(convoy_member *member, struct delay *delay, int64_t now)
{
    int64_t time = now - delay->charged;
    delay->charged = now;
    if (delay->peer == member->card.id)
        return;
    struct peer *peer = table_get(&member->peers.by_id, delay->peer);
    if (peer)
        peer->waited += time;
    convoy_group *group = delay->space ? groups_find_by_messages(member, delay->space) : NULL;
    if (!group)
        return;
    struct tally *tally = &group->tally;
    int rank = peer ? group_rank_of(&group->core, peer->id) : -1;
    tally->waited += time;
    if (!tally->waited_for)
        tally->waited_for = calloc((size_t)group->core.exchange.size, sizeof *tally->waited_for);
    if (tally->waited_for && rank >= 0)
        tally->waited_for[rank] += time;
}

static void trace_wait(const convoy_member *member, const struct hindrance *hindrance)
{
    char name[48] = "wait", operation[TRACE_TEXT_SIZE] = "";
    if (hindrance && hindrance->peer != CONVOY_ANY_PEER && hindrance->peer != member->card.id)
        text_append(name, sizeof name, " for member %" PRIu64, hindrance->peer);
    if (hindrance)
        operation_describe(&hindrance->operation, operation, sizeof operation);
    trace_begin(member->trace, name, operation);
}

void delay_note(convoy_member *member, struct delay *delay, int64_t now)
{
    struct hindrance hindrance;
    bool is_known = interest_next(delay->interest, &(size_t){0}, &hindrance);
    const convoy_group *group = is_known ? hindrance.operation.group : NULL;
    convoy_id peer = is_known ? hindrance.peer : CONVOY_ANY_PEER;
    uint64_t space = group ? group->message_space : 0;
    if (!delay->since) {
        delay->since = delay->charged = now;
        list_append(&member->waiting.delays, &delay->node);
    } else if (peer != delay->peer || space != delay->space) {
        charge(member, delay, now);
        if (member->trace)
            trace_end(member->trace, NULL);
    } else {
        if (now - delay->charged >= CHARGE_INTERVAL)
            charge(member, delay, now);
        return;
    }
    delay->peer = peer;
    delay->space = space;
    if (member->trace)
        trace_wait(member, is_known ? &hindrance : NULL);
}

void delay_end(convoy_member *member, struct delay *delay)
{
    charge(member, delay, clock_now());
    list_remove(&delay->node);
    if (member->trace)
        trace_end(member->trace, NULL);
}
