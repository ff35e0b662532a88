/* What both ends of a feed have: its life, its thread, its jobs and its notes. */
#include "feed/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* Publishers' inboxes lie in one quarter of the layers' tags, and all other tags in the next. */
#define NAMED_TAGS CONVOY_LAYER_TAG(UINT32_C(2) << 30)
#define NUMBERED_TAGS CONVOY_LAYER_TAG(UINT32_C(3) << 30)
#define TAG_MASK ((UINT32_C(1) << 30) - 1)

convoy_tag feed_publishers_inbox(const convoy_feed *feed)
{
    return NAMED_TAGS | (feed->name & TAG_MASK);
}

/* The count wraps, so those that stay in use, the subscribers' inboxes, take the odd runs. */
static convoy_tag new_tag(bool lasts)
{
    static _Atomic uint32_t counts[2];
    return NUMBERED_TAGS | ((2 * counts[lasts]++ + lasts) * WINDOW & TAG_MASK);
}

convoy_tag feed_new_tag(void)
{
    return new_tag(false);
}

/* If the pipe is full, the thread is about to wake anyway. */
void feed_wake(convoy_feed *feed)
{
    (void)!write(feed->pipe[1], &(uint64_t){0}, sizeof(uint64_t));
}

convoy_status job_watch(convoy_feed *feed, struct job *job, convoy_status status)
{
    if (status != CONVOY_OK)
        return status;
    if (convoy_notify(job->request, feed->pipe[1], (uintptr_t)job) == CONVOY_OK) {
        list_append(&feed->jobs, &job->node);
        return CONVOY_OK;
    }
    convoy_cancel(job->request);
    convoy_wait(job->request);
    job->request = NULL;
    return fail_memory();
}

static void forget_job(convoy_feed *feed, struct job *job, convoy_status status)
{
    (void)feed, (void)status;
    free(job);
}

/* A note may be lost. Reports repeat, and the rest is then put right by a timer. */
void note_send(convoy_feed *feed, struct end to, struct note note, struct job *job)
{
    bool is_own = !job;
    if (feed->is_closing || (is_own && !(job = calloc(1, sizeof *job))))
        return;
    job->end = is_own ? forget_job : NULL;
    job->expiry = clock_now() + STALL;
    note.feed = feed->name;
    note.sender = feed->self.inbox;
    convoy_status status = convoy_send_message(feed->member, to.id, to.inbox, NULL, 0, &note,
                                               sizeof note, &job->request);
    if (job_watch(feed, job, status) != CONVOY_OK && is_own)
        free(job);
}

static void take_note(convoy_feed *feed, const convoy_message *message)
{
    size_t size;
    const struct note *note = convoy_message_meta(message, &size);
    if (size != sizeof *note || note->feed != feed->name)
        return;
    struct end from = {convoy_message_envelope(message).peer, note->sender};
    if (note->kind == NOTE_PULL || note->kind == NOTE_STOP)
        flows_take_note(feed, from, note);
    else
        feed->side->take_note(feed, from, note);
}

static void await_notes(convoy_feed *feed)
{
    job_watch(feed, &feed->inbox,
              convoy_await_message(feed->member, CONVOY_ANY_PEER, feed->self.inbox,
                                   &feed->inbox.request));
}

static void read_notes(convoy_feed *feed, struct job *job, convoy_status status)
{
    enum { NOTES_PER_TURN = 1024 };
    convoy_message *message;
    (void)job;
    if (status != CONVOY_OK)
        return;
    for (int i = 0;
         i < NOTES_PER_TURN && !feed->is_closing &&
         convoy_probe(feed->member, CONVOY_ANY_PEER, feed->self.inbox, 0, &message) == CONVOY_OK;
         i++) {
        take_note(feed, message);
        convoy_message_discard(message);
    }
    if (!feed->is_closing)
        await_notes(feed);
}

/* Sleeps without the lock until a job has ended, or the deadline has come. */
static void end_jobs(convoy_feed *feed, int64_t deadline)
{
    uint64_t tokens[512];
    pthread_mutex_unlock(&feed->lock);
    poll(&(struct pollfd){.fd = feed->pipe[0], .events = POLLIN}, 1,
         (int)DIVIDE_UP(MAX(deadline - clock_now(), 0), MILLISECOND));
    ssize_t size = read(feed->pipe[0], tokens, sizeof tokens);
    pthread_mutex_lock(&feed->lock);
    for (ssize_t i = 0; i < size / (ssize_t)sizeof *tokens; i++) {
        struct job *job =
            (struct job *)(uintptr_t)tokens[i]; /* NOLINT(performance-no-int-to-ptr) */
        if (!job)
            continue;
        convoy_status status = convoy_wait(job->request);
        job->request = NULL;
        list_remove(&job->node);
        if (job->end)
            job->end(feed, job, status);
    }
}

static void tend_jobs(convoy_feed *feed, int64_t now)
{
    list_each (struct job, job, &feed->jobs, node)
        if (job->expiry && now > job->expiry)
            convoy_cancel(job->request);
    if (!feed->inbox.request)
        await_notes(feed);
}

static void *run(void *argument)
{
    convoy_feed *feed = argument;
    pthread_mutex_lock(&feed->lock);
    for (int64_t due = 0; !feed->is_closing; end_jobs(feed, due)) {
        int64_t now = clock_now();
        bool is_due = now >= due;
        if (is_due) {
            due = now + REPORT_INTERVAL;
            tend_jobs(feed, now);
        }
        feed->side->review(feed, now, is_due);
        flows_review(feed, now);
    }
    if (feed->inflow)
        flow_stop(feed, feed->inflow);
    list_each_safe (struct flow, flow, &feed->outflows, node)
        flow_stop(feed, flow);
    list_each (struct job, job, &feed->jobs, node)
        convoy_cancel(job->request);
    while (!list_empty(&feed->jobs))
        end_jobs(feed, clock_now() + SECOND);
    pthread_mutex_unlock(&feed->lock);
    return NULL;
}

static void destroy(convoy_feed *feed)
{
    if (feed->side->destroy)
        feed->side->destroy(feed);
    for (int i = 0; i < SNAPSHOTS; i++)
        if (feed->snapshots[i].bytes)
            convoy_free(feed->member, feed->snapshots[i].bytes);
    for (int i = 0; i < 2 && feed->pipe[i] >= 0; i++)
        close(feed->pipe[i]);
    pthread_mutex_destroy(&feed->lock);
    free(feed);
}

void feed_address(convoy_feed *feed, convoy_member *member, const char *role, const char *name,
                  bool publishes)
{
    feed->member = member;
    feed->name = hash_text(hash_text(0, role), name);
    feed->self =
        (struct end){convoy_self(member), publishes ? feed_publishers_inbox(feed) : new_tag(true)};
}

convoy_status feed_start(convoy_feed *feed)
{
    feed->generation = process_generation;
    feed->inbox.end = read_notes;
    feed->pipe[0] = feed->pipe[1] = -1;
    list_init(&feed->jobs);
    list_init(&feed->outflows);
    pthread_mutex_init(&feed->lock, NULL);
    convoy_status status =
        pipe2(feed->pipe, O_CLOEXEC | O_NONBLOCK) == 0
            ? process_start_thread(&feed->thread, "convoy-feed", run, feed)
            : fail(CONVOY_ERR_RESOURCE, "cannot make a pipe: %s", text_errno(errno));
    if (status != CONVOY_OK)
        destroy(feed);
    return status;
}

convoy_status feed_check(const convoy_feed *feed, const struct side *side)
{
    if (!feed)
        return fail_null("feed");
    if (feed->generation != process_generation)
        return fail(CONVOY_ERR_UNSUPPORTED, "this feed belongs to the parent process");
    if (feed->side != side)
        return fail(CONVOY_ERR_ARGUMENT, "argument `feed` is from %s",
                    feed->side->end_inflow ? "convoy_subscribe" : "convoy_feed_create");
    return CONVOY_OK;
}

void convoy_feed_free(convoy_feed *feed)
{
    if (!feed || feed->generation != process_generation)
        return;
    pthread_mutex_lock(&feed->lock);
    feed->is_closing = true;
    pthread_mutex_unlock(&feed->lock);
    feed_wake(feed);
    pthread_join(feed->thread, NULL);
    destroy(feed);
}
