/* Asking about members, and hearing of their coming and going. */
#include "api/entry.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

const char *convoy_version(void)
{
    return CONVOY_VERSION;
}

convoy_id convoy_self(const convoy_member *member)
{
    return member ? member->card.id : CONVOY_ANY_PEER;
}

const char *convoy_address(const convoy_member *member)
{
    return member ? member->card.address : NULL;
}

void convoy_interrupt(convoy_member *member)
{
    if (!member || is_inherited(member))
        return;
    member->waiting.interrupts++;
    bell_ring_surely(member->waiting.bell);
}

/* So that the answer covers all that the control plane knows. */
static convoy_status enter_informed(convoy_member *member, const char *call)
{
    convoy_status status = enter_member_as(member, call);
    if (status == CONVOY_OK && member->alarm.raised)
        member_take_events(member);
    return status;
}

static int compare_ids(const void *left, const void *right)
{
    convoy_id a = *(const convoy_id *)left, b = *(const convoy_id *)right;
    return (a > b) - (a < b);
}

convoy_status convoy_members(convoy_member *member, convoy_id *ids, size_t capacity, size_t *count)
{
    if (!count || (!ids && capacity > 0))
        return fail_null(count ? "ids" : "count");
    convoy_status status = enter_informed(member, __func__);
    if (status != CONVOY_OK)
        return status;
    convoy_id *live = calloc(member->peers.by_id.count, sizeof *live);
    if (!live)
        return exit_member(member, fail_memory());
    *count = 0;
    list_each (struct peer, peer, &member->peers.all, node) {
        if (peer->known && peer->standing == STANDING_LIVE)
            live[(*count)++] = peer->id;
    }
    qsort(live, *count, sizeof *live, compare_ids);
    if (capacity > 0)
        memcpy(ids, live, MIN(capacity, *count) * sizeof *ids);
    free(live);
    return exit_member(member, CONVOY_OK);
}

static convoy_status fail_unknown(convoy_id id)
{
    return fail(
        CONVOY_ERR_ARGUMENT,
        "argument `id` is %" PRIu64 ", but no such member is known here, or it is long gone", id);
}

convoy_status convoy_name_of(convoy_member *member, convoy_id id, char name[CONVOY_MAX_NAME])
{
    if (!name)
        return fail_null("name");
    convoy_status status = enter_informed(member, __func__);
    if (status != CONVOY_OK)
        return status;
    const struct peer *peer = table_get(&member->peers.by_id, id);
    if (peer && peer->known)
        text_copy(name, CONVOY_MAX_NAME, peer->card.name);
    else if (control_recall(member->control, id, name) == STANDING_LIVE || !name[0])
        status = fail_unknown(id);
    return exit_member(member, status);
}

convoy_status convoy_info_of(convoy_member *member, convoy_id id, convoy_member_info *info)
{
    if (!info)
        return fail_null("info");
    convoy_status status = enter_informed(member, __func__);
    if (status != CONVOY_OK)
        return status;
    const struct peer *peer = table_get(&member->peers.by_id, id);
    if (!peer || !peer->known)
        return exit_member(member, fail_unknown(id));
    *info = (convoy_member_info){.host = card_host(&peer->card), .machine = peer->card.kernel};
    text_copy(info->role, sizeof info->role, peer->card.role);
    return exit_member(member, CONVOY_OK);
}

convoy_status convoy_find(convoy_member *member, const char *role, convoy_id *id,
                          convoy_request **request)
{
    clear_request(request);
    convoy_status status = id ? check_name(role, "role") : fail_null("id");
    if (status == CONVOY_OK)
        status = enter_informed(member, __func__);
    if (status != CONVOY_OK)
        return status;
    convoy_request *find = request_create(member, REQUEST_FIND, 0);
    if (!find)
        return exit_member(member, fail_memory());
    find->errand.find.id = id;
    text_copy(find->errand.find.role, sizeof find->errand.find.role, role);
    roles_find(find);
    return exit_member(member, hand_out(find, request));
}

const char *convoy_path_to(convoy_member *member, convoy_id peer)
{
    if (enter_member(member) != CONVOY_OK)
        return NULL;
    const struct peer *found = table_get(&member->peers.by_id, peer);
    const char *path = found == member->peers.self ? "self"
                       : found                     ? link_path_name(&found->link)
                                                   : NULL;
    member_unlock(member);
    return path;
}

convoy_status convoy_path_report(convoy_member *member, convoy_id peer, convoy_path_info *info)
{
    if (!info)
        return fail_null("info");
    memset(info, 0, sizeof *info);
    convoy_status status = enter_member(member);
    if (status != CONVOY_OK)
        return status;
    struct peer *found;
    status = check_peer(member, peer, "peer", &found);
    if (status == CONVOY_OK)
        status = peer_await_link(found);
    if (status == CONVOY_OK) {
        link_describe(&found->link, info);
        gpus_describe_way(&member->gpus, peer, !link_crosses_network(&found->link), info->gpu,
                          sizeof info->gpu);
    }
    return exit_member(member, status);
}

convoy_status convoy_placement_of(convoy_member *member, convoy_placement *placement)
{
    if (!placement)
        return fail_null("placement");
    memset(placement, 0, sizeof *placement);
    convoy_status status = enter_informed(member, __func__);
    return status == CONVOY_OK ? locals_place(member, placement) : status;
}

convoy_status convoy_next_event(convoy_member *member, int timeout_ms, convoy_event *event)
{
    if (!event)
        return fail_null("event");
    convoy_status status = enter_member(member);
    return status == CONVOY_OK ? exit_member(member, events_take(member, timeout_ms, event))
                               : status;
}

int convoy_event_fd(convoy_member *member)
{
    if (enter_member(member) != CONVOY_OK)
        return -1;
    int fd = events_open_fd(member) == CONVOY_OK ? member->events.fd : -1;
    member_unlock(member);
    return fd;
}
