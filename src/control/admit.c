/* The acceptor's side of the handshake: who gets in, and what a joiner or observer is told. */
#include "control/internal.h"

#include <string.h>

static convoy_id choose_id(const struct control *control)
{
    /* Later than every id known here, even if this host's clock runs slow. */
    uint64_t age = (uint64_t)((control->now - control->job.born) / MILLISECOND);
    convoy_id latest = MAX(control->ring[control->ring_size - 1]->card.id, control->horizon);
    age = MAX(age, latest >> JOINER_RANDOM_BITS) + 1;
    convoy_id id;
    do
        id = handshake_draw_id(age);
    while (table_get(&control->contacts, id));
    return id;
}

static enum answer judge(const struct control *control, const uint8_t job[JOB_ID_SIZE],
                         convoy_id expected, const struct card *card)
{
    static const uint8_t any_job[JOB_ID_SIZE];
    bool joins = expected == CONVOY_ANY_PEER;
    if (memcmp(job, control->job.id, JOB_ID_SIZE) != 0 &&
        !(joins && memcmp(job, any_job, JOB_ID_SIZE) == 0))
        return ANSWER_OTHER_JOB;
    /* A member that the others have expelled must not gather a second job around itself. But
     * where an anchor is, there is the job. */
    bool is_cut_off = directory_is_cut_off(control) && !control->self->card.is_anchor;
    if (joins)
        return control->phase != PHASE_RUNNING || is_cut_off || control->starved ? ANSWER_GOING_AWAY
                                                                                 : ANSWER_WELCOME;
    if (expected != control->self->card.id || card->id == expected || card->id == CONVOY_ANY_PEER)
        return ANSWER_OTHER_MEMBER;
    return directory_standing(control, card->id) == STANDING_LIVE ? ANSWER_WELCOME : ANSWER_CUT;
}

static void put_directory(const struct control *control, convoy_id joiner, struct writer *reply)
{
    put_bytes(reply, control->job.id, JOB_ID_SIZE);
    put_u64(reply, (uint64_t)(control->now - control->job.born));
    put_u64(reply, joiner);
    put_u64(reply, control->self->card.id);
    for (size_t i = 0; i < control->ring_size; i++)
        directory_put_news(reply, control->ring[i]);
    list_each (struct contact, former, &control->formers, former_node)
        directory_put_news(reply, former);
}

void admit_put_welcome(const struct control *control, convoy_id joiner, struct writer *welcome)
{
    put_u64(welcome, control->horizon);
    put_u8(welcome, control->job.is_anchored);
    put_directory(control, joiner, welcome);
}

/* The caller hangs up once it has read its answer, which may be long. */
static void expect_hang_up(struct control *control, struct connection *connection)
{
    connection->stream.limit = 0;
    if (connection->state != CONNECTION_ANSWERED)
        callers_move(control, connection, &control->callers.proven, CONNECTION_ANSWERED);
}

static void send_sealed(struct control *control, struct connection *connection,
                        struct writer *reply)
{
    handshake_seal(&connection->handshake, &control->job, reply);
    stream_put(&connection->stream, reply);
    connection_flush(control, connection);
}

void admit_send_last(struct control *control, struct connection *connection, struct writer *reply)
{
    send_sealed(control, connection, reply);
    expect_hang_up(control, connection);
}

/* An observer gets no id and no record, so no other member hears of it. */
static void take_question(struct control *control, struct connection *connection,
                          const uint8_t job[JOB_ID_SIZE], struct reader question)
{
    enum answer answer = judge(control, job, CONVOY_ANY_PEER, NULL);
    connection->ticket = ++control->callers.tickets;
    if (answer != ANSWER_OTHER_JOB && question.data[0] != QUESTION_DIRECTORY) {
        struct control_event *event =
            control_emit(control, CONTROL_QUESTION, connection->ticket, question.left);
        if (event)
            memcpy(event->data, question.data, question.left);
        expect_hang_up(control, connection);
        return;
    }
    struct writer reply = {0};
    put_u8(&reply, answer);
    if (answer == ANSWER_WELCOME)
        put_directory(control, HANDSHAKE_OBSERVER, &reply);
    admit_send_last(control, connection, &reply);
}

void admit(struct control *control, struct connection *connection, struct reader request)
{
    uint8_t job[JOB_ID_SIZE];
    struct card *card = &connection->card;
    struct writer reply = {0};
    bool genuine = handshake_open(&connection->handshake, &control->job, &request);
    get_bytes(&request, job, sizeof job);
    convoy_id expected = get_u64(&request);
    if (genuine && expected == HANDSHAKE_OBSERVER && request.left > 0) {
        take_question(control, connection, job, request);
        return;
    }
    card_get(&request, card);
    if (!genuine || request.failed || !card->address[0]) {
        log_line(&control->settings->log, LOG_INFO, "refused a caller without the job's secret");
        stream_put(&connection->stream, &reply);
        connection_flush(control, connection);
        connection_close(control, connection);
        return;
    }

    enum answer answer = judge(control, job, expected, card);
    put_u8(&reply, answer);
    if (answer == ANSWER_WELCOME && expected != CONVOY_ANY_PEER) {
        send_sealed(control, connection, &reply);
        connection->stream.limit = MESSAGE_LIMIT;
        callers_move(control, connection, &control->callers.proven, CONNECTION_WELCOMED);
        return;
    }
    /* A joiner is in the job only once it has dialled a member under this id. */
    if (answer == ANSWER_WELCOME)
        admit_put_welcome(control, choose_id(control), &reply);
    admit_send_last(control, connection, &reply);
}
