/* Tells event loops of the ends of their requests: see convoy_notify. */
#include "member/request.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

struct notice {
    struct list node;
    int fd;
    uint64_t token;
};

/* False if the descriptor has no room. */
static bool deliver(const struct notice *notice)
{
    return write(notice->fd, &notice->token, sizeof notice->token) >= 0 || errno != EAGAIN;
}

/* Writes as many as there is room for. A full descriptor is tried once for a run of its notices. */
void notices_retry(convoy_member *member)
{
    int full = -1;
    list_each_safe (struct notice, notice, &member->requests.notices, node) {
        if (notice->fd == full || !deliver(notice)) {
            full = notice->fd;
            continue;
        }
        list_remove(&notice->node);
        free(notice);
    }
}

void notices_give(convoy_request *request)
{
    struct notice *notice = request->notice;
    request->notice = NULL;
    if (!deliver(notice))
        list_append(&request->member->requests.notices, &notice->node);
    else
        free(notice);
}

convoy_status notices_ask(convoy_request *request, int fd, uint64_t token)
{
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || !(flags & O_NONBLOCK) || (flags & O_ACCMODE) == O_RDONLY)
        return fail(CONVOY_ERR_ARGUMENT,
                    "argument `fd` is %d, which is not open for non-blocking writes", fd);
    if (request->notice)
        return fail(CONVOY_ERR_ARGUMENT, "argument `request` has a descriptor to notify already");
    if (!(request->notice = malloc(sizeof *request->notice)))
        return fail_memory();
    *request->notice = (struct notice){.fd = fd, .token = token};
    if (request->done)
        notices_give(request);
    return CONVOY_OK;
}

void notices_destroy(convoy_member *member)
{
    list_each_safe (struct notice, notice, &member->requests.notices, node) {
        deliver(notice);
        free(notice);
    }
}
