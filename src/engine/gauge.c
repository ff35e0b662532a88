/* Opens the path to a peer because an observer asks, and measures it.
 *
 * A gauge sends frames that the peer's engine echoes, so neither application takes part. First come
 * small frames, one at a time, and then a stream of large ones. Both ends copy each payload, as
 * they would a tensor's.
 *
 * The job may never need these two to talk, so nothing that fails here may count against either. A
 * control message that cannot be delivered would. So each end first sounds the other: this one then
 * knocks, and the peer begins the search. */
#include "engine/observe.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define STAGE_TIME (40 * MILLISECOND)
#define KNOCK_PATIENCE (15 * SECOND)

enum {
    MIN_TRIPS = 5,
    MAX_TRIPS = 255,
    SMALL_FRAME = 8,
    STREAM_WINDOW = 16, /* frames without an echo: as much as a collective may have under way */
    ECHO_TICKS = 2,
};

enum stage { STAGE_SOUNDING, STAGE_OPENING, STAGE_LATENCY, STAGE_BANDWIDTH };

struct gauge {
    struct list node;
    uint64_t ticket; /* 0 if the peer has the observer, and this gauge only answers its knock */
    struct peer *peer;
    bool measures;
    enum stage stage;
    int64_t deadline, stage_began, last_sent, last_echo;
    int sent, echoed; /* in this stage */
    int64_t trips[MAX_TRIPS];
    struct path_record record;
};

static char *scratch_of(convoy_member *member)
{
    if (!member->gauge_scratch)
        member->gauge_scratch = calloc(1, FRAME_MAX);
    return member->gauge_scratch;
}

static void answer(convoy_member *member, uint64_t ticket, const struct path_record *record)
{
    struct writer writer = {0};
    path_record_put(&writer, record);
    control_answer(member->control, ticket, &writer);
}

static void describe_link(const struct peer *peer, struct path_record *record)
{
    convoy_path_info info = {0};
    path_describe(peer, &info);
    text_copy(record->path, sizeof record->path, info.path);
    text_copy(record->transport, sizeof record->transport, info.transport);
    text_copy(record->device, sizeof record->device, info.device);
    text_copy(record->remark, sizeof record->remark, info.passed_over);
    record->fell_back = peer->negotiation.failures[0] ||
                        (peer->member->plan.rdma_is_broken && peer->path > PATH_RDMA);
}

/* The search for a path may be more patient than the observer. */
static void describe_search(const struct peer *peer, char *text, size_t size)
{
    const struct negotiation *negotiation = &peer->negotiation;
    route_explain(peer, text, size);
    if (negotiation->connected)
        text_append(text, size, "%s%s%s%.64s: %s", text[0] ? "; " : "", path_names[peer->path],
                    negotiation->device[0] ? " on " : "", negotiation->device,
                    negotiation->probes_heard < PROBES ? probe_diagnosis(negotiation)
                                                       : "data arrives here, but not at the peer");
}

static void finish(struct gauge *gauge, enum path_outcome outcome)
{
    const struct peer *peer = gauge->peer;
    struct path_record *record = &gauge->record;
    record->outcome = outcome;
    if (outcome == OUTCOME_PEER_GONE)
        text_copy(record->remark, sizeof record->remark, peer->fault.text);
    else if (peer->link)
        describe_link(peer, record);
    else if (outcome == OUTCOME_NO_PATH)
        describe_search(peer, record->remark, sizeof record->remark);
    if (gauge->ticket)
        answer(peer->member, gauge->ticket, record);
    list_remove(&gauge->node);
    free(gauge);
}

static void sound(struct gauge *gauge)
{
    struct peer *peer = gauge->peer;
    struct control *control = peer->member->control;
    if (peer->link || peer->negotiation.searching || peer == peer->member->self) {
        path_seek(peer);
        gauge->stage = STAGE_OPENING;
        return;
    }
    control_sound(control, peer->id);
    if (!control_reaches(control, peer->id))
        return;
    peer->negotiation.failed = false;
    if (gauge->ticket)
        path_knock(peer);
    else
        path_seek(peer);
    gauge->stage = STAGE_OPENING;
}

/* Lack of memory is no reason to drop out of the job here: the observer gets no answer. */
static void add_gauge(struct peer *peer, uint64_t ticket, bool measures, int64_t patience)
{
    struct gauge *gauge = scratch_of(peer->member) ? malloc(sizeof *gauge) : NULL;
    if (!gauge)
        return;
    *gauge = (struct gauge){
        .ticket = ticket, .peer = peer, .measures = measures, .deadline = clock_now() + patience};
    list_append(&peer->member->gauges, &gauge->node);
    sound(gauge);
}

void gauges_take_knock(struct peer *peer)
{
    list_each (struct gauge, gauge, &peer->member->gauges, node) {
        if (gauge->peer == peer && !gauge->ticket && gauge->stage == STAGE_SOUNDING) {
            gauge->deadline = clock_now() + KNOCK_PATIENCE;
            return;
        }
    }
    add_gauge(peer, 0, false, KNOCK_PATIENCE);
}

void gauges_start(convoy_member *member, uint64_t ticket, struct reader question)
{
    struct peer *peer = table_get(&member->peers, get_u64(&question));
    uint64_t patience = get_u64(&question);
    bool measures = get_u8(&question);
    if (!peer || question.failed) {
        answer(member, ticket,
               &(struct path_record){.outcome = OUTCOME_PEER_GONE, .remark = "it is not known"});
        return;
    }
    add_gauge(peer, ticket, measures, (int64_t)MIN(patience, 3600 * SECOND));
}

void gauges_take_frame(struct peer *peer, const struct frame *frame, const void *payload)
{
    convoy_member *member = peer->member;
    if (frame->kind == FRAME_GAUGE) {
        if (scratch_of(member))
            memcpy(member->gauge_scratch, payload, frame->length);
        member->echo_ticks = ECHO_TICKS;
        if (!member->leaving)
            peer_note(peer, FRAME_ECHO, 0, frame->tag, 0);
        return;
    }
    list_each (struct gauge, gauge, &member->gauges, node) {
        if (gauge->ticket != frame->tag || gauge->echoed == gauge->sent)
            continue;
        gauge->last_echo = clock_now();
        if (gauge->stage == STAGE_LATENCY)
            gauge->trips[gauge->echoed] = gauge->last_echo - gauge->last_sent;
        gauge->echoed++;
    }
}

static bool send_frame(struct gauge *gauge, size_t length)
{
    struct peer *peer = gauge->peer;
    struct link *link = peer->link;
    void *payload = link->methods->reserve(link, length);
    if (!payload)
        return false;
    gauge->last_sent = clock_now();
    memcpy(payload, peer->member->gauge_scratch, length);
    link->methods->commit(
        link,
        &(struct frame){.kind = FRAME_GAUGE, .length = (uint32_t)length, .tag = gauge->ticket});
    peer->bytes_sent += length;
    gauge->sent++;
    return true;
}

static void begin_stage(struct gauge *gauge, enum stage stage)
{
    gauge->stage = stage;
    gauge->stage_began = gauge->last_echo = clock_now();
    gauge->sent = gauge->echoed = 0;
}

static bool stage_has_run(const struct gauge *gauge, int least_frames)
{
    return gauge->sent >= least_frames && gauge->last_echo - gauge->stage_began >= STAGE_TIME;
}

static int compare_trips(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The first echo may have to wait for the peer's progress thread to wake, so it starts the clock.
 */
static bool time_trips(struct gauge *gauge)
{
    if (gauge->echoed < gauge->sent)
        return false;
    if (gauge->echoed == 1)
        gauge->stage_began = gauge->last_echo;
    if (gauge->sent < MAX_TRIPS && !stage_has_run(gauge, MIN_TRIPS))
        return send_frame(gauge, SMALL_FRAME);
    qsort(gauge->trips, (size_t)gauge->echoed, sizeof *gauge->trips, compare_trips);
    gauge->record.latency = MAX(gauge->trips[gauge->echoed / 2] / 2, 1);
    begin_stage(gauge, STAGE_BANDWIDTH);
    return true;
}

static bool time_stream(struct gauge *gauge)
{
    if (!stage_has_run(gauge, STREAM_WINDOW))
        return gauge->sent - gauge->echoed < STREAM_WINDOW && send_frame(gauge, FRAME_MAX);
    if (gauge->echoed < gauge->sent)
        return false;
    gauge->record.bandwidth = (uint64_t)((double)gauge->echoed * FRAME_MAX /
                                         clock_seconds(gauge->last_echo - gauge->stage_began));
    finish(gauge, OUTCOME_WORKS);
    return true;
}

static bool advance(struct gauge *gauge)
{
    const struct peer *peer = gauge->peer;
    if (peer->fault.status != CONVOY_OK)
        finish(gauge, peer->standing == STANDING_LIVE ? OUTCOME_NO_PATH : OUTCOME_PEER_GONE);
    else if (gauge->stage > STAGE_SOUNDING && peer->negotiation.failed)
        finish(gauge, OUTCOME_NO_PATH);
    else if (gauge->ticket ? peer->link && !gauge->measures : gauge->stage > STAGE_SOUNDING)
        finish(gauge, OUTCOME_WORKS);
    else if (!peer->link || !gauge->ticket || peer->member->leaving)
        return false;
    else if (gauge->stage <= STAGE_OPENING)
        begin_stage(gauge, STAGE_LATENCY);
    else
        return gauge->stage == STAGE_LATENCY ? time_trips(gauge) : time_stream(gauge);
    return true;
}

bool gauges_poll(convoy_member *member)
{
    bool moved = false;
    list_each_safe (struct gauge, gauge, &member->gauges, node)
        moved |= advance(gauge);
    return moved;
}

void gauges_tend(convoy_member *member, int64_t now)
{
    member->echo_ticks -= member->echo_ticks > 0;
    list_each_safe (struct gauge, gauge, &member->gauges, node) {
        const struct peer *peer = gauge->peer;
        if (now >= gauge->deadline)
            finish(gauge, peer->link                    ? OUTCOME_STALLED
                          : peer->negotiation.searching ? OUTCOME_NO_PATH
                                                        : OUTCOME_NO_CONTROL);
        else if (gauge->stage == STAGE_SOUNDING)
            sound(gauge);
    }
}

void gauges_destroy(convoy_member *member)
{
    list_each_safe (struct gauge, gauge, &member->gauges, node)
        free(gauge);
    free(member->gauge_scratch);
}
