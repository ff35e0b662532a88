/* Reaches a worker's TCP connections, which UCX does not expose.
 *
 * A worker's event descriptor is an epoll set of its interfaces' epoll sets, and those hold its
 * sockets and nobody else's. The kernel lists a set's members in /proc. */
#include "context.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define MEMBER_PREFIX "tfd:"

void ucx_cut_connections(int event_fd)
{
    char line[256];
    text_format(line, sizeof line, "/proc/thread-self/fdinfo/%d", event_fd);
    FILE *members = fopen(line, "re");
    if (!members)
        return;
    while (fgets(line, sizeof line, members)) {
        if (strncmp(line, MEMBER_PREFIX, strlen(MEMBER_PREFIX)) != 0)
            continue;
        int fd = (int)strtol(line + strlen(MEMBER_PREFIX), NULL, 10), listens = 0;
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) != 0)
            ucx_cut_connections(fd);
        else if (!listens)
            shutdown(fd, SHUT_RDWR);
    }
    fclose(members);
}
