/* The member's lock, and waiting.
 *
 * A caller that waits polls with the lock held, so a fast operation involves no other thread. It
 * spins, then yields, then sleeps on the member's bell. */
#include "member/member.h"

#include "base/interrupt.h"

#include <sched.h>

#define SPIN_TIME (30 * MICROSECOND)
#define NETWORK_SPIN_TIME (120 * MICROSECOND) /* longer than a round trip in one building */
#define YIELD_TIME (500 * MICROSECOND)
#define BRIEF_YIELD_TIME (100 * MICROSECOND) /* when processors are scarce */
#define FIRST_SLEEP MILLISECOND              /* see bell.h */
#define LONG_SLEEP (100 * MILLISECOND)
#define GPU_SLEEP (50 * MICROSECOND) /* a GPU rings no bell */

/* A yield to a process that computes costs a whole time slice, while a sleeper is woken ahead of
 * it. So after one such yield a member sleeps instead, for a while. */
#define COSTLY_YIELD MILLISECOND
#define SHUN_TIME (20 * MILLISECOND)

/* A wait shorter than the first leaves MPI alone. A longer one calls it after each sleep. */
#define MPI_DELAY (500 * MICROSECOND)
#define MPI_SLEEP MILLISECOND

#define CHECK_INTERVAL (50 * MILLISECOND) /* for convoy_set_interrupt_check */

enum { POLLS_PER_CLOCK = 64, POLLS_PER_HANDOVER = 16 };

#define load(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define store(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

ALWAYS_INLINE bool has_work(const convoy_member *member)
{
    return member->requests.running > 0 || !list_empty(&member->groups.busy) ||
           messages_expect_goodbye(&member->messages) || links_have_work(&member->links);
}

bool member_has_work(const convoy_member *member)
{
    return has_work(member);
}

void member_unlock(convoy_member *member)
{
    if (unlikely(member->trace))
        activity_end_call(member);
    links_flush(&member->links);
    bool work = has_work(member), sleepers = member->waiting.sleepers > 0;
    if (work && !load(member->waiting.has_work))
        member->waiting.has_work = true; /* with a fence, before the look at `parked` */
    else
        store(member->waiting.has_work, work);
    work |= member->keeper.stale;
    member->waiting.calls++;
    lock_release(&member->lock);
    if (unlikely(sleepers))
        bell_ring(member->waiting.bell);
    if (unlikely((work || member->alarm.raised) && member->waiting.parked))
        bell_ring(&member->waiting.thread_bell);
}

static void hand_over(convoy_member *member)
{
    lock_release(&member->lock);
    for (int i = 0; i < 64 && lock_is_wanted(&member->lock); i++)
        sched_yield();
    member_lock(member);
}

static void await_descriptor(struct links *links, int fd)
{
    control_await_descriptor(container_of(links, convoy_member, links)->control, fd);
}

struct waiter {
    wait_condition *done;
    const void *argument;
    int64_t deadline;
    unsigned interrupts;
    bool background, polite, gives_up;
    int64_t idle_since, checked; /* 0 until the clock has been read */
    uint32_t ticket;
    bool serves_mpi;
    struct delay delay;
};

static bool is_interrupted(const convoy_member *member, const struct waiter *waiter)
{
    return waiter->gives_up ||
           (!waiter->background && load(member->waiting.interrupts) != waiter->interrupts);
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

/* The networks do not end a nap. */
static void sleep_on_bell(convoy_member *member, struct waiter *waiter, int64_t now, int64_t nap)
{
    uint32_t ticket = bell_arm(member->waiting.bell);
    if (member_poll(member, true)) {
        waiter->idle_since = 0;
        return;
    }
    if (waiter->done(waiter->argument) || is_interrupted(member, waiter))
        return;
    int64_t duration = nap ? nap : links_arm(&member->links, await_descriptor);
    duration = MIN(duration, LONG_SLEEP);
    if (duration == 0)
        return;
    if (ticket != waiter->ticket)
        duration = MIN(duration, FIRST_SLEEP);
    if (waiter->serves_mpi)
        duration = MIN(duration, MPI_SLEEP);
    if (gpus_are_awaited(&member->gpus))
        duration = GPU_SLEEP;
    waiter->ticket = ticket;
    member->waiting.sleepers++;
    lock_release(&member->lock);
    bell_wait(member->waiting.bell, ticket, MIN(duration, waiter->deadline - now));
    member_lock(member);
    member->waiting.sleepers--;
}

/* The rank that this one waits for may itself be waiting, inside MPI, for this one's MPI. */
static void serve_mpi(convoy_member *member, struct waiter *waiter, int64_t now)
{
    if (member->mpi && now - waiter->delay.since >= MPI_DELAY)
        waiter->serves_mpi =
            member->mpi->methods->serve_program(member->mpi, member->peers.has_lost_a_founder);
}

/* False once the deadline has passed. */
static bool idle(convoy_member *member, struct waiter *waiter, bool scarce, bool *yields)
{
    int64_t now = clock_now();
    if (now >= waiter->deadline)
        return false;
    if (!waiter->background) {
        delay_note(member, &waiter->delay, now);
        serve_mpi(member, waiter, now);
    }
    if (run_check(member, waiter, now))
        return true;
    if (!waiter->idle_since)
        waiter->idle_since = now;
    int64_t idle_time = now - waiter->idle_since;
    *yields =
        scarce || idle_time > (links_use_networks(&member->links) ? NETWORK_SPIN_TIME : SPIN_TIME);
    int64_t nap = waiter->polite ? pace_nap(&member->waiting.pace,
                                            links_count_network_bytes(&member->links), now)
                                 : 0;
    if (idle_time < nap) {
        sleep_on_bell(member, waiter, now, nap);
    } else if (idle_time > (scarce ? BRIEF_YIELD_TIME : YIELD_TIME) ||
               (*yields && now < member->waiting.shuns_yield_until)) {
        sleep_on_bell(member, waiter, now, 0);
    } else if (*yields) {
        sched_yield();
        int64_t after = clock_now();
        if (after - now > COSTLY_YIELD)
            member->waiting.shuns_yield_until = after + SHUN_TIME;
    }
    return true;
}

static enum wait_result run_waiter(convoy_member *member, struct waiter *waiter)
{
    /* Yielding would show in a measurement. */
    waiter->polite = waiter->background && !links_are_measuring(&member->links);
    bool scarce = member->waiting.crowded || waiter->polite, yields = scarce;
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

enum wait_result member_wait_with(convoy_member *member, const struct interest *interest,
                                  wait_condition *done, const void *argument, int64_t deadline)
{
    struct waiter waiter = {.done = done,
                            .argument = argument,
                            .deadline = deadline,
                            .interrupts = load(member->waiting.interrupts),
                            .delay.interest = interest};
    store(member->waiting.waiters, load(member->waiting.waiters) + 1);
    store(member->waiting.polls, load(member->waiting.polls) + 1);
    enum wait_result result = run_waiter(member, &waiter);
    if (waiter.delay.since)
        delay_end(member, &waiter.delay);
    member->waiting.waiters--; /* with a fence, before member_unlock looks whom to wake */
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
    store(member->waiting.polls, load(member->waiting.polls) + 1);
    member_poll(member, list_empty(&member->groups.busy));
}
