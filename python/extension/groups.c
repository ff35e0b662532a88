/* Making groups, asking about them, and changing their membership. */
#include "core.h"

/* A group has one handle, however often the library returns it. But a new group may have the
 * address of one that another thread is freeing. */
static PyObject *adopt_group(struct handle *member, convoy_group *group, bool is_new)
{
    struct handle *latest = NULL;
    list_each (struct handle, child, &member->children, node)
        if (group && child->pointer == group && !(is_new && child->closing))
            latest = child;
    if (latest)
        return Py_NewRef((PyObject *)latest);
    struct handle *handle = handle_create(GROUP, member);
    return handle ? handle_conclude(handle, group, true) : NULL;
}

METHOD(world, MEMBER)
{
    return adopt_group(self, convoy_world(self->pointer), false);
}

METHOD(enter, MEMBER)
{
    const char *name;
    convoy_group *group;
    struct call call;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    call_begin(&call, self);
    return call_end(&call, convoy_enter(self->pointer, name, &group))
               ? adopt_group(self, group, true)
               : NULL;
}

METHOD(create_group, MEMBER)
{
    const char *name, *ids;
    Py_ssize_t size;
    convoy_group *group;
    struct call call;
    if (!PyArg_ParseTuple(args, "zy#", &name, &ids, &size))
        return NULL;
    call_begin(&call, self);
    convoy_status status = convoy_group_create(self->pointer, name, (const void *)ids,
                                               (size_t)size / sizeof(convoy_id), &group);
    return call_end(&call, status) ? adopt_group(self, group, true) : NULL;
}

METHOD(split, GROUP)
{
    const char *name;
    int color, key;
    convoy_group *group;
    struct call call;
    if (!PyArg_ParseTuple(args, "zii", &name, &color, &key))
        return NULL;
    call_begin_collective(&call, self);
    convoy_status status = convoy_group_split(self->pointer, name, color, key, &group);
    return call_end(&call, status) ? adopt_group(self->parent, group, true) : NULL;
}

METHOD(rank, GROUP)
{
    return PyLong_FromLong(convoy_rank(self->pointer));
}

METHOD(size, GROUP)
{
    return PyLong_FromLong(convoy_size(self->pointer));
}

METHOD(id_of, GROUP)
{
    int of;
    if (!PyArg_ParseTuple(args, "i", &of))
        return NULL;
    return PyLong_FromUnsignedLongLong(convoy_id_of(self->pointer, of));
}

METHOD(set_timeout, GROUP)
{
    long long timeout_ms;
    struct call call;
    if (!PyArg_ParseTuple(args, "L", &timeout_ms))
        return NULL;
    call_begin(&call, self);
    convoy_status status = convoy_group_set_timeout(self->pointer, timeout_ms);
    return call_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}

METHOD(commit, GROUP)
{
    int ok;
    convoy_verdict verdict;
    struct call call;
    if (!PyArg_ParseTuple(args, "p", &ok))
        return NULL;
    call_begin_collective(&call, self);
    if (!call_end(&call, convoy_commit(self->pointer, ok, &verdict)))
        return NULL;
    return Py_BuildValue("NNKii", PyBool_FromLong(verdict.committed),
                         PyBool_FromLong(verdict.retired), verdict.epoch, verdict.entered,
                         verdict.removed);
}

METHOD(retire, GROUP)
{
    convoy_retire(self->pointer);
    return Py_NewRef(Py_None);
}

METHOD(sync_needed, GROUP)
{
    return PyBool_FromLong(convoy_sync_needed(self->pointer));
}

METHOD(sync_state, GROUP)
{
    PyObject *tensors;
    struct operation sync;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &tensors) ||
        !operation_init(&sync, self, false, (size_t)PyTuple_Size(tensors)))
        return NULL;
    if (!tensors_add_all(sync.tensors, tensors, WRITE, "tensors"))
        return operation_abandon(&sync);
    call_begin_collective(&sync.call, self);
    return operation_end(
        &sync, convoy_sync_state(self->pointer, sync.tensors->items, sync.tensors->count));
}
