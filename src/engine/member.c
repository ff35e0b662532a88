/* A member's beginning and end. */
#include "engine/member.h"

#include "base/text.h"
#include "control/handshake.h"
#include "device/locate.h"
#include "engine/groups.h"
#include "engine/observe.h"
#include "engine/receipts.h"
#include "engine/staging.h"
#include "engine/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void init_lists(convoy_member *member)
{
    struct list *lists[] = {
        &member->linked,         &member->flushing,        &member->negotiating,
        &member->busy_groups,    &member->networks,        &member->requests,
        &member->stalled,        &member->all_groups,      &member->wishers,
        &member->absent.orphans, &member->absent.expected, &member->absent.all_relics,
        &member->former_peers,   &member->freed_groups,    &member->invitations,
        &member->events,         &member->dead_ends,       &member->stagings,
        &member->spare_stagings, &member->gauges,          &member->all_peers};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    queue_init(&member->posted);
    queue_init(&member->unexpected);
}

static void fill_card(convoy_member *member)
{
    struct card *card = &member->card;
    card->id = CONVOY_ANY_PEER;
    host_open_marks(&member->marks);
    card->kernel = member->marks.of[HOST_KERNEL];
    card->network = member->marks.of[HOST_NETWORK];
    card->memory = member->marks.of[HOST_MEMORY];
    if (sched_getaffinity(0, sizeof card->processors, &card->processors) != 0)
        memset(&card->processors, UINT8_MAX, sizeof card->processors); /* too many to list */
    card->keeps_file = member->settings.address_file[0];
    text_copy(card->name, sizeof card->name, member->settings.log.name);
    card->paths = (uint8_t)member->plan.paths;
    card->ports = (uint8_t)member->plan.port_count;
}

static convoy_status plan_paths(convoy_member *member, struct transport *mpi)
{
    struct fabric fabric;
    struct interfaces interfaces;
    fabric_scan(&fabric, FABRIC_SYSFS);
    interfaces_scan(&interfaces, member->settings.interfaces);
    if (process_check_shortage() != CONVOY_OK)
        return CONVOY_ERR_RESOURCE;
    member->mpi = mpi && strcmp(mpi->version, CONVOY_VERSION) == 0 ? mpi : NULL;
    struct fabric_software software = {.ucx_has_srd = fabric.count > 0 && transport_has_srd(),
                                       .has_mpi = member->mpi != NULL,
                                       .mpi_has_libfabric =
                                           member->mpi && member->mpi->has_libfabric};
    return fabric_plan(&member->plan, &member->settings, &fabric, &interfaces, &software);
}

/* Opened now, unlike the others, because it holds the bell. */
static void open_shm(convoy_member *member)
{
    if (!(member->card.paths >> PATH_SHM & 1))
        return;
    member->shm = transport_open(PATH_SHM, "", AF_UNSPEC, &member->settings);
    if (member->shm)
        member->bell = member->shm->bell;
    else
        fault_set(&member->shm_fault, CONVOY_ERR_UNREACHABLE, CONVOY_ANY_PEER, "%s",
                  convoy_last_error());
}

convoy_status member_create(const convoy_config *config, struct transport *mpi,
                            convoy_member **created)
{
    convoy_member *member = *created = calloc(1, sizeof *member);
    if (!member)
        return fail_memory();
    process_reserve_streams();
    init_lists(member);
    member->generation = process_generation;
    member->bell = &member->own_bell;
    member->event_fd = -1;
    process_forget_shortage();
    member->quota = process_quota();
    member->listener = (struct control_listener){member_events_wait, member_descriptor_ready};
    convoy_status status = settings_load(&member->settings, config);
    if (status == CONVOY_OK)
        status = handshake_prepare();
    if (status == CONVOY_OK)
        status = plan_paths(member, mpi);
    if (status != CONVOY_OK)
        return status;
    locate_prepare();
    fill_card(member);
    if (process_check_shortage() != CONVOY_OK)
        return CONVOY_ERR_RESOURCE;
    open_shm(member);
    member->control = control_create(&member->settings, &member->listener);
    return member->control ? CONVOY_OK : fail_memory();
}

convoy_status member_start(convoy_member *member)
{
    member->self = member->last_used = peer_get(member, member->card.id);
    if (member->self)
        peer_take_events(member);
    return member->out_of_memory ? fail_memory() : member_start_thread(member);
}

static const struct peer *find_unanswered(const convoy_member *member)
{
    list_each (struct peer, peer, &member->linked, linked_node)
        if (peer != member->self && !peer->farewell_heard)
            return peer;
    /* A link may break before it is known why. */
    list_each (struct peer, peer, &member->all_peers, node)
        if (!peer->link && peer->fault.status == CONVOY_OK && !peer->farewell_heard &&
            peer->out.completed > peer->out.receipt.arrived)
            return peer;
    return NULL;
}

static bool all_answered(const void *member)
{
    return !find_unanswered(member);
}

/* A peer answers the last frame on its link once it has taken in all before it. Its progress thread
 * does that, so this waits only for a frozen peer, until it is found lost, or for one that has no
 * room for what is left behind. */
static convoy_status say_goodbye(convoy_member *member)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "this member is leaving");
    member->leaving = true;
    list_each_safe (convoy_group, group, &member->busy_groups, busy_node)
        list_remove(&group->busy_node);
    list_each_safe (struct peer, peer, &member->negotiating, negotiation.node)
        path_close(peer);
    list_each (struct peer, peer, &member->linked, linked_node) {
        send_abandon(peer, &fault);
        if (peer == member->self)
            continue;
        receipts_send(peer, FRAME_GOODBYE, 0);
        control_send(member->control, peer->id, TOPIC_GOODBYE, &(struct writer){0});
    }
    leftovers_tend(member, clock_now());
    int64_t patience = 2 * member->settings.peer_timeout + SECOND;
    /* Over such a path a peer takes nothing in until its own next call. */
    if (member->mpi && member->mpi->confined && member->mpi->links > 0)
        patience = MAX(patience, member->settings.timeout);
    enum wait_result result = member_wait(member, all_answered, member, clock_now() + patience);
    const struct peer *peer = find_unanswered(member);
    if (!peer)
        return CONVOY_OK;
    return fail_peer(result == WAIT_INTERRUPTED ? CONVOY_ERR_CANCELLED : CONVOY_ERR_TIMEOUT,
                     peer->id, "member %" PRIu64 " (%s) may not have got all that was sent to it",
                     peer->id, peer->card.name);
}

convoy_status member_leave(convoy_member *member)
{
    member_lock(member);
    list_each (convoy_group, group, &member->all_groups, node)
        groups_confirm(group, NEVER);
    member_unlock(member);
    member_stop_thread(member);
    member_lock(member);
    convoy_status status = say_goodbye(member), delivery = receipts_conclude(member);
    if (delivery != CONVOY_OK && member->untold.status == CONVOY_OK)
        fault_set(&member->untold, status != CONVOY_OK ? status : delivery,
                  convoy_last_error_peer(), "%s", convoy_last_error());
    member_unlock(member);
    /* To announce the leaving is to promise that everything has arrived. */
    if (status == CONVOY_OK && !member->abandoned)
        control_leave(member->control);
    return member->untold.status != CONVOY_OK ? fault_raise(&member->untold) : status;
}

void member_destroy(convoy_member *member)
{
    member_stop_thread(member);
    if (member->control)
        control_destroy(member->control);
    if (member->devices)
        devices_drain(member->devices);
    request_free_all(member);
    staging_destroy(member);
    list_each_safe (struct peer, peer, &member->all_peers, node)
        peer_destroy(peer);
    table_free(&member->peers);
    queue_destroy(&member->posted);
    groups_destroy(member);
    absent_destroy(member);
    events_destroy(member);
    route_destroy(member);
    gauges_destroy(member);
    keeper_end(&member->keeper);
    host_close_marks(&member->marks);
    explicit_bzero(member, sizeof *member);
    free(member);
}
