/* The member's lock, and waiting.
 *
 * A caller that waits polls with the lock held, so a fast operation involves no other thread. It
 * spins, then yields, then sleeps on the member's bell. */
#include "engine/member.h"

#include "base/interrupt.h"
#include "device/devices.h"
#include "engine/peer.h"

#include <sched.h>

#define SPIN_TIME (30 * MICROSECOND)
#define YIELD_TIME (500 * MICROSECOND)
#define BRIEF_YIELD_TIME (100 * MICROSECOND) /* when processors are scarce */
#define FIRST_SLEEP MILLISECOND              /* see bell.h */
#define BLIND_SLEEP (500 * MICROSECOND)
#define LONG_SLEEP (100 * MILLISECOND)
#define GPU_SLEEP (50 * MICROSECOND) /* a GPU rings no bell */

/* A yield to a process that computes costs a whole time slice, while a sleeper is woken ahead of
 * it. So after one such yield a member sleeps instead, for a while. */
#define COSTLY_YIELD MILLISECOND
#define SHUN_TIME (20 * MILLISECOND)

#define CHECK_INTERVAL (50 * MILLISECOND) /* for convoy_set_interrupt_check */

enum { POLLS_PER_CLOCK = 64, POLLS_PER_HANDOVER = 16 };

#define load(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define store(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

static bool is_gauged(const convoy_member *member)
{
    return !list_empty(&member->gauges) || member->echo_ticks > 0;
}

ALWAYS_INLINE bool has_work(const convoy_member *member)
{
    if (member->running > 0 || member->goodbyes_expected > 0 || !list_empty(&member->flushing) ||
        !list_empty(&member->negotiating) || !list_empty(&member->busy_groups) || is_gauged(member))
        return true;
    list_each (struct transport, transport, &member->networks, node)
        if (transport->unfinished > 0)
            return true;
    return false;
}

bool member_has_work(const convoy_member *member)
{
    return has_work(member);
}

void member_unlock(convoy_member *member)
{
    member_flush(member);
    bool work = has_work(member), sleepers = member->sleepers > 0;
    store(member->has_work, work);
    work |= member->keeper.stale;
    member->calls++;
    lock_release(&member->lock);
    if (unlikely(sleepers))
        bell_ring(member->bell);
    if (unlikely((work || member->events_wait) && member->parked))
        bell_ring(&member->thread_bell);
}

static void hand_over(convoy_member *member)
{
    lock_release(&member->lock);
    for (int i = 0; i < 64 && lock_is_wanted(&member->lock); i++)
        sched_yield();
    member_lock(member);
}

/* Returns how long the networks allow this thread to sleep. */
static int64_t arm_networks(convoy_member *member)
{
    int64_t duration = LONG_SLEEP;
    list_each (struct transport, transport, &member->networks, node) {
        int fd = transport->methods->arm(transport);
        if (fd == ARM_BUSY)
            return 0;
        if (fd == ARM_BLIND)
            duration = MIN(duration, BLIND_SLEEP);
        if (fd < 0)
            continue;
        control_await_descriptor(member->control, fd);
        /* Not every network wakes a sleeper when it can take more. */
        if (transport->unfinished > 0)
            duration = MIN(duration, 4 * FIRST_SLEEP);
    }
    return duration;
}

struct waiter {
    wait_condition *done;
    const void *argument;
    int64_t deadline;
    unsigned interrupts;
    bool background, polite, gives_up;
    int64_t idle_since, checked; /* 0 until the clock has been read */
    uint32_t ticket;
};

static bool is_interrupted(const convoy_member *member, const struct waiter *waiter)
{
    return waiter->gives_up ||
           (!waiter->background && load(member->interrupts) != waiter->interrupts);
}

/* Returns whether the thread's check ran. */
static bool run_check(convoy_member *member, struct waiter *waiter, int64_t now)
{
    if (!waiter->checked)
        waiter->checked = now;
    if (likely(now - waiter->checked < CHECK_INTERVAL) || !interrupt_has_check())
        return false;
    lock_release(&member->lock);
    waiter->gives_up = interrupt_is_wanted();
    waiter->checked = clock_now();
    member_lock(member);
    return true;
}

static int64_t choose_nap(convoy_member *member, int64_t now)
{
    uint64_t bytes = 0;
    list_each (struct peer, peer, &member->linked, linked_node)
        if (peer->path != PATH_SHM)
            bytes += peer->bytes_sent + peer->bytes_received;
    return pace_nap(&member->pace, bytes, now);
}

/* The networks do not end a nap. */
static void sleep_on_bell(convoy_member *member, struct waiter *waiter, int64_t now, int64_t nap)
{
    uint32_t ticket = bell_arm(member->bell);
    if (member_poll(member, true)) {
        waiter->idle_since = 0;
        return;
    }
    if (waiter->done(waiter->argument) || is_interrupted(member, waiter))
        return;
    int64_t duration = nap ? nap : arm_networks(member);
    if (duration == 0)
        return;
    if (ticket != waiter->ticket)
        duration = MIN(duration, FIRST_SLEEP);
    if (member->devices && member->devices->marks_pending > 0)
        duration = GPU_SLEEP;
    waiter->ticket = ticket;
    member->sleepers++;
    lock_release(&member->lock);
    bell_wait(member->bell, ticket, MIN(duration, waiter->deadline - now));
    member_lock(member);
    member->sleepers--;
}

/* False once the deadline has passed. */
static bool idle(convoy_member *member, struct waiter *waiter, bool scarce, bool *yields)
{
    int64_t now = clock_now();
    if (now >= waiter->deadline)
        return false;
    if (run_check(member, waiter, now))
        return true;
    if (!waiter->idle_since)
        waiter->idle_since = now;
    int64_t idle_time = now - waiter->idle_since;
    *yields = scarce || idle_time > SPIN_TIME;
    int64_t nap = waiter->polite ? choose_nap(member, now) : 0;
    if (idle_time < nap) {
        sleep_on_bell(member, waiter, now, nap);
    } else if (idle_time > (scarce ? BRIEF_YIELD_TIME : YIELD_TIME) ||
               (*yields && now < member->shuns_yield_until)) {
        sleep_on_bell(member, waiter, now, 0);
    } else if (*yields) {
        sched_yield();
        int64_t after = clock_now();
        if (after - now > COSTLY_YIELD)
            member->shuns_yield_until = after + SHUN_TIME;
    }
    return true;
}

static enum wait_result run_waiter(convoy_member *member, struct waiter *waiter)
{
    /* Yielding would show in a measurement. */
    waiter->polite = waiter->background && !is_gauged(member);
    bool scarce = member->crowded || waiter->polite, yields = scarce;
    for (unsigned polls = 1; !waiter->done(waiter->argument); polls++) {
        bool moved = member_poll(member, false);
        if (moved) {
            if (waiter->done(waiter->argument))
                break;
            waiter->idle_since = 0;
            yields = scarce;
        }
        if (unlikely(is_interrupted(member, waiter)))
            return WAIT_INTERRUPTED;
        if (unlikely(lock_is_wanted(&member->lock)) && (yields || polls % POLLS_PER_HANDOVER == 0))
            hand_over(member);
        if (((yields && !moved) || polls % POLLS_PER_CLOCK == 0) &&
            !idle(member, waiter, scarce, &yields))
            return waiter->done(waiter->argument) ? WAIT_DONE : WAIT_TIMED_OUT;
    }
    return WAIT_DONE;
}

enum wait_result member_wait(convoy_member *member, wait_condition *done, const void *argument,
                             int64_t deadline)
{
    struct waiter waiter = {.done = done,
                            .argument = argument,
                            .deadline = deadline,
                            .interrupts = load(member->interrupts)};
    store(member->waiters, load(member->waiters) + 1);
    store(member->polls, load(member->polls) + 1);
    enum wait_result result = run_waiter(member, &waiter);
    store(member->waiters, load(member->waiters) - 1);
    return result;
}

void member_wait_in_background(convoy_member *member, wait_condition *done, const void *argument,
                               int64_t deadline)
{
    run_waiter(member,
               &(struct waiter){
                   .done = done, .argument = argument, .deadline = deadline, .background = true});
}

void member_poll_once(convoy_member *member)
{
    /* A caller that polls rarely still gets the progress thread's help in between. */
    store(member->polls, load(member->polls) + 1);
    member_poll(member, list_empty(&member->busy_groups));
}
