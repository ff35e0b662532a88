/* Three members in one thread. Their path is `mpi`, since that one is handed to a member. */
#include "trio.h"

#include "control/internal.h"
#include "fuzz.h"
#include "member/groups.h"
#include "observe/observe.h"

enum { RAIL_FRAMES = 24, SETTLE_TURNS = 12 };

struct trio trio;

struct queue_rail {
    struct rail rail;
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

static struct queue_rail *rail_of(struct rail *rail)
{
    return container_of(rail, struct queue_rail, rail);
}

static void *reserve(struct rail *base, size_t length)
{
    struct queue_rail *rail = rail_of(base);
    int queued = 0;
    REQUIRE(length <= FRAME_MAX);
    list_each (struct letter, letter, &trio.queues[BY_LINK][rail->self][rail->peer], node)
        queued++;
    if (queued >= RAIL_FRAMES)
        return NULL;
    free(rail->reserved);
    return rail->reserved = calloc(MAX(length, 1), 1);
}

static void commit(struct rail *base, const struct frame *frame)
{
    struct queue_rail *rail = rail_of(base);
    trio.sent[frame->kind]++;
    trio_post(BY_LINK, rail->self, rail->peer, rail->reserved, frame->length)->frame = *frame;
}

static struct letter *oldest(const struct queue_rail *rail)
{
    return list_first(&trio.queues[BY_LINK][rail->peer][rail->self], struct letter, node);
}

static const void *peek(struct rail *rail, struct frame *frame)
{
    const struct letter *letter = oldest(rail_of(rail));
    if (!letter)
        return NULL;
    *frame = letter->frame;
    frame->length = (uint32_t)letter->size; /* which the real links check */
    rail->borrowed = letter->is_lent;
    return letter->bytes;
}

static void consume(struct rail *rail)
{
    trio_drop(oldest(rail_of(rail)));
}

static struct list *sent_on(struct rail *rail)
{
    return &trio.queues[BY_LINK][rail_of(rail)->self][rail_of(rail)->peer];
}

static bool lend(struct rail *rail, const struct frame *frame, const struct loan *loan)
{
    REQUIRE(loan->bytes + frame->length <= loan->region->base + loan->region->size);
    void *room = reserve(rail, frame->length);
    if (!room)
        return false;
    memcpy(room, loan->bytes, frame->length);
    commit(rail, frame);
    struct letter *letter = container_of(sent_on(rail)->previous, struct letter, node);
    letter->is_lent = true;
    letter->lender = loan->lender;
    loan->lender->mark = 1;
    return true;
}

static bool returned(struct rail *rail, struct lender *lender)
{
    list_each (struct letter, letter, sent_on(rail), node)
        if (letter->lender == lender)
            return false;
    lender->mark = 0;
    return true;
}

static void revoke_loans(struct rail *rail, struct lender *lender)
{
    list_each (struct letter, letter, sent_on(rail), node)
        if (!lender || letter->lender == lender)
            letter->lender = NULL;
}

static bool stands(struct rail *rail)
{
    return oldest(rail_of(rail))->lender;
}

static bool map(struct rail *rail, uint64_t id, size_t size, struct reader key)
{
    (void)rail, (void)size;
    return get_u64(&key) == id;
}

static void unmap(struct rail *rail, uint64_t id)
{
    (void)rail, (void)id;
}

static void close_rail(struct rail *rail)
{
    revoke_loans(rail, NULL);
    free(rail_of(rail)->reserved);
    free(rail_of(rail));
}

static struct rail *prepare(struct transport *transport, convoy_id peer, struct writer *offer)
{
    (void)offer;
    static const struct rail_methods methods = {reserve, commit, peek, consume, close_rail};
    static const struct bulk_methods bulk = {lend, returned, revoke_loans, stands, map, unmap};
    struct queue_rail *rail = calloc(1, sizeof *rail);
    REQUIRE(rail && peer < TRIO);
    rail->rail = (struct rail){.methods = &methods, .bulk = &bulk, .fragment = 16 * KIB};
    rail->self = (int)(transport - trio.transports);
    rail->peer = (int)peer;
    return &rail->rail;
}

static bool connect_rail(struct rail *rail, struct reader offer)
{
    (void)rail, (void)offer;
    return true;
}

static void describe(struct rail *rail, convoy_path_info *info)
{
    (void)rail, (void)info;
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
                                                     .connect = connect_rail,
                                                     .describe = describe,
                                                     .progress = progress,
                                                     .destroy = destroy};
    struct transport *transport = &trio.transports[index];
    *transport =
        (struct transport){.version = CONVOY_VERSION, .methods = &methods, .path = PATH_MPI};
    list_init(&transport->node);
    convoy_member *member;
    REQUIRE(member_create(config, transport, &member) == CONVOY_OK && observe_member(member));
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
    member->peers.self = member->peers.last_used = peer_get(member, member->card.id);
    member_take_events(member);
    if (member->card.id < COUNT_OF(founders))
        member->groups.world = groups_found(member, WORLD_ID, WORLD_NAME, founders, hosts, 2);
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

void trio_share(int index, void *memory, size_t size)
{
    struct region *region = calloc(1, sizeof *region);
    REQUIRE(region);
    region->base = memory;
    region->size = size;
    REQUIRE(links_add_region(&trio.members[index]->links, region));
    put_u64(&region->key, region->id);
}

void trio_unshare_all(int index)
{
    struct links *links = &trio.members[index]->links;
    for (struct region *region; (region = links_find_region(links, NULL)); free(region)) {
        links_remove_region(links, region);
        writer_free(&region->key);
    }
}

void trio_end(void)
{
    for (int i = 0; i < TRIO; i++) {
        trio_unshare_all(i);
        member_destroy(trio.members[i]);
    }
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
    struct wish *wish = &trio.members[2]->groups.wish;
    *wish = (struct wish){.number = wish->number + 1, .group = WORLD_NAME};
    for (int i = 0; i < 2; i++)
        control_emit(trio.members[i]->control, CONTROL_WISH, 2, 0)->wish = *wish;
}
