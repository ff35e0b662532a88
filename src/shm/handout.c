/* A driver's descriptor cannot be opened through /proc, and pidfd_getfd takes the right to trace
 * its owner. That leaves a socket. Its name is abstract, so that a kill leaves nothing behind; such
 * a name has no permissions, so each end asks the kernel who the other is. */
#include "shm/handout.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stddef.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* One byte, with a descriptor beside it. */
struct parcel {
    struct msghdr header;
    struct iovec part;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void wrap(struct parcel *parcel)
{
    *parcel = (struct parcel){.header = {.msg_iov = &parcel->part,
                                         .msg_iovlen = 1,
                                         .msg_control = parcel->control,
                                         .msg_controllen = sizeof parcel->control},
                              .part = {&parcel->byte, 1}};
}

static socklen_t address_of(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    char *text = address->sun_path + 1;
    text_format(text, sizeof address->sun_path - 1, "convoy-window-%016" PRIx64, name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text));
}

static int open_socket(void)
{
    process_guard_begin();
    return process_guard_end(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

static void close_socket(int connection)
{
    int error = errno;
    process_close_guarded(connection);
    errno = error;
}

static bool is_own_user(int connection)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
        return false;
    errno = EACCES;
    return peer.uid == geteuid();
}

static void give(int connection, int descriptor)
{
    struct parcel parcel;
    wrap(&parcel);
    struct cmsghdr *rights = (struct cmsghdr *)parcel.control;
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof descriptor), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    sendmsg(connection, &parcel.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void *serve(void *argument)
{
    const struct handout *handout = argument;
    for (;;) {
        int connection = accept4(handout->socket, NULL, NULL, SOCK_CLOEXEC);
        if (connection >= 0) {
            if (is_own_user(connection))
                give(connection, handout->descriptor);
            close(connection);
        } else if (handout->is_closing) {
            return NULL;
        } else {
            usleep(10000);
        }
    }
}

bool handout_open(struct handout *handout, int descriptor)
{
    struct sockaddr_un address;
    *handout = (struct handout){.descriptor = descriptor};
    if (getrandom(&handout->name, sizeof handout->name, 0) < 0 ||
        (handout->socket = open_socket()) < 0)
        return false;
    handout->name |= 1;
    socklen_t size = address_of(handout->name, &address);
    if (bind(handout->socket, (struct sockaddr *)&address, size) == 0 &&
        listen(handout->socket, SOMAXCONN) == 0) {
        if (process_start_thread(&handout->thread, "convoy-handout", serve, handout) == CONVOY_OK)
            return true;
        errno = EAGAIN;
    }
    close_socket(handout->socket);
    return false;
}

void handout_close(struct handout *handout)
{
    handout->is_closing = true;
    shutdown(handout->socket, SHUT_RDWR);
    pthread_join(handout->thread, NULL);
    close_socket(handout->socket);
}

static int take(int connection)
{
    struct parcel parcel;
    wrap(&parcel);
    ssize_t size;
    while ((size = recvmsg(connection, &parcel.header, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
        continue;
    const struct cmsghdr *rights = size > 0 ? CMSG_FIRSTHDR(&parcel.header) : NULL;
    int descriptor = -1;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    else if (size >= 0)
        errno = size > 0 ? EMFILE : EACCES;
    return descriptor;
}

int handout_fetch(uint64_t name)
{
    static const struct timeval patience = {.tv_sec = 2};
    struct sockaddr_un address;
    socklen_t size = address_of(name, &address);
    int connection = open_socket(), descriptor = -1;
    if (connection < 0)
        return -1;
    if (setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
        setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
        connect(connection, (struct sockaddr *)&address, size) == 0 && is_own_user(connection))
        descriptor = take(connection);
    close_socket(connection);
    return descriptor;
}
