/* Finds UCX's TCP listener a port within the setting `port_range`.
 *
 * Given a range, UCX draws from it for ever if none is free. So it is given one port at a time. */
#include "context.h"

#include "base/process.h"
#include "base/text.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

/* Another member's look at a port can make UCX fail on it, and leave no trace. */
enum { UNEXPLAINED_FAILURES = 3 };

/* Like UCX, this does without SO_REUSEADDR, so a connection in TIME_WAIT holds its port. */
static bool is_refused(const struct sockaddr *address, socklen_t size)
{
    process_guard_begin();
    int fd = process_guard_end(socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    bool refused =
        fd >= 0 && bind(fd, address, size) != 0 && (errno == EADDRINUSE || errno == EACCES);
    process_close_guarded(fd);
    return refused;
}

static bool is_taken(int port)
{
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = v4.sin_port};
    return is_refused((struct sockaddr *)&v4, sizeof v4) ||
           is_refused((struct sockaddr *)&v6, sizeof v6);
}

bool ucx_open_in_range(struct ucx *ucx, uint64_t features, struct ucx_option *options, size_t count,
                       const struct settings *settings)
{
    int low = settings->port_low, span = settings->port_high - low + 1, failures = 0;
    for (int i = 0; i < span; i++) {
        /* Members that start together begin at different places. */
        int port = low + (getpid() + i) % span;
        char only[16];
        text_format(only, sizeof only, "%d-%d", port, port);
        options[count - 1] = (struct ucx_option){"TCP", "PORT_RANGE", only, false};
        for (bool taken = is_taken(port); !taken;) {
            if (ucx_open(ucx, features, options, count, &settings->log))
                return true;
            taken = is_taken(port);
            if (!taken && ++failures == UNEXPLAINED_FAILURES)
                return false;
        }
    }
    error_record(CONVOY_ANY_PEER,
                 "no port of %d-%d is free (setting `port_range`; a job that has ended can hold "
                 "its ports for another minute)",
                 low, settings->port_high);
    return false;
}
