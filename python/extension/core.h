/* convoy._core: the C interface as flat methods of one type, for the package's classes to call.
 *
 * It adds what Python needs and C leaves to the caller: no order of calls, drops and threads can
 * free what is in use, tensors live as long as their operations, and signals end a wait. All of its
 * own state is guarded by the GIL. */
#ifndef CONVOY_PYTHON_CORE_H
#define CONVOY_PYTHON_CORE_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
/* 3.11 and 3.12 take a '#' format only by these names, which the headers of 3.13 no longer use. */
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT
#define PyObject_CallFunction _PyObject_CallFunction_SizeT
#include <Python.h>
#undef Py_RETURN_NONE /* in the headers of 3.12 it skips a reference that 3.11 counts */

#include "base/list.h"

#include <convoy.h>

/* ---- calls.c ---- */

/* From convoy._errors: makes an exception of a status, a text and a peer. */
extern PyObject *make_error;

/* These raise, and return NULL. */
PyObject *raise_error(convoy_status status, const char *text, convoy_id peer);
PyObject *raise_status(convoy_status status);
PyObject *raise_text(convoy_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* A call into the library without the GIL. Signal handlers run while it is blocked, and it gives up
 * if one raises, or if another thread closes its handle. */
struct call {
    struct handle *handle; /* may be NULL */
    PyThreadState *thread;
    bool raised;
};

void call_begin(struct call *call, struct handle *handle);

/* False if there is an exception: a signal handler's, or else that of `status`. */
bool call_end(struct call *call, convoy_status status);

/* Python code may run between these. One that raises ends the call. */
void call_pause(struct call *call);
void call_resume(struct call *call);

/* For PyArg_ParseTuple: an id or a tag, where None is any. */
int parse_id(PyObject *object, void *id);

/* ---- tensors.c ---- */

enum access { READ, WRITE };

/* Descriptors, and the exports that keep their memory alive. */
struct tensors {
    size_t count;
    PyObject **exports;
    convoy_tensor items[];
};

bool tensors_prepare(void);
struct tensors *tensors_create(size_t capacity);
void tensors_free(struct tensors *tensors);

/* Both append, or raise. `argument` is the name for errors. */
bool tensors_add(struct tensors *tensors, PyObject *object, enum access access,
                 const char *argument);
bool tensors_add_all(struct tensors *tensors, PyObject *tuple, enum access access,
                     const char *argument);

/* ---- handles.c ---- */

enum kind { MEMBER, GROUP, REQUEST, MESSAGE, PLAN, FEED, BLOCK };

/* One of the library's objects. Groups and unfinished requests are kept by their member; the others
 * go with their last reference. */
struct handle {
    PyObject ob_base;
    enum kind kind;
    void *pointer;         /* NULL once it is freed */
    struct handle *parent; /* a plan's group, or else the member */
    struct list node, children, requests;
    int users;    /* calls under way on it or its children */
    bool closing; /* no new call may use it, and the last one frees it */
    bool awaited; /* of a member: the thread that closes it will free it instead */
    struct tensors *tensors;
    convoy_envelope envelope; /* of a receive */
    convoy_status status;     /* of a request that has ended */
    convoy_id error_peer;
    char *error;
    int linger_ms;   /* of a group: how long freeing it may wait for the others */
    Py_ssize_t size; /* of a block */
    pid_t process;   /* of a member */
};

extern PyTypeObject *handle_type;

/* It is made before the library's object, so that nothing can fail in between. */
struct handle *handle_create(enum kind kind, struct handle *parent);

/* Gives the handle its object if there is one, and returns it if `succeeded`. */
PyObject *handle_conclude(struct handle *handle, void *pointer, bool succeeded);

/* For an object that the library has freed by itself. */
void handle_forget(struct handle *handle);

void handle_dealloc(PyObject *object);

static inline struct handle *member_of(struct handle *handle)
{
    while (handle->parent)
        handle = handle->parent;
    return handle;
}

bool handle_is_closing(const struct handle *handle);

/* Keeps the object from being freed until handle_release, or raises. */
bool handle_use(struct handle *handle, enum kind kind);
void handle_release(struct handle *handle);

/* Frees the object, once the calls under way on it have given up. False if that raised. */
bool handle_close(struct handle *handle);

/* Collects some requests that have ended after their owners dropped them. */
void handle_sweep(struct handle *member);

PyObject *handle_run(struct handle *handle, enum kind kind,
                     PyObject *(*body)(struct handle *self, PyObject *args), PyObject *args);

/* ---- requests.c ---- */

/* A call that either blocks or makes a request. */
struct operation {
    struct call call;
    struct tensors *tensors;
    struct handle *handle;               /* the request's, if there is to be one */
    convoy_request *started, **request;  /* pass `request` to the library */
    convoy_envelope received, *envelope; /* and `envelope` */
};

/* Makes room for `capacity` tensors. The caller adds them, and begins `call` or abandons it all. */
bool operation_init(struct operation *operation, struct handle *on, bool starts, size_t capacity);
PyObject *operation_abandon(struct operation *operation);

/* All of the above, for one tensor or a tuple of them. */
bool operation_begin(struct operation *operation, struct handle *on, bool starts, PyObject *tensor,
                     enum access access);
bool operation_begin_all(struct operation *operation, struct handle *on, bool starts,
                         PyObject *tensors, enum access access);

/* Ends `call`. Returns the request, or else what `outcome` would. */
PyObject *operation_end(struct operation *operation, convoy_status status);

/* For an operation without tensors. */
bool operation_begin_bare(struct operation *operation, struct handle *on, bool starts);

/* ---- transfers.c ---- */

/* Ends a call that may have claimed a message for `handle`, and describes that. */
PyObject *message_conclude(struct handle *handle, struct call *call, convoy_status status,
                           convoy_message *const *message);

/* ---- collectives.c ---- */

/* As call_begin, for a call that takes a place among its group's collectives, whatever it returns.
 */
void call_begin_collective(struct call *call, struct handle *group);

/* ---- What module.c lists; _core.pyi has the signatures ---- */

/* clang-format off */
#define FUNCTIONS(X) X(init) X(init_mpi) X(create) X(join) X(wait_any) X(places_taken) X(version)
#define METHODS(X) \
    X(leave) X(identity) X(interrupt) X(members) X(name_of) X(path_to) X(path_report) X(placement) \
    X(next_event) X(event_fd) X(allocate) X(info_of) X(find) \
    X(send_tensor) X(recv_tensor) X(send_message) X(probe) X(recv_message) \
    X(await_message) X(unclaim) \
    X(create_feed) X(publish) X(subscribe) X(fetch) X(await_version) \
    X(outcome) X(cancel) X(notify) X(release) \
    X(world) X(enter) X(create_group) X(split) X(rank) X(size) X(id_of) X(to_mpi) \
    X(set_timeout) X(peer_counters) X(group_counters) X(straggler) X(group_probe) \
    X(commit) X(retire) X(sync_needed) X(sync_state) \
    X(group_send) X(group_recv) X(create_plan) X(start_plan) X(wait_plan) \
    X(collective) X(allreduce_list) X(refuse)
/* clang-format on */

#define UNUSED __attribute__((unused))
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define FUNCTION(name) PyObject *python_##name(UNUSED PyObject *self, UNUSED PyObject *args)

/* A method for one kind of handle, which is in use while it runs. */
#define METHOD(name, kind)                                                 \
    static PyObject *name##_body(struct handle *self, PyObject *args);     \
    FUNCTION(name)                                                         \
    {                                                                      \
        return handle_run((struct handle *)self, kind, name##_body, args); \
    }                                                                      \
    static PyObject *name##_body(struct handle *self, UNUSED PyObject *args)

#define DECLARE(name) FUNCTION(name);
FUNCTIONS(DECLARE)
METHODS(DECLARE)

#endif
