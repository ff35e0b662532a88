/* What a commit and a recovery cost in a large group. Every message takes one tick and nothing else
 * takes any, so ticks count rounds. */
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

    struct traffic traffic[3] = {{0}};
    int living = 0;
    each_member (member) {
        if (member->departed)
            continue;
        require(member->stage == STAGE_READY && member->group.instance == instance + 1, member,
                "progress: it has not ended commit %" PRIu64, instance);
        living++;
        end = MAX(end, member->last_moved);
        take_count(&traffic[0], &member->frames_sent);
        take_count(&traffic[1], &member->messages_sent);
        take_count(&traffic[2], &member->gossip_sent);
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

void scale_run(int size)
{
    world = (struct world){.founders = size,
                           .capacity = size,
                           .elements = 4,
                           .latency = 1,
                           .gossip_latency = 1,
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
    control_crash(&world.members[0], true);
    run_commit(2, "recovery, rank 0 killed", exchange + AGREEMENT_ROUNDS);
    run_commit(3, NULL, 0);
    require(oracle_steps() == 2, NULL, "progress: the survivors commit no step");
    world.commit_only = true;
    world.members[size - 1].departed = true;
    world.members[size - 1].group.retiring = true;
    run_commit(4, "commit, one retires", exchange + AGREEMENT_ROUNDS);
    world_end();
}
