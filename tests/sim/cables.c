/* Made-up rails. What one end has sent may still arrive after it has closed, and a read copies its
 * two halves at different times, from whatever the other end's memory then holds. */
#include "pair.h"

#include <stdlib.h>
#include <string.h>

/* A batch, a frame or a read on its way. */
struct letter {
    struct list node;
    int64_t due;
    size_t size;
    struct read *read;
    uint64_t address, key;
    size_t done;
    _Alignas(16) char bytes[];
};

struct fake_rail {
    struct rail rail;
    struct fake_connection *connection;
    struct transport *transport;
    struct end *end;
    int device;
    bool is_open;
    struct list inbox, reads;
    size_t inbox_bytes;
    int64_t hears_of_end; /* when it learns that the connection is gone; or NEVER */
    char *room;
};

/* Each end prepares one. On connecting, both move to the first end's. */
struct fake_connection {
    struct list node;
    uint64_t number;
    struct fake_rail *rails[2];
    struct cable *cable;
    unsigned resets;
};

struct fake_pin {
    struct list node;
    uint64_t key;
};

static struct fake_rail *fake_of(struct rail *rail)
{
    return container_of(rail, struct fake_rail, rail);
}

static struct fake_rail *other_of(const struct fake_rail *rail)
{
    return rail->connection->rails[!index_of(rail->end)];
}

int64_t pair_delay(int64_t leaves, int64_t latency, int64_t backoff)
{
    bool is_out = leaves >= pair.outage_from && leaves < pair.outage_until;
    return (is_out ? pair.outage_until + backoff : leaves) + latency;
}

static struct letter *post(struct list *to, struct cable *cable, int from, size_t size, size_t room)
{
    struct letter *letter = malloc(sizeof *letter + room);
    expect(letter, "the host has no memory");
    int64_t *free_at = &cable->free_at[from];
    *free_at = MAX(*free_at, pair.now) + cable->frame_time * (int64_t)size / (int64_t)FRAME_MAX;
    int64_t leaves = MAX(*free_at, cable->out_until[from]);
    *letter =
        (struct letter){.due = pair_delay(leaves, cable->latency, pair.backoff), .size = size};
    cable->bytes += size;
    list_append(to, &letter->node);
    return letter;
}

static struct letter *first_due(const struct list *letters)
{
    struct letter *letter = list_first(letters, struct letter, node);
    return letter && letter->due <= pair.now ? letter : NULL;
}

static void drop(struct letter *letter)
{
    list_remove(&letter->node);
    free(letter);
}

/* ---- Sending ---- */

static bool has_room(const struct fake_rail *rail)
{
    return !other_of(rail) || other_of(rail)->inbox_bytes < pair.rail_bytes;
}

static void transmit(struct fake_rail *rail, const void *head, size_t head_size, const void *body,
                     size_t size)
{
    struct cable *cable = rail->connection->cable;
    struct fake_rail *other = other_of(rail);
    bool is_unlucky = index_of(rail->end) == pair.unlucky;
    if (cable->quality == RESET && is_unlucky)
        rail_fail(&rail->rail, "reset");
    if (!other || rail->rail.error || cable->quality == DEAF ||
        (cable->quality == DEAF_AT_ONE_END && is_unlucky) ||
        (cable->quality == SMALL_ONLY && size >= FRAME_MAX) ||
        cable->resets != rail->connection->resets)
        return;
    size_t total = head_size + size;
    struct letter *letter = post(&other->inbox, cable, index_of(rail->end), total, total);
    memcpy(letter->bytes, head, head_size);
    if (size > 0)
        memcpy(letter->bytes + head_size, body, size);
    other->inbox_bytes += total;
}

static bool send_batch(struct rail *base, const void *head, size_t head_size, const void *body,
                       size_t size)
{
    struct fake_rail *rail = fake_of(base);
    expect(!rail->end->links.is_progressing, "a transport is called from within one");
    expect(head_size + size <= BATCH_MAX, "a batch is too large");
    if (!has_room(rail))
        return false;
    pair.batches_sent++;
    if (pair.on_send)
        pair.on_send(rail->connection->cable);
    transmit(rail, head, head_size, body, size);
    return !base->error;
}

/* ---- Frames, on the path that loses nothing ---- */

static void *reserve(struct rail *base, size_t length)
{
    struct fake_rail *rail = fake_of(base);
    (void)length;
    rail->room = rail->room ? rail->room : allocate(FRAME_MAX, 1);
    return has_room(rail) ? rail->room : NULL;
}

static void commit(struct rail *rail, const struct frame *frame)
{
    transmit(fake_of(rail), frame, sizeof *frame, fake_of(rail)->room, frame->length);
}

static const void *peek(struct rail *rail, struct frame *frame)
{
    const struct letter *letter = first_due(&fake_of(rail)->inbox);
    if (!letter)
        return NULL;
    memcpy(frame, letter->bytes, sizeof *frame);
    return letter->bytes + sizeof *frame;
}

static void consume(struct rail *base)
{
    struct fake_rail *rail = fake_of(base);
    rail->inbox_bytes -= first_due(&rail->inbox)->size;
    drop(first_due(&rail->inbox));
}

/* ---- Reads ---- */

static void *pin(struct transport *transport, const struct region *region, struct writer *key)
{
    static uint64_t keys;
    (void)transport;
    bool is_block = region->size == BATCH_BODY_MAX;
    if (!is_block && one_in(16))
        return NULL;
    struct fake_pin *made = allocate(1, sizeof *made);
    /* A tensor stays readable after it is unpinned, as UCX's cache leaves it. */
    made->key = is_block ? ++keys : 0;
    list_append(&pair.pins, &made->node);
    put_u64(key, made->key);
    return made;
}

static void unpin(struct transport *transport, void *handle)
{
    (void)transport;
    list_remove(&((struct fake_pin *)handle)->node);
    free(handle);
}

static bool can_read(struct rail *rail)
{
    return fake_of(rail)->connection->cable->can_read;
}

static void start_read(struct rail *base, struct read *read, uint64_t address, struct reader key)
{
    struct fake_rail *rail = fake_of(base);
    struct cable *cable = rail->connection->cable;
    struct letter *letter = post(&rail->reads, cable, !index_of(rail->end), read->size, 0);
    letter->read = read;
    letter->address = address;
    letter->key = get_u64(&key);
    pair.reads_made++;
}

static bool is_pinned(uint64_t key)
{
    list_each (struct fake_pin, made, &pair.pins, node)
        if (made->key == key)
            return true;
    return key == 0;
}

static bool copy_half(struct letter *letter)
{
    size_t size = letter->done ? letter->size - letter->done : DIVIDE_UP(letter->size, 2);
    if (!is_pinned(letter->key))
        return false;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    const char *from = (const char *)(uintptr_t)letter->address;
    memcpy((char *)letter->read->to + letter->done, from + letter->done, size);
    letter->done += size;
    return true;
}

static void advance_read(struct fake_rail *rail, struct letter *letter)
{
    bool copied = copy_half(letter);
    if (copied && letter->done < letter->size) {
        letter->due += rail->connection->cable->latency;
        return;
    }
    letter->read->has_ended = true;
    drop(letter);
    if (!copied)
        rail_fail(&rail->rail, "the memory is gone");
    rail->rail.user->notice(rail->rail.user);
}

/* ---- A rail's life ---- */

static bool progress(struct transport *transport);

static void close_rail(struct rail *base)
{
    struct fake_rail *rail = fake_of(base), *other = other_of(rail);
    struct fake_connection *connection = rail->connection;
    expect(!rail->end->links.is_progressing, "a rail is closed from within its transport");
    /* Draining runs the transport, and so its other rails. */
    rail->is_open = false;
    for (int turns = list_empty(&rail->reads) ? 0 : 8; turns > 0; turns--)
        progress(rail->transport);
    list_each_safe (struct letter, letter, &rail->reads, node) {
        if (one_in(2))
            copy_half(letter);
        drop(letter);
    }
    list_each_safe (struct letter, letter, &rail->inbox, node)
        drop(letter);
    if (other && base->network && connection->cable && connection->cable->quality == WORKS &&
        rail->transport->path != PATH_MPI && one_in(2))
        other->hears_of_end = pair_delay(pair.now, connection->cable->latency, 0);
    connection->rails[index_of(rail->end)] = NULL;
    if (!other) {
        list_remove(&connection->node);
        free(connection);
    }
    free(rail->room);
    free(rail);
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    static const struct rail_methods methods = {reserve, commit, peek, consume, close_rail};
    static const struct network_methods network = {send_batch, NULL, can_read, start_read};
    struct end *end = &pair.ends[!peer];
    int device = transport->device[0] ? transport->device[0] - '0' : 0;
    if (end->is_broken[transport->path][device]) {
        error_record(peer, "no rail");
        return NULL;
    }
    struct fake_rail *rail = allocate(1, sizeof *rail);
    *rail = (struct fake_rail){
        .rail = {.methods = &methods, .network = transport->path == PATH_SHM ? NULL : &network},
        .connection = allocate(1, sizeof *rail->connection),
        .transport = transport,
        .end = end,
        .device = device,
        .hears_of_end = NEVER};
    list_init(&rail->inbox);
    list_init(&rail->reads);
    rail->connection->number = ++pair.rails_made;
    rail->connection->rails[!peer] = rail;
    list_append(&pair.connections, &rail->connection->node);
    put_u64(offer, rail->connection->number);
    put_u8(offer, (unsigned)device);
    return &rail->rail;
}

static bool connect_rail(struct rail *base, struct reader offer)
{
    struct fake_rail *rail = fake_of(base);
    struct fake_connection *own = rail->connection;
    uint64_t number = get_u64(&offer);
    int index = index_of(rail->end), devices[2];
    devices[index] = rail->device;
    devices[!index] = (int)get_u8(&offer);
    struct cable *cable = &pair.cables[rail->transport->path][devices[0]][devices[1]];
    if (cable->quality == NO_CONNECTION && index == pair.unlucky) {
        error_record(CONVOY_ANY_PEER, "no connection");
        return false;
    }
    rail->is_open = true;
    if (own->cable)
        return true;
    own->cable = cable;
    own->resets = cable->resets;
    list_each_safe (struct fake_connection, theirs, &pair.connections, node) {
        if (theirs->number != number || theirs == own || theirs->cable)
            continue;
        own->rails[!index] = theirs->rails[!index];
        own->rails[!index]->connection = own;
        list_remove(&theirs->node);
        free(theirs);
    }
    return true;
}

static bool progress_rail(struct fake_rail *rail)
{
    const struct fake_connection *connection = rail->connection;
    struct letter *letter;
    if (!rail->is_open || rail->rail.error)
        return false;
    if (connection->resets != connection->cable->resets || pair.now >= rail->hears_of_end) {
        rail_fail(&rail->rail, "reset");
    } else if ((letter = first_due(&rail->reads))) {
        advance_read(rail, letter);
    } else if ((letter = first_due(&rail->inbox))) {
        rail->inbox_bytes -= letter->size;
        rail->rail.user->arrive(rail->rail.user, letter->bytes, letter->size);
        drop(letter);
    } else {
        return false;
    }
    return true;
}

static bool progress(struct transport *transport)
{
    bool moved = false;
    list_each (struct fake_connection, connection, &pair.connections, node)
        for (int i = 0; i < 2; i++)
            if (connection->rails[i] && connection->rails[i]->transport == transport)
                moved |= progress_rail(connection->rails[i]);
    return moved;
}

int64_t cables_next_arrival(const struct end *end)
{
    int64_t next = NEVER;
    list_each (struct fake_connection, connection, &pair.connections, node) {
        const struct fake_rail *rail = connection->rails[index_of(end)];
        if (!rail || !rail->is_open || rail->rail.error)
            continue;
        const struct letter *letters[] = {list_first(&rail->inbox, struct letter, node),
                                          list_first(&rail->reads, struct letter, node)};
        for (size_t i = 0; i < COUNT_OF(letters); i++)
            if (letters[i] && letters[i]->due > pair.now)
                next = MIN(next, letters[i]->due);
        next = MIN(next, rail->hears_of_end);
    }
    return next;
}

static void destroy(struct transport *transport)
{
    expect(transport->rails == 0, "a transport is destroyed with a rail");
    if (transport->path == PATH_MPI)
        return;
    pair.transports--;
    free(transport);
}

const struct transport_methods cable_methods = {.prepare = prepare,
                                                .connect = connect_rail,
                                                .progress = progress,
                                                .destroy = destroy,
                                                .pin = pin,
                                                .unpin = unpin};
