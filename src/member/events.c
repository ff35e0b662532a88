/* The application's queue of joins, leaves and losses. */
#include "member/peer.h"

#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Beyond a join and a leave for each member of the job at its largest. */
enum { MAX_EVENTS = 1024 };

struct queued_event {
    struct list node;
    convoy_event event;
};

static void drop_oldest(convoy_member *member)
{
    struct queued_event *queued = list_first(&member->events.queue, struct queued_event, node);
    list_remove(&queued->node);
    free(queued);
    member->events.count--;
}

void events_add(convoy_member *member, convoy_event_kind kind, const struct peer *peer)
{
    struct queued_event *queued = malloc(sizeof *queued);
    if (!queued) {
        alarm_starve(&member->alarm);
        return;
    }
    queued->event = (convoy_event){.kind = kind, .peer = peer->id};
    text_copy(queued->event.name, sizeof queued->event.name, peer->card.name);
    if (list_empty(&member->events.queue) && member->events.fd >= 0)
        eventfd_write(member->events.fd, 1);
    list_append(&member->events.queue, &queued->node);
    if (++member->events.count > MAX_EVENTS + 2 * member->peers.most_live) {
        drop_oldest(member);
        member->events.dropped++;
    }
}

static bool has_event(const void *member)
{
    return !list_empty(&((const convoy_member *)member)->events.queue);
}

static bool has_event_or_never_will(const void *member)
{
    return has_event(member) || ((const convoy_member *)member)->abandoned;
}

convoy_status events_take(convoy_member *member, int timeout_ms, convoy_event *event)
{
    if (timeout_ms == 0)
        member_poll_once(member);
    else if (member_wait(member, has_event_or_never_will, member, clock_deadline_ms(timeout_ms)) ==
             WAIT_INTERRUPTED)
        return fail(CONVOY_ERR_CANCELLED, "the wait for an event was interrupted");
    struct queued_event *queued = list_first(&member->events.queue, struct queued_event, node);
    if (!queued && member->abandoned)
        return fault_raise(&member->peers.self->fault);
    if (!queued)
        return fail(CONVOY_ERR_TIMEOUT, "no event within %d ms", timeout_ms);
    size_t dropped = member->events.dropped;
    member->events.dropped = 0;
    if (dropped > 0)
        return fail(CONVOY_ERR_RESOURCE,
                    "the oldest %zu events were dropped unread; the next call gives those that "
                    "follow, and convoy_members the present members",
                    dropped);
    *event = queued->event;
    drop_oldest(member);
    eventfd_t ignored;
    if (list_empty(&member->events.queue) && member->events.fd >= 0)
        eventfd_read(member->events.fd, &ignored);
    return CONVOY_OK;
}

convoy_status events_open_fd(convoy_member *member)
{
    if (member->events.fd < 0)
        member->events.fd = eventfd(has_event(member), EFD_CLOEXEC | EFD_NONBLOCK);
    if (member->events.fd < 0)
        return fail(CONVOY_ERR_RESOURCE, "cannot make a descriptor: %s", text_errno(errno));
    return CONVOY_OK;
}

void events_destroy(convoy_member *member)
{
    list_each_safe (struct queued_event, queued, &member->events.queue, node)
        free(queued);
    if (member->events.fd < 0)
        return;
    eventfd_write(member->events.fd, 1); /* for an event loop that waits on a duplicate */
    close(member->events.fd);
}
