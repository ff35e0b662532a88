/* Takes in the sources of a collective's steps, and passes their results on. */
#include "gpu/offload.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_STEPS = 2 * BACKLOG, STEPS_PER_CALL = 16 };

_Static_assert((int)STEP_MAX_PEERS <= READER_BITS, "each target has its bit in the ledger");

static struct offload *offload_of(const struct collective *collective)
{
    return container_of(collective->executor, struct offload, executor);
}

/* Of all that it waits for, it names the first, unless a later one is lost. */
static void await(struct offload *offload, struct exchange *exchange, int rank)
{
    if (offload->awaited < 0 || (exchange->lending->is_lost(exchange, rank) &&
                                 !exchange->lending->is_lost(exchange, offload->awaited)))
        offload->awaited = rank;
}

static enum collective_state lack_memory(struct offload *offload)
{
    fault_set(&offload->work->fault, CONVOY_ERR_RESOURCE, CONVOY_ANY_PEER, "out of memory");
    return COLLECTIVE_FAILED;
}

static bool send(struct offload *offload, struct exchange *exchange, int rank, struct frame frame,
                 const void *bytes, size_t size)
{
    void *room = exchange->methods->reserve(exchange, rank, size);
    if (!room) {
        await(offload, exchange, rank);
        return false;
    }
    frame.length = (uint32_t)size;
    if (size > 0)
        exchange->methods->fill(exchange, rank, room, bytes, size);
    exchange->methods->commit(exchange, rank, &frame);
    return offload->moved = true;
}

/* Finds the next frame from that rank, which must be like `expected`. */
static enum collective_state look(struct collective *collective, struct exchange *exchange,
                                  int rank, struct frame expected, size_t size,
                                  const void **payload)
{
    expected.length = (uint32_t)size;
    enum collective_state state = collective_peek(collective, exchange, rank, &expected, payload);
    if (state == COLLECTIVE_BLOCKED)
        await(offload_of(collective), exchange, rank);
    return state;
}

/* Once it has been read. */
static enum collective_state consume(struct offload *offload, struct exchange *exchange, int rank,
                                     size_t size)
{
    if (exchange->has_borrowed && !exchange->lending->confirm(exchange, rank)) {
        await(offload, exchange, rank);
        return COLLECTIVE_BLOCKED;
    }
    exchange->has_borrowed = false;
    exchange->methods->consume(exchange, rank, size);
    offload->moved = true;
    return COLLECTIVE_MOVED;
}

static enum collective_state receive(struct collective *collective, struct exchange *exchange,
                                     int rank, struct frame expected, void *to, size_t size)
{
    const void *payload;
    enum collective_state state = look(collective, exchange, rank, expected, size, &payload);
    if (state != COLLECTIVE_MOVED)
        return state;
    memcpy(to, payload, size);
    return consume(offload_of(collective), exchange, rank, size);
}

/* ---- Neighbours ----
 *
 * Any collective may have its tensors on other GPUs than the last. So each begins with the ranks of
 * a host showing each other their keys, and saying whose they can use. */

enum greeting { SHOW_KEY, TAKE_KEY, GIVE_ANSWER, TAKE_ANSWER, GREETINGS };

static enum collective_state greet_one(struct collective *collective, struct exchange *exchange,
                                       enum greeting greeting, int rank,
                                       struct neighbour *neighbour)
{
    struct offload *offload = offload_of(collective);
    struct work *work = offload->work;
    struct frame frame = collective->signature;
    struct window_key key;
    uint8_t answer = 0;
    enum collective_state state = COLLECTIVE_BLOCKED;
    if (greeting == SHOW_KEY) {
        window_find_key(work->devices, work->gpu, &key);
        state = send(offload, exchange, rank, frame, &key, sizeof key) ? COLLECTIVE_MOVED : state;
    } else if (greeting == TAKE_KEY) {
        state = receive(collective, exchange, rank, frame, &key, sizeof key);
        neighbour->view = state == COLLECTIVE_MOVED ? work_view(work, &key) : NULL;
    } else if (greeting == TAKE_ANSWER) {
        state = receive(collective, exchange, rank, frame, &answer, sizeof answer);
        neighbour->reads_mine = answer;
    } else if (neighbour->view && view_poll(neighbour->view) == VIEW_OPENING) {
        await(offload, exchange, rank);
    } else {
        answer = neighbour->view && view_poll(neighbour->view) == VIEW_OPEN;
        neighbour->view = answer ? neighbour->view : NULL;
        state = send(offload, exchange, rank, frame, &answer, 1) ? COLLECTIVE_MOVED : state;
    }
    return state;
}

static enum collective_state greet(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    const struct atlas *atlas = &exchange->atlas;
    const int *start = &atlas->host_starts[atlas->hosts[exchange->rank]];
    int count = start[1] - start[0];
    if (!offload->neighbours &&
        !(offload->neighbours = calloc((size_t)count, sizeof *offload->neighbours)))
        return lack_memory(offload);
    for (; offload->greetings < GREETINGS * count; offload->greetings++) {
        int place = offload->greetings % count, rank = atlas->ranks[*start + place];
        enum collective_state state =
            rank == exchange->rank ? COLLECTIVE_MOVED
                                   : greet_one(collective, exchange, offload->greetings / count,
                                               rank, &offload->neighbours[place]);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    return COLLECTIVE_MOVED;
}

/* Zeros unless the present step may pass to or from that rank through a window. */
static struct neighbour neighbour_at(const struct collective *collective,
                                     const struct exchange *exchange, int rank)
{
    const struct atlas *atlas = &exchange->atlas;
    int host = atlas->hosts[rank];
    if (!collective->schedule->in_pieces || collective->step->count == 0 ||
        host != atlas->hosts[exchange->rank])
        return (struct neighbour){0};
    return offload_of(collective)->neighbours[atlas->positions[rank] - atlas->host_starts[host]];
}

/* ---- Sources ---- */

/* Even, since a card reads no short frame. */
static size_t fragment_of(const struct collective *collective, size_t size)
{
    return !collective->schedule->in_pieces || size == 0
               ? size
               : ROUND_UP(DIVIDE_UP(size, DIVIDE_UP(size, NETWORK_FRAME)), CACHE_LINE);
}

static bool is_remote(const struct collective *collective, const struct exchange *exchange,
                      int rank)
{
    return collective->schedule->in_pieces &&
           exchange->atlas.hosts[rank] != exchange->atlas.hosts[exchange->rank];
}

/* Unless it has landed in its place. */
static enum collective_state keep_fragment(struct offload *offload, struct origin *origin,
                                           const void *payload, size_t part, size_t size)
{
    struct work *work = offload->work;
    size_t at = offload->received;
    if (part == 0 || (origin->bytes && payload == origin->bytes + at))
        return COLLECTIVE_MOVED;
    if (work_window(work) && window_holds(work_window(work), payload))
        return COLLECTIVE_MISMATCHED;
    if (!origin->room.memory && !(origin->room = work_pin(work, size)).memory)
        return COLLECTIVE_FAILED;
    memmove(origin->room.memory + at, payload, part);
    if (origin->slots.memory)
        work_move(work, origin->slots.memory + at, origin->room.memory + at, part, false);
    else
        origin->bytes = origin->room.memory;
    return COLLECTIVE_MOVED;
}

static enum collective_state gather(struct collective *collective, struct exchange *exchange,
                                    struct origin *origin, size_t size)
{
    struct offload *offload = offload_of(collective);
    enum collective_state state;
    do {
        size_t part = MIN(size - offload->received, fragment_of(collective, size));
        const void *payload;
        state = look(collective, exchange, origin->rank, collective_frame(collective, 0), part,
                     &payload);
        if (state == COLLECTIVE_MOVED)
            state = keep_fragment(offload, origin, payload, part, size);
        if (state == COLLECTIVE_MOVED)
            state = consume(offload, exchange, origin->rank, part);
        offload->received += state == COLLECTIVE_MOVED ? part : 0;
    } while (state == COLLECTIVE_MOVED && offload->received < size);
    return state;
}

static enum collective_state take_remote(struct collective *collective, struct exchange *exchange,
                                         struct origin *origin, size_t size)
{
    struct offload *offload = offload_of(collective);
    if (!origin->bytes) {
        struct room landing =
            remotes_expect(&offload->remotes, collective, exchange, origin->rank, size);
        *(landing.slots ? &origin->slots : &origin->room) = landing;
        origin->bytes = landing.memory;
    }
    enum collective_state state = gather(collective, exchange, origin, size);
    if (state == COLLECTIVE_MOVED)
        remotes_take(&offload->remotes, origin->rank);
    return state;
}

static enum collective_state take_source(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    struct origin *origin = &offload->begun->origins[offload->source];
    int rank = origin->rank = collective->step->sources[offload->source];
    size_t size = step_source_size(collective->step, offload->source);
    if (is_remote(collective, exchange, rank))
        return take_remote(collective, exchange, origin, size);
    struct view *view = neighbour_at(collective, exchange, rank).view;
    struct frame next = {0};
    if (!exchange->methods->peek(exchange, rank, &next)) {
        await(offload, exchange, rank);
        return COLLECTIVE_BLOCKED;
    }
    if (!(next.dtype & MARK_TICKET) || !view || offload->received > 0)
        return gather(collective, exchange, origin, size);
    enum collective_state state =
        receive(collective, exchange, rank, collective_frame(collective, 0), &origin->ticket,
                sizeof origin->ticket);
    origin->view = view;
    origin->bytes = view_find(view, &origin->ticket, size);
    return origin->bytes ? state : COLLECTIVE_MISMATCHED;
}

static void queue_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    const struct step *step = collective->step;
    struct offloaded_step *queued = offload->begun;
    queued->source_count = step->source_count;
    queued->target_count = step->target_count;
    queued->size = step->bytes.result_size;
    queued->fragment = fragment_of(collective, queued->size);
    queued->frame = collective_frame(collective, 0);
    for (int i = 0; i < step->target_count; i++) {
        struct delivery *delivery = &queued->deliveries[i];
        int rank = delivery->rank = step->targets[i];
        delivery->by_ticket = neighbour_at(collective, exchange, rank).reads_mine;
        if (is_remote(collective, exchange, rank))
            delivery->way =
                remotes_send(&offload->remotes, collective, exchange, rank, queued->size);
    }
    if (step->count > 0)
        compute_step(offload, collective, exchange->size, queued);
    list_append(&offload->steps, &queued->node);
    offload->step_count++;
    offload->backlog += step->target_count > 0;
    offload->begun = NULL;
    offload->source = 0;
    offload->moved = true;
}

static enum collective_state begin_step(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    const struct step *step = collective->step;
    if (!step || offload->step_count == MOST_STEPS ||
        (offload->backlog == BACKLOG && step->target_count > 0))
        return COLLECTIVE_BLOCKED;
    if (!offload->begun && !(offload->begun = calloc(1, sizeof *offload->begun)))
        return lack_memory(offload);
    for (; offload->source < step->source_count; offload->source++, offload->received = 0) {
        enum collective_state state = step->sources[offload->source] < 0
                                          ? COLLECTIVE_MOVED
                                          : take_source(collective, exchange);
        if (state != COLLECTIVE_MOVED)
            return state;
    }
    queue_step(collective, exchange);
    if (!collective_next_step(collective, exchange))
        collective->step = NULL;
    return work_failed(offload->work) ? COLLECTIVE_FAILED : COLLECTIVE_MOVED;
}

/* ---- Results ---- */

/* If a ticket was revoked, the collective has failed, which the group is about to hear. */
static bool conclude(struct offload *offload, struct exchange *exchange,
                     struct offloaded_step *step)
{
    struct work *work = offload->work;
    if (!work_passed(work, &step->fence) || work_failed(work))
        return false;
    for (struct origin *origin = step->origins; origin < step->origins + step->source_count;
         origin++) {
        if (origin->view && !view_return(origin->view, &origin->ticket)) {
            await(offload, exchange, origin->rank);
            return false;
        }
        origin->view = NULL;
        work_free(work, &origin->room);
        work_free(work, &origin->slots);
    }
    each_slice (slice, &step->output, step->to, step->output.tensors ? step->size : 0)
        if (!slice.tensor->gpu)
            layout_write(slice.tensor, slice.offset, slice.size, step->pinned.memory + slice.done);
    unsigned readers = 0;
    for (int i = 0; i < step->target_count; i++)
        readers |= (unsigned)step->deliveries[i].by_ticket << i;
    if (readers)
        step->ticket = window_issue(work_window(work), step->slots.slots, readers);
    return step->is_computed = offload->moved = true;
}

static bool lend(struct offload *offload, struct exchange *exchange, struct offloaded_step *step,
                 const struct delivery *delivery, size_t part)
{
    const struct work *work = offload->work;
    bool is_far = delivery->way.from_window;
    struct region region = {.base = is_far ? step->slots.memory : step->pinned.memory,
                            .size = step->size,
                            .far = is_far ? direct_memory(work->devices, work->gpu) : NULL};
    struct loan loan = {region.base + delivery->sent, &region,
                        .place = {delivery->way.key, delivery->sent}};
    if (!exchange->lending->can_lend(exchange, delivery->rank, loan.bytes, part) ||
        !exchange->methods->reserve(exchange, delivery->rank, 0)) {
        await(offload, exchange, delivery->rank);
        return false;
    }
    step->frame.length = (uint32_t)part;
    exchange->lending->lend(exchange, delivery->rank, &step->frame, loan);
    return step->is_lent = exchange->has_lent = offload->moved = true;
}

static bool deliver(struct offload *offload, struct exchange *exchange, struct offloaded_step *step,
                    int target)
{
    struct delivery *delivery = &step->deliveries[target];
    struct frame frame = step->frame;
    if (delivery->by_ticket) {
        struct ticket ticket = {step->ticket.issue, step->ticket.slot, (uint32_t)target};
        frame.dtype |= MARK_TICKET;
        return send(offload, exchange, delivery->rank, frame, &ticket, sizeof ticket);
    }
    do {
        size_t part = MIN(step->size - delivery->sent, step->fragment);
        if (delivery->way.key ? !lend(offload, exchange, step, delivery, part)
                              : !send(offload, exchange, delivery->rank, frame,
                                      part > 0 ? step->pinned.memory + delivery->sent : NULL, part))
            return false;
        delivery->sent += part;
    } while (delivery->sent < step->size);
    return true;
}

/* The ranks for which an earlier step still has frames. */
struct blocked {
    int count, ranks[BACKLOG * STEP_MAX_PEERS];
};

static bool is_blocked(const struct blocked *blocked, int rank)
{
    for (int i = 0; i < blocked->count; i++)
        if (blocked->ranks[i] == rank)
            return true;
    return false;
}

/* Returns whether all targets are through with the result. */
static bool serve(struct offload *offload, struct exchange *exchange, struct offloaded_step *step,
                  struct blocked *blocked)
{
    bool is_through = true;
    for (int i = 0; i < step->target_count; i++) {
        struct delivery *delivery = &step->deliveries[i];
        if (!delivery->is_sent && !is_blocked(blocked, delivery->rank) &&
            !(delivery->is_sent = deliver(offload, exchange, step, i)))
            blocked->ranks[blocked->count++] = delivery->rank;
        is_through &= delivery->is_sent;
    }
    int borrower = step->is_lent && is_through ? exchange->lending->find_borrower(exchange) : -1;
    if (borrower >= 0) {
        await(offload, exchange, borrower);
        is_through = false;
    }
    unsigned readers =
        step->ticket.issue ? window_readers(work_window(offload->work), &step->ticket) : 0;
    for (int i = 0; i < step->target_count; i++) {
        if (readers >> i & 1 && step->deliveries[i].by_ticket) {
            await(offload, exchange, step->deliveries[i].rank);
            is_through = false;
        }
    }
    return is_through;
}

static void end_steps(struct offload *offload, struct exchange *exchange)
{
    struct blocked blocked;
    blocked.count = 0;
    list_each_safe (struct offloaded_step, step, &offload->steps, node) {
        if (!step->is_computed && !conclude(offload, exchange, step))
            return;
        if (!serve(offload, exchange, step, &blocked))
            continue;
        work_free(offload->work, &step->slots);
        work_free(offload->work, &step->pinned);
        offload->step_count--;
        offload->backlog -= step->target_count > 0;
        offload->moved = true;
        list_remove(&step->node);
        free(step);
    }
}

/* ---- The executor ---- */

static enum collective_state run_steps(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    enum collective_state state =
        collective->votes & VOTE_NO_PIECES ? COLLECTIVE_MOVED : greet(collective, exchange);
    if (state != COLLECTIVE_MOVED || !offload->ready)
        return state;
    for (int i = 0; i < STEPS_PER_CALL && state == COLLECTIVE_MOVED; i++)
        state = begin_step(collective, exchange);
    if (state > COLLECTIVE_DONE)
        return state;
    end_steps(offload, exchange);
    if (collective->step || offload->step_count > 0)
        return COLLECTIVE_BLOCKED;
    exchange->has_lent = false;
    return COLLECTIVE_DONE;
}

static enum collective_state advance(struct collective *collective, struct exchange *exchange)
{
    struct offload *offload = offload_of(collective);
    if (work_failed(offload->work))
        return COLLECTIVE_FAILED;
    if (delegation_is_chosen(&offload->delegation, collective))
        return delegation_advance(&offload->delegation, collective, exchange, offload->ready);
    offload->moved = false;
    offload->awaited = -1;
    enum collective_state state = run_steps(collective, exchange);
    if (work_failed(offload->work))
        return COLLECTIVE_FAILED;
    if (state >= COLLECTIVE_DONE)
        return state;
    collective->awaited = offload->awaited < 0 ? exchange->rank : offload->awaited;
    return offload->moved ? COLLECTIVE_MOVED : COLLECTIVE_BLOCKED;
}

static unsigned vote(struct collective *collective, struct exchange *exchange)
{
    return delegation_vote(&offload_of(collective)->delegation, collective, exchange)
               ? 0
               : VOTE_NO_NCCL;
}

void offload_init(struct offload *offload, struct work *work, uint64_t space)
{
    offload->executor = (struct executor){advance, work->is_on_one ? vote : NULL, &work->fault};
    offload->work = offload->delegation.work = offload->remotes.work = work;
    offload->delegation.space = space;
    list_init(&offload->steps);
}

void offload_abandon(struct offload *offload, struct fence *fence)
{
    list_each_safe (struct offloaded_step, step, &offload->steps, node) {
        fence_merge(fence, &step->fence);
        free(step);
    }
    list_init(&offload->steps);
    work_fence(offload->work, fence);
    remotes_end(&offload->remotes);
    free(offload->begun);
    free(offload->neighbours);
    offload->begun = NULL;
    offload->neighbours = NULL;
    delegation_abandon(&offload->delegation);
}
