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
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <uct/api/uct.h>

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

SYSTEM(shmctl, (int id, int command, struct shmid_ds *status), (id, command, status), OTHER, ENOMEM)
CALL(void *, shmat, (int id, const void *address, int flags), (id, address, flags), MEMORY, ENOMEM,
     MAP_FAILED)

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
SYSTEM(getentropy, (void *bytes, size_t size), (bytes, size), OTHER, EIO)
SYSTEM(sodium_init, (void), (), OTHER, EIO)
SYSTEM(hwloc_topology_init, (hwloc_topology_t *topology), (topology), MEMORY, ENOMEM)
SYSTEM(hwloc_topology_load, (hwloc_topology_t topology), (topology), MEMORY, ENOMEM)
ALLOCATOR(hwloc_bitmap_alloc, (void), ())
FREER(hwloc_bitmap_free, (hwloc_bitmap_t thing), (thing))

/* ---- UCX ---- */

UCX_MAKER(uct_query_components, (uct_component_h **made, unsigned *count), (made, count))
FREER(uct_release_component_list, (uct_component_h *thing), (thing))
UCX_MAKER(uct_md_config_read, (uct_component_h component, const char *prefix, const char *file,
          uct_md_config_t **made), (component, prefix, file, made))
UCX_MAKER(uct_md_iface_config_read, (uct_md_h domain, const char *name, const char *prefix,
          const char *file, uct_iface_config_t **made), (domain, name, prefix, file, made))
FREER(uct_config_release, (void *thing), (thing))
UCX(uct_config_modify, (void *config, const char *key, const char *value), (config, key, value))
UCX_MAKER(uct_md_open, (uct_component_h component, const char *name, const uct_md_config_t *config,
          uct_md_h *made), (component, name, config, made))
FREER(uct_md_close, (uct_md_h thing), (thing))
UCX_MAKER(ucs_async_context_create, (ucs_async_mode_t mode, ucs_async_context_t **made),
          (mode, made))
FREER(ucs_async_context_destroy, (ucs_async_context_t *thing), (thing))
UCX_MAKER(uct_worker_create, (ucs_async_context_t *async, ucs_thread_mode_t mode,
          uct_worker_h *made), (async, mode, made))
FREER(uct_worker_destroy, (uct_worker_h thing), (thing))
UCX_MAKER(uct_iface_open, (uct_md_h domain, uct_worker_h worker,
          const uct_iface_params_t *parameters, const uct_iface_config_t *config, uct_iface_h *made),
          (domain, worker, parameters, config, made))
FREER(uct_iface_close, (uct_iface_h thing), (thing))
UCX(uct_iface_query, (uct_iface_h interface, uct_iface_attr_t *attributes), (interface, attributes))
UCX(uct_iface_event_fd_get, (uct_iface_h interface, int *fd), (interface, fd))
UCX(uct_iface_set_am_handler, (uct_iface_h interface, uint8_t id, uct_am_callback_t handler,
    void *argument, uint32_t flags), (interface, id, handler, argument, flags))
UCX_MAKER(uct_ep_create, (const uct_ep_params_t *parameters, uct_ep_h *made), (parameters, made))
FREER(uct_ep_destroy, (uct_ep_h thing), (thing))
UCX(uct_ep_get_address, (uct_ep_h endpoint, uct_ep_addr_t *address), (endpoint, address))
UCX(uct_ep_connect_to_ep, (uct_ep_h endpoint, const uct_device_addr_t *device,
    const uct_ep_addr_t *address), (endpoint, device, address))
