/* The calls that can fail, and how each does. The linker sends the library's own calls here, and
 * not those of UCX or the C library: see the makefile. */
#include "scarcity.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <hwloc.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <ucp/api/ucp.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments form declarations. */
#define WRAP(type, name, parameters) \
    type __real_##name parameters;   \
    type __wrap_##name parameters;   \
    type __wrap_##name parameters

#define FAILS(name, resource, error) (inject_fails(#name, resource) && (errno = (error), true))

#define CALL(type, name, parameters, arguments, resource, error, failure)        \
    WRAP(type, name, parameters)                                                 \
    {                                                                            \
        return FAILS(name, resource, error) ? failure : __real_##name arguments; \
    }

#define SYSTEM(name, parameters, arguments, resource, error) \
    CALL(int, name, parameters, arguments, resource, error, -1)

#define ALLOCATOR(name, parameters, arguments)                                                   \
    WRAP(void *, name, parameters)                                                               \
    {                                                                                            \
        return FAILS(name, MEMORY, ENOMEM) ? NULL : inject_hold(#name, __real_##name arguments); \
    }

/* It returns 0, and stores what must be released in *made. */
#define MAKER(type, name, parameters, arguments, failure)                              \
    WRAP(type, name, parameters)                                                       \
    {                                                                                  \
        type status = FAILS(name, MEMORY, ENOMEM) ? failure : __real_##name arguments; \
        if (status == 0)                                                               \
            inject_hold(#name, *made);                                                 \
        return status;                                                                 \
    }

#define RELEASER(type, name, parameters, arguments) \
    WRAP(type, name, parameters)                    \
    {                                               \
        inject_release(thing);                      \
        return __real_##name arguments;             \
    }

#define FREER(name, parameters, arguments) \
    WRAP(void, name, parameters)           \
    {                                      \
        inject_release(thing);             \
        __real_##name arguments;           \
    }

#define UCX(name, parameters, arguments) \
    CALL(ucs_status_t, name, parameters, arguments, OTHER, ENOMEM, UCS_ERR_NO_MEMORY)

#define UCX_MAKER(name, parameters, arguments) \
    MAKER(ucs_status_t, name, parameters, arguments, UCS_ERR_NO_MEMORY)
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */

/* ---- Memory ---- */

ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
ALLOCATOR(strdup, (const char *text), (text))
FREER(free, (void *thing), (thing))
CALL(void *, tsearch, (const void *key, void **root, int (*compare)(const void *, const void *)),
     (key, root, compare), MEMORY, ENOMEM, NULL)

/* What was there before the trial stays out of the account. */
WRAP(void *, realloc, (void *old, size_t size))
{
    if (FAILS(realloc, MEMORY, ENOMEM))
        return NULL;
    bool counts = !old || inject_release(old);
    void *memory = __real_realloc(old, size);
    return counts ? inject_hold("realloc", memory) : memory;
}

WRAP(void *, reallocarray, (void *old, size_t count, size_t size))
{
    if (FAILS(reallocarray, MEMORY, ENOMEM))
        return NULL;
    inject_release(old);
    return inject_hold("reallocarray", __real_reallocarray(old, count, size));
}

/* ---- Files ---- */

WRAP(int, open, (const char *path, int flags, ...))
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return FAILS(open, DESCRIPTORS, EMFILE) ? -1 : __real_open(path, flags, mode);
}

CALL(FILE *, fopen, (const char *path, const char *mode), (path, mode), DESCRIPTORS, EMFILE, NULL)
CALL(FILE *, fmemopen, (void *bytes, size_t size, const char *mode), (bytes, size, mode), MEMORY,
     ENOMEM, NULL)
CALL(ssize_t, read, (int fd, void *bytes, size_t size), (fd, bytes, size), OTHER, ENOMEM, -1)
CALL(ssize_t, write, (int fd, const void *bytes, size_t size), (fd, bytes, size), OTHER, ENOSPC, -1)
CALL(char *, getcwd, (char *path, size_t size), (path, size), OTHER, ENOMEM, NULL)
SYSTEM(mkostemp, (char *path, int flags), (path, flags), DESCRIPTORS, EMFILE)
SYSTEM(rename, (const char *from, const char *to), (from, to), OTHER, ENOSPC)
SYSTEM(stat, (const char *path, struct stat *status), (path, status), OTHER, ENOMEM)
SYSTEM(scandir, (const char *path, struct dirent ***entries, void *filter, void *compare),
       (path, entries, filter, compare), DESCRIPTORS, EMFILE)

/* ---- Sockets ---- */

SYSTEM(socket, (int family, int type, int protocol), (family, type, protocol), DESCRIPTORS, EMFILE)
SYSTEM(accept4, (int fd, void *address, socklen_t *size, int flags), (fd, address, size, flags),
       DESCRIPTORS, EMFILE)
SYSTEM(bind, (int fd, const void *address, socklen_t size), (fd, address, size), OTHER, EADDRINUSE)
SYSTEM(listen, (int fd, int backlog), (fd, backlog), OTHER, EADDRINUSE)
SYSTEM(connect, (int fd, const void *address, socklen_t size), (fd, address, size), OTHER,
       EADDRNOTAVAIL)
SYSTEM(getsockname, (int fd, void *address, socklen_t *size), (fd, address, size), OTHER, ENOBUFS)
SYSTEM(setsockopt, (int fd, int level, int name, const void *value, socklen_t size),
       (fd, level, name, value, size), OTHER, ENOBUFS)
CALL(ssize_t, send, (int fd, const void *bytes, size_t size, int flags), (fd, bytes, size, flags),
     OTHER, ENOBUFS, -1)
CALL(ssize_t, recv, (int fd, void *bytes, size_t size, int flags), (fd, bytes, size, flags), OTHER,
     ENOMEM, -1)
SYSTEM(poll, (struct pollfd *fds, nfds_t count, int timeout), (fds, count, timeout), OTHER, ENOMEM)
SYSTEM(eventfd, (unsigned value, int flags), (value, flags), DESCRIPTORS, EMFILE)
SYSTEM(epoll_create1, (int flags), (flags), DESCRIPTORS, EMFILE)
SYSTEM(epoll_wait, (int fd, struct epoll_event *events, int count, int timeout),
       (fd, events, count, timeout), OTHER, EINTR)
MAKER(int, getifaddrs, (struct ifaddrs **made), (made), -1)
FREER(freeifaddrs, (struct ifaddrs *thing), (thing))
MAKER(int, getaddrinfo, (const char *host, const char *port, const struct addrinfo *hints,
      struct addrinfo **made), (host, port, hints, made), EAI_MEMORY)
FREER(freeaddrinfo, (struct addrinfo *thing), (thing))

/* Only adding takes memory, and counts against fs.epoll.max_user_watches. */
WRAP(int, epoll_ctl, (int set, int operation, int fd, struct epoll_event *event))
{
    return operation == EPOLL_CTL_ADD && FAILS(epoll_ctl, DESCRIPTORS, ENOSPC)
               ? -1 : __real_epoll_ctl(set, operation, fd, event);
}

/* ---- The process and its host ---- */

CALL(int, pthread_create, (pthread_t *thread, const pthread_attr_t *attributes,
     void *(*run)(void *), void *argument), (thread, attributes, run, argument), OTHER, EAGAIN, EAGAIN)
SYSTEM(sched_getaffinity, (pid_t pid, size_t size, cpu_set_t *set), (pid, size, set), OTHER, EINVAL)
SYSTEM(gethostname, (char *name, size_t size), (name, size), OTHER, ENAMETOOLONG)
SYSTEM(sodium_init, (void), (), OTHER, EIO)
SYSTEM(hwloc_topology_init, (hwloc_topology_t *topology), (topology), MEMORY, ENOMEM)
SYSTEM(hwloc_topology_load, (hwloc_topology_t topology), (topology), MEMORY, ENOMEM)
ALLOCATOR(hwloc_bitmap_alloc, (void), ())
FREER(hwloc_bitmap_free, (hwloc_bitmap_t thing), (thing))

/* ---- UCX ---- */

UCX_MAKER(ucp_config_read, (const char *prefix, const char *file, ucp_config_t **made),
          (prefix, file, made))
FREER(ucp_config_release, (ucp_config_t *thing), (thing))
UCX(ucp_config_modify, (ucp_config_t *config, const char *key, const char *value),
    (config, key, value))
UCX_MAKER(ucp_init_version, (unsigned major, unsigned minor, const ucp_params_t *parameters,
          const ucp_config_t *config, ucp_context_h *made), (major, minor, parameters, config, made))
FREER(ucp_cleanup, (ucp_context_h thing), (thing))
UCX_MAKER(ucp_worker_create, (ucp_context_h context, const ucp_worker_params_t *parameters,
          ucp_worker_h *made), (context, parameters, made))
FREER(ucp_worker_destroy, (ucp_worker_h thing), (thing))
UCX_MAKER(ucp_worker_get_address, (ucp_worker_h worker, ucp_address_t **made, size_t *size),
          (worker, made, size))
FREER(ucp_worker_release_address, (ucp_worker_h worker, ucp_address_t *thing), (worker, thing))
UCX(ucp_worker_get_efd, (ucp_worker_h worker, int *fd), (worker, fd))
UCX(ucp_worker_arm, (ucp_worker_h worker), (worker))
UCX(ucp_worker_set_am_recv_handler, (ucp_worker_h worker, const ucp_am_handler_param_t *handler),
    (worker, handler))
UCX_MAKER(ucp_mem_map, (ucp_context_h context, const ucp_mem_map_params_t *parameters,
          ucp_mem_h *made), (context, parameters, made))
RELEASER(ucs_status_t, ucp_mem_unmap, (ucp_context_h context, ucp_mem_h thing), (context, thing))
UCX_MAKER(ucp_rkey_pack, (ucp_context_h context, ucp_mem_h memory, void **made, size_t *size),
          (context, memory, made, size))
FREER(ucp_rkey_buffer_release, (void *thing), (thing))
UCX_MAKER(ucp_ep_rkey_unpack, (ucp_ep_h endpoint, const void *packed, ucp_rkey_h *made),
          (endpoint, packed, made))
FREER(ucp_rkey_destroy, (ucp_rkey_h thing), (thing))
UCX(ucp_rkey_ptr, (ucp_rkey_h key, uint64_t address, void **pointer), (key, address, pointer))
UCX(ucp_ep_create, (ucp_worker_h worker, const ucp_ep_params_t *parameters, ucp_ep_h *endpoint),
    (worker, parameters, endpoint))
CALL(ucs_status_ptr_t, ucp_am_send_nbx, (ucp_ep_h endpoint, unsigned id, const void *header,
     size_t header_size, const void *bytes, size_t size, const ucp_request_param_t *parameters),
     (endpoint, id, header, header_size, bytes, size, parameters), OTHER, ENOMEM,
     UCS_STATUS_PTR(UCS_ERR_NO_MEMORY)) /* NOLINT(performance-no-int-to-ptr) */
