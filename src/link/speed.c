/* A link measures its own speed, by pings that the peer's link answers: first small ones, one at a
 * time, and then a stream of large ones. Both ends copy each payload, as they would a tensor's. */
#include "link/internal.h"

#include <stdlib.h>
#include <string.h>

#define STAGE_TIME (40 * MILLISECOND)

enum {
    MIN_TRIPS = 5,
    MAX_TRIPS = 255,
    SMALL_FRAME = 8,
    STREAM_WINDOW = 16, /* pings without a pong: as much as a collective may have under way */
    MEASURING_TICKS = 2,
};

struct measurement {
    uint64_t number; /* the tag of its pings */
    int64_t deadline, stage_began, last_sent, last_answer;
    int sent, answered; /* in this stage */
    int64_t trips[MAX_TRIPS];
};

static char *scratch_of(struct links *links)
{
    if (!links->scratch)
        links->scratch = calloc(1, FRAME_MAX);
    return links->scratch;
}

/* Lack of memory is no reason to drop out of the job here: there is only no result. */
void link_measure(struct link *link, int64_t deadline)
{
    struct links *links = link->links;
    if (!link->measurement) {
        link->speed = (struct speed){0};
        if (links->leaving || !scratch_of(links) ||
            !(link->measurement = calloc(1, sizeof *link->measurement)))
            return;
        link->measurement->number = ++links->measurements;
        link_review_activity(link);
    }
    link->measurement->deadline = MAX(link->measurement->deadline, deadline);
}

void speed_stop(struct link *link)
{
    free(link->measurement);
    link->measurement = NULL;
    link_review_activity(link);
    link_note_change(link);
}

void speed_take_ping(struct link *link, const struct frame *frame, const void *payload)
{
    if (frame->length == 0)
        return;
    link->links->measuring_ticks = MEASURING_TICKS;
    if (scratch_of(link->links))
        memcpy(link->links->scratch, payload, frame->length);
}

void speed_take_pong(struct link *link, const struct frame *frame)
{
    struct measurement *measurement = link->measurement;
    if (!measurement || measurement->number != frame->tag ||
        measurement->answered == measurement->sent)
        return;
    measurement->last_answer = now_of(link);
    if (!link->speed.latency)
        measurement->trips[measurement->answered] =
            measurement->last_answer - measurement->last_sent;
    measurement->answered++;
}

static bool send_ping(struct link *link, uint32_t length)
{
    struct measurement *measurement = link->measurement;
    void *payload = link_reserve(link, length);
    if (!payload)
        return false;
    link->links->measuring_ticks = MEASURING_TICKS;
    measurement->last_sent = now_of(link);
    memcpy(payload, link->links->scratch, length);
    link_commit(link,
                &(struct frame){.kind = FRAME_PING, .length = length, .tag = measurement->number});
    measurement->sent++;
    return true;
}

static bool stage_has_run(const struct measurement *measurement, int least_pings)
{
    return measurement->sent >= least_pings &&
           measurement->last_answer - measurement->stage_began >= STAGE_TIME;
}

static int compare_trips(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The first pong may have to wait for the peer's progress thread to wake, so it starts the clock.
 */
static bool time_trips(struct link *link)
{
    struct measurement *measurement = link->measurement;
    if (measurement->answered < measurement->sent)
        return false;
    if (measurement->answered == 1)
        measurement->stage_began = measurement->last_answer;
    if (measurement->sent < MAX_TRIPS && !stage_has_run(measurement, MIN_TRIPS))
        return send_ping(link, SMALL_FRAME);
    qsort(measurement->trips, (size_t)measurement->sent, sizeof *measurement->trips, compare_trips);
    link->speed.latency = MAX(measurement->trips[measurement->sent / 2] / 2, 1);
    measurement->stage_began = measurement->last_answer = now_of(link);
    measurement->sent = measurement->answered = 0;
    return true;
}

static bool time_stream(struct link *link)
{
    const struct measurement *measurement = link->measurement;
    int unanswered = measurement->sent - measurement->answered;
    if (!stage_has_run(measurement, STREAM_WINDOW))
        return unanswered < STREAM_WINDOW && send_ping(link, FRAME_MAX);
    if (unanswered > 0)
        return false;
    double seconds = clock_seconds(measurement->last_answer - measurement->stage_began);
    link->speed.bandwidth = (uint64_t)((double)measurement->sent * FRAME_MAX / seconds);
    speed_stop(link);
    return true;
}

bool speed_poll(struct link *link)
{
    return link->speed.latency ? time_stream(link) : time_trips(link);
}

void speed_tend(struct link *link)
{
    if (now_of(link) >= link->measurement->deadline)
        speed_stop(link);
}
