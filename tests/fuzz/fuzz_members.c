/* The frames and control messages that members take from each other.
 *
 * The input is a script. Its steps make three members send, receive, run collectives and commit,
 * and alter, forge and drop what passes between them. So bad input meets every state that good
 * input leads to. Whatever came, once a member's peers are gone all its operations must end. */
#include "fuzz.h"
#include "trio.h"

#include "control/handshake.h"
#include "control/internal.h"
#include "member/request.h"
#include "observe/observe.h"

#include <stdio.h>

enum { MAX_STEPS = 96, MAX_REQUESTS = 24, MAX_ELEMENTS = 40000 };

static struct reader input;
static struct started {
    convoy_request *request;
    void *memory[2];
} requests[MAX_REQUESTS];
static int request_count;

/* Examining the host would take most of each input's time. */
STAND_IN(void, interfaces_scan, (struct interfaces * interfaces, const char *setting))
{
    (void)setting;
    interfaces->count = 0;
    interfaces->restricted = interfaces->chosen = false;
}

STAND_IN(int, process_quota, (void))
{
    return 0;
}

STAND_IN(void, host_open_marks, (struct host_marks * marks))
{
    (void)marks;
}

static unsigned choose(unsigned limit)
{
    return get_u8(&input) % limit;
}

/* Around the sizes at which messages and collectives change their ways. */
static int64_t choose_count(void)
{
    static const int64_t counts[] = {1, 0, 6, 60, 600, 6000, 30000, MAX_ELEMENTS};
    return counts[choose(COUNT_OF(counts))];
}

static convoy_tensor make_tensor(const convoy_member *member, int slot, int64_t count)
{
    void *memory = requests[request_count].memory[slot] = calloc((size_t)count + !count, 4);
    if (count > 0 && choose(2))
        trio_share((int)member->card.id, memory, (size_t)count * 4);
    return convoy_vector(memory, CONVOY_FLOAT32, count);
}

static convoy_group *world_of(const convoy_member *member)
{
    return member->groups.entered ? member->groups.entered : member->groups.world;
}

static void take_claimed(convoy_message *message, convoy_request **request)
{
    convoy_tensor tensors[2];
    size_t count = convoy_message_count(message), meta_size;
    const void *meta = convoy_message_meta(message, &meta_size);
    free(copy_of(meta, meta_size));
    bool fits = count <= COUNT_OF(tensors) && choose(4) > 0;
    for (size_t i = 0; fits && i < count; i++) {
        tensors[i] = convoy_message_tensor(message, i);
        double elements = 1;
        for (int axis = 0; axis < tensors[i].ndim; axis++)
            elements *= (double)tensors[i].shape[axis];
        fits = elements <= MAX_ELEMENTS;
        if (fits)
            tensors[i].data = requests[request_count].memory[i] =
                malloc((size_t)elements * convoy_dtype_size(tensors[i].dtype) + !elements);
    }
    if (!fits || convoy_message_recv(message, tensors, count, request) == CONVOY_ERR_ARGUMENT)
        convoy_message_discard(message);
}

static void start_transfer(convoy_member *member, convoy_request **request)
{
    unsigned kind = choose(8), peer = choose(TRIO), tag = choose(2);
    convoy_message *message;
    if (kind == 0) {
        if (convoy_probe(member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, 0, &message) == CONVOY_OK)
            take_claimed(message, request);
        return;
    }
    int64_t count = choose_count();
    convoy_tensor tensor = make_tensor(member, 0, count);
    convoy_tensor pair[] = {tensor,
                            convoy_array(tensor.data, CONVOY_INT16, 2, (int64_t[]){2, count})};
    if (kind == 1)
        convoy_send(member, peer, tag, &tensor, request);
    else if (kind == 2)
        convoy_send(member, peer, tag, &pair[1], request);
    else if (kind == 3)
        convoy_send_message(member, peer, tag, pair, 2, tensor.data, (size_t)count * 4, request);
    else if (kind == 4)
        convoy_recv(member, peer, tag, &tensor, NULL, request);
    else if (kind == 5)
        convoy_recv(member, CONVOY_ANY_PEER, CONVOY_ANY_TAG, &tensor, NULL, request);
    else if (kind == 6)
        convoy_group_send(world_of(member), (int)peer, tag, &tensor, request);
    else
        convoy_group_recv(world_of(member), (int)peer, tag, &tensor, NULL, request);
}

static void start_collective(convoy_group *group, unsigned kind, int64_t count,
                             convoy_request **request)
{
    int64_t size = MIN(convoy_size(group), TRIO);
    convoy_tensor part = make_tensor(group->member, 0, kind == 6 ? count * size : count);
    convoy_tensor whole = make_tensor(group->member, 1, count * size);
    if (kind == 0)
        convoy_allreduce(group, &part, &part, CONVOY_SUM, request);
    else if (kind == 1)
        convoy_broadcast(group, &part, 0, request);
    else if (kind == 2)
        convoy_reduce(group, &part, &part, CONVOY_MAX, 1, request);
    else if (kind == 3)
        convoy_allgather(group, &part, &whole, NULL, request);
    else if (kind == 4)
        convoy_reduce_scatter(group, &whole, &part, NULL, CONVOY_AVG, request);
    else if (kind == 5)
        convoy_gather(group, &part, &whole, NULL, 0, request);
    else if (kind == 6)
        convoy_alltoall(group, &part, NULL, &whole, NULL, request);
    else
        convoy_barrier(group, request);
}

static void step_transfer(int index)
{
    if (request_count == MAX_REQUESTS)
        return;
    start_transfer(trio.members[index], &requests[request_count].request);
    request_count++;
}

static void step_collective(int index)
{
    unsigned kind = choose(8), others = choose(4);
    int64_t count = choose_count();
    for (int i = 0; i < TRIO && request_count < MAX_REQUESTS; i++) {
        convoy_group *group = world_of(trio.members[i]);
        if (!group || (i != index && !others) || group->core.commit.phase != COMMIT_IDLE)
            continue;
        start_collective(group, kind, count, &requests[request_count].request);
        request_count++;
    }
}

static void step_commit(int index)
{
    unsigned noes = choose(8), others = choose(4);
    for (int i = 0; i < TRIO; i++) {
        convoy_group *group = world_of(trio.members[i]);
        if (!group || (i != index && !others) || group->core.commit.phase != COMMIT_IDLE)
            continue;
        group_commit(&group->core, !(noes >> i & 1));
        groups_run(group);
    }
}

static void say_goodbye(convoy_member *member)
{
    struct fault why = {CONVOY_ERR_CANCELLED, CONVOY_ANY_PEER, "this member is leaving"};
    messages_leave(&member->messages, &why, clock_now());
    requests_take_events(member);
}

static void step_membership(int index)
{
    convoy_member *member = trio.members[index];
    unsigned kind = choose(6);
    if (kind == 0)
        convoy_retire(world_of(member));
    else if (kind == 4)
        trio_unshare_all(index);
    else if (kind == 5)
        say_goodbye(member);
    else if (kind == 1)
        control_condemn(member->control, choose(TRIO), 1 + choose(STANDING_COUNT - 1));
    else
        trio_wish();
}

/* Uses up a sender's credit, which a script has too few requests for. */
static void flood(convoy_member *member, convoy_id to)
{
    static const char bytes[16 * KIB];
    struct address address = {&peer_get(member, to)->mailbox, 0, 2};
    struct vector vector = {(char *)bytes, sizeof bytes, CONVOY_UINT8, sizeof bytes};
    for (int sent = 0; sent < 100 && send_at_once(&address, &vector); sent++)
        trio_settle();
}

/* A send with its receive, which separate steps would seldom make. */
static void step_pair(int index)
{
    convoy_member *sender = trio.members[index], *receiver = trio.members[choose(TRIO)];
    int64_t count = choose(2) ? MAX_ELEMENTS : choose_count();
    if (request_count + 2 > MAX_REQUESTS)
        return;
    if (choose(4) == 3)
        flood(sender, receiver->card.id);
    convoy_tensor out = make_tensor(sender, 0, count);
    convoy_send(sender, receiver->card.id, 0, &out, &requests[request_count++].request);
    unsigned sequel = choose(4);
    convoy_message *message;
    if (sequel > 0)
        trio_settle();
    if (sequel == 1)
        convoy_cancel(requests[request_count - 1].request);
    if (sequel == 2 && convoy_probe(receiver, sender->card.id, 0, 0, &message) == CONVOY_OK)
        convoy_message_discard(message);
    convoy_tensor in = make_tensor(receiver, 0, count);
    convoy_recv(receiver, sender->card.id, 0, &in, NULL, &requests[request_count++].request);
    if (sequel == 3) {
        trio_settle();
        trio_unshare_all(index);
    }
}

static void step_cancel(int index)
{
    (void)index;
    convoy_cancel(requests[choose(MAX_REQUESTS)].request);
}

static void step_poll(int index)
{
    trio_poll(index);
}

static void step_settle(int index)
{
    (void)index;
    trio_settle();
}

static void step_tend(int index)
{
    trio_tend(index, MILLISECOND << choose(21));
    each_open_link (link, &trio.members[index]->links)
        link->depth = (uint16_t)choose(DEPTH_MAX); /* as a network's would come to have */
}

static void overwrite(void *bytes, size_t size)
{
    size_t offset = get_u8(&input);
    struct reader piece = next_piece(&input);
    if (size > 0)
        memcpy((char *)bytes + offset % size, piece.data, MIN(piece.left, size - offset % size));
}

static void resize(struct letter *letter, size_t size)
{
    uint8_t *bytes = calloc(MAX(size, 1), 1);
    REQUIRE(bytes);
    memcpy(bytes, letter->bytes, MIN(size, letter->size));
    free(letter->bytes);
    letter->bytes = bytes;
    letter->size = size;
}

/* Of all the letters that are on their way. */
static struct letter *choose_letter(enum medium medium)
{
    struct letter *chosen = NULL;
    unsigned skips = choose(8);
    for (int pair = 0; pair < TRIO * TRIO; pair++) {
        list_each (struct letter, letter, &trio.queues[medium][pair / TRIO][pair % TRIO], node) {
            chosen = letter;
            if (skips-- == 0)
                return chosen;
        }
    }
    return chosen;
}

/* It may first let an exchange run on, to get at its later letters. */
static void step_alter(int index)
{
    for (unsigned turns = index > 0 ? choose(16) : 0; turns > 0; turns--)
        trio_poll((int)(turns % TRIO));
    enum medium medium = (enum medium)choose(MEDIA);
    struct letter *letter = choose_letter(medium);
    unsigned kind = choose(6);
    if (!letter)
        return;
    if (kind == 0)
        trio_drop(letter);
    else if (kind == 1)
        resize(letter, (letter->size + get_u8(&input) - 128) % (FRAME_MAX + 1));
    else if (kind == 2 || medium == BY_CONTROL)
        overwrite(letter->bytes, letter->size);
    else
        overwrite(&letter->frame, sizeof letter->frame);
}

static void step_forge_frame(int index)
{
    int from = (index + 1 + (int)choose(2)) % TRIO;
    struct frame frame = {.kind = (uint8_t)choose(32)};
    frame.space = choose(2) ? space_of(WORLD_ID, choose(2)) : 0;
    frame.count = choose(8);
    overwrite(&frame, sizeof frame);
    struct reader payload = next_piece(&input);
    trio_post(BY_LINK, from, index, payload.data, payload.left)->frame = frame;
}

static void step_forge_message(int index)
{
    int from = (index + 1 + (int)choose(2)) % TRIO;
    unsigned topic = choose(8);
    struct writer message = {0};
    put_u8(&message, topic >= TOPICS ? TOPIC_GROUP : topic);
    if (topic >= TOPICS) { /* a notice's header: type, group, round and instance */
        put_u8(&message, choose(12));
        put_u64(&message, WORLD_ID);
        put_u64(&message, choose(3));
        put_u64(&message, choose(3));
    }
    struct reader body = next_piece(&input);
    put_bytes(&message, body.data, body.left);
    if (topic % 2 == 0) /* so that fields are seldom cut short */
        put_bytes(&message, (uint8_t[64]){0}, 64);
    trio_post(BY_CONTROL, from, index, message.data, message.size);
    writer_free(&message);
}

static void step_observe(int index)
{
    struct reader question = next_piece(&input);
    struct observer *observer = trio.members[index]->observer;
    struct writer about_path = {0};
    put_u8(&about_path, QUESTION_PATH);
    put_u64(&about_path, choose(TRIO));
    put_u64(&about_path, SECOND);
    put_u8(&about_path, true);
    observer->ask(observer, 1 + choose(2),
                  question.left > 0 ? question : reader_of(about_path.data, about_path.size));
    writer_free(&about_path);
}

static void check_that_all_ends(void)
{
    for (int i = 0; i < TRIO * TRIO; i++)
        control_condemn(trio.members[i / TRIO]->control, (convoy_id)(i % TRIO), STANDING_EXITED);
    trio_settle();
    for (int i = 0; i < request_count; i++)
        convoy_cancel(requests[i].request); /* a loss ends no receive from any peer */
    for (int turn = 0; turn < 4 * TRIO; turn++) {
        trio_settle();
        trio_tend(turn % TRIO, 600 * SECOND); /* nor a wait for a member that was forged */
    }
    for (int i = 0; i < request_count; i++) {
        convoy_request *request = requests[i].request;
        REQUIRE(!request || request->done);
        REQUIRE(!request || convoy_wait(request) == CONVOY_OK || is_printable(convoy_last_error()));
    }
    for (int i = 0; i < TRIO; i++)
        list_each (convoy_group, group, &trio.members[i]->groups.all, node)
            REQUIRE(!group_is_busy(&group->core));
}

/* tests/fuzz/run fails on a kind that was never sent. */
__attribute__((destructor)) static void print_frame_counts(void)
{
    for (int kind = FRAME_PROBE; kind < FRAME_KINDS; kind++)
        printf("members sent %lu frames of kind %d\n", trio.sent[kind], kind);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const steps[])(int index) = {
        step_settle,        step_poll,    step_transfer, step_collective, step_commit,
        step_membership,    step_cancel,  step_tend,     step_alter,      step_forge_frame,
        step_forge_message, step_observe, step_pair};
    input = reader_of(data, size);
    trio_begin();
    for (int i = 0; i < MAX_STEPS && input.left > 0; i++) {
        unsigned byte = get_u8(&input);
        steps[byte / TRIO % COUNT_OF(steps)]((int)(byte % TRIO));
    }
    trio_settle();
    check_that_all_ends();
    trio_end();
    for (; request_count > 0; request_count--) {
        struct started *started = &requests[request_count - 1];
        free(started->memory[0]);
        free(started->memory[1]);
        *started = (struct started){0};
    }
    return 0;
}
