/* When the library's objects are freed: never under a call, and never twice. */
#include "core.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SWEPT_PER_CALL = 2 }; /* more than a call can add */

PyTypeObject *handle_type;

/* Uses by this thread. A signal handler that finds some must not wait for them to end. */
static _Thread_local int own_uses;

static bool is_kept_by_parent(const struct handle *handle)
{
    return handle->kind == GROUP || handle->kind == REQUEST;
}

struct handle *handle_create(enum kind kind, struct handle *parent)
{
    struct handle *handle = (struct handle *)PyType_GenericAlloc(handle_type, 0);
    if (!handle)
        return NULL;
    handle->kind = kind;
    handle->linger_ms = -1;
    handle->parent = parent;
    Py_XINCREF((PyObject *)parent);
    list_init(&handle->node);
    list_init(&handle->children);
    list_init(&handle->requests);
    if (kind == MEMBER)
        handle->process = getpid();
    return handle;
}

PyObject *handle_conclude(struct handle *handle, void *pointer, bool succeeded)
{
    struct handle *parent = handle->parent;
    handle->pointer = pointer;
    if (pointer && parent) {
        list_append(handle->kind == REQUEST ? &parent->requests : &parent->children, &handle->node);
        if (is_kept_by_parent(handle))
            Py_INCREF((PyObject *)handle);
    }
    if (succeeded && pointer)
        return (PyObject *)handle;
    Py_DECREF((PyObject *)handle);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

/* Dropping tensors can run any Python code, so a walk over a list must start anew after this. */
void handle_forget(struct handle *handle)
{
    struct tensors *tensors = handle->tensors;
    bool kept = is_kept_by_parent(handle) && !list_empty(&handle->node);
    handle->pointer = NULL;
    handle->tensors = NULL;
    handle->closing = true;
    list_remove(&handle->node);
    if (kept)
        Py_DECREF((PyObject *)handle);
    tensors_free(tensors);
}

static void forget_family(struct handle *handle)
{
    Py_INCREF((PyObject *)handle);
    while (!list_empty(&handle->requests))
        handle_forget(list_first(&handle->requests, struct handle, node));
    while (!list_empty(&handle->children))
        forget_family(list_first(&handle->children, struct handle, node));
    handle_forget(handle);
    Py_DECREF((PyObject *)handle);
}

/* A request that has not ended is left for convoy_leave to abandon. */
static void collect(struct handle *request, convoy_request *pointer)
{
    bool done;
    convoy_status status = convoy_test(pointer, &done);
    if (status == CONVOY_OK && !done)
        status =
            convoy_set_error(CONVOY_ERR_CANCELLED, "the member left before the operation ended");
    request->status = status;
    if (status != CONVOY_OK) {
        request->error = strdup(convoy_last_error());
        request->error_peer = convoy_last_error_peer();
    }
}

/* Frees the library's objects below the handle, and its own unless that is a member or a group. No
 * Python code runs, so no other thread sees it half done. */
static void free_objects(struct handle *handle)
{
    void *pointer = handle->pointer;
    handle->pointer = NULL;
    handle->closing = true;
    list_each (struct handle, request, &handle->requests, node)
        free_objects(request);
    /* What a member's end takes along by itself, its peers need not hear of. */
    list_each (struct handle, child, &handle->children, node) {
        if (child->kind != PLAN && child->kind != FEED)
            child->pointer = NULL;
        free_objects(child);
    }
    if (!pointer)
        return;
    if (handle->kind == REQUEST)
        collect(handle, pointer);
    else if (handle->kind == MESSAGE)
        convoy_message_discard(pointer);
    else if (handle->kind == PLAN)
        convoy_plan_free(pointer);
    else if (handle->kind == FEED)
        convoy_feed_free(pointer);
    else if (handle->kind == BLOCK)
        convoy_free(handle->parent->pointer, pointer);
}

static void add_use(struct handle *handle)
{
    for (; handle; handle = handle->parent)
        handle->users++;
    own_uses++;
}

/* Freeing a group or a plan may wait for other members, so it is a call like any other. */
static bool free_by_call(struct handle *handle)
{
    list_each (struct handle, plan, &handle->children, node)
        free_objects(plan);
    struct call call;
    add_use(handle);
    call_begin(&call, handle->parent);
    if (handle->kind == GROUP)
        convoy_group_free_within(handle->pointer, handle->linger_ms);
    else
        convoy_plan_free(handle->pointer);
    bool succeeded = call_end(&call, CONVOY_OK);
    handle->pointer = NULL;
    handle_release(handle);
    return succeeded;
}

static bool destroy(struct handle *handle)
{
    convoy_member *member = handle->kind == MEMBER ? handle->pointer : NULL;
    bool succeeded = (handle->kind != GROUP && handle->kind != PLAN) || free_by_call(handle);
    free_objects(handle);
    if (member) {
        struct call call;
        add_use(handle);
        call_begin(&call, NULL);
        succeeded = call_end(&call, convoy_leave(member));
        handle_release(handle);
    }
    forget_family(handle);
    return succeeded;
}

/* For an end that has no caller to hear of a failure. */
static void destroy_aside(struct handle *handle)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (!destroy(handle))
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, error, traceback);
}

void handle_dealloc(PyObject *object)
{
    struct handle *handle = (struct handle *)object;
    /* A member gets here unfreed only if an exception struck while the package took it over. */
    if (handle->kind == MEMBER && handle->pointer)
        convoy_leave(handle->pointer);
    free_objects(handle);
    handle_forget(handle);
    free(handle->error);
    Py_XDECREF((PyObject *)handle->parent);
    PyObject_Free(object);
    Py_DECREF((PyObject *)handle_type);
}

bool handle_is_closing(const struct handle *handle)
{
    while (handle && !handle->closing)
        handle = handle->parent;
    return handle;
}

bool handle_use(struct handle *handle, enum kind kind)
{
    static const char *const names[] = {
        [GROUP] = "group", [MESSAGE] = "message", [PLAN] = "plan", [FEED] = "feed"};
    if (handle->kind != kind)
        return PyErr_Format(PyExc_TypeError, "the handle is of another kind");
    if (member_of(handle)->closing)
        return raise_text(CONVOY_ERR_ARGUMENT, "the member has left its job");
    if (handle_is_closing(handle))
        return raise_text(CONVOY_ERR_ARGUMENT, "the %s was %s", names[kind],
                          kind == MESSAGE ? "received or discarded" : "freed");
    if (handle->users > 0 && (kind == MESSAGE || kind == PLAN || kind == FEED))
        return raise_text(CONVOY_ERR_ARGUMENT, "the %s is in use by another call", names[kind]);
    add_use(handle);
    return true;
}

void handle_release(struct handle *handle)
{
    own_uses--;
    for (; handle; handle = handle->parent)
        if (--handle->users == 0 && handle->closing && handle->pointer && !handle->awaited)
            destroy_aside(handle);
}

PyObject *handle_run(struct handle *handle, enum kind kind,
                     PyObject *(*body)(struct handle *self, PyObject *args), PyObject *args)
{
    if (!handle_use(handle, kind))
        return NULL;
    PyObject *result = body(handle, args);
    handle_release(handle);
    return result;
}

bool handle_close(struct handle *handle)
{
    handle->closing = true;
    if (handle->users == 0)
        return !handle->pointer || destroy(handle);
    /* A forked child has the count of its parent's calls, but not the threads that would end them.
     */
    if (own_uses > 0 || member_of(handle)->process != getpid())
        return true;
    /* Leaving may take long, or fail, which is no business of the calls that it interrupts. */
    if (handle->kind == MEMBER && handle->pointer) {
        handle->awaited = true;
        convoy_interrupt(handle->pointer);
    }
    while (handle->users > 0) {
        PyThreadState *thread = PyEval_SaveThread();
        usleep(200);
        PyEval_RestoreThread(thread);
    }
    return !handle->pointer || destroy(handle);
}

void handle_sweep(struct handle *member)
{
    for (int i = 0; i < SWEPT_PER_CALL && !list_empty(&member->requests); i++) {
        struct handle *request = list_first(&member->requests, struct handle, node);
        convoy_request *pointer = request->pointer;
        list_remove(&request->node);
        list_append(&member->requests, &request->node);
        if (Py_REFCNT((PyObject *)request) == 1 &&
            convoy_poll(&pointer, 1, 0, &(size_t){0}) == CONVOY_OK)
            destroy(request);
    }
}
