/* A member's beginning and end. */
#include "member/member.h"

#include "base/text.h"
#include "control/handshake.h"
#include "gpu/locate.h"
#include "member/groups.h"
#include "member/request.h"
#include "shm/shared.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void init_parts(convoy_member *member)
{
    struct peers *peers = &member->peers;
    struct groups *groups = &member->groups;
    struct list *lists[] = {&member->requests.all,
                            &member->requests.notices,
                            &member->events.queue,
                            &member->waiting.delays,
                            &peers->all,
                            &peers->former,
                            &peers->wishers,
                            &peers->finds,
                            &groups->busy,
                            &groups->all,
                            &groups->freed,
                            &groups->invitations,
                            &groups->absent.orphans,
                            &groups->absent.expected,
                            &groups->absent.all_relics};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    gpus_init(&member->gpus, &member->settings, &member->card.id);
    messages_init(&member->messages, &member->settings, &member->alarm);
    links_init(&member->links, &(struct link_host){0});
}

static void host_links(convoy_member *member, struct transport *mpi)
{
    links_init(&member->links, &(struct link_host){.port = &member_link_port,
                                                   .settings = &member->settings,
                                                   .card = &member->card,
                                                   .plan = &member->plan,
                                                   .alarm = &member->alarm,
                                                   .shm = member->shm,
                                                   .mpi = mpi,
                                                   .shm_fault = &member->shm_fault});
    links_set_allowance(&member->links, messages_allowance(1));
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
    text_copy(card->role, sizeof card->role, member->settings.role);
    card->paths = (uint8_t)member->plan.paths;
    card->ports = (uint8_t)member->plan.port_count;
}

static convoy_status plan_paths(convoy_member *member, const struct transport *mpi)
{
    struct fabric fabric;
    struct interfaces interfaces;
    fabric_scan(&fabric, FABRIC_SYSFS);
    interfaces_scan(&interfaces, member->settings.interfaces);
    if (process_check_shortage() != CONVOY_OK)
        return CONVOY_ERR_RESOURCE;
    struct fabric_software software = {.ucx_has_srd = fabric.count > 0 && transport_has_srd(),
                                       .ucx_devices = getenv("UCX_NET_DEVICES"),
                                       .has_mpi = mpi != NULL,
                                       .mpi_has_libfabric = mpi && mpi->has_libfabric};
    return fabric_plan(&member->plan, &member->settings, &fabric, &interfaces, &software);
}

/* Opened now, unlike the others, because it holds the bell. */
static void open_shm(convoy_member *member)
{
    if (!(member->card.paths >> PATH_SHM & 1))
        return;
    member->shm = shared_open();
    if (member->shm)
        member->waiting.bell = member->shm->bell;
    else
        fault_set(&member->shm_fault, CONVOY_ERR_UNREACHABLE, CONVOY_ANY_PEER, "%s",
                  convoy_last_error());
}

static convoy_status start_tracing(convoy_member *member)
{
    convoy_status status = trace_open(member->settings.trace, &member->trace);
    if (status != CONVOY_OK)
        return status;
    member->settings.log.trace = member->trace;
    member->untraced_generation--;
    trace_begin(member->trace, "starting", NULL);
    return CONVOY_OK;
}

convoy_status member_create(const convoy_config *config, struct transport *mpi,
                            convoy_member **created)
{
    convoy_member *member = *created = calloc(1, sizeof *member);
    if (!member)
        return fail_memory();
    if (mpi && strcmp(mpi->version, CONVOY_VERSION) != 0)
        mpi = NULL;
    process_reserve_streams();
    init_parts(member);
    member->generation = member->untraced_generation = process_generation;
    member->mpi = mpi;
    member->any_source = mpi ? mpi->any_source : -1;
    member->proc_null = mpi ? mpi->proc_null : -2;
    member->waiting.bell = &member->waiting.own_bell;
    member->events.fd = -1;
    process_forget_shortage();
    member->quota = process_quota();
    member->listener = (struct control_listener){member_events_wait, member_descriptor_ready};
    convoy_status status = settings_load(&member->settings, config);
    if (status == CONVOY_OK && member->settings.trace[0])
        status = start_tracing(member);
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
    host_links(member, mpi);
    member->control = control_create(&member->settings, &member->listener);
    return member->control ? CONVOY_OK : fail_memory();
}

convoy_status member_start(convoy_member *member)
{
    if (member->trace) {
        trace_name(member->trace, member->card.id, member->card.name);
        trace_end(member->trace, NULL);
    }
    member->peers.self = member->peers.last_used = peer_get(member, member->card.id);
    if (member->peers.self)
        member_take_events(member);
    return member->alarm.starved ? fail_memory() : member_start_thread(member);
}

static bool all_answered(const void *messages)
{
    return messages_find_unanswered(messages) == CONVOY_ANY_PEER;
}

/* A peer answers the last frame on its link once it has taken in all before it. Its progress thread
 * does that, so this waits only for a frozen peer, until it is found lost, or for one that has no
 * room for what is left behind. */
static convoy_status say_goodbye(convoy_member *member)
{
    struct fault fault;
    fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "this member is leaving");
    member->leaving = true;
    list_each_safe (convoy_group, group, &member->groups.busy, busy_node)
        list_remove(&group->busy_node);
    links_leave(&member->links);
    messages_leave(&member->messages, &fault, clock_now());
    requests_take_events(member);
    int64_t patience = 2 * member->settings.peer_timeout + SECOND;
    /* Over such a path a peer takes nothing in until its own next call. */
    if (links_are_confined(&member->links))
        patience = MAX(patience, member->settings.timeout);
    enum wait_result result;
    /* With the progress thread gone, the links get their ticks here. */
    for (int64_t deadline = clock_now() + patience;
         (result = member_wait(member, all_answered, &member->messages,
                               clock_now() + TEND_INTERVAL)) == WAIT_TIMED_OUT &&
         clock_now() < deadline;)
        links_tend(&member->links);
    convoy_id id = messages_find_unanswered(&member->messages);
    if (id == CONVOY_ANY_PEER)
        return CONVOY_OK;
    return fail_peer(result == WAIT_INTERRUPTED ? CONVOY_ERR_CANCELLED : CONVOY_ERR_TIMEOUT, id,
                     "member %" PRIu64 " (%s) may not have got all that was sent to it", id,
                     peer_name(member, id));
}

convoy_status member_leave(convoy_member *member)
{
    if (member->trace)
        trace_begin(member->trace, "convoy_leave", NULL);
    member_lock(member);
    list_each (convoy_group, group, &member->groups.all, node)
        groups_confirm(group, NEVER);
    member_unlock(member);
    member_stop_thread(member);
    member_lock(member);
    convoy_status status = say_goodbye(member), delivery = receipts_conclude(&member->messages);
    if (delivery != CONVOY_OK && member->untold.status == CONVOY_OK)
        fault_set(&member->untold, status != CONVOY_OK ? status : delivery,
                  convoy_last_error_peer(), "%s", convoy_last_error());
    member_unlock(member);
    /* To announce the leaving is to promise that everything has arrived. */
    if (status == CONVOY_OK && !member->abandoned)
        control_leave(member->control);
    if (member->trace)
        trace_end(member->trace, NULL);
    return member->untold.status != CONVOY_OK ? fault_raise(&member->untold) : status;
}

void member_destroy(convoy_member *member)
{
    member_stop_thread(member);
    if (member->observer)
        member->observer->destroy(member->observer);
    if (member->control)
        control_destroy(member->control);
    gpus_drain(&member->gpus);
    request_free_all(member);
    list_each_safe (struct peer, peer, &member->peers.all, node)
        peer_destroy(peer);
    table_free(&member->peers.by_id);
    messages_destroy(&member->messages);
    groups_destroy(member);
    absent_destroy(member);
    events_destroy(member);
    memory_destroy(member);
    links_destroy(&member->links);
    gpus_destroy(&member->gpus);
    if (member->shm)
        member->shm->methods->destroy(member->shm);
    keeper_end(&member->keeper);
    host_close_marks(&member->marks);
    if (member->trace)
        trace_close(member->trace);
    explicit_bzero(member, sizeof *member);
    free(member);
}
