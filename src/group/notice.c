/* A group's control messages: their header, their ways out, and their dispatch. */
#include "group/internal.h"

static struct writer begin(const struct group *group, enum notice_type type, uint64_t round,
                           uint64_t instance)
{
    struct writer message = {0};
    put_u8(&message, type);
    put_u64(&message, group->id);
    put_u64(&message, round);
    put_u64(&message, instance);
    return message;
}

struct writer notice_begin_for(const struct group *group, enum notice_type type, uint64_t instance)
{
    return begin(group, type, group->round, instance);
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

/* The sender lags. It has accepted what was chosen, or else this member would have condemned it. If
 * this member has been out and come back since, it knows only that it gave up that place. */
static void answer_laggard(struct group *group, const struct notice *notice)
{
    if (!expects_answer(notice))
        return;
    bool took_part = notice->instance >= group->first_instance;
    struct writer message =
        begin(group, took_part ? NOTICE_DECIDE : NOTICE_QUIT, notice->round, notice->instance);
    if (!took_part)
        queue_put_quit(&message, group->self, 0);
    notice_send(group, notice->from, &message);
}

void group_receive(struct group *group, convoy_id from, struct reader message)
{
    struct notice notice;
    if (!notice_parse(&notice, from, message) || notice.type == NOTICE_WELCOME)
        return;
    if (is_about_commit(&notice) && notice.instance < group->instance) {
        answer_laggard(group, &notice);
    } else if (group_is_out(group)) {
        if (group->has_quit && expects_answer(&notice))
            queue_send_quit(group, from);
    } else if (is_about_commit(&notice) ? notice.instance > group->instance
                                        : notice.round > group->round) {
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
