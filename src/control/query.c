/* The observer's side of the handshake, for many connections at once. */
#include "control/query.h"

#include "base/process.h"
#include "base/text.h"
#include "control/internal.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

/* Within the usual limit on descriptors, and what one member lets strangers have. */
enum { MAX_CALLS = 240 };

struct call {
    struct query *query; /* NULL while the slot is free */
    struct stream stream;
    struct handshake handshake;
    bool greeted, writes;
    int endpoint;
    int64_t deadline;
};

struct caller {
    const struct job *job;
    int64_t timeout;
    bool any_answer;
    struct call calls[MAX_CALLS];
};

/* A refusal says more than a later silence. */
static void note_failure(struct query *query, convoy_status status, const char *error)
{
    if (query->status == CONVOY_ERR_DENIED)
        return;
    query->status = status;
    text_copy(query->error, sizeof query->error, error);
}

static void dial_next(const struct caller *caller, struct call *call)
{
    struct query *query = call->query;
    while (++call->endpoint < query->endpoint_count) {
        call->stream = (struct stream){.fd = socket_dial(&query->endpoints[call->endpoint]),
                                       .limit = HANDSHAKE_LIMIT};
        if (call->stream.fd < 0) {
            process_note_failure(errno);
            note_failure(query, CONVOY_ERR_TIMEOUT, text_errno(errno));
            continue;
        }
        struct writer hello = handshake_hello(&call->handshake, SIDE_DIALLER);
        stream_put(&call->stream, &hello);
        call->greeted = false;
        call->writes = true;
        call->deadline = clock_now() + caller->timeout / query->endpoint_count;
        return;
    }
    call->query = NULL;
}

static void give_up_endpoint(const struct caller *caller, struct call *call, convoy_status status,
                             const char *error)
{
    note_failure(call->query, status, error);
    process_note_failure(call->stream.error);
    stream_close(&call->stream);
    dial_next(caller, call);
}

static void take_hello(const struct caller *caller, struct call *call, struct reader hello)
{
    uint32_t version = handshake_take_hello(&call->handshake, hello);
    if (version == 0) {
        call->stream.error = EPROTO;
    } else if (version != PROTOCOL_VERSION) {
        call->query->is_of_other_version = true;
        error_record(CONVOY_ANY_PEER, "it speaks protocol version %u, but this Convoy speaks %d",
                     version, PROTOCOL_VERSION);
        give_up_endpoint(caller, call, CONVOY_ERR_DENIED, convoy_last_error());
    } else {
        struct writer request = {0};
        put_bytes(&request, caller->job->id, JOB_ID_SIZE);
        put_u64(&request, HANDSHAKE_OBSERVER);
        put_bytes(&request, call->query->question.data, call->query->question.size);
        handshake_seal(&call->handshake, caller->job, &request);
        stream_put(&call->stream, &request);
        call->stream.limit = MESSAGE_LIMIT;
        call->greeted = call->writes = true;
        call->deadline = clock_now() + caller->timeout + call->query->thinking_time;
    }
}

static void take_answer(struct caller *caller, struct call *call, struct reader body)
{
    bool genuine = handshake_open(&call->handshake, caller->job, &body) && body.left > 0;
    unsigned answer = get_u8(&body);
    if (!genuine) {
        give_up_endpoint(caller, call, CONVOY_ERR_DENIED,
                         "it belongs to a job with another secret, or to one that is closed "
                         "(settings `secret` and `address_file`)");
    } else if (answer == ANSWER_GOING_AWAY) {
        give_up_endpoint(caller, call, CONVOY_ERR_TIMEOUT, "the member there is on its way out");
    } else if (answer != ANSWER_WELCOME) {
        give_up_endpoint(caller, call, CONVOY_ERR_DENIED,
                         "it belongs to another job; is the address file stale?");
    } else {
        put_bytes(&call->query->answer, body.data, body.left);
        call->query->status = CONVOY_OK;
        call->query->answered_by = call->endpoint;
        call->query = NULL;
        stream_close(&call->stream);
        caller->any_answer = true;
    }
}

static void advance(struct caller *caller, struct call *call, short events)
{
    struct reader message;
    /* Reading comes first: a write would swallow the error of a refused connection. */
    if (events & ~POLLOUT)
        stream_fill(&call->stream);
    else if (events)
        call->writes = stream_flush(&call->stream);
    if (stream_next(&call->stream, &message)) {
        if (call->greeted)
            take_answer(caller, call, message);
        else
            take_hello(caller, call, message);
    } else if (call->stream.error == EPIPE || call->stream.error == EPROTO) {
        give_up_endpoint(caller, call, CONVOY_ERR_TIMEOUT,
                         call->greeted ? "it hung up" : "no Convoy member answers there");
    } else if (call->stream.error) {
        give_up_endpoint(caller, call, CONVOY_ERR_TIMEOUT, text_errno(call->stream.error));
    } else if (clock_now() >= call->deadline) {
        /* The kernel of a stopped process still accepts connections. */
        call->query->is_mute |= call->greeted || !call->writes;
        give_up_endpoint(caller, call, CONVOY_ERR_TIMEOUT,
                         call->greeted  ? "it lives, but is held up inside the library"
                         : call->writes ? "no connection comes about (a firewall, or a dead host?)"
                                        : "it accepts the connection, but is silent (frozen?)");
    }
}

/* False if no call is under way. */
static bool take_turn(struct caller *caller)
{
    struct pollfd wanted[MAX_CALLS];
    int64_t deadline = NEVER;
    nfds_t used = 0; /* poll refuses more than the limit on descriptors */
    for (size_t i = 0; i < MAX_CALLS; i++) {
        const struct call *call = &caller->calls[i];
        wanted[i] = (struct pollfd){.fd = call->query ? call->stream.fd : -1,
                                    .events = POLLIN | (call->writes ? POLLOUT : 0)};
        if (!call->query)
            continue;
        deadline = MIN(deadline, call->stream.error ? 0 : call->deadline);
        used = i + 1;
    }
    if (deadline == NEVER)
        return false;
    int64_t left = deadline - clock_now();
    poll(wanted, used, (int)DIVIDE_UP(CLAMP(left, 0, SECOND), MILLISECOND));
    for (size_t i = 0; i < MAX_CALLS; i++)
        if (caller->calls[i].query)
            advance(caller, &caller->calls[i], wanted[i].revents);
    return true;
}

void queries_run(const struct job *job, struct query *queries, size_t count, int64_t timeout,
                 bool one_suffices)
{
    struct caller *caller = calloc(1, sizeof *caller);
    for (size_t i = 0; i < count; i++)
        if (queries[i].status == CONVOY_OK)
            note_failure(&queries[i], CONVOY_ERR_TIMEOUT, "it has no address that can be dialled");
    if (!caller) {
        process_note_failure(ENOMEM);
        return;
    }
    caller->job = job;
    caller->timeout = timeout;
    size_t next = 0;
    do {
        for (size_t i = 0; i < MAX_CALLS; i++) {
            while (!caller->calls[i].query && next < count) {
                caller->calls[i] = (struct call){.query = &queries[next++], .endpoint = -1};
                dial_next(caller, &caller->calls[i]);
            }
        }
    } while (take_turn(caller) && !(one_suffices && caller->any_answer));
    for (size_t i = 0; i < MAX_CALLS; i++)
        if (caller->calls[i].query)
            stream_close(&caller->calls[i].stream);
    free(caller);
}

void queries_free(struct query *queries, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        writer_free(&queries[i].question);
        writer_free(&queries[i].answer);
    }
    free(queries);
}

void query_aim(struct query *query, const char *list)
{
    put_u8(&query->question, QUESTION_DIRECTORY);
    do {
        union endpoint found[MAX_ENDPOINTS];
        char host[HOST_SIZE];
        const char *error;
        size_t length = strcspn(list, ",");
        int port, count = settings_split_address(list, length, host, &port)
                              ? net_resolve(host, port, found, &error)
                              : 0;
        for (int i = 0; i < count && query->endpoint_count < MAX_ENDPOINTS; i++)
            query->endpoints[query->endpoint_count++] = found[i];
        list += length;
    } while (*list++);
}
