/* A group's control messages: their header, their ways out, and their dispatch. */
#include "group/internal.h"

/* From members that are ahead: a report of each, and nudges. */
#define MAX_DEFERRED_BYTES (16 * MIB)

struct writer notice_header(enum notice_type type, uint64_t id, uint64_t round, uint64_t instance)
{
    struct writer message = {0};
    put_u8(&message, type);
    put_u64(&message, id);
    put_u64(&message, round);
    put_u64(&message, instance);
    return message;
}

struct writer notice_begin_for(const struct group *group, enum notice_type type, uint64_t instance)
{
    return notice_header(type, group->id, group->round, instance);
}

struct writer notice_begin(const struct group *group, enum notice_type type)
{
    return notice_begin_for(group, type, group->instance);
}

bool notice_parse(struct notice *notice, convoy_id from, struct reader message)
{
    notice->type = (enum notice_type)get_enum(&message, NOTICE_TYPES);
    notice->group = get_u64(&message);
    notice->round = get_u64(&message);
    notice->instance = get_u64(&message);
    notice->from = from;
    notice->body = message;
    return !message.failed;
}

bool group_address_of(struct reader message, struct group_address *address)
{
    struct notice notice;
    notice_parse(&notice, CONVOY_ANY_PEER, message);
    *address = (struct group_address){.id = notice.group,
                                      .instance = notice.instance,
                                      .is_welcome = notice.type == NOTICE_WELCOME};
    if (address->is_welcome)
        address->wish = get_u64(&notice.body);
    return !notice.body.failed;
}

void notice_send(struct group *group, convoy_id to, struct writer *message)
{
    group->port->send(group, to, message);
    writer_free(message);
}

static void send_to_rank(struct group *group, int rank, const struct writer *message)
{
    if (rank != group->exchange.rank && !seat_is_gone(&group->seats[rank]))
        group->port->send(group, group->seats[rank].id, message);
}

void notice_send_all(struct group *group, struct writer *message)
{
    for (int rank = 0; rank < group->exchange.size; rank++)
        send_to_rank(group, rank, message);
    writer_free(message);
}

/* To the members 1, 2, 4... places on, not counting those that are gone. Each passes on what is
 * news to it, so all hear within log n hops and by several routes. */
void notice_flood(struct group *group, struct writer *message)
{
    int size = group->exchange.size, places = 0;
    for (int distance = 1; distance < size; distance++) {
        int rank = (group->exchange.rank + distance) % size;
        if (seat_is_gone(&group->seats[rank]))
            continue;
        places++;
        if ((places & (places - 1)) == 0)
            send_to_rank(group, rank, message);
    }
    writer_free(message);
}

static bool is_about_commit(const struct notice *notice)
{
    return notice->type >= NOTICE_ASK;
}

static bool expects_answer(const struct notice *notice)
{
    return notice->type == NOTICE_CHECK || notice->type == NOTICE_ASK ||
           notice->type == NOTICE_REPORT || notice->type == NOTICE_PROPOSE;
}

/* Nobody may have asked this member to create that group yet. */
static bool is_about_creation(struct notice notice)
{
    get_u64(&notice.body);
    return notice.type == NOTICE_CHECK && signature_get(&notice.body).variant == COLLECTIVE_CREATE;
}

struct group_relic group_relic_of(const struct group *group)
{
    return (struct group_relic){.id = group->id,
                                .epoch = group->epoch,
                                .round = group->round,
                                .instance = group->instance,
                                .first_instance = group->first_instance,
                                .sequence = group->next_sequence,
                                .has_quit = group->has_quit};
}

/* A sender that lags has accepted what was chosen, or else this member would have condemned it. If
 * this member has forgotten the group, or has been out and come back since, it knows only that it
 * gave up that place. */
struct writer group_answer_for(const struct group_relic *relic, convoy_id self,
                               struct reader message)
{
    struct notice notice;
    struct writer answer = {0};
    if (!notice_parse(&notice, CONVOY_ANY_PEER, message) || !expects_answer(&notice) ||
        (!relic && is_about_creation(notice)))
        return answer;
    bool lags = relic && is_about_commit(&notice) && notice.instance < relic->instance;
    if (lags && notice.instance >= relic->first_instance) {
        answer = notice_header(NOTICE_DECIDE, notice.group, notice.round, notice.instance);
    } else if (lags || !relic) {
        answer = notice_header(NOTICE_QUIT, notice.group, notice.round, notice.instance);
        queue_put_quit(&answer, self, 0);
    } else if (relic->has_quit) {
        answer = notice_header(NOTICE_QUIT, notice.group, relic->round, relic->instance);
        queue_put_quit(&answer, self, relic->sequence);
    }
    return answer;
}

void group_receive(struct group *group, convoy_id from, struct reader message)
{
    struct notice notice;
    if (!notice_parse(&notice, from, message) || notice.type == NOTICE_WELCOME)
        return;
    if (group_is_out(group) || (is_about_commit(&notice) && notice.instance < group->instance)) {
        struct group_relic relic = group_relic_of(group);
        struct writer answer = group_answer_for(&relic, group->self, message);
        if (answer.size > 0 || answer.failed)
            notice_send(group, from, &answer);
    } else if (is_about_commit(&notice) ? notice.instance > group->instance
                                        : notice.round > group->round) {
        group->deferred.failed |= group->deferred.size + message.left > MAX_DEFERRED_BYTES;
        put_u64(&group->deferred, from);
        put_block(&group->deferred, message.data, message.left);
        roster_quit_without_memory(group);
    } else if (is_about_commit(&notice)) {
        agreement_receive(group, &notice);
    } else {
        queue_receive(group, &notice);
    }
}

void notice_replay(struct group *group)
{
    struct writer deferred = group->deferred;
    group->deferred = (struct writer){0};
    struct reader all = reader_of(deferred.data, deferred.size);
    while (all.left > 0 && !all.failed) {
        convoy_id from = get_u64(&all);
        struct reader message = get_block(&all);
        const struct fault *fault;
        if (!standing_is_in_doubt(group->port->standing(group, from, &fault)))
            group_receive(group, from, message);
    }
    writer_free(&deferred);
}
