/* What the control plane asks of Linux: TCP, epoll and the clock.
 *
 * A segment that is dropped is sent again after a pause that doubles. One that is rejected resets
 * its sender alone. A socket that is closed sends a FIN after its data; or, if it has unread data
 * or has been told not to linger, one reset and nothing more. */
#include "sim.h"

#include "base/clock.h"
#include "control/socket.h"
#include "support/stand_in.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* A member's listener, epoll set and eventfd all have the number FIRST_FD + its id. */
enum { FIRST_FD = 1 << 20, FIRST_SOCKET = 2 << 20 };

enum { FIRST_PAUSE = 200, FIRST_SYN_PAUSE = 1000, CONTROL_PORT = 1 };

struct socket {
    struct list node; /* in its owner's backlog, and then among its open sockets */
    struct member *owner, *remote;
    struct socket *peer; /* NULL until it is connected */
    int fd, network;
    bool dialled, closed, aborts, broken;

    struct writer in;
    bool ended;
    int error;

    struct list unsent;
    size_t unsent_size;
    int unacknowledged;
    int64_t pause; /* 0 unless it waits to send again */
    bool waits;
    int64_t last_arrival;

    struct epoll_event interest;
};

enum segment_kind { SEGMENT_DATA, SEGMENT_FIN, SEGMENT_RESET };

struct segment {
    struct list node;
    enum segment_kind kind;
    struct socket *to;
    int64_t sent;
    size_t size;
    uint8_t data[];
};

static struct {
    struct writer sockets; /* pointers, by descriptor */
    struct list in_flight;
} kernel;

struct member *kernel_caller;

static struct socket *socket_at(int fd)
{
    return ((struct socket **)(void *)kernel.sockets.data)[fd - FIRST_SOCKET];
}

static int socket_count(void)
{
    return (int)(kernel.sockets.size / sizeof(struct socket *));
}

static struct socket *make_socket(struct member *owner, struct member *remote, int network)
{
    struct socket *socket = allocate(1, sizeof *socket);
    *socket = (struct socket){
        .owner = owner, .remote = remote, .network = network, .fd = FIRST_SOCKET + socket_count()};
    list_init(&socket->unsent);
    put_bytes(&kernel.sockets, (void *)&socket, sizeof(struct socket *));
    return socket;
}

static void free_segments(struct list *segments)
{
    list_each_safe (struct segment, segment, segments, node)
        free(segment);
    list_init(segments);
}

void kernel_begin(void)
{
    list_init(&kernel.in_flight);
}

void kernel_end(void)
{
    for (int i = 0; i < socket_count(); i++) {
        struct socket *socket = socket_at(FIRST_SOCKET + i);
        free_segments(&socket->unsent);
        writer_free(&socket->in);
        free(socket);
    }
    writer_free(&kernel.sockets);
    free_segments(&kernel.in_flight);
}

/* ---- TCP ---- */

static enum fate fate_out(const struct socket *socket)
{
    return wires_fate(socket->owner, socket->remote, socket->network, !socket->peer);
}

static bool answer_passes(const struct socket *socket)
{
    return wires_fate(socket->remote, socket->owner, socket->network, false) == PASSES;
}

static void break_socket(struct socket *socket, int error)
{
    if (socket->broken)
        return;
    socket->broken = true;
    socket->error = error;
    free_segments(&socket->unsent);
    plane_wake(socket->owner);
}

static struct segment *make_segment(enum segment_kind kind, const struct socket *from, size_t size)
{
    struct segment *segment = allocate(1, sizeof *segment + size);
    segment->kind = kind;
    segment->size = size;
    /* A member that freezes within a call ends that call, but in truth only when it thaws. */
    segment->sent = MAX(world.now, from->owner->frozen_until);
    return segment;
}

static void arrive(void *subject);

static void launch(struct socket *from, struct socket *to, struct segment *segment)
{
    int64_t due = MAX(MAX(world.now, segment->sent), from->owner->slow_until);
    due += random_between(1, world.latency);
    from->last_arrival = MAX(from->last_arrival, due);
    segment->to = to;
    list_append(&kernel.in_flight, &segment->node);
    world_schedule(from->last_arrival, arrive, segment);
}

static void send_reset(struct socket *socket)
{
    if (socket->peer && fate_out(socket) == PASSES)
        launch(socket, socket->peer, make_segment(SEGMENT_RESET, socket, 0));
}

static void arrive(void *subject)
{
    struct segment *segment = subject;
    struct socket *socket = segment->to;
    if (segment->kind == SEGMENT_RESET) {
        break_socket(socket, socket->peer ? ECONNRESET : ECONNREFUSED);
    } else if (socket->closed || socket->broken) {
        break_socket(socket, ECONNRESET);
        send_reset(socket);
    } else if (!socket->ended) {
        put_bytes(&socket->in, segment->data, segment->size);
        socket->ended = segment->kind == SEGMENT_FIN;
        plane_wake(socket->owner);
    }
    list_remove(&segment->node);
    free(segment);
}

static void transmit(void *subject);

static void transmit_again(void *subject)
{
    struct socket *socket = subject;
    socket->waits = false;
    transmit(socket);
    plane_wake(socket->owner);
}

static void back_off(struct socket *socket, int64_t first)
{
    socket->pause = socket->pause ? 2 * socket->pause : first;
    socket->waits = true;
    world_schedule(world.now + socket->pause, transmit_again, socket);
}

static void complete_dial(void *subject)
{
    struct socket *socket = subject;
    if (socket->broken)
        return;
    if (!socket->remote->listens) {
        break_socket(socket, ECONNREFUSED);
        return;
    }
    socket->peer = make_socket(socket->remote, socket->owner, socket->network);
    socket->peer->peer = socket;
    socket->pause = 0;
    list_append(&socket->remote->backlog, &socket->peer->node);
    plane_wake(socket->remote);
    plane_wake(socket->owner);
}

static void transmit(void *subject)
{
    struct socket *socket = subject;
    if (socket->broken || socket->waits)
        return;
    enum fate fate = fate_out(socket);
    bool is_answered = fate == PASSES && answer_passes(socket);
    if (fate == REJECTED) {
        launch(socket, socket, make_segment(SEGMENT_RESET, socket, 0));
    } else if (!socket->peer && is_answered) {
        world_schedule(world.now + random_between(2, 2 * world.latency), complete_dial, socket);
    } else if (!socket->peer) {
        back_off(socket, FIRST_SYN_PAUSE);
    } else {
        if (is_answered)
            socket->pause = socket->unacknowledged = 0;
        list_each_safe (struct segment, segment, &socket->unsent, node) {
            if (fate == DROPPED || socket->unacknowledged == world.congestion_window) {
                back_off(socket, FIRST_PAUSE);
                return;
            }
            socket->unacknowledged += !is_answered;
            socket->unsent_size -= segment->size;
            list_remove(&segment->node);
            launch(socket, socket->peer, segment);
        }
    }
}

static void close_socket(struct socket *socket)
{
    if (socket->closed)
        return;
    socket->closed = true;
    list_remove(&socket->node);
    if (socket->broken)
        return;
    if (socket->aborts || socket->in.size > 0 || !socket->peer) {
        break_socket(socket, ECONNRESET);
        send_reset(socket);
        return;
    }
    list_append(&socket->unsent, &make_segment(SEGMENT_FIN, socket, 0)->node);
    transmit(socket);
}

void kernel_close_all(struct member *member)
{
    member->listens = false;
    list_splice(&member->sockets, &member->backlog);
    list_each_safe (struct socket, socket, &member->sockets, node)
        close_socket(socket);
}

void kernel_cut_connections(struct member *member)
{
    list_each (struct socket, socket, &member->sockets, node) {
        for (int end = 0; end < 2 && socket->peer; end++) {
            struct socket *cut = end ? socket->peer : socket;
            if (wires_have_proxy(cut->owner, cut->remote))
                launch(cut->peer, cut, make_segment(SEGMENT_FIN, cut->peer, 0));
            else if (!one_in(4))
                break_socket(cut, ECONNRESET);
        }
    }
}

/* ---- The calls ---- */

static union endpoint address_of(const struct member *member, int network, int port)
{
    uint32_t address = 10U << 24 | (uint32_t)network << 16 | (uint32_t)member->id;
    return (union endpoint){.v4 = {AF_INET, htons((uint16_t)port), {htonl(address)}, {0}}};
}

STAND_IN(int, net_candidates,
         (const struct settings *settings, const struct card *self, const struct card *peer,
          union endpoint endpoints[MAX_ENDPOINTS]))
{
    (void)settings, (void)self;
    for (int network = 0; network < world.networks; network++)
        endpoints[network] = address_of(&world.members[peer->id], network, CONTROL_PORT);
    return peer->address[0] ? world.networks : 0;
}

STAND_IN(int, socket_dial, (const union endpoint *endpoint))
{
    uint32_t address = ntohl(endpoint->v4.sin_addr.s_addr);
    struct socket *socket = make_socket(kernel_caller, &world.members[address & UINT16_MAX],
                                        (int)(address >> 16 & UINT8_MAX));
    socket->dialled = true;
    list_append(&kernel_caller->sockets, &socket->node);
    if (kernel_caller->alive)
        transmit(socket);
    return socket->fd;
}

STAND_IN(int, socket_accept, (int listener, const struct settings *settings))
{
    (void)settings;
    struct member *member = &world.members[listener - FIRST_FD];
    struct socket *socket = list_first(&member->backlog, struct socket, node);
    errno = EAGAIN;
    if (!socket)
        return -1;
    list_remove(&socket->node);
    list_append(&member->sockets, &socket->node);
    return socket->fd;
}

STAND_IN(int, getsockname, (int fd, struct sockaddr *address, socklen_t *size))
{
    const struct socket *socket = socket_at(fd);
    union endpoint endpoint =
        address_of(socket->owner, socket->network, socket->dialled ? fd : CONTROL_PORT);
    memcpy(address, &endpoint, *size = sizeof endpoint.v4);
    return 0;
}

STAND_IN(int, getpeername, (int fd, struct sockaddr *address, socklen_t *size))
{
    const struct socket *socket = socket_at(fd);
    bool is_proxied = !socket->dialled && wires_have_proxy(socket->owner, socket->remote);
    union endpoint endpoint =
        address_of(socket->remote, is_proxied ? MAX_NETWORKS : socket->network,
                   socket->dialled ? CONTROL_PORT : socket->peer->fd);
    memcpy(address, &endpoint, *size = sizeof endpoint.v4);
    return 0;
}

STAND_IN(int, setsockopt, (int fd, int level, int option, const void *value, socklen_t size))
{
    (void)size;
    if (level == SOL_SOCKET && option == SO_LINGER)
        socket_at(fd)->aborts = ((const struct linger *)value)->l_onoff;
    return 0;
}

STAND_IN(bool, socket_is_acknowledged, (int fd))
{
    const struct socket *socket = socket_at(fd);
    return list_empty(&socket->unsent) && socket->unacknowledged == 0 &&
           world.now > socket->last_arrival;
}

static bool is_writable(const struct socket *socket)
{
    return socket->peer && socket->unsent_size < world.socket_buffer;
}

/* An error is reported once, to whichever call comes first. */
static ssize_t take_error(struct socket *socket, int otherwise)
{
    errno = socket->error ? socket->error : otherwise;
    socket->error = 0;
    return errno ? -1 : 0;
}

STAND_IN(ssize_t, send, (int fd, const void *bytes, size_t size, int flags))
{
    (void)flags;
    struct socket *socket = socket_at(fd);
    plane_note_send(socket->owner, bytes, size);
    if (socket->broken || socket->closed || !is_writable(socket))
        return take_error(socket, socket->broken || socket->closed ? EPIPE : EAGAIN);
    size = MIN(size, world.socket_buffer - socket->unsent_size);
    for (size_t done = 0; done < size; done += world.segment_size) {
        struct segment *segment =
            make_segment(SEGMENT_DATA, socket, MIN(size - done, world.segment_size));
        memcpy(segment->data, (const char *)bytes + done, segment->size);
        list_append(&socket->unsent, &segment->node);
    }
    socket->unsent_size += size;
    transmit(socket);
    return (ssize_t)size;
}

STAND_IN(ssize_t, recv, (int fd, void *bytes, size_t size, int flags))
{
    (void)flags;
    struct socket *socket = socket_at(fd);
    size = MIN(size, socket->in.size);
    if (size == 0)
        return socket->ended ? 0 : take_error(socket, socket->broken ? 0 : EAGAIN);
    memcpy(bytes, socket->in.data, size);
    writer_drop(&socket->in, size);
    return (ssize_t)size;
}

STAND_IN(void, process_close_guarded, (int fd))
{
    if (fd >= FIRST_SOCKET)
        close_socket(socket_at(fd));
}

static int own_descriptor(void)
{
    return FIRST_FD + (int)kernel_caller->id;
}

STAND_IN(convoy_status, socket_listen,
         (const struct settings *settings, bool beyond_host, int *fd, char address[ADDRESS_SIZE]))
{
    (void)settings, (void)beyond_host, (void)address;
    *fd = own_descriptor();
    kernel_caller->listens = true;
    return CONVOY_OK;
}

STAND_IN(int, epoll_create1, (int flags))
{
    (void)flags;
    return own_descriptor();
}

STAND_IN(int, eventfd, (unsigned count, int flags))
{
    (void)count, (void)flags;
    return own_descriptor();
}

STAND_IN(int, eventfd_write, (int fd, eventfd_t value))
{
    (void)value;
    plane_wake(&world.members[fd - FIRST_FD]);
    return 0;
}

STAND_IN(int, close, (int fd))
{
    return fd >= FIRST_FD ? 0 : __real_close(fd);
}

/* The listener is the last of a member's own descriptors to be added. */
STAND_IN(int, epoll_ctl, (int set, int operation, int fd, struct epoll_event *event))
{
    if (fd < FIRST_SOCKET)
        world.members[set - FIRST_FD].listener = event->data.ptr;
    else if (operation != EPOLL_CTL_DEL)
        socket_at(fd)->interest = *event;
    if (fd >= FIRST_SOCKET && socket_at(fd)->in.size > 0)
        plane_wake(socket_at(fd)->owner);
    return 0;
}

static uint32_t readiness(const struct socket *socket)
{
    return (socket->in.size > 0 || socket->ended || socket->broken ? EPOLLIN : 0) |
           (is_writable(socket) ? socket->interest.events & EPOLLOUT : 0);
}

bool kernel_has_events(const struct member *member)
{
    list_each (struct socket, socket, &member->sockets, node)
        if (readiness(socket))
            return true;
    return !list_empty(&member->backlog);
}

STAND_IN(int, epoll_wait, (int set, struct epoll_event *events, int capacity, int timeout_ms))
{
    (void)timeout_ms;
    const struct member *member = &world.members[set - FIRST_FD];
    int count = 0;
    if (!list_empty(&member->backlog))
        events[count++] = (struct epoll_event){EPOLLIN, {.ptr = member->listener}};
    list_each (struct socket, socket, &member->sockets, node)
        if (readiness(socket) && count < capacity)
            events[count++] = (struct epoll_event){readiness(socket), socket->interest.data};
    return count;
}

/* A tick is a millisecond, and no clock shows 0. */
STAND_IN(int, clock_gettime, (clockid_t clock, struct timespec *now))
{
    (void)clock;
    *now = clock_timespec(SECOND + world.now * MILLISECOND);
    return 0;
}

/* The simulator takes the thread's turns. */
STAND_IN(convoy_status, process_start_thread,
         (pthread_t * thread, const char *name, void *(*run)(void *), void *argument))
{
    (void)thread, (void)name, (void)run, (void)argument;
    return CONVOY_OK;
}

STAND_IN(int, pthread_join, (pthread_t thread, void **result))
{
    (void)thread, (void)result;
    return 0;
}

STAND_IN(void, randombytes_buf, (void *bytes, size_t size))
{
    memset(bytes, 0, size);
}
