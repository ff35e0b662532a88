/* A control connection from its first byte: the handshake at a member that accepts or dials, at a
 * joiner and at an observer, and then the packets of an open connection.
 *
 * The input is the other end's messages, each with a byte that says how to dress it up, since no
 * fuzzer guesses a seal. They come over a socket pair: nothing listens, and nothing is dialled. */
#include "fuzz.h"

#include "base/process.h"
#include "control/internal.h"
#include "survey.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#define SECRET "secret"
#define ADDRESS "127.0.0.1:1"

enum role { ACCEPTOR, DIALLER, JOINER, OBSERVER, ROLES };
enum dress { BARE, COUNTED, HELLO, NEWS, SEALED, REQUEST, DIRECTORY, DRESSES };
enum { MAX_CONNECTIONS = 4 };

static struct job job = {.id = "the job's own id"};
static struct reader input;
static enum side other_side;
static bool has_sealed, is_joiner;
static int other_ends[MAX_CONNECTIONS], connection_count;

/* A good message of this kind. */
static struct writer write_pattern(enum dress dress, struct handshake *handshake)
{
    static const struct contact member = {.card = {.id = 1, .name = "one", .address = ADDRESS}};
    struct writer message = {0};
    if (dress == HELLO)
        return handshake_hello(handshake, other_side);
    if (dress == NEWS) {
        put_u8(&message, PACKET_NEWS);
        directory_put_news(&message, &member);
    } else if (dress == REQUEST) {
        put_bytes(&message, job.id, JOB_ID_SIZE);
        put_u64(&message, 0);
        card_put(&message, &member.card);
    } else if (dress == DIRECTORY) {
        put_u8(&message, ANSWER_WELCOME);
        if (is_joiner)
            put_u64(&message, 0); /* the horizon */
        put_bytes(&message, job.id, JOB_ID_SIZE);
        put_bytes(&message, (uint64_t[]){SECOND, 2, 1}, 3 * sizeof(uint64_t)); /* age, two ids */
        directory_put_news(&message, &member);
    }
    return message;
}

static void put_message(struct writer *stream, enum dress dress)
{
    struct handshake handshake = {.side = other_side};
    struct writer message = write_pattern(dress, &handshake);
    size_t offset = get_u8(&input) % (message.size + 1);
    struct reader change = next_piece(&input);
    for (; change.left > 0 && offset < message.size; offset++)
        message.data[offset] ^= get_u8(&change);
    put_bytes(&message, change.data, change.left);
    if (dress >= SEALED)
        handshake_seal(&handshake, &job, &message);
    has_sealed |= dress >= SEALED;
    if (dress != BARE)
        put_u32(stream, (uint32_t)message.size);
    put_bytes(stream, message.data, message.size);
    writer_free(&message);
}

/* A socket that holds the input's next messages, and then ends. */
static int open_connection(void)
{
    int ends[2];
    struct writer stream = {0};
    for (unsigned dress; input.left > 0 && (dress = get_u8(&input) % 8) < DRESSES;)
        put_message(&stream, (enum dress)dress);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(stream.size == 0 || send(ends[1], stream.data, stream.size, 0) > 0);
    shutdown(ends[1], SHUT_WR);
    writer_free(&stream);
    other_ends[connection_count++] = ends[1];
    process_guard_begin();
    return process_guard_end(ends[0]);
}

STAND_IN(int, socket_dial, (const union endpoint *endpoint))
{
    (void)endpoint;
    errno = ECONNREFUSED;
    return connection_count < MAX_CONNECTIONS ? open_connection() : -1;
}

STAND_IN(convoy_status, socket_listen,
         (const struct settings *settings, bool beyond_host, int *fd, char address[ADDRESS_SIZE]))
{
    (void)settings, (void)beyond_host;
    process_guard_begin();
    *fd = process_guard_end(epoll_create1(0)); /* anything that can be polled */
    text_copy(address, ADDRESS_SIZE, ADDRESS);
    return CONVOY_OK;
}

/* The target takes the thread's turns itself. */
STAND_IN(convoy_status, process_start_thread,
         (pthread_t * thread, const char *name, void *(*run)(void *), void *argument))
{
    (void)name, (void)run, (void)argument;
    *thread = pthread_self();
    return CONVOY_OK;
}

STAND_IN(int, pthread_join, (pthread_t thread, void **result))
{
    (void)thread, (void)result;
    return 0;
}

STAND_IN(int, nanosleep, (const struct timespec *duration, struct timespec *rest))
{
    (void)duration, (void)rest;
    return 0;
}

/* Nonces are zeros, so that seals can be made beforehand. */
STAND_IN(void, randombytes_buf, (void *bytes, size_t size))
{
    memset(bytes, 0, size);
}

static void ignore(struct control_listener *listener)
{
    (void)listener;
}

static bool give_up(void *unused)
{
    (void)unused;
    return true;
}

static void take_turn(struct control *control)
{
    control->planned_wake = clock_now();
    control_turn(control);
}

/* A joiner waits for the thread, until it is interrupted. */
STAND_IN(void, control_await_turn, (struct control * control, int64_t deadline))
{
    control_unlock(control);
    take_turn(control);
    control_lock(control);
    control->now = deadline;
}

static void check_events(struct control *control)
{
    struct list events;
    list_init(&events);
    REQUIRE(control_take_events(control, &events));
    list_each_safe (struct control_event, event, &events, node) {
        REQUIRE(has_sealed || event->past || event->kind == CONTROL_GONE);
        REQUIRE(event->peer != CONVOY_ANY_PEER);
        if (event->kind == CONTROL_JOINED)
            REQUIRE(is_printable(event->card.name) && is_printable(event->card.address));
        free(event);
    }
}

static void run_member(enum role role)
{
    static const struct settings settings = {
        .secret = SECRET, .peer_timeout = 100 * SECOND, .timeout = 100 * SECOND};
    struct card cards[] = {{.id = 0}, {.id = 1, .address = ADDRESS}, {.id = 2, .address = ADDRESS}};
    struct control *control = control_create(&settings, &(struct control_listener){ignore, ignore});
    REQUIRE(control);
    convoy_status status;
    if (role == JOINER) {
        status = control_join(control, ADDRESS, cards, &(struct job){0});
        REQUIRE(status == CONVOY_OK ? has_sealed : is_printable(convoy_last_error()));
    } else {
        job.born = clock_now();
        control_listen(control, false, cards);
        status = control_found(control, &job, cards, COUNT_OF(cards), 0, 0);
        REQUIRE(status == CONVOY_OK);
    }
    for (int turn = 0; turn < MAX_CONNECTIONS && status == CONVOY_OK; turn++) {
        if (role != DIALLER && input.left > 0 && connection_count < MAX_CONNECTIONS) {
            other_side = SIDE_DIALLER;
            connection_open(control, open_connection(), NULL);
        }
        other_side = SIDE_ACCEPTOR;
        take_turn(control);
        take_turn(control);
        check_events(control);
    }
    control_destroy(control);
}

static void run_observer(void)
{
    struct survey survey;
    if (survey_take(&survey, ADDRESS, SECRET, 100 * SECOND) != CONVOY_OK)
        return;
    REQUIRE(has_sealed);
    for (size_t i = 0; i < survey.count; i++)
        REQUIRE(is_printable(survey.subjects[i].card.name) &&
                is_printable(survey.subjects[i].activity));
    survey_free(&survey);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    REQUIRE(handshake_prepare() == CONVOY_OK);
    handshake_derive_key(job.key, SECRET);
    convoy_set_interrupt_check(give_up, NULL);
    input = reader_of(data, size);
    other_side = SIDE_ACCEPTOR;
    has_sealed = false;
    enum role role = (enum role)(get_u8(&input) % ROLES);
    is_joiner = role == JOINER;
    if (role == OBSERVER)
        run_observer();
    else
        run_member(role);
    while (connection_count > 0)
        close(other_ends[--connection_count]);
    return 0;
}
