/* A link's opening and closing, its notes, and the lists that say which links have work. */
#include "link/internal.h"

#include <stdlib.h>
#include <string.h>

#define BLIND_SLEEP (500 * MICROSECOND)
#define SLEEP_WHILE_SENDING (4 * MILLISECOND) /* not every network tells when it can take more */

void links_init(struct links *links, const struct link_host *host)
{
    *links = (struct links){.host = *host};
    struct list *lists[] = {&links->open,    &links->backlogged, &links->active,
                            &links->changed, &links->due,        &links->networks,
                            &links->resting, &links->dead_ends,  &links->spare_blocks};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
}

void links_destroy(struct links *links)
{
    route_destroy(links);
    blocks_destroy(links);
    for (size_t i = 0; i < links->landings.capacity; i++)
        if (links->landings.slots[i].value)
            area_free(links->landings.slots[i].value);
    table_free(&links->landings);
    free(links->scratch);
}

void links_leave(struct links *links)
{
    links->leaving = true;
    list_each_safe (struct link, link, &links->active, active_node) {
        if (link->measurement)
            speed_stop(link);
        if (!link->rail)
            link_end(link);
    }
}

void link_note_change(struct link *link)
{
    if (list_empty(&link->changed_node))
        list_append(&link->links->changed, &link->changed_node);
    host_of(link)->alarm->raised = true;
}

struct link *links_next_changed(struct links *links)
{
    struct link *link = list_first(&links->changed, struct link, changed_node);
    if (link)
        list_remove(&link->changed_node);
    return link;
}

void link_review_activity(struct link *link)
{
    bool is_active = link->search.sounds_until || link->search.is_due || link->measurement;
    each_track (track, link)
        is_active |= track->state == TRACK_OPENING;
    if (!is_active)
        list_remove(&link->active_node);
    else if (list_empty(&link->active_node))
        list_append(&link->links->active, &link->active_node);
}

bool links_progress_networks(struct links *links, link_reader *reader)
{
    bool moved = false;
    links_flush(links);
    links->is_progressing = true;
    links->reader = reader;
    list_each (struct transport, transport, &links->networks, node)
        moved |= transport->methods->progress(transport);
    links->is_progressing = false;
    links->reader = NULL;
    if (unlikely(links->has_closing_link))
        links_flush(links);
    links->has_closing_link = false;
    return moved;
}

bool links_advance_active(struct links *links)
{
    bool moved = false;
    list_each_safe (struct link, link, &links->active, active_node) {
        if (link->measurement)
            moved |= speed_poll(link);
        moved |= link->rail ? upkeep_poll(link) : search_poll(link);
    }
    return moved;
}

void links_tend(struct links *links)
{
    links->measuring_ticks -= links->measuring_ticks > 0;
    links->has_sent_ballast = false;
    list_each_safe (struct link, link, &links->active, active_node) {
        if (link->measurement)
            speed_tend(link);
        else if (!link->rail)
            search_tend(link);
    }
    each_open_link (link, links)
        if (link->stream)
            upkeep_tend(link);
    route_tend(links);
}

int64_t links_arm(struct links *links, void (*await)(struct links *links, int fd))
{
    int64_t duration = NEVER;
    list_each (struct transport, transport, &links->networks, node) {
        int fd = transport->methods->arm(transport);
        if (fd == ARM_BUSY)
            return 0;
        if (fd == ARM_BLIND)
            duration = MIN(duration, BLIND_SLEEP);
        if (fd < 0)
            continue;
        await(links, fd);
        if (transport->unfinished > 0)
            duration = MIN(duration, SLEEP_WHILE_SENDING);
    }
    return duration;
}

uint64_t links_count_network_bytes(const struct links *links)
{
    uint64_t bytes = 0;
    list_each (struct link, link, &links->open, open_node)
        if (link->stream)
            bytes += link->bytes_sent + link->bytes_received;
    return bytes;
}

bool links_are_confined(const struct links *links)
{
    const struct transport *mpi = links->host.mpi;
    return mpi && mpi->confined && mpi->rails > 0;
}

bool link_is_unconfined(const struct link *link)
{
    return link->track && link->track->transport && !link->track->transport->confined;
}

void link_init(struct link *link, struct links *links, convoy_id id, const struct card *card)
{
    *link = (struct link){.links = links, .id = id, .card = card};
    struct list *lists[] = {&link->open_node,    &link->backlog_node, &link->active_node,
                            &link->changed_node, &link->tracks,       &link->exposures};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
}

void link_destroy(struct link *link)
{
    link_end(link);
    list_remove(&link->changed_node);
}

enum link_state link_state(const struct link *link)
{
    const struct search *search = &link->search;
    return link->rail            ? LINK_OPEN
           : search->unreachable ? LINK_UNREACHABLE
           : search->begun       ? LINK_SEARCHING
           : search->failed      ? LINK_FAILED
                                 : LINK_IDLE;
}

void link_open(struct link *link, struct rail *rail)
{
    link->rail = rail;
    link->upkeep = (struct upkeep){0};
    list_append(&link->links->open, &link->open_node);
    link_note_change(link);
}

void link_release(struct link *link)
{
    if (link->stream)
        stream_send(link->stream);
    each_track (track, link)
        track_close(track);
    if (link->stream)
        stream_destroy(link->stream);
    list_each_safe (struct track, track, &link->tracks, node)
        free(track);
    list_init(&link->tracks);
    link->stream = NULL;
    link->track = NULL;
    link->is_closing = false;
    link_review_activity(link);
}

void link_close(struct link *link)
{
    if (link->rail)
        link_note_change(link);
    if (link->measurement)
        speed_stop(link);
    if (link->rail && link_is_loop(link))
        link->rail->methods->close(link->rail);
    link->rail = NULL;
    link->is_closing = link->stream && link->links->is_progressing;
    if (link->is_closing) {
        link->links->has_closing_link = true;
        stream_wake(link->stream);
    } else {
        link_release(link);
    }
    writer_free(&link->notes);
    bulk_forget(link);
    list_remove(&link->open_node);
    link_end_backlog(link);
}

bool link_flush_notes(struct link *link)
{
    size_t sent = 0;
    for (struct frame note; sent < link->notes.size && link_reserve(link, 0); sent += sizeof note) {
        memcpy(&note, link->notes.data + sent, sizeof note);
        link_commit(link, &note);
    }
    writer_drop(&link->notes, sent);
    return link->notes.size == 0;
}

void link_note(struct link *link, enum frame_kind kind, uint64_t space, uint64_t tag,
               uint64_t count)
{
    struct frame note = {.kind = (uint8_t)kind, .space = space, .tag = tag, .count = count};
    if (!link->rail)
        return;
    if (likely(link->notes.size == 0 && link_reserve(link, 0))) {
        link_commit(link, &note);
        return;
    }
    put_bytes(&link->notes, &note, sizeof note);
    if (link->notes.failed)
        alarm_starve(host_of(link)->alarm);
    link_begin_backlog(link);
}

bool link_take_frame(struct link *link, const struct frame *frame, const void *payload)
{
    if (frame->kind == FRAME_PING) {
        speed_take_ping(link, frame, payload);
        link_note(link, FRAME_PONG, 0, frame->tag, 0);
    } else if (frame->kind == FRAME_PONG) {
        speed_take_pong(link, frame);
    } else {
        return bulk_take_frame(link, frame, payload);
    }
    return true;
}
