/* Making, entering, changing and asking about groups. */
#include "api/entry.h"
#include "api/private.h"

#include <inttypes.h>
#include <stdlib.h>

/* A group's roster changes only while one of its owner's calls is inside convoy_commit, but another
 * thread may ask meanwhile. A forked child has the only thread, and may not touch the lock. */
static bool lock_for_reading(const convoy_group *group)
{
    if (group && !is_inherited(group->member))
        member_lock(group->member);
    return group != NULL;
}

static void unlock_after_reading(const convoy_group *group)
{
    if (!is_inherited(group->member))
        lock_release(&group->member->lock);
}

convoy_group *convoy_world(convoy_member *member)
{
    return member ? member->groups.world : NULL;
}

int convoy_rank(const convoy_group *group)
{
    if (!lock_for_reading(group))
        return -1;
    int rank = group->core.exchange.rank;
    unlock_after_reading(group);
    return rank;
}

int convoy_size(const convoy_group *group)
{
    if (!lock_for_reading(group))
        return 0;
    int size = group->core.exchange.size;
    unlock_after_reading(group);
    return size;
}

convoy_id convoy_id_of(const convoy_group *group, int rank)
{
    if (!lock_for_reading(group))
        return CONVOY_ANY_PEER;
    convoy_id id = rank >= 0 && rank < group->core.exchange.size ? group->core.seats[rank].id
                   : is_no_rank(group->member, rank)             ? CONVOY_NO_PEER
                                                                 : CONVOY_ANY_PEER;
    unlock_after_reading(group);
    return id;
}

bool convoy_sync_needed(const convoy_group *group)
{
    if (!lock_for_reading(group))
        return false;
    bool needed = group_sync_needed(&group->core);
    unlock_after_reading(group);
    return needed;
}

const convoy_launcher *convoy_private_launcher_of(const convoy_group *group)
{
    if (!lock_for_reading(group))
        return NULL;
    const convoy_launcher *launcher = &group->member->launcher;
    bool all_launched = launcher->size > 0;
    for (int rank = 0; rank < group->core.exchange.size; rank++)
        all_launched &= group->core.seats[rank].id < (convoy_id)launcher->size;
    unlock_after_reading(group);
    return all_launched ? launcher : NULL;
}

void convoy_retire(convoy_group *group)
{
    if (group)
        group->core.retiring = true;
}

static bool commit_has_ended(const void *group)
{
    return ((const convoy_group *)group)->core.commit.phase == COMMIT_IDLE;
}

/* One that changes nothing shows as its call alone. */
static void mark_verdict(const convoy_group *group, const convoy_verdict *verdict)
{
    char text[ERROR_TEXT_SIZE];
    bool changed = verdict->entered || verdict->removed;
    if (verdict->committed && !changed)
        return;
    text_format(text, sizeof text,
                "%s has %d members in epoch %" PRIu64 ": %d entered, %d removed; the step %s",
                roster_title(&group->core).text, group->core.exchange.size, verdict->epoch,
                verdict->entered, verdict->removed,
                verdict->committed ? "counts" : "does not count");
    trace_mark(group->member->trace, changed ? "membership changed" : "step refused", text);
}

static convoy_status commit(convoy_group *group, bool ok, convoy_verdict *verdict)
{
    const struct commit *commit = &group->core.commit;
    if (!commit_has_ended(group))
        return refuse_in_commit(group);
    group_commit(&group->core, ok);
    groups_run(group);
    group->holds++;
    if (member_wait_with(group->member, &(struct interest){.commit = group}, commit_has_ended,
                         group, NEVER) == WAIT_INTERRUPTED) {
        struct fault fault;
        fault_set(&fault, CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER,
                  "the commit was interrupted, which takes this member out of the group");
        group_quit(&group->core, &fault);
    }
    group->holds--;
    *activity_note(&group->member->activity) = operation_of_commit(group);
    if (commit->result.status != CONVOY_OK)
        return fault_raise(&commit->result);
    *verdict = commit->verdict;
    if (unlikely(group->member->trace))
        mark_verdict(group, verdict);
    return CONVOY_OK;
}

convoy_status convoy_commit(convoy_group *group, bool ok, convoy_verdict *verdict)
{
    if (!verdict)
        return convoy_refuse(group, fail_null("verdict"));
    *verdict = (convoy_verdict){0};
    convoy_status status = enter_group(group);
    return status == CONVOY_OK ? exit_member(group->member, commit(group, ok, verdict)) : status;
}

convoy_status convoy_enter(convoy_member *member, const char *name, convoy_group **group)
{
    if (!group)
        return fail_null("group");
    *group = NULL;
    convoy_status status = check_name(name, "name");
    if (status == CONVOY_OK)
        status = enter_member(member);
    return status == CONVOY_OK ? exit_member(member, groups_enter(member, name, group)) : status;
}

convoy_status convoy_group_set_timeout(convoy_group *group, int64_t timeout_ms)
{
    const int64_t longest = INT64_MAX / 4 / MILLISECOND; /* leaves room to add it to the clock */
    if (timeout_ms < 0)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `timeout_ms` is %" PRId64 ", but must be 0 or more", timeout_ms);
    convoy_status status = enter_group(group);
    if (status != CONVOY_OK)
        return status;
    group->core.timeout = MIN(timeout_ms, longest) * MILLISECOND;
    return exit_member(group->member, CONVOY_OK);
}

void convoy_group_free(convoy_group *group)
{
    convoy_group_free_within(group, -1);
}

void convoy_group_free_within(convoy_group *group, int timeout_ms)
{
    if (!group || enter_group(group) != CONVOY_OK)
        return;
    convoy_member *member = group->member;
    groups_confirm(group, clock_deadline_ms(timeout_ms));
    groups_release(group, "the group was freed");
    member_unlock(member);
}

/* What each rank tells the others in a split. */
struct ballot {
    uint64_t color, name;
    int64_t key, rank;
};

static int compare_ballots(const void *left, const void *right)
{
    const struct ballot *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

/* `ballots` is everybody's, by rank. */
static convoy_status found_color(convoy_group *parent, uint64_t id, const char *name,
                                 struct ballot *ballots, convoy_group **group)
{
    const struct group *core = &parent->core;
    struct ballot own = ballots[core->exchange.rank];
    int size = 0;
    for (int rank = 0; rank < core->exchange.size; rank++) {
        if (ballots[rank].color != own.color)
            continue;
        if (ballots[rank].name != own.name)
            return fail_peer(CONVOY_ERR_MISMATCH, core->seats[rank].id,
                             "ranks %d and %d split with the same color, but different names", rank,
                             core->exchange.rank);
        ballots[size++] = ballots[rank];
    }
    qsort(ballots, (size_t)size, sizeof *ballots, compare_ballots);
    uint64_t *members = calloc((size_t)size + 1, 2 * sizeof *members);
    if (!members)
        return fail_memory();
    uint64_t *hosts = members + size;
    for (int i = 0; i < size; i++) {
        members[i] = core->seats[ballots[i].rank].id;
        hosts[i] = core->seats[ballots[i].rank].host;
    }
    *group = groups_found(parent->member, id, name, members, hosts, size);
    free(members);
    return *group ? CONVOY_OK : fail_memory();
}

static convoy_status split(convoy_group *parent, const char *name, int color, int key,
                           convoy_group **group)
{
    const struct group *core = &parent->core;
    convoy_status status = check_in_group(parent);
    if (status != CONVOY_OK)
        return status;
    size_t size = (size_t)core->exchange.size;
    struct ballot *ballots = calloc(size, sizeof *ballots);
    if (!ballots)
        return refuse_collective(parent, fail_memory());
    ballots[core->exchange.rank] = (struct ballot){.color = (uint64_t)color,
                                                   .name = hash_text(0, name),
                                                   .key = key,
                                                   .rank = core->exchange.rank};
    uint64_t seed = hash_mix(parent->collective_space, core->next_sequence);
    parent->holds++;
    struct expectation child = {
        .id = groups_choose_id(parent->member, hash_mix(seed, (uint64_t)color))};
    absent_expect(parent->member, &child);
    status = run_internal_collective(parent, COLLECTIVE_SPLIT, (uint64_t *)ballots,
                                     (int64_t)(size * sizeof *ballots / sizeof(uint64_t)));
    if (status == CONVOY_OK) /* another thread may have freed it meanwhile */
        status = check_in_group(parent);
    if (status == CONVOY_OK && color != CONVOY_NO_COLOR)
        status = found_color(parent, child.id, name, ballots, group);
    absent_stop_expecting(parent->member, &child);
    parent->holds--;
    free(ballots);
    return status;
}

static convoy_status check_choice(const char *name, int color)
{
    if (color < CONVOY_NO_COLOR)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `color` is %d, but must be 0 or more, or CONVOY_NO_COLOR", color);
    return name ? check_name(name, "name") : CONVOY_OK;
}

convoy_status convoy_group_split(convoy_group *parent, const char *name, int color, int key,
                                 convoy_group **group)
{
    if (!group)
        return convoy_refuse(parent, fail_null("group"));
    *group = NULL;
    if (!parent)
        return fail_null("parent");
    convoy_status status = check_choice(name, color);
    if (status != CONVOY_OK)
        return convoy_refuse(parent, status);
    status = enter_group(parent);
    if (status != CONVOY_OK)
        return status;
    return exit_member(parent->member, split(parent, name ? name : "", color, key, group));
}

/* Without memory for the table it only gets slower, since a refusal needs a sound list too. */
static bool is_repeated(struct table *seen, const convoy_id *ids, size_t index)
{
    for (size_t i = seen->count; i < index; i++)
        if (ids[i] == ids[index])
            return true;
    if (table_get(seen, ids[index]))
        return true;
    if (seen->count == index)
        table_put(seen, ids[index], seen);
    return false;
}

static convoy_status check_ids(convoy_member *member, const convoy_id *ids, size_t count)
{
    if (!ids)
        return fail_null("ids");
    if (count == 0 || count > INT32_MAX)
        return fail(CONVOY_ERR_ARGUMENT, "argument `count` is %zu, which is no size for a group",
                    count);
    struct table seen = {0};
    convoy_status status = CONVOY_OK;
    bool lists_self = false;
    for (size_t i = 0; i < count && status == CONVOY_OK; i++) {
        struct peer *peer;
        lists_self |= ids[i] == member->card.id;
        status = is_repeated(&seen, ids, i)
                     ? fail(CONVOY_ERR_ARGUMENT, "argument `ids` lists %" PRIu64 " twice", ids[i])
                     : check_peer(member, ids[i], "ids", &peer);
    }
    if (status == CONVOY_OK && !lists_self)
        status = fail(CONVOY_ERR_ARGUMENT, "argument `ids` does not list this member");
    table_free(&seen);
    return status;
}

/* A member may not have all the cards yet, so the ranks tell each other their hosts. */
static convoy_status meet(convoy_group *group)
{
    const struct exchange *exchange = &group->core.exchange;
    uint64_t *hosts = calloc((size_t)exchange->size, sizeof *hosts);
    if (!hosts)
        return refuse_collective(group, fail_memory());
    convoy_status status = check_in_group(group);
    if (status == CONVOY_OK) {
        hosts[exchange->rank] = card_host(&group->member->card);
        status = run_internal_collective(group, COLLECTIVE_CREATE, hosts, exchange->size);
    }
    if (status == CONVOY_OK && !group_locate(&group->core, hosts))
        status = fail_memory();
    free(hosts);
    return status;
}

/* A list that makes no group leaves nobody to tell of the refusal. */
static convoy_status create(convoy_member *member, const char *name, const convoy_id *ids,
                            size_t count, convoy_group **group)
{
    convoy_status status = check_ids(member, ids, count);
    if (status != CONVOY_OK)
        return status;
    bool has_bad_name = name && check_name(name, "name") != CONVOY_OK;
    name = has_bad_name ? NULL : name ? name : "";
    if (has_bad_name || !group) {
        invitations_refuse(member, name, ids, count, CONVOY_ERR_ARGUMENT);
        return has_bad_name ? CONVOY_ERR_ARGUMENT : fail_null("group");
    }
    convoy_group *created;
    status = invitations_found(member, name, ids, count, &created);
    if (status != CONVOY_OK)
        return status;
    status = meet(created);
    if (status == CONVOY_OK) {
        *group = created;
    } else {
        group_announce_refusal(&created->core);
        if (created->core.broken_from == 0)
            invitations_withdraw(created, &created->core.fault);
        groups_release(created, "the group could not be created");
    }
    return status;
}

convoy_status convoy_group_create(convoy_member *member, const char *name, const convoy_id *ids,
                                  size_t count, convoy_group **group)
{
    if (group)
        *group = NULL;
    convoy_status status = enter_member(member);
    return status == CONVOY_OK ? exit_member(member, create(member, name, ids, count, group))
                               : status;
}
