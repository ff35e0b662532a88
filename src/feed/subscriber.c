/* A subscriber's end of a feed. */
#include "feed/internal.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

struct subscriber {
    convoy_feed feed;
    char role[CONVOY_MAX_NAME];
    convoy_id publisher, found; /* CONVOY_ANY_PEER for none */
    struct job find, report;
    bool owes_report;
    int failures; /* of inflows, in this interval */
    int64_t mute_until;
    uint64_t serial;
    enum order_state state;

    /* While there is something to fetch, a message to this member says so. Whoever waits, waits for
     * that, and so is interrupted and notified as for any other. */
    struct job bell;
    bool bell_has_failed;
    struct version fetched;
    struct fault fault; /* for the next fetch */
};

static struct subscriber *subscriber_of(convoy_feed *feed)
{
    return container_of(feed, struct subscriber, feed);
}

static convoy_tag bell_of(const convoy_feed *feed)
{
    return feed->self.inbox + 1;
}

static bool has_version(const struct subscriber *subscriber)
{
    const struct snapshot *newest = subscriber->feed.newest;
    return newest && !is_version(newest->version, subscriber->fetched);
}

static bool has_news(const struct subscriber *subscriber)
{
    return has_version(subscriber) || subscriber->fault.status != CONVOY_OK;
}

/* ---- On the feed's thread ---- */

static void end_inflow(convoy_feed *feed, enum order_state state)
{
    struct subscriber *subscriber = subscriber_of(feed);
    struct snapshot *snapshot = snapshot_find(feed, feed->begun);
    if (snapshot && snapshot->filled == snapshot->size)
        feed->newest = snapshot;
    subscriber->state = state;
    /* Sources that fail at once, again and again, must not make this spin. */
    subscriber->owes_report |= state == ORDER_ENDED || subscriber->failures++ < 4;
    feed_wake(feed);
}

static void take_order(convoy_feed *feed, struct end from, const struct note *order)
{
    struct subscriber *subscriber = subscriber_of(feed);
    if (order->kind != NOTE_ORDER || from.id != subscriber->publisher || order->bytes == 0 ||
        order->version.number == 0)
        return;
    if (feed->inflow)
        flow_stop(feed, feed->inflow);
    subscriber->serial = order->serial;
    subscriber->state = ORDER_ENDED;
    if (feed->newest && feed->newest->version.origin == order->version.origin &&
        feed->newest->version.number >= order->version.number) {
        subscriber->owes_report = true;
        return;
    }
    struct snapshot *snapshot = snapshot_find(feed, order->version);
    convoy_status status =
        snapshot ? CONVOY_OK : snapshot_take(feed, order->bytes, true, &snapshot);
    if (status != CONVOY_OK) {
        subscriber->fault = last_fault(status);
        subscriber->mute_until = clock_now() + 5 * SILENCE; /* so that nobody waits for it */
        return;
    }
    feed->begun = snapshot->version = order->version;
    if (snapshot->filled == snapshot->size)
        end_inflow(feed, ORDER_ENDED);
    else if (flow_pull(feed, order->source, snapshot))
        subscriber->state = ORDER_UNDER_WAY;
}

static void end_find(convoy_feed *feed, struct job *job, convoy_status status)
{
    struct subscriber *subscriber = subscriber_of(feed);
    (void)job;
    if (status == CONVOY_OK && subscriber->found != subscriber->publisher) {
        subscriber->publisher = subscriber->found;
        subscriber->owes_report = true;
        if (subscriber->report.request)
            convoy_cancel(subscriber->report.request);
    } else if (status != CONVOY_OK && status != CONVOY_ERR_TIMEOUT) {
        subscriber->fault = last_fault(status);
    }
}

static void send_report(struct subscriber *subscriber)
{
    convoy_feed *feed = &subscriber->feed;
    const struct snapshot *begun = snapshot_find(feed, feed->begun);
    struct note report = {.kind = NOTE_REPORT,
                          .serial = subscriber->serial,
                          .version = feed->newest ? feed->newest->version : (struct version){0},
                          .bytes = begun ? begun->filled : 0,
                          .state = subscriber->state};
    subscriber->owes_report = false;
    note_send(feed, (struct end){subscriber->publisher, feed_publishers_inbox(feed)}, report,
              &subscriber->report);
}

static void review(convoy_feed *feed, int64_t now, bool is_due)
{
    struct subscriber *subscriber = subscriber_of(feed);
    struct job *find = &subscriber->find, *bell = &subscriber->bell;
    subscriber->owes_report |= is_due;
    if (is_due)
        subscriber->failures = 0;
    if (is_due && !find->request)
        job_watch(feed, find,
                  convoy_find(feed->member, subscriber->role, &subscriber->found, &find->request));
    if (subscriber->owes_report && !subscriber->report.request &&
        subscriber->publisher != CONVOY_ANY_PEER && now >= subscriber->mute_until)
        send_report(subscriber);
    if (has_news(subscriber) && !bell->request && (is_due || !subscriber->bell_has_failed))
        job_watch(feed, bell,
                  convoy_send_message(feed->member, feed->self.id, bell_of(feed), NULL, 0, NULL, 0,
                                      &bell->request));
}

static void end_bell(convoy_feed *feed, struct job *job, convoy_status status)
{
    (void)job;
    subscriber_of(feed)->bell_has_failed = status != CONVOY_OK;
}

static const struct side side = {take_order, review, .end_inflow = end_inflow};

/* ---- The program's calls ---- */

convoy_status convoy_subscribe(convoy_member *member, const char *role, const char *name,
                               convoy_feed **feed)
{
    if (!feed)
        return fail_null("feed");
    *feed = NULL;
    convoy_status status = check_name(role, "role");
    if (status == CONVOY_OK)
        status = check_name(name, "name");
    if (status == CONVOY_OK) /* which checks the member */
        status = convoy_info_of(member, convoy_self(member), &(convoy_member_info){0});
    if (status != CONVOY_OK)
        return status;
    struct subscriber *subscriber = malloc(sizeof *subscriber);
    if (!subscriber)
        return fail_memory();
    *subscriber = (struct subscriber){.feed.side = &side,
                                      .publisher = CONVOY_ANY_PEER,
                                      .find.end = end_find,
                                      .bell.end = end_bell};
    text_copy(subscriber->role, sizeof subscriber->role, role);
    feed_address(&subscriber->feed, member, role, name, false);
    status = feed_start(&subscriber->feed);
    *feed = status == CONVOY_OK ? &subscriber->feed : NULL;
    return status;
}

static void end_delivery(convoy_feed *feed, struct job *job, convoy_status status)
{
    (void)feed, (void)status;
    ((struct snapshot *)job->subject)->holds--;
    free(job);
}

/* Sends the newest version to this member, or fails with what else there is to tell. */
static convoy_status deliver(struct subscriber *subscriber, convoy_tag tag, struct version *version)
{
    convoy_feed *feed = &subscriber->feed;
    if (!has_version(subscriber)) {
        convoy_status status = fault_raise(&subscriber->fault);
        subscriber->fault.status = CONVOY_OK;
        return status;
    }
    *version = feed->newest->version;
    uint64_t last = subscriber->fetched.number;
    if (version->number <= last) {
        subscriber->fetched.number = 0;
        return fail_peer(CONVOY_ERR_STATE_LOST, subscriber->publisher,
                         "the feed has gone back from version %" PRIu64 " to %" PRIu64
                         ", since its publisher was restarted; the next fetch gives that version",
                         last, version->number);
    }
    struct job *job = malloc(sizeof *job);
    if (!job)
        return fail_memory();
    *job = (struct job){.end = end_delivery, .subject = feed->newest};
    convoy_status status =
        job_watch(feed, job, snapshot_send(feed, feed->newest, tag, &job->request));
    if (status == CONVOY_OK)
        feed->newest->holds++;
    else
        free(job);
    if (status != CONVOY_ERR_RESOURCE)
        subscriber->fetched = *version;
    return status;
}

/* On success the feed is locked, and has news. */
static convoy_status await_news(convoy_feed *feed, int timeout_ms)
{
    int64_t deadline = clock_deadline_ms(timeout_ms);
    for (int left_ms = 0;;) {
        convoy_message *bell;
        convoy_status status =
            convoy_probe(feed->member, feed->self.id, bell_of(feed), left_ms, &bell);
        convoy_message_discard(bell);
        if (status != CONVOY_OK && status != CONVOY_ERR_TIMEOUT)
            return status;
        pthread_mutex_lock(&feed->lock);
        if (has_news(subscriber_of(feed)))
            return CONVOY_OK;
        pthread_mutex_unlock(&feed->lock);
        int64_t left = deadline - clock_now();
        if (left <= 0)
            return fail(CONVOY_ERR_TIMEOUT, "no new version from the role \"%s\" within %d ms",
                        subscriber_of(feed)->role, timeout_ms);
        left_ms = timeout_ms < 0 ? -1 : (int)DIVIDE_UP(left, MILLISECOND);
    }
}

convoy_status convoy_fetch(convoy_feed *feed, int timeout_ms, uint64_t *version,
                           convoy_message **message)
{
    if (!message)
        return fail_null("message");
    *message = NULL;
    convoy_status status = feed_check(feed, &side);
    if (status == CONVOY_OK)
        status = await_news(feed, timeout_ms);
    if (status != CONVOY_OK)
        return status;
    struct version delivered = {0};
    convoy_tag tag = feed_new_tag();
    status = deliver(subscriber_of(feed), tag, &delivered);
    pthread_mutex_unlock(&feed->lock);
    if (status != CONVOY_OK)
        return status;
    if (version)
        *version = delivered.number;
    /* It is on its way from this very member, so an interrupt has nothing to shorten. */
    do
        status = convoy_probe(feed->member, feed->self.id, tag, -1, message);
    while (status == CONVOY_ERR_CANCELLED);
    return status;
}

convoy_status convoy_await_version(convoy_feed *feed, convoy_request **request)
{
    if (request)
        *request = NULL;
    convoy_status status = feed_check(feed, &side);
    return status == CONVOY_OK
               ? convoy_await_message(feed->member, feed->self.id, bell_of(feed), request)
               : status;
}
