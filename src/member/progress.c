/* The progress thread. It keeps the member's timers, and polls only when there is work and the
 * application has not polled for a while. */
#include "member/member.h"

#define THREAD_TICK MILLISECOND

enum { POLLS_PER_TURN = 256 };

struct shift {
    const convoy_member *member;
    unsigned calls;
    bool measures; /* which decides how it waits */
};

static bool shift_is_over(const void *argument)
{
    const struct shift *shift = argument;
    const convoy_member *member = shift->member;
    return !member_has_work(member) || member->waiting.calls != shift->calls ||
           member->waiting.waiters > 0 || member->keeper.stale || member->waiting.stopping ||
           links_are_measuring(&member->links) != shift->measures;
}

/* Returns whether the address file needs a look. */
static bool take_turn(convoy_member *member, bool drives, int64_t *next_tend)
{
    member_lock(member);
    int64_t now = clock_now();
    bool tends = now >= *next_tend;
    /* Even with no request outstanding, senders may be waiting for room. */
    for (int polls = 0; polls < POLLS_PER_TURN && member->waiting.waiters == 0; polls++)
        if (!member_poll(member, tends && drives) || lock_is_wanted(&member->lock))
            break;
    if (tends) {
        member_tend(member, now);
        *next_tend = now + TEND_INTERVAL;
    }
    struct shift shift = {member, member->waiting.calls, links_are_measuring(&member->links)};
    if (drives)
        member_wait_in_background(member, shift_is_over, &shift, *next_tend);
    member->waiting.has_work = member_has_work(member);
    bool stale = member->keeper.stale;
    lock_release(&member->lock);
    return stale;
}

static void *run_thread(void *argument)
{
    convoy_member *member = argument;
    int64_t next_tend = 0, alert_until = 0;
    unsigned polls = 0;
    for (;;) {
        uint32_t ticket = bell_arm(&member->waiting.thread_bell);
        if (member->waiting.stopping)
            return NULL;
        bool unattended = member->waiting.waiters == 0,
             is_summoned = atomic_exchange(&member->waiting.summoned, false),
             quiet = unattended && (member->waiting.polls == polls || is_summoned);
        polls = member->waiting.polls;
        if ((clock_now() >= next_tend || (unattended && member->alarm.raised) ||
             (quiet && member->waiting.has_work)) &&
            take_turn(member, quiet, &next_tend))
            keeper_refresh(member);

        /* It stays alert for a while after seeing work, so that callers need not wake it. */
        int64_t now = clock_now();
        member->waiting.parked = true;
        if (member->waiting.waiters == 0 && (member->waiting.has_work || member->alarm.raised))
            alert_until = now + TEND_INTERVAL;
        bool parks = now >= alert_until;
        member->waiting.parked = parks;
        bell_wait(&member->waiting.thread_bell, ticket, parks ? next_tend - now : THREAD_TICK);
        member->waiting.parked = false;
        if (parks && member->waiting.thread_bell.word != ticket)
            alert_until = clock_now() + TEND_INTERVAL;
    }
}

convoy_status member_start_thread(convoy_member *member)
{
    convoy_status status =
        process_start_thread(&member->waiting.thread, "convoy-progress", run_thread, member);
    member->waiting.has_thread = status == CONVOY_OK;
    return status;
}

void member_stop_thread(convoy_member *member)
{
    if (!member->waiting.has_thread)
        return;
    member->waiting.stopping = true;
    bell_ring_surely(&member->waiting.thread_bell);
    bell_ring_surely(member->waiting.bell);
    pthread_join(member->waiting.thread, NULL);
    member->waiting.has_thread = false;
}

void member_summon_thread(convoy_member *member)
{
    member->waiting.summoned = true;
    bell_ring_surely(&member->waiting.thread_bell);
}

void member_events_wait(struct control_listener *listener)
{
    convoy_member *member = container_of(listener, convoy_member, listener);
    member->alarm.raised = true;
    bell_ring_surely(member->waiting.bell);
    if (member->waiting.waiters == 0)
        bell_ring_surely(&member->waiting.thread_bell);
}

void member_descriptor_ready(struct control_listener *listener)
{
    bell_ring_surely(container_of(listener, convoy_member, listener)->waiting.bell);
}
