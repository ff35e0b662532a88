/* UCX's listener listens only while a rail opens. Even then, UCX reads no byte of a connection
 * until what has come on it ends in the key. Only members are told that, so an address that
 * strangers share, such as loopback, gets them nowhere.
 *
 * A socket filter would be simpler, but Linux allows one on TCP only with CAP_NET_ADMIN. */
#include "gate.h"

#include "base/error.h"
#include "base/macros.h"
#include "base/text.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* More than UCX's opening and a greeting. */
enum { MOST_BEFORE_KEY = 256 };

/* ---- Callers ---- */

/* Disconnecting drops what has arrived, so UCX finds only a reset, and frees its endpoint. */
static bool hang_up(int fd)
{
    struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    bool is_empty = connect(fd, &nowhere, sizeof nowhere) == 0;
    shutdown(fd, SHUT_RDWR);
    return is_empty;
}

/* Changing an entry needs no memory, so these two cannot fail. */
static void hide(const struct gate *gate, struct caller caller)
{
    caller.entry.events = EPOLLONESHOT;
    epoll_ctl(gate->epoll_fd, EPOLL_CTL_MOD, caller.fd, &caller.entry);
}

static void show(const struct gate *gate, struct caller caller)
{
    epoll_ctl(gate->epoll_fd, EPOLL_CTL_MOD, caller.fd, &caller.entry);
}

static void turn_away(struct gate *gate, struct caller caller)
{
    if (hang_up(caller.fd))
        show(gate, caller);
    gate->turned_away++;
}

static void admit(struct gate *gate, struct caller caller, const char *said, size_t size)
{
    uint64_t name = 0;
    if (size >= sizeof name)
        memcpy(&name, said + size - sizeof name, sizeof name);
    if (gate->note_admission)
        gate->note_admission(gate, caller.fd, name);
    show(gate, caller);
}

/* False if it has yet to say enough. */
static bool judge(struct gate *gate, struct caller caller)
{
    char said[MOST_BEFORE_KEY];
    ssize_t size = recv(caller.fd, said, sizeof said, MSG_PEEK | MSG_DONTWAIT);
    if (size >= (ssize_t)sizeof gate->key &&
        memcmp(said + size - sizeof gate->key, &gate->key, sizeof gate->key) == 0)
        admit(gate, caller, said, (size_t)size - sizeof gate->key);
    else if (size == 0 || size == sizeof said || (size < 0 && errno != EAGAIN))
        turn_away(gate, caller);
    else
        return false;
    return true;
}

void gate_screen(struct gate *gate, struct caller caller)
{
    hide(gate, caller);
    if (judge(gate, caller))
        return;
    if (gate->held_count == MAX_CALLERS) {
        if (!judge(gate, gate->held[0]))
            turn_away(gate, gate->held[0]);
        memmove(gate->held, gate->held + 1, (size_t)--gate->held_count * sizeof *gate->held);
    }
    gate->held[gate->held_count++] = caller;
}

void gate_tend(struct gate *gate)
{
    int kept = 0;
    for (int i = 0; i < gate->held_count; i++)
        if (!judge(gate, gate->held[i]))
            gate->held[kept++] = gate->held[i];
    gate->held_count = kept;
}

/* ---- The listener ---- */

static bool set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

/* This resets the connections that wait. Nobody else can bind the port meanwhile. */
static bool shut(const struct gate *gate)
{
    set_option(gate->listener, SOL_SOCKET, SO_REUSEADDR, false);
    return shutdown(gate->listener, SHUT_RD) == 0;
}

/* The rails that it has accepted before use its port too, and have inherited this option. UCX
 * accepts all that wait at once, so strangers get an eighth of the descriptors. */
static bool open_up(const struct gate *gate)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    return set_option(gate->listener, SOL_SOCKET, SO_REUSEADDR, true) &&
           listen(gate->listener, gate->passes + (int)MIN(limit.rlim_cur / 8, 1024)) == 0;
}

static bool fail_gate(void)
{
    error_record(CONVOY_ANY_PEER, "cannot keep strangers from UCX's port: %s", text_errno(errno));
    return false;
}

static bool listens_at(int fd, const struct ip *address, int port)
{
    union {
        struct sockaddr any;
        struct sockaddr_in6 v6; /* the port is at the same place in both families */
    } local = {0};
    int listens = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) != 0 ||
        !listens || getsockname(fd, &local.any, &(socklen_t){sizeof local}) != 0)
        return false;
    struct ip ip = ip_of(&local.any);
    return ip.size == address->size && memcmp(ip.bytes, address->bytes, ip.size) == 0 &&
           ntohs(local.v6.sin6_port) == port;
}

static int find_listener(const struct ip *address, int port)
{
    enum { MOST_SEARCHED = 1 << 20 };
    struct rlimit limit = {MOST_SEARCHED, MOST_SEARCHED};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (int fd = 0; (rlim_t)fd < MIN(limit.rlim_cur, MOST_SEARCHED); fd++)
        if (listens_at(fd, address, port))
            return fd;
    errno = EADDRNOTAVAIL;
    return -1;
}

bool gate_install(struct gate *gate, const struct ip *address, int port, int epoll_fd)
{
    struct stat status;
    struct sockaddr_storage local;
    socklen_t size = sizeof local;
    *gate = (struct gate){.listener = find_listener(address, port), .epoll_fd = epoll_fd};
    if (gate->listener < 0 || fstat(gate->listener, &status) != 0 ||
        getsockname(gate->listener, (struct sockaddr *)&local, &size) != 0 || !shut(gate) ||
        getentropy(&gate->key, sizeof gate->key) != 0)
        return fail_gate();
    gate->inode = status.st_ino;
    /* The kernel then keeps the mute to itself for some seconds. */
    set_option(gate->listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 3);
    /* Shutting has given up a port that the kernel chose. One that was asked for is still bound. */
    return bind(gate->listener, (struct sockaddr *)&local, size) == 0 || errno == EINVAL ||
           fail_gate();
}

bool gate_admit(struct gate *gate, bool *pass)
{
    gate->passes++;
    *pass = true;
    return open_up(gate) || fail_gate();
}

void gate_withdraw(struct gate *gate, bool *pass)
{
    if (!*pass)
        return;
    *pass = false;
    if (--gate->passes > 0)
        return;
    if (gate->listener >= 0)
        shut(gate);
    while (gate->held_count > 0)
        turn_away(gate, gate->held[--gate->held_count]);
}

unsigned gate_waiting(const struct gate *gate)
{
    struct tcp_info info = {0};
    if (gate->passes == 0 ||
        poll(&(struct pollfd){.fd = gate->listener, .events = POLLIN}, 1, 0) == 0)
        return 0;
    if (getsockopt(gate->listener, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
        return 1;
    return info.tcpi_unacked; /* which for a listener is the length of its queue */
}

bool gate_is_gone(const struct gate *gate)
{
    struct stat status;
    return fstat(gate->listener, &status) != 0 || status.st_ino != gate->inode;
}
