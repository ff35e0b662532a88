/* Counters, and the straggler that they name. */
#include "core.h"

static PyObject *describe(convoy_status status, const convoy_counters *of)
{
    return status == CONVOY_OK
               ? Py_BuildValue("KKKKKd", of->messages_sent, of->messages_received, of->collectives,
                               of->bytes_sent, of->bytes_received, (double)of->waited_ns / 1e9)
               : raise_status(status);
}

METHOD(peer_counters, MEMBER)
{
    convoy_id peer;
    convoy_counters counters;
    if (!PyArg_ParseTuple(args, "O&", parse_id, &peer))
        return NULL;
    return describe(convoy_peer_counters(self->pointer, peer, &counters), &counters);
}

METHOD(group_counters, GROUP)
{
    convoy_counters counters;
    return describe(convoy_group_counters(self->pointer, &counters), &counters);
}

METHOD(straggler, GROUP)
{
    int rank;
    int64_t lag;
    struct call call;
    call_begin_collective(&call, self);
    if (!call_end(&call, convoy_straggler(self->pointer, &rank, &lag)))
        return NULL;
    return Py_BuildValue("id", rank, (double)lag / 1e9);
}
