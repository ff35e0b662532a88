/* The joiner's side: finds a member of the job, and gets admitted. */
#include "control/internal.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "control/address_file.h"

#include <errno.h>
#include <poll.h>
#include <string.h>

#define FILE_PREFIX "file:"
#define WARN_AFTER (60 * SECOND)

/* Below, CONVOY_ERR_TIMEOUT means "not now": the error is recorded, and the search goes on. */
struct search {
    struct control *control;
    struct card *card;
    int64_t deadline;
    int64_t patience; /* with one address; it grows, so a frozen member delays the rest little */
    bool listens_beyond_host;
    struct fault refusal;
};

static bool exchange(struct stream *stream, struct writer *message, struct reader *reply,
                     int64_t deadline)
{
    bool writes = true;
    stream_put(stream, message);
    while (!stream_next(stream, reply)) {
        int64_t left = deadline - clock_now();
        if (left <= 0 && !stream->error)
            stream->error = ETIMEDOUT;
        if (stream->error)
            return false;
        struct pollfd wanted = {.fd = stream->fd, .events = POLLIN | (writes ? POLLOUT : 0)};
        poll(&wanted, 1, (int)DIVIDE_UP(left, MILLISECOND));
        if (wanted.revents & ~POLLOUT)
            stream_fill(stream);
        else if (wanted.revents)
            writes = stream_flush(stream);
    }
    return true;
}

convoy_status join_take_welcome(struct control *control, struct card *card, struct reader welcome)
{
    control->now = clock_now();
    convoy_id horizon = get_u64(&welcome);
    control->job.is_anchored = get_u8(&welcome);
    card->keeps_file &= !control->job.is_anchored; /* it must lead to the anchor */
    get_bytes(&welcome, control->job.id, JOB_ID_SIZE);
    uint64_t age = get_u64(&welcome);
    card->id = get_u64(&welcome);
    get_u64(&welcome); /* who answers, for an observer */
    welcome.failed |= age > INT64_MAX / 2 || card->id >= HANDSHAKE_OBSERVER;
    control->job.born = control->now - (welcome.failed ? 0 : (int64_t)age);
    control->self = directory_contact(control, card->id);
    while (welcome.left > 0 && !welcome.failed)
        directory_take_news(control, NULL, &welcome);
    if (!directory_learn(control, card))
        return fail_memory();
    if (welcome.failed)
        return fail(CONVOY_ERR_UNSUPPORTED, "the job's list of members is malformed");
    control->horizon = horizon;
    return CONVOY_OK;
}

static convoy_status fail_not_now(const char *label, int error)
{
    return fail(CONVOY_ERR_TIMEOUT, "%s: %s", label,
                error == EPIPE || error == EPROTO ? "no Convoy member answers there"
                                                  : text_errno(error));
}

static convoy_status shake_hands(struct search *search, struct stream *stream, const char *label)
{
    const struct job *job = &search->control->job;
    int64_t deadline = clock_now() + search->patience;
    struct handshake handshake;
    struct reader reply;
    struct writer hello = handshake_hello(&handshake, SIDE_DIALLER);
    if (!exchange(stream, &hello, &reply, MIN(deadline, search->deadline)))
        return fail_not_now(label, stream->error);
    uint32_t version = handshake_take_hello(&handshake, reply);
    if (version == 0)
        return fail_not_now(label, EPROTO);
    if (version != PROTOCOL_VERSION)
        return fail(CONVOY_ERR_DENIED, "%s speaks protocol version %u, but this Convoy speaks %d",
                    label, version, PROTOCOL_VERSION);

    /* A member is there, and its answer may be long. */
    stream->limit = MESSAGE_LIMIT;
    deadline = clock_now() + handshake_timeout(search->control->settings);
    struct writer request = handshake_request(&handshake, job, CONVOY_ANY_PEER, search->card);
    if (!exchange(stream, &request, &reply, deadline))
        return fail_not_now(label, stream->error);
    if (!handshake_open(&handshake, job, &reply))
        return fail(CONVOY_ERR_DENIED,
                    "%s belongs to a job with another secret, or to one that is closed "
                    "(settings `secret` and `address_file`)",
                    label);
    unsigned answer = get_u8(&reply);
    if (answer == ANSWER_GOING_AWAY)
        return fail(CONVOY_ERR_TIMEOUT, "%s: the member there is on its way out", label);
    if (answer != ANSWER_WELCOME || reply.failed)
        return fail(CONVOY_ERR_DENIED, "%s belongs to another job; is the address file stale?",
                    label);
    return join_take_welcome(search->control, search->card, reply);
}

static convoy_status try_endpoint(struct search *search, const union endpoint *endpoint,
                                  const char *label)
{
    bool beyond_host = !net_is_loopback(endpoint);
    if (search->control->listen_fd < 0 || beyond_host != search->listens_beyond_host) {
        convoy_status status = control_listen(search->control, beyond_host, search->card);
        if (status != CONVOY_OK)
            return status;
        search->listens_beyond_host = beyond_host;
    }
    struct stream stream = {.fd = socket_dial(endpoint), .limit = HANDSHAKE_LIMIT};
    if (stream.fd < 0)
        return fail_not_now(label, errno);
    convoy_status status = shake_hands(search, &stream, label);
    stream_close(&stream);
    if (status != CONVOY_ERR_DENIED)
        return status;
    /* Another job may have taken over this one address. */
    fault_set(&search->refusal, status, CONVOY_ANY_PEER, "cannot join: %s", convoy_last_error());
    return CONVOY_ERR_TIMEOUT;
}

static convoy_status try_host(struct search *search, const char *host, int port)
{
    char label[HOST_SIZE + 16];
    union endpoint endpoints[MAX_ENDPOINTS];
    const char *error = "";
    text_format(label, sizeof label, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
    int count = net_resolve(host, port, endpoints, &error);
    convoy_status status = fail(CONVOY_ERR_TIMEOUT, "%s: %s", label, error);
    for (int i = 0; i < count && status == CONVOY_ERR_TIMEOUT; i++)
        status = try_endpoint(search, &endpoints[i], label);
    return status;
}

/* With no search, this only checks the list. */
static convoy_status try_list(struct search *search, const char *list)
{
    convoy_status status = CONVOY_ERR_TIMEOUT;
    const char *entry = list;
    do {
        char host[HOST_SIZE];
        int port;
        size_t length = strcspn(entry, ",");
        if (!settings_split_address(entry, length, host, &port) || port == 0)
            return fail(CONVOY_ERR_ARGUMENT,
                        "argument `where` is %s, but must be HOST:PORT[,HOST:PORT...] or file:PATH",
                        text_quote(list).text);
        if (search)
            status = try_host(search, host, port);
        entry += length;
    } while (*entry++ && status == CONVOY_ERR_TIMEOUT);
    return search ? status : CONVOY_OK;
}

static convoy_status try_file(struct search *search, const char *path)
{
    struct address_file file = {0};
    convoy_status status = address_file_read(path, &file);
    if (status != CONVOY_OK)
        return status;
    search->control->job = file.job;
    status = CONVOY_ERR_TIMEOUT;
    for (int i = 0; i < file.count && status == CONVOY_ERR_TIMEOUT; i++)
        status = try_list(search, file.members[i]);
    return status;
}

static convoy_status keep_trying(struct search *search, const char *where, const char *path)
{
    const struct settings *settings = search->control->settings;
    int64_t pause = MILLISECOND, warn_at = clock_now() + WARN_AFTER;
    for (;; pause = MIN(2 * pause, 200 * MILLISECOND)) {
        convoy_status status = path ? try_file(search, path) : try_list(search, where);
        if (status != CONVOY_ERR_TIMEOUT)
            return status;
        if (search->refusal.status != CONVOY_OK)
            return fault_raise(&search->refusal);
        int64_t now = clock_now();
        if (now + pause >= search->deadline && now < search->deadline)
            pause = search->deadline - now;
        if (now >= warn_at) {
            log_line(&settings->log, LOG_WARNING, "still trying to join: %s", convoy_last_error());
            warn_at = NEVER;
        }
        struct timespec duration = clock_timespec(now < search->deadline ? pause : 0);
        nanosleep(&duration, NULL);
        if (clock_now() >= search->deadline)
            return fail(CONVOY_ERR_TIMEOUT,
                        "found no job to join at %s within %.3g s (setting `timeout`); last, %s",
                        text_quote(where).text, clock_seconds(settings->timeout),
                        convoy_last_error());
        if (interrupt_is_wanted())
            return fail(CONVOY_ERR_CANCELLED, "the join was interrupted");
        search->patience = MIN(2 * search->patience, 5 * SECOND);
    }
}

const char *control_file_of(const char *where)
{
    size_t length = strlen(FILE_PREFIX);
    return strncmp(where, FILE_PREFIX, length) == 0 ? where + length : NULL;
}

convoy_status control_join(struct control *control, const char *where, struct card *card,
                           struct job *job)
{
    const struct settings *settings = control->settings;
    const char *path = control_file_of(where);
    bool by_file = path != NULL;
    if (by_file && !path[0])
        return fail(CONVOY_ERR_ARGUMENT, "argument `where` names no file after \"file:\"");
    convoy_status status = by_file ? CONVOY_OK : try_list(NULL, where);
    if (status != CONVOY_OK)
        return status;
    if (!by_file && !settings->secret[0])
        return fail(CONVOY_ERR_DENIED, "joining by address needs the setting `secret` "
                                       "(CONVOY_SECRET); or join by file:PATH");
    handshake_derive_key(control->job.key, settings->secret);

    struct search search = {.control = control,
                            .card = card,
                            .deadline = clock_now() + settings->timeout,
                            .patience = 250 * MILLISECOND};
    status = keep_trying(&search, where, path);
    *job = control->job;
    if (status == CONVOY_OK)
        status = control_start(control);
    return status == CONVOY_OK ? meeting_await_any(control) : status;
}
