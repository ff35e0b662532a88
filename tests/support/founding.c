#include "founding.h"

#include "rig.h"

static const rig_process *victim;
static convoy_id victims_rank;
static uint64_t delay;
static convoy_launcher launcher;

static int gather_and_maybe_die(void *context, const void *mine, void *all, size_t size)
{
    int result = launcher.allgather(context, mine, all, size);
    if (rig_self == victim)
        rig_die_in_us(delay);
    return result;
}

static void found(void)
{
    convoy_member *member;
    convoy_launcher own = launcher;
    own.rank = rig_self->number - (victim->number - (int)victims_rank);
    own.allgather = gather_and_maybe_die;
    rig_set("address_file", NULL);
    RIG_DOING("convoy_init");
    convoy_status status = convoy_init(&own, NULL, &member);
    bool is_inside = status == CONVOY_OK;
    for (RIG_DOING("barriers"); status == CONVOY_OK;)
        status = convoy_barrier(convoy_world(member), NULL);
    EXPECT(status == CONVOY_ERR_PEER_LOST || (!is_inside && status == CONVOY_ERR_UNREACHABLE));
    EXPECT_EQUAL(convoy_last_error_peer(), victims_rank);
    if (is_inside)
        (void)convoy_leave(member);
}

void founding_lose_one(int count, uint64_t microseconds)
{
    int first = rig_started();
    launcher = rig_launcher(count);
    victims_rank = rig_random((uint64_t)count);
    victim = rig_at(first + (int)victims_rank);
    delay = microseconds;
    for (int rank = 0; rank < count; rank++)
        rig_spawn(found);
    for (int rank = 0; rank < count; rank++)
        WAIT_UNTIL(rig_at(first + rank)->ended);
}
