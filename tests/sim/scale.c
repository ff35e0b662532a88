/* What a commit and a recovery cost in a large group. Every message takes one tick and nothing else
 * takes any, so ticks count rounds. A model stands in for the control plane. */
#include "sim.h"

#include <stdio.h>

enum { AGREEMENT_ROUNDS = 4 };

struct traffic {
    uint64_t total, most;
};

static void take_count(struct traffic *traffic, uint64_t *count)
{
    traffic->total += *count;
    traffic->most = MAX(traffic->most, *count);
    *count = 0;
}

/* Lets all members run up to and including one commit. Prints its cost, unless `title` is NULL. */
static void run_commit(uint64_t instance, const char *title, int most_rounds)
{
    int64_t start = world.now, end = start;
    world.last_instance = instance;
    each_member (member)
        host_wake(member);
    while (world_step())
        continue;

    struct traffic traffic[LANES] = {{0}};
    int living = 0;
    each_member (member) {
        if (member->departed)
            continue;
        require(member->stage == STAGE_READY && member->group.instance == instance + 1, member,
                "progress: it has not ended commit %" PRIu64, instance);
        living++;
        end = MAX(end, member->last_moved);
        for (int lane = 0; lane < LANES; lane++)
            take_count(&traffic[lane], &member->sent[lane]);
    }
    if (!title)
        return;
    require(end - start <= most_rounds, NULL, "scale: %" PRId64 " rounds for: %s", end - start,
            title);
    printf("%-28s %6" PRId64, title, end - start);
    for (size_t i = 0; i < COUNT_OF(traffic); i++)
        printf(" %9.1f %6" PRIu64, (double)traffic[i].total / living, traffic[i].most);
    putchar('\n');
}

/* Those 1, 2, 4... places either way, as the control plane has them. */
static void tell_neighbours(struct member *member)
{
    each_member (other) {
        uint64_t count = (uint64_t)world.count, ahead = (other->id + count - member->id) % count;
        if (other != member && other->alive &&
            (__builtin_popcountll(ahead) == 1 || __builtin_popcountll(count - ahead) == 1))
            network_send(member, other, packet_make(LANE_GOSSIP, 0));
    }
}

void scale_spread_exit(struct member *member)
{
    if (!listens_to(member, world.members))
        return;
    host_mark_gone(member, world.members, STANDING_EXITED);
    tell_neighbours(member);
    host_note_peer(member, world.members);
}

void scale_run(int size)
{
    world = (struct world){.founders = size,
                           .capacity = size,
                           .elements = 4,
                           .latency = 1,
                           .counts_costs = true,
                           .window = 4,
                           .quorum = true};
    int exchange = 2; /* rounds of one allreduce, at most */
    for (int left = size; left > 1; left /= 2)
        exchange++;
    world_begin();
    printf("%-35s %16s %16s %16s\n", "sent by each member:", "frames", "group messages", "gossip");
    printf("%-28s %6s %9s %6s %9s %6s %9s %6s\n", "", "rounds", "mean", "most", "mean", "most",
           "mean", "most");
    run_commit(0, NULL, 0);
    world.commit_only = true;
    run_commit(1, "commit, no change", 2 * exchange);
    world.commit_only = false;
    oracle_disturb(world.members);
    tell_neighbours(world.members);
    world.members->sent[LANE_GOSSIP] = 0;
    world.members->alive = false;
    world.members->departed = true;
    run_commit(2, "recovery, rank 0 killed", exchange + AGREEMENT_ROUNDS);
    run_commit(3, NULL, 0);
    require(oracle_steps() == 2, NULL, "progress: the survivors commit no step");
    world.commit_only = true;
    world.members[size - 1].departed = true;
    world.members[size - 1].group.retiring = true;
    run_commit(4, "commit, one retires", exchange + AGREEMENT_ROUNDS);
    world_end();
}
