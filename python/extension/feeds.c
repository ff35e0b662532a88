/* Both ends of a feed. */
#include "core.h"

METHOD(create_feed, MEMBER)
{
    const char *name;
    long long latest;
    convoy_feed *feed;
    struct call call;
    struct handle *handle =
        PyArg_ParseTuple(args, "sL", &name, &latest) ? handle_create(FEED, self) : NULL;
    if (!handle)
        return NULL;
    call_begin(&call, self);
    bool succeeded =
        call_end(&call, convoy_feed_create(self->pointer, name, (uint64_t)latest, &feed));
    return handle_conclude(handle, feed, succeeded);
}

METHOD(subscribe, MEMBER)
{
    const char *role, *name;
    convoy_feed *feed;
    struct call call;
    struct handle *handle =
        PyArg_ParseTuple(args, "ss", &role, &name) ? handle_create(FEED, self) : NULL;
    if (!handle)
        return NULL;
    call_begin(&call, self);
    bool succeeded = call_end(&call, convoy_subscribe(self->pointer, role, name, &feed));
    return handle_conclude(handle, feed, succeeded);
}

METHOD(publish, FEED)
{
    PyObject *tensors;
    const char *meta;
    Py_ssize_t meta_size;
    uint64_t version;
    struct operation publish;
    if (!PyArg_ParseTuple(args, "O!y#", &PyTuple_Type, &tensors, &meta, &meta_size) ||
        !operation_begin_all(&publish, self, false, tensors, READ))
        return NULL;
    PyObject *none = operation_end(&publish, convoy_publish(self->pointer, publish.tensors->items,
                                                            publish.tensors->count, meta,
                                                            (size_t)meta_size, &version));
    Py_XDECREF(none);
    return none ? PyLong_FromUnsignedLongLong(version) : NULL;
}

METHOD(fetch, FEED)
{
    int timeout_ms;
    uint64_t version;
    convoy_message *message;
    struct call call;
    struct handle *handle =
        PyArg_ParseTuple(args, "i", &timeout_ms) ? handle_create(MESSAGE, self->parent) : NULL;
    if (!handle)
        return NULL;
    call_begin(&call, self);
    PyObject *claimed = message_conclude(
        handle, &call, convoy_fetch(self->pointer, timeout_ms, &version, &message), &message);
    return claimed ? Py_BuildValue("KN", version, claimed) : NULL;
}

METHOD(await_version, FEED)
{
    struct operation look;
    return operation_begin_bare(&look, self, true)
               ? operation_end(&look, convoy_await_version(self->pointer, look.request))
               : NULL;
}
