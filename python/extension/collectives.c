/* The collectives. All but one take at most an input and an output, and share a method. */
#include "core.h"

/* _group.py has the same order. */
enum collective {
    ALLREDUCE,
    REDUCE,
    BROADCAST,
    BARRIER,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL,
    SCAN,
    EXCLUSIVE_SCAN
};

struct arguments {
    int collective, op, root;
    const convoy_tensor *in, *out;
    const int64_t *in_counts, *out_counts;
};

/* By this, _refusal.py tells whether an exception came before the library was reached. */
static _Thread_local unsigned long places_taken;

void call_begin_collective(struct call *call, struct handle *group)
{
    places_taken++;
    call_begin(call, group);
}

FUNCTION(places_taken)
{
    return PyLong_FromUnsignedLong(places_taken);
}

/* Only the library knows whether a sync has a place, so it is given one to refuse. */
METHOD(refuse, GROUP)
{
    int status, is_sync;
    struct call call;
    if (!PyArg_ParseTuple(args, "ip", &status, &is_sync))
        return NULL;
    call_begin_collective(&call, self);
    if (is_sync)
        convoy_sync_state(self->pointer, NULL, 1);
    else
        convoy_refuse(self->pointer, status);
    return call_end(&call, CONVOY_OK) ? Py_NewRef(Py_None) : NULL;
}

static convoy_status run(convoy_group *group, const struct arguments *a, convoy_request **request)
{
    switch (a->collective) {
    case ALLREDUCE:
        return convoy_allreduce(group, a->in ? a->in : a->out, a->out, a->op, request);
    case REDUCE:
        return convoy_reduce(group, a->in, a->out, a->op, a->root, request);
    case BROADCAST:
        return convoy_broadcast(group, a->in ? a->in : a->out, a->root, request);
    case ALLGATHER:
        return convoy_allgather(group, a->in, a->out, a->out_counts, request);
    case REDUCE_SCATTER:
        return convoy_reduce_scatter(group, a->in, a->out, a->in_counts, a->op, request);
    case GATHER:
        return convoy_gather(group, a->in, a->out, a->out_counts, a->root, request);
    case SCATTER:
        return convoy_scatter(group, a->in, a->out, a->in_counts, a->root, request);
    case ALLTOALL:
        return convoy_alltoall(group, a->in, a->in_counts, a->out, a->out_counts, request);
    case SCAN:
    case EXCLUSIVE_SCAN:
        return convoy_scan(group, a->in ? a->in : a->out, a->out, a->op,
                           a->collective == EXCLUSIVE_SCAN, request);
    default:
        return convoy_barrier(group, request);
    }
}

/* None leaves *tensor NULL, for the library to ignore or refuse. */
static bool add_optional(struct tensors *tensors, PyObject *object, enum access access,
                         const convoy_tensor **tensor)
{
    if (object == Py_None)
        return true;
    *tensor = &tensors->items[tensors->count];
    return tensors_add(tensors, object, access, access == READ ? "tensor" : "out");
}

/* The library cannot know how many there are. */
static bool take_counts(const convoy_group *group, const char *bytes, Py_ssize_t length,
                        const int64_t **counts)
{
    Py_ssize_t count = length / (Py_ssize_t)sizeof **counts;
    if (bytes && count != convoy_size(group))
        return raise_text(CONVOY_ERR_ARGUMENT, "there are %zd counts, but the group has %d ranks",
                          count, convoy_size(group));
    *counts = (const void *)bytes;
    return true;
}

METHOD(collective, GROUP)
{
    int starts;
    struct arguments a = {0};
    PyObject *in, *out;
    const char *in_counts = NULL, *out_counts = NULL;
    Py_ssize_t in_length = 0, out_length = 0;
    struct operation operation;
    if (!PyArg_ParseTuple(args, "piOO|iiz#z#", &starts, &a.collective, &in, &out, &a.op, &a.root,
                          &in_counts, &in_length, &out_counts, &out_length) ||
        !operation_init(&operation, self, starts, 2))
        return NULL;
    if (!add_optional(operation.tensors, in, READ, &a.in) ||
        !add_optional(operation.tensors, out, WRITE, &a.out) ||
        !take_counts(self->pointer, in_counts, in_length, &a.in_counts) ||
        !take_counts(self->pointer, out_counts, out_length, &a.out_counts))
        return operation_abandon(&operation);
    call_begin_collective(&operation.call, self);
    return operation_end(&operation, run(self->pointer, &a, operation.request));
}

/* With no inputs, the outputs are reduced in place. */
METHOD(allreduce_list, GROUP)
{
    int starts, op;
    PyObject *in, *out;
    struct operation operation;
    if (!PyArg_ParseTuple(args, "pO!O!i", &starts, &PyTuple_Type, &in, &PyTuple_Type, &out, &op))
        return NULL;
    size_t inputs = (size_t)PyTuple_Size(in), count = (size_t)PyTuple_Size(out);
    if (inputs > 0 && inputs != count)
        return raise_text(CONVOY_ERR_ARGUMENT, "argument `out` has %zu tensors, not %zu", count,
                          inputs);
    if (!operation_init(&operation, self, starts, inputs + count))
        return NULL;
    struct tensors *tensors = operation.tensors;
    if (!tensors_add_all(tensors, in, READ, "tensors") ||
        !tensors_add_all(tensors, out, WRITE, "out"))
        return operation_abandon(&operation);
    call_begin_collective(&operation.call, self);
    return operation_end(&operation, convoy_allreduce_list(self->pointer, tensors->items,
                                                           tensors->items + inputs, count, op,
                                                           operation.request));
}
