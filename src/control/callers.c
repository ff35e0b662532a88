/* Accepts connections, and bounds what strangers can hold.
 *
 * A member says hello as it connects, and proves the key a round trip later. So among too many
 * callers the mute go first, then those that have taken longest over the proof. */
#include "control/internal.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/resource.h>

enum { ACCEPTS_PER_TURN = 64 };

/* An observer has shown the key, and may have asked for something slow. */
#define OBSERVER_TIMEOUT (3600 * SECOND)

void callers_init(struct control *control)
{
    struct callers *callers = &control->callers;
    struct rlimit descriptors = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    *callers =
        (struct callers){.limit = CLAMP(descriptors.rlim_cur / 8, 8, 1024), .accepting = true};
    list_init(&callers->mute);
    list_init(&callers->greeted);
    list_init(&callers->proven);
}

void callers_move(struct control *control, struct connection *connection, struct list *list,
                  enum connection_state state)
{
    control->callers.unproven -=
        !list_empty(&connection->node) && connection->state <= CONNECTION_SEAL;
    control->callers.unproven += state <= CONNECTION_SEAL;
    connection->state = state;
    list_remove(&connection->node);
    if (list)
        list_append(list, &connection->node);
}

static void drop_a_stranger(struct control *control)
{
    struct callers *callers = &control->callers;
    struct list *list = list_empty(&callers->mute) ? &callers->greeted : &callers->mute;
    connection_close(control, list_first(list, struct connection, node));
}

static void set_accepting(struct control *control, bool accepting)
{
    if (accepting != control->callers.accepting)
        control_poll(control, EPOLL_CTL_MOD, control->listen_fd, accepting ? EPOLLIN : 0,
                     &control->listen_fd);
    control->callers.accepting = accepting;
}

static void note_failure(struct control *control, int error)
{
    struct callers *callers = &control->callers;
    callers->shortage = process_is_shortage(error) ? error : 0;
    if (callers->shortage && !callers->warned) {
        log_line(&control->settings->log, LOG_WARNING, "cannot accept a connection: %s",
                 text_errno(error));
        callers->warned = true;
    }
    /* Without descriptors the listener stays readable, and the thread would spin. */
    set_accepting(control, error == EAGAIN || error == ECONNABORTED);
}

void callers_resume(struct control *control)
{
    if (control->callers.accepting)
        return;
    set_accepting(control, true);
    callers_accept(control);
}

void callers_accept(struct control *control)
{
    struct callers *callers = &control->callers;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = socket_accept(control->listen_fd, control->settings);
        if (fd < 0) {
            note_failure(control, errno);
            return;
        }
        callers->shortage = 0;
        struct connection *connection = connection_open(control, fd, NULL);
        if (connection)
            connection_read(control, connection);
        if (callers->unproven > callers->limit)
            drop_a_stranger(control);
    }
}

int64_t callers_drop(struct control *control, int64_t time)
{
    struct callers *callers = &control->callers;
    struct list *lists[] = {&callers->mute, &callers->greeted, &callers->proven};
    int64_t next = NEVER, patience = handshake_timeout(control->settings);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        list_each_safe (struct connection, connection, lists[i], node) {
            int64_t due = connection->since + (connection->ticket ? OBSERVER_TIMEOUT : patience);
            if (due <= time)
                connection_close(control, connection);
            else
                next = MIN(next, due);
        }
    }
    return next;
}
