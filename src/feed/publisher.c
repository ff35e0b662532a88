/* The publisher's end of a feed. */
#include "feed/routes.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

struct publisher {
    convoy_feed feed;
    struct routes routes;
    bool must_plan;
};

static struct publisher *publisher_of(convoy_feed *feed)
{
    return container_of(feed, struct publisher, feed);
}

static struct snapshot *find_numbered(convoy_feed *feed, uint64_t number)
{
    return snapshot_find(feed, (struct version){feed->begun.origin, number});
}

static uint64_t size_of(struct routes *routes, uint64_t number)
{
    const struct snapshot *snapshot =
        find_numbered(&container_of(routes, struct publisher, routes)->feed, number);
    return snapshot ? snapshot->size : 0;
}

static void send_order(struct routes *routes, const struct party *party)
{
    convoy_feed *feed = &container_of(routes, struct publisher, routes)->feed;
    struct note order = {.kind = NOTE_ORDER,
                         .serial = party->serial,
                         .version = {feed->begun.origin, party->target},
                         .bytes = party->size,
                         .source = party->source->end};
    note_send(feed, party->end, order, NULL);
}

static void take_note(convoy_feed *feed, struct end from, const struct note *note)
{
    struct publisher *publisher = publisher_of(feed);
    struct party *party = routes_find(&publisher->routes, from);
    convoy_member_info info;
    if (note->kind != NOTE_REPORT || party == publisher->routes.publisher)
        return;
    if (!party && convoy_info_of(feed->member, from.id, &info) == CONVOY_OK)
        party = routes_add(&publisher->routes, from, &info);
    uint64_t has = note->version.origin == feed->begun.origin ? note->version.number : 0;
    if (party)
        publisher->must_plan |= routes_take_report(party, note, has, clock_now());
}

static void review(convoy_feed *feed, int64_t now, bool is_due)
{
    struct publisher *publisher = publisher_of(feed);
    struct routes *routes = &publisher->routes;
    if (!publisher->must_plan && !is_due)
        return;
    publisher->must_plan = false;
    routes_plan(routes, now);
    for (int i = 0; i < SNAPSHOTS; i++)
        feed->snapshots[i].is_ordered = false;
    for (size_t i = 0; i < routes->count; i++) {
        const struct party *party = routes->parties[i];
        struct snapshot *snapshot =
            party->source == routes->publisher ? find_numbered(feed, party->target) : NULL;
        if (snapshot)
            snapshot->is_ordered = true;
    }
}

static void destroy(convoy_feed *feed)
{
    routes_destroy(&publisher_of(feed)->routes);
}

static const struct side side = {take_note, review, .destroy = destroy};

convoy_status convoy_feed_create(convoy_member *member, const char *name, uint64_t latest,
                                 convoy_feed **feed)
{
    if (!feed)
        return fail_null("feed");
    *feed = NULL;
    convoy_member_info info;
    convoy_status status = check_name(name, "name");
    if (status == CONVOY_OK)
        status = convoy_info_of(member, convoy_self(member), &info);
    if (status != CONVOY_OK)
        return status;
    if (!info.role[0])
        return fail(CONVOY_ERR_ARGUMENT,
                    "a publisher needs the setting `role`, by which subscribers find it");
    if (latest > INT64_MAX)
        return fail(CONVOY_ERR_ARGUMENT, "argument `latest` is %" PRIu64 ", but must be below 2^63",
                    latest);
    struct publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return fail_memory();
    convoy_feed *made = &publisher->feed;
    made->side = &side;
    made->begun = (struct version){hash_mix(convoy_self(member), (uint64_t)clock_now()), latest};
    publisher->routes = (struct routes){.size_of = size_of, .order = send_order};
    feed_address(made, member, info.role, name, true);
    if (!routes_add(&publisher->routes, made->self, &info)) {
        destroy(made);
        free(publisher);
        return fail_memory();
    }
    status = feed_start(made);
    *feed = status == CONVOY_OK ? made : NULL;
    return status;
}

/* The thread goes on serving other snapshots while this one is written. */
static convoy_status take_snapshot(convoy_feed *feed, convoy_message *message, uint64_t *version)
{
    struct snapshot *snapshot;
    size_t size = snapshot_size_for(message);
    pthread_mutex_lock(&feed->lock);
    convoy_status status = snapshot_take(feed, size, false, &snapshot);
    pthread_mutex_unlock(&feed->lock);
    if (status != CONVOY_OK) {
        convoy_message_discard(message);
        return status;
    }
    if ((status = snapshot_receive(snapshot, message)) != CONVOY_OK)
        return status;
    pthread_mutex_lock(&feed->lock);
    publisher_of(feed)->routes.publisher->has = *version = ++feed->begun.number;
    publisher_of(feed)->must_plan = true;
    snapshot->version = feed->begun;
    snapshot->filled = size;
    feed->newest = snapshot;
    pthread_mutex_unlock(&feed->lock);
    return CONVOY_OK;
}

/* As a message to this member, the state is checked and gathered, wherever it lies. */
convoy_status convoy_publish(convoy_feed *feed, const convoy_tensor *tensors, size_t count,
                             const void *meta, size_t meta_size, uint64_t *version)
{
    convoy_status status = feed_check(feed, &side);
    if (status != CONVOY_OK)
        return status;
    convoy_request *send;
    convoy_message *message;
    convoy_tag tag = feed_new_tag();
    status = convoy_send_message(feed->member, feed->self.id, tag, tensors, count, meta, meta_size,
                                 &send);
    if (status != CONVOY_OK)
        return status;
    status = convoy_probe(feed->member, feed->self.id, tag, -1, &message);
    if (status == CONVOY_OK)
        status = take_snapshot(feed, message, version ? version : &(uint64_t){0});
    struct fault fault = last_fault(status);
    convoy_cancel(send);
    convoy_status sent = convoy_wait(send);
    feed_wake(feed);
    /* If a GPU has failed, the send knows more than its receive. */
    return status == CONVOY_OK ? status : sent == CONVOY_ERR_DEVICE ? sent : fault_raise(&fault);
}
