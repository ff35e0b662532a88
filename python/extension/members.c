/* What a member can be asked. */
#include "core.h"

METHOD(identity, MEMBER)
{
    return Py_BuildValue("Ks", convoy_self(self->pointer), convoy_address(self->pointer));
}

METHOD(interrupt, MEMBER)
{
    convoy_interrupt(self->pointer);
    return Py_NewRef(Py_None);
}

METHOD(members, MEMBER)
{
    convoy_id *ids = NULL;
    size_t capacity = 0, count;
    convoy_status status;
    while ((status = convoy_members(self->pointer, ids, capacity, &count)) == CONVOY_OK &&
           count > capacity) {
        PyMem_Free(ids);
        capacity = count;
        if (!(ids = PyMem_Calloc(capacity, sizeof *ids)))
            return PyErr_NoMemory();
    }
    PyObject *bytes =
        status == CONVOY_OK
            ? PyBytes_FromStringAndSize((char *)ids, (Py_ssize_t)(count * sizeof *ids))
            : raise_status(status);
    PyMem_Free(ids);
    return bytes;
}

METHOD(name_of, MEMBER)
{
    convoy_id id;
    char name[CONVOY_MAX_NAME];
    if (!PyArg_ParseTuple(args, "O&", parse_id, &id))
        return NULL;
    convoy_status status = convoy_name_of(self->pointer, id, name);
    return status == CONVOY_OK ? PyUnicode_FromString(name) : raise_status(status);
}

METHOD(info_of, MEMBER)
{
    convoy_id id;
    convoy_member_info info;
    if (!PyArg_ParseTuple(args, "O&", parse_id, &id))
        return NULL;
    convoy_status status = convoy_info_of(self->pointer, id, &info);
    return status == CONVOY_OK ? Py_BuildValue("sKK", info.role, info.host, info.machine)
                               : raise_status(status);
}

/* The id comes as the peer of an envelope. */
METHOD(find, MEMBER)
{
    const char *role;
    struct operation find;
    if (!PyArg_ParseTuple(args, "s", &role) || !operation_begin_bare(&find, self, true))
        return NULL;
    return operation_end(&find,
                         convoy_find(self->pointer, role, &find.envelope->peer, find.request));
}

METHOD(path_to, MEMBER)
{
    convoy_id peer;
    if (!PyArg_ParseTuple(args, "O&", parse_id, &peer))
        return NULL;
    return Py_BuildValue("z", convoy_path_to(self->pointer, peer));
}

METHOD(path_report, MEMBER)
{
    convoy_id peer;
    convoy_path_info info;
    struct call call;
    if (!PyArg_ParseTuple(args, "O&", parse_id, &peer))
        return NULL;
    call_begin(&call, self);
    if (!call_end(&call, convoy_path_report(self->pointer, peer, &info)))
        return NULL;
    return Py_BuildValue("yyyyy", info.path, info.transport, info.device, info.gpu,
                         info.passed_over);
}

METHOD(placement, MEMBER)
{
    convoy_placement found;
    struct call call;
    call_begin(&call, self);
    if (!call_end(&call, convoy_placement_of(self->pointer, &found)))
        return NULL;
    return Py_BuildValue("iiNiss", found.local_rank, found.local_size,
                         PyBool_FromLong(found.oversubscribed), found.gpu, found.gpu_bus_id,
                         found.nic);
}

METHOD(next_event, MEMBER)
{
    static const char *const kinds[] = {[CONVOY_EVENT_JOINED] = "joined",
                                        [CONVOY_EVENT_LEFT] = "left",
                                        [CONVOY_EVENT_LOST] = "lost"};
    int timeout_ms;
    convoy_event event;
    struct call call;
    if (!PyArg_ParseTuple(args, "i", &timeout_ms))
        return NULL;
    call_begin(&call, self);
    if (!call_end(&call, convoy_next_event(self->pointer, timeout_ms, &event)))
        return NULL;
    return Py_BuildValue("sKs", kinds[event.kind], event.peer, event.name);
}

METHOD(event_fd, MEMBER)
{
    int descriptor = convoy_event_fd(self->pointer);
    return descriptor >= 0 ? PyLong_FromLong(descriptor) : raise_status(CONVOY_ERR_RESOURCE);
}

METHOD(allocate, MEMBER)
{
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size))
        return NULL;
    struct handle *block = handle_create(BLOCK, self);
    if (!block)
        return NULL;
    block->size = size;
    void *memory = NULL;
    struct call call;
    call_begin(&call, self);
    bool succeeded = call_end(&call, convoy_alloc(self->pointer, (size_t)size, &memory));
    /* A leave that began meanwhile did not see this block. */
    if (succeeded && self->closing)
        succeeded = raise_text(CONVOY_ERR_ARGUMENT, "the member has left its job");
    return handle_conclude(block, memory, succeeded);
}
