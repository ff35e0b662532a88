/* Requests that wait for a member with some role. */
#include "member/request.h"

#include "base/text.h"

#include <string.h>

#define each_find(request, member) \
    list_each_safe (convoy_request, request, &(member)->peers.finds, errand.transfer.item.node)

static void finish(convoy_request *request, const struct fault *fault)
{
    list_remove(&request->errand.transfer.item.node);
    request_finish(request, fault);
}

static bool has_role(const struct peer *peer, const convoy_request *request)
{
    return peer->known && peer->standing == STANDING_LIVE &&
           strcmp(peer->card.role, request->errand.find.role) == 0;
}

static void succeed(convoy_request *request, const struct peer *peer)
{
    *request->errand.find.id = peer->id;
    finish(request, NULL);
}

void roles_find(convoy_request *request)
{
    convoy_member *member = request->member;
    const struct peer *latest = NULL;
    /* A feed asks all the time, and the program's own last call should not be hidden by that. */
    request->errand.transfer.address = (struct address){NULL, SPACE_LAYERS, CONVOY_ANY_TAG};
    request->errand.find.deadline = clock_now() + member->settings.timeout;
    list_append(&member->peers.finds, &request->errand.transfer.item.node);
    list_each (struct peer, peer, &member->peers.all, node)
        if (has_role(peer, request) && (!latest || peer->id > latest->id))
            latest = peer;
    if (latest && !member->abandoned)
        succeed(request, latest);
}

void roles_cancel(convoy_request *request)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
              "the wait for the role \"%s\" was cancelled", request->errand.find.role);
    finish(request, &fault);
}

void roles_note_peer(const struct peer *peer)
{
    each_find (request, peer->member)
        if (has_role(peer, request))
            succeed(request, peer);
}

void roles_tend(convoy_member *member, int64_t now)
{
    each_find (request, member) {
        struct fault fault;
        if (member->abandoned)
            fault = member->peers.self->fault;
        else if (control_is_stranded(member->control))
            fault_set(&fault, CONVOY_ERR_EXPELLED, member->card.id,
                      "the job has gone on without this member (was this process stopped, or its "
                      "network down?); leave, and join again");
        else if (now >= request->errand.find.deadline)
            fault_set(&fault, CONVOY_ERR_TIMEOUT, CONVOY_ANY_PEER,
                      "no member with the role \"%s\" came within %.3g s (setting `timeout`)",
                      request->errand.find.role, clock_seconds(member->settings.timeout));
        else
            continue;
        finish(request, &fault);
    }
}
