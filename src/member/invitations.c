/* How the members of convoy_group_create come by one id for their group.
 *
 * They may create a group of one name and list again and again, and remember none of the earlier
 * ones. So the first of the list, the host, picks a new id and invites the others. Invitations
 * arrive in order, and each call takes the oldest that fits. A call that fails first leaves a
 * regret, which answers its invitation when that comes, so that the calls stay in step. */
#include "member/groups.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

enum { ANY_NAME = 0, MAX_PER_HOST = 64 };

struct occasion {
    convoy_id host;
    uint64_t list, name; /* fingerprints */
};

/* An invitation that no call has taken, or a regret for one that has not come. */
struct invitation {
    struct list node;
    struct occasion occasion;
    bool is_regret;
    uint64_t id;           /* 0 if the host's call was refused */
    convoy_status refusal; /* why its author's call was; CONVOY_OK if it was not */
};

static struct occasion occasion_of(const char *name, const convoy_id *ids, size_t count)
{
    struct occasion occasion = {ids[0], count, name ? hash_text(0, name) | 1 : ANY_NAME};
    for (size_t i = 0; i < count; i++)
        occasion.list = hash_mix(occasion.list, ids[i]);
    return occasion;
}

static struct invitation *find(const convoy_member *member, struct occasion wanted, bool is_regret)
{
    list_each (struct invitation, invitation, &member->groups.invitations, node) {
        struct occasion own = invitation->occasion;
        if (invitation->is_regret == is_regret && own.host == wanted.host &&
            own.list == wanted.list &&
            (own.name == wanted.name || own.name == ANY_NAME || wanted.name == ANY_NAME))
            return invitation;
    }
    return NULL;
}

static void drop(struct invitation *invitation)
{
    list_remove(&invitation->node);
    free(invitation);
}

bool invitations_name(const convoy_member *member, uint64_t id)
{
    list_each (struct invitation, invitation, &member->groups.invitations, node)
        if (invitation->id == id)
            return true;
    return false;
}

static void describe_absence(convoy_member *member, convoy_id id, convoy_status refusal,
                             struct fault *fault)
{
    struct label who;
    text_format(who.text, sizeof who.text, "member %" PRIu64 " (%s)", id, peer_name(member, id));
    if (refusal != CONVOY_OK)
        group_describe_refusal(fault, refusal, id, who.text, "its call of group_create");
    else
        fault_set(fault, CONVOY_ERR_PEER_LOST, id, "%s has given up on group_create", who.text);
}

/* The host passes it on to the others. */
static void decline(convoy_member *member, convoy_id host, uint64_t id, convoy_status refusal)
{
    if (id == 0)
        return;
    struct fault fault;
    describe_absence(member, member->card.id, refusal, &fault);
    struct writer message = group_veto(id, &fault);
    control_send(member->control, host, TOPIC_GROUP, &message);
    writer_free(&message);
    absent_keep_relic(member, (struct group_relic){.id = id, .has_quit = true});
    absent_review(member);
}

static void decline_and_drop(convoy_member *member, struct invitation *invitation,
                             convoy_status refusal)
{
    struct invitation taken = *invitation;
    drop(invitation);
    decline(member, taken.occasion.host, taken.id, refusal);
}

/* A host is this far ahead, or behind, only after as many calls have failed. */
static void keep(convoy_member *member, struct invitation new)
{
    struct invitation *oldest = NULL, *kept = malloc(sizeof *kept);
    if (!kept) {
        alarm_starve(&member->alarm);
        return;
    }
    *kept = new;
    list_append(&member->groups.invitations, &kept->node);
    size_t count = 0;
    list_each (struct invitation, invitation, &member->groups.invitations, node)
        if (invitation->occasion.host == new.occasion.host && count++ == 0)
            oldest = invitation;
    if (count > MAX_PER_HOST)
        decline_and_drop(member, oldest, CONVOY_OK);
}

void invitations_receive(struct peer *host, struct reader message)
{
    struct invitation invitation = {.occasion = {.host = host->id, .list = get_u64(&message)}};
    invitation.occasion.name = get_u64(&message);
    invitation.id = get_u64(&message);
    invitation.refusal = (convoy_status)get_enum(&message, CONVOY_ERR_DEVICE + 1);
    if (message.failed || invitation.id >> GROUP_ID_BITS || invitation.id == WORLD_ID ||
        (invitation.id == 0) == (invitation.refusal == CONVOY_OK))
        return;
    struct invitation *regret = find(host->member, invitation.occasion, true);
    if (!regret) {
        keep(host->member, invitation);
        return;
    }
    regret->id = invitation.id;
    decline_and_drop(host->member, regret, regret->refusal);
}

static void invite(convoy_member *member, struct occasion occasion, const convoy_id *ids,
                   size_t count, uint64_t id, convoy_status refusal)
{
    struct writer message = {0};
    put_u64(&message, occasion.list);
    put_u64(&message, occasion.name);
    put_u64(&message, id);
    put_u8(&message, refusal);
    for (size_t i = 1; i < count; i++)
        control_send(member->control, ids[i], TOPIC_INVITATION, &message);
    writer_free(&message);
}

static void regret(convoy_member *member, struct occasion occasion, convoy_status refusal)
{
    struct invitation *invitation = find(member, occasion, false);
    if (invitation)
        decline_and_drop(member, invitation, refusal);
    else
        keep(member,
             (struct invitation){.occasion = occasion, .is_regret = true, .refusal = refusal});
}

void invitations_refuse(convoy_member *member, const char *name, const convoy_id *ids, size_t count,
                        convoy_status status)
{
    struct occasion occasion = occasion_of(name, ids, count);
    if (occasion.host == member->card.id)
        invite(member, occasion, ids, count, 0, status);
    else
        regret(member, occasion, status);
}

struct guest {
    convoy_member *member;
    struct occasion occasion;
    const convoy_id *ids;
    size_t count;
};

static const struct fault *find_loss(const struct guest *guest)
{
    for (size_t i = 0; i < guest->count; i++) {
        const struct peer *peer = peer_find(guest->member, guest->ids[i]);
        if (peer && (peer->standing != STANDING_LIVE || guest->member->abandoned))
            return &peer->fault;
    }
    return NULL;
}

static bool has_waited_enough(const void *argument)
{
    const struct guest *guest = argument;
    return find(guest->member, guest->occasion, false) || find_loss(guest);
}

static void describe_stall(const struct guest *guest, const char *name, const char *how_long,
                           int64_t time, struct fault *fault)
{
    convoy_id host = guest->occasion.host;
    fault_set(fault, CONVOY_ERR_TIMEOUT, host,
              "rank 0 (member %" PRIu64 ", %s) is alive, but has not come to group_create with "
              "this list and the name \"%s\" %s %.3g s",
              host, peer_name(guest->member, host), name, how_long, clock_seconds(time));
}

/* NULL, with `fault` set, if none comes. */
static struct invitation *await(const struct guest *guest, const char *name, struct fault *fault)
{
    convoy_member *member = guest->member;
    int64_t began = clock_now(), timeout = member->settings.timeout;
    int64_t warns_after = MIN(WARN_AFTER, timeout / 2);
    control_watch(member->control, guest->occasion.host);
    enum wait_result result = member_wait(member, has_waited_enough, guest, began + warns_after);
    if (result == WAIT_TIMED_OUT) {
        describe_stall(guest, name, "after", warns_after, fault);
        log_line(&member->settings.log, LOG_WARNING, "still waiting: %s", fault->text);
        result = member_wait(member, has_waited_enough, guest, began + timeout);
    }
    struct invitation *invitation = find(member, guest->occasion, false);
    const struct fault *loss = invitation ? NULL : find_loss(guest);
    if (loss) {
        *fault = *loss;
    } else if (result == WAIT_INTERRUPTED) {
        fault_set(fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "group_create was interrupted");
        return NULL;
    } else if (!invitation) {
        describe_stall(guest, name, "within", timeout, fault);
        text_append(fault->text, sizeof fault->text, " (setting `timeout`)");
    }
    return invitation;
}

/* NULL if memory ran out. The ranks have yet to tell each other their hosts. */
static convoy_group *found(convoy_member *member, uint64_t id, const char *name,
                           const convoy_id *ids, size_t count)
{
    uint64_t *hosts = calloc(count, sizeof *hosts);
    convoy_group *group = hosts ? groups_found(member, id, name, ids, hosts, (int)count) : NULL;
    free(hosts);
    return group;
}

static convoy_status found_as_guest(const struct guest *guest, const char *name,
                                    convoy_group **group)
{
    convoy_member *member = guest->member;
    struct fault fault;
    struct invitation *invitation = await(guest, name, &fault);
    if (!invitation) {
        regret(member, guest->occasion, CONVOY_OK);
        return fault_raise(&fault);
    }
    if (invitation->id == 0) {
        describe_absence(member, guest->occasion.host, invitation->refusal, &fault);
        drop(invitation);
        return fault_raise(&fault);
    }
    if (table_get(&member->groups.by_id, invitation->id)) {
        drop(invitation);
        return fail(CONVOY_ERR_RESOURCE, "the new group drew the id of another; create it again");
    }
    *group = found(member, invitation->id, name, guest->ids, guest->count);
    if (!*group) {
        decline_and_drop(member, invitation, CONVOY_ERR_RESOURCE);
        return fail_memory();
    }
    drop(invitation);
    return CONVOY_OK;
}

convoy_status invitations_found(convoy_member *member, const char *name, const convoy_id *ids,
                                size_t count, convoy_group **group)
{
    struct occasion occasion = occasion_of(name, ids, count);
    if (occasion.host != member->card.id)
        return found_as_guest(&(struct guest){member, occasion, ids, count}, name, group);
    uint64_t id =
        groups_choose_id(member, hash_mix(hash_mix(0, occasion.host), member->groups.hosted++));
    *group = found(member, id, name, ids, count);
    invite(member, occasion, ids, count, *group ? id : 0, *group ? CONVOY_OK : CONVOY_ERR_RESOURCE);
    return *group ? CONVOY_OK : fail_memory();
}

/* A guest drops what other guests tell it of a group to which it has no invitation yet. */
void invitations_withdraw(convoy_group *group, const struct fault *why)
{
    const struct group *core = &group->core;
    if (core->exchange.rank != 0)
        return;
    struct writer message = group_veto(core->id, why);
    for (int rank = 1; rank < core->exchange.size; rank++)
        control_send(group->member->control, core->seats[rank].id, TOPIC_GROUP, &message);
    writer_free(&message);
}

void invitations_forget(struct peer *host)
{
    list_each_safe (struct invitation, invitation, &host->member->groups.invitations, node) {
        if (invitation->occasion.host != host->id)
            continue;
        if (invitation->id)
            absent_keep_relic(host->member,
                              (struct group_relic){.id = invitation->id, .has_quit = true});
        drop(invitation);
    }
}
