/* Sends, receives, messages and exchange plans. */
#include "core.h"

METHOD(send_tensor, MEMBER)
{
    int starts;
    convoy_id to;
    convoy_tag tag;
    PyObject *tensor;
    struct operation send;
    if (!PyArg_ParseTuple(args, "pO&O&O", &starts, parse_id, &to, parse_id, &tag, &tensor) ||
        !operation_begin(&send, self, starts, tensor, READ))
        return NULL;
    return operation_end(&send,
                         convoy_send(self->pointer, to, tag, send.tensors->items, send.request));
}

METHOD(recv_tensor, MEMBER)
{
    int starts;
    convoy_id from;
    convoy_tag tag;
    PyObject *tensor;
    struct operation recv;
    if (!PyArg_ParseTuple(args, "pO&O&O", &starts, parse_id, &from, parse_id, &tag, &tensor) ||
        !operation_begin(&recv, self, starts, tensor, WRITE))
        return NULL;
    return operation_end(&recv, convoy_recv(self->pointer, from, tag, recv.tensors->items,
                                            recv.envelope, recv.request));
}

METHOD(group_send, GROUP)
{
    int starts, to;
    convoy_tag tag;
    PyObject *tensor;
    struct operation send;
    if (!PyArg_ParseTuple(args, "piO&O", &starts, &to, parse_id, &tag, &tensor) ||
        !operation_begin(&send, self, starts, tensor, READ))
        return NULL;
    return operation_end(
        &send, convoy_group_send(self->pointer, to, tag, send.tensors->items, send.request));
}

METHOD(group_recv, GROUP)
{
    int starts, from;
    convoy_tag tag;
    PyObject *tensor;
    struct operation recv;
    if (!PyArg_ParseTuple(args, "piO&O", &starts, &from, parse_id, &tag, &tensor) ||
        !operation_begin(&recv, self, starts, tensor, WRITE))
        return NULL;
    return operation_end(&recv, convoy_group_recv(self->pointer, from, tag, recv.tensors->items,
                                                  recv.envelope, recv.request));
}

/* ---- Messages ---- */

METHOD(send_message, MEMBER)
{
    int starts;
    convoy_id to;
    convoy_tag tag;
    PyObject *tensors;
    const char *meta;
    Py_ssize_t meta_size;
    struct operation send;
    if (!PyArg_ParseTuple(args, "pO&O&O!y#", &starts, parse_id, &to, parse_id, &tag, &PyTuple_Type,
                          &tensors, &meta, &meta_size) ||
        !operation_begin_all(&send, self, starts, tensors, READ))
        return NULL;
    return operation_end(&send, convoy_send_message(self->pointer, to, tag, send.tensors->items,
                                                    send.tensors->count, meta, (size_t)meta_size,
                                                    send.request));
}

/* A list of (dtype, shape), where the shape is the bytes of its int64 extents. */
static PyObject *describe_tensors(const convoy_message *message)
{
    size_t count = convoy_message_count(message);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        convoy_tensor tensor = convoy_message_tensor(message, i);
        PyObject *item = Py_BuildValue("sy#", convoy_dtype_name(tensor.dtype), tensor.shape,
                                       (Py_ssize_t)(tensor.ndim * sizeof *tensor.shape));
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *message_conclude(struct handle *handle, struct call *call, convoy_status status,
                           convoy_message *const *message)
{
    if (!handle_conclude(handle, *message, call_end(call, status)))
        return NULL;
    size_t meta_size;
    const char *meta = convoy_message_meta(*message, &meta_size);
    convoy_envelope envelope = convoy_message_envelope(*message);
    return Py_BuildValue("NKKiy#N", handle, envelope.peer, envelope.tag, envelope.rank,
                         meta ? meta : "", (Py_ssize_t)meta_size, describe_tensors(*message));
}

METHOD(probe, MEMBER)
{
    convoy_id from;
    convoy_tag tag;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&O&i", parse_id, &from, parse_id, &tag, &timeout_ms))
        return NULL;
    struct handle *handle = handle_create(MESSAGE, self);
    if (!handle)
        return NULL;
    convoy_message *message;
    struct call call;
    call_begin(&call, self);
    return message_conclude(handle, &call,
                            convoy_probe(self->pointer, from, tag, timeout_ms, &message), &message);
}

METHOD(group_probe, GROUP)
{
    int from, timeout_ms;
    convoy_tag tag;
    if (!PyArg_ParseTuple(args, "iO&i", &from, parse_id, &tag, &timeout_ms))
        return NULL;
    struct handle *handle = handle_create(MESSAGE, self->parent);
    if (!handle)
        return NULL;
    convoy_message *message;
    struct call call;
    call_begin(&call, self);
    return message_conclude(handle, &call,
                            convoy_group_probe(self->pointer, from, tag, timeout_ms, &message),
                            &message);
}

METHOD(await_message, MEMBER)
{
    convoy_id from;
    convoy_tag tag;
    struct operation look;
    if (!PyArg_ParseTuple(args, "O&O&", parse_id, &from, parse_id, &tag) ||
        !operation_begin_bare(&look, self, true))
        return NULL;
    return operation_end(&look, convoy_await_message(self->pointer, from, tag, look.request));
}

METHOD(unclaim, MESSAGE)
{
    convoy_message_unclaim(self->pointer);
    handle_forget(self);
    return Py_NewRef(Py_None);
}

METHOD(recv_message, MESSAGE)
{
    int starts;
    PyObject *tensors;
    struct operation recv;
    if (!PyArg_ParseTuple(args, "pO!", &starts, &PyTuple_Type, &tensors) ||
        !operation_begin_all(&recv, self, starts, tensors, WRITE))
        return NULL;
    convoy_status status =
        convoy_message_recv(self->pointer, recv.tensors->items, recv.tensors->count, recv.request);
    PyObject *result = operation_end(&recv, status);
    if (status != CONVOY_ERR_ARGUMENT && status != CONVOY_ERR_MISMATCH)
        handle_forget(self);
    return result;
}

/* ---- Plans ---- */

static bool parse_edges(PyObject *tuple, enum access access, struct tensors *tensors,
                        convoy_edge *edges)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        convoy_edge *edge = &edges[tensors->count];
        PyObject *tensor;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "iO&O", &edge->rank, parse_id, &edge->tag,
                              &tensor) ||
            !tensors_add(tensors, tensor, access, access == READ ? "sends" : "receives"))
            return false;
        edge->tensor = tensors->items[tensors->count - 1];
    }
    return true;
}

METHOD(create_plan, GROUP)
{
    PyObject *sends, *receives;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &sends, &PyTuple_Type, &receives))
        return NULL;
    size_t send_count = (size_t)PyTuple_Size(sends), receive_count = (size_t)PyTuple_Size(receives);
    convoy_edge *edges = PyMem_Calloc(send_count + receive_count, sizeof *edges);
    if (!edges)
        return PyErr_NoMemory();
    convoy_plan *plan = NULL;
    struct handle *handle = handle_create(PLAN, self);
    if (handle && (handle->tensors = tensors_create(send_count + receive_count)) &&
        parse_edges(sends, READ, handle->tensors, edges) &&
        parse_edges(receives, WRITE, handle->tensors, edges)) {
        convoy_status status = convoy_plan_create(self->pointer, edges, send_count,
                                                  edges + send_count, receive_count, &plan);
        if (status != CONVOY_OK)
            raise_status(status);
    }
    PyMem_Free(edges);
    return handle ? handle_conclude(handle, plan, plan) : NULL;
}

METHOD(start_plan, PLAN)
{
    struct call call;
    call_begin(&call, self);
    return call_end(&call, convoy_plan_start(self->pointer)) ? Py_NewRef(Py_None) : NULL;
}

METHOD(wait_plan, PLAN)
{
    struct call call;
    call_begin(&call, self);
    return call_end(&call, convoy_plan_wait(self->pointer)) ? Py_NewRef(Py_None) : NULL;
}
