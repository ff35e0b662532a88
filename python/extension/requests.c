/* Operations that block or make a request, and waiting for requests. */
#include "core.h"

static const convoy_envelope no_envelope = {.peer = CONVOY_ANY_PEER};

static PyObject *describe(const convoy_envelope *envelope)
{
    if (envelope->peer == CONVOY_ANY_PEER)
        return Py_NewRef(Py_None);
    return Py_BuildValue("KKi", envelope->peer, envelope->tag, envelope->rank);
}

bool operation_init(struct operation *operation, struct handle *on, bool starts, size_t capacity)
{
    *operation = (struct operation){.received = no_envelope, .envelope = &operation->received};
    handle_sweep(member_of(on));
    operation->tensors = tensors_create(capacity);
    if (!operation->tensors || !starts)
        return operation->tensors;
    operation->handle = handle_create(REQUEST, member_of(on));
    if (!operation->handle)
        return operation_abandon(operation);
    operation->request = &operation->started;
    operation->envelope = &operation->handle->envelope;
    *operation->envelope = no_envelope;
    return true;
}

PyObject *operation_abandon(struct operation *operation)
{
    tensors_free(operation->tensors);
    Py_XDECREF((PyObject *)operation->handle);
    return NULL;
}

bool operation_begin(struct operation *operation, struct handle *on, bool starts, PyObject *tensor,
                     enum access access)
{
    if (!operation_init(operation, on, starts, 1))
        return false;
    if (!tensors_add(operation->tensors, tensor, access, "tensor"))
        return operation_abandon(operation);
    call_begin(&operation->call, on);
    return true;
}

bool operation_begin_all(struct operation *operation, struct handle *on, bool starts,
                         PyObject *tensors, enum access access)
{
    if (!operation_init(operation, on, starts, (size_t)PyTuple_Size(tensors)))
        return false;
    if (!tensors_add_all(operation->tensors, tensors, access, "tensors"))
        return operation_abandon(operation);
    call_begin(&operation->call, on);
    return true;
}

bool operation_begin_bare(struct operation *operation, struct handle *on, bool starts)
{
    if (!operation_init(operation, on, starts, 0))
        return false;
    call_begin(&operation->call, on);
    return true;
}

PyObject *operation_end(struct operation *operation, convoy_status status)
{
    bool succeeded = call_end(&operation->call, status);
    if (operation->handle) {
        operation->handle->tensors = operation->tensors;
        return handle_conclude(operation->handle, operation->started, succeeded);
    }
    tensors_free(operation->tensors);
    return succeeded ? describe(operation->envelope) : NULL;
}

static struct handle *request_at(PyObject *requests, size_t index)
{
    return (struct handle *)PyTuple_GetItem(requests, (Py_ssize_t)index);
}

/* Leaves *index at `count` if none has ended in time. */
static bool poll_requests(PyObject *requests, size_t count, int timeout_ms, size_t *index)
{
    convoy_request **pointers = PyMem_Calloc(count, sizeof *pointers);
    if (!pointers)
        return PyErr_NoMemory();
    size_t used = 0;
    for (; used < count && handle_use(request_at(requests, used), REQUEST); used++)
        pointers[used] = request_at(requests, used)->pointer;
    bool succeeded = used == count;
    if (succeeded) {
        struct call call;
        call_begin(&call, count > 0 ? request_at(requests, 0)->parent : NULL);
        convoy_status status = convoy_poll(pointers, count, timeout_ms, index);
        succeeded = call_end(&call, status == CONVOY_ERR_TIMEOUT ? CONVOY_OK : status);
    }
    while (used > 0)
        handle_release(request_at(requests, --used));
    PyMem_Free(pointers);
    return succeeded;
}

/* A request is closing from the moment that any thread has seen it end. */
FUNCTION(wait_any)
{
    PyObject *requests;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &requests, &timeout_ms))
        return NULL;
    size_t count = (size_t)PyTuple_Size(requests), index = 0;
    for (; index < count; index++) {
        if (!Py_IS_TYPE((PyObject *)request_at(requests, index), handle_type))
            return PyErr_Format(PyExc_TypeError, "argument `requests` holds something else");
        if (request_at(requests, index)->closing)
            break;
    }
    if (index == count && !poll_requests(requests, count, timeout_ms, &index))
        return NULL;
    if (index == count)
        return Py_NewRef(Py_None);
    return handle_close(request_at(requests, index)) ? PyLong_FromSize_t(index) : NULL;
}

FUNCTION(outcome)
{
    const struct handle *request = (struct handle *)self;
    if (request->pointer)
        return raise_text(CONVOY_ERR_ARGUMENT, "the request is in use by an interrupted call");
    if (request->status != CONVOY_OK)
        return raise_error(request->status,
                           request->error ? request->error : convoy_status_name(request->status),
                           request->error_peer);
    return describe(&request->envelope);
}

FUNCTION(cancel)
{
    const struct handle *request = (struct handle *)self;
    convoy_status status =
        request->kind == REQUEST && request->pointer ? convoy_cancel(request->pointer) : CONVOY_OK;
    return status == CONVOY_OK ? Py_NewRef(Py_None) : raise_status(status);
}

/* Does nothing for one that has been seen to end. */
FUNCTION(notify)
{
    const struct handle *request = (struct handle *)self;
    int fd;
    unsigned long long token;
    if (!PyArg_ParseTuple(args, "iK", &fd, &token))
        return NULL;
    convoy_status status = request->kind == REQUEST && request->pointer
                               ? convoy_notify(request->pointer, fd, token)
                               : CONVOY_OK;
    return status == CONVOY_OK ? Py_NewRef(Py_None) : raise_status(status);
}
