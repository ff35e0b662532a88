/* Three members in one thread. Their path is `mpi`, since that one is handed to a member. */
#include "trio.h"

#include "control/internal.h"
#include "engine/groups.h"
#include "fuzz.h"

enum { LINK_FRAMES = 24, SETTLE_TURNS = 12 };

struct trio trio;

struct queue_link {
    struct link link;
    int self, peer;
    uint8_t *reserved;
};

struct letter *trio_post(enum medium medium, int from, int to, const void *bytes, size_t size)
{
    struct letter *letter = malloc(sizeof *letter);
    REQUIRE(letter);
    *letter = (struct letter){.bytes = copy_of(bytes, size), .size = size};
    list_append(&trio.queues[medium][from][to], &letter->node);
    return letter;
}

void trio_drop(struct letter *letter)
{
    list_remove(&letter->node);
    free(letter->bytes);
    free(letter);
}

static struct queue_link *link_of(struct link *link)
{
    return container_of(link, struct queue_link, link);
}

static void *reserve(struct link *base, size_t length)
{
    struct queue_link *link = link_of(base);
    int queued = 0;
    REQUIRE(length <= FRAME_MAX);
    list_each (struct letter, letter, &trio.queues[BY_LINK][link->self][link->peer], node)
        queued++;
    if (queued >= LINK_FRAMES)
        return NULL;
    free(link->reserved);
    return link->reserved = calloc(MAX(length, 1), 1);
}

static void commit(struct link *base, const struct frame *frame)
{
    struct queue_link *link = link_of(base);
    trio_post(BY_LINK, link->self, link->peer, link->reserved, frame->length)->frame = *frame;
}

static struct letter *oldest(const struct queue_link *link)
{
    return list_first(&trio.queues[BY_LINK][link->peer][link->self], struct letter, node);
}

static const void *peek(struct link *link, struct frame *frame)
{
    const struct letter *letter = oldest(link_of(link));
    if (!letter)
        return NULL;
    *frame = letter->frame;
    frame->length = (uint32_t)letter->size; /* which the real links check */
    return letter->bytes;
}

static void consume(struct link *link)
{
    trio_drop(oldest(link_of(link)));
}

static void close_link(struct link *link)
{
    free(link_of(link)->reserved);
    free(link_of(link));
}

static struct link *prepare(struct transport *transport, const struct card *peer,
                            struct writer *offer)
{
    (void)offer;
    static const struct link_methods methods = {reserve, commit, peek, consume, close_link};
    struct queue_link *link = calloc(1, sizeof *link);
    REQUIRE(link && peer->id < TRIO);
    link->link = (struct link){.methods = &methods, .fragment = 16 * KIB};
    link->self = (int)(transport - trio.transports);
    link->peer = (int)peer->id;
    return &link->link;
}

static bool connect_link(struct link *link, struct reader offer)
{
    (void)link, (void)offer;
    return true;
}

static void describe(struct link *link, convoy_path_info *info)
{
    (void)link, (void)info;
}

static bool progress(struct transport *transport)
{
    (void)transport;
    return false;
}

static void destroy(struct transport *transport)
{
    (void)transport;
}

static convoy_member *create(int index, const convoy_config *config)
{
    static const struct transport_methods methods = {.prepare = prepare,
                                                     .connect = connect_link,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .destroy = destroy};
    struct transport *transport = &trio.transports[index];
    *transport =
        (struct transport){.version = CONVOY_VERSION, .methods = &methods, .path = PATH_MPI};
    list_init(&transport->node);
    convoy_member *member;
    REQUIRE(member_create(config, transport, &member) == CONVOY_OK);
    member->card.id = (convoy_id)index;
    text_copy(member->card.address, ADDRESS_SIZE, "nowhere");
    return member;
}

/* As when a job is founded, but with no socket and no thread. */
static void start(convoy_member *member)
{
    static const uint64_t founders[] = {0, 1}, hosts[] = {0, 0};
    member->control->self = directory_contact(member->control, member->card.id);
    for (int i = 0; i < TRIO; i++)
        directory_learn(member->control, &trio.members[i]->card);
    member->self = member->last_used = peer_get(member, member->card.id);
    peer_take_events(member);
    if (member->card.id < COUNT_OF(founders))
        member->world = groups_found(member, WORLD_ID, WORLD_NAME, founders, hosts, 2);
}

void trio_begin(void)
{
    convoy_config *config = NULL;
    REQUIRE(!convoy_config_create(&config) && !convoy_config_set(config, "paths", "mpi") &&
            !convoy_config_set(config, "log", "error"));
    trio.skipped = 0;
    for (int i = 0; i < TRIO; i++) {
        trio.members[i] = create(i, config);
        for (int j = 0; j < MEDIA * TRIO; j++)
            list_init(&trio.queues[j / TRIO][i][j % TRIO]);
    }
    for (int i = 0; i < TRIO; i++)
        start(trio.members[i]);
    convoy_config_free(config);
}

void trio_end(void)
{
    for (int i = 0; i < TRIO; i++)
        member_destroy(trio.members[i]);
    for (int i = 0; i < TRIO; i++)
        for (int j = 0; j < MEDIA * TRIO; j++)
            list_each_safe (struct letter, letter, &trio.queues[j / TRIO][i][j % TRIO], node)
                trio_drop(letter);
}

/* With no connection, control messages gather in their contact's outbox. */
static void collect_messages(int from, int to)
{
    struct writer *outbox = &directory_contact(trio.members[from]->control, (convoy_id)to)->outbox;
    for (struct reader all = reader_of(outbox->data, outbox->size); all.left > 0;) {
        struct reader packet = get_block(&all);
        REQUIRE(get_u8(&packet) == PACKET_MESSAGE);
        get_u64(&packet); /* its number */
        trio_post(BY_CONTROL, from, to, packet.data, packet.left);
    }
    writer_free(outbox);
}

static void deliver_messages(int from, int to)
{
    struct control *control = trio.members[to]->control;
    bool is_live = directory_contact(control, (convoy_id)from)->standing == STANDING_LIVE;
    list_each_safe (struct letter, letter, &trio.queues[BY_CONTROL][from][to], node) {
        if (is_live && letter->size > 0 && from != to)
            memcpy(control_emit(control, CONTROL_MESSAGE, (convoy_id)from, letter->size)->data,
                   letter->bytes, letter->size);
        trio_drop(letter);
    }
}

bool trio_poll(int index)
{
    for (int other = 0; other < TRIO; other++) {
        collect_messages(other, index);
        deliver_messages(other, index);
    }
    bool moved = member_poll(trio.members[index], true);
    for (int other = 0; other < TRIO; other++)
        collect_messages(index, other);
    return moved;
}

void trio_settle(void)
{
    bool moved = true;
    for (int turn = 0; turn < SETTLE_TURNS && moved; turn++) {
        moved = false;
        for (int i = 0; i < TRIO; i++)
            moved |= trio_poll(i);
    }
}

void trio_tend(int index, int64_t time)
{
    trio.skipped += time;
    member_tend(trio.members[index], clock_now() + trio.skipped);
}

void trio_wish(void)
{
    struct wish *wish = &trio.members[2]->wish;
    *wish = (struct wish){.number = wish->number + 1, .group = WORLD_NAME};
    for (int i = 0; i < 2; i++)
        control_emit(trio.members[i]->control, CONTROL_WISH, 2, 0)->wish = *wish;
}
