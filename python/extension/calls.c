/* Calling the library from Python: the GIL, signals and exceptions. */
#include "core.h"

#include <stdarg.h>
#include <stdio.h>

PyObject *make_error;

PyObject *raise_error(convoy_status status, const char *text, convoy_id peer)
{
    PyObject *error = PyObject_CallFunction(make_error, "iyK", status, text, peer);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *raise_status(convoy_status status)
{
    return raise_error(status, convoy_last_error(), convoy_last_error_peer());
}

PyObject *raise_text(convoy_status status, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return raise_status(convoy_set_error(status, text));
}

static bool gives_up(void *context)
{
    struct call *call = context;
    call_pause(call);
    call->raised = call->raised || PyErr_CheckSignals() != 0;
    bool verdict = call->raised || handle_is_closing(call->handle);
    call_resume(call);
    return verdict;
}

void call_pause(struct call *call)
{
    convoy_set_interrupt_check(NULL, NULL);
    PyEval_RestoreThread(call->thread);
}

void call_resume(struct call *call)
{
    call->thread = PyEval_SaveThread();
    convoy_set_interrupt_check(gives_up, call);
}

void call_begin(struct call *call, struct handle *handle)
{
    call->handle = handle;
    call->raised = false;
    call_resume(call);
}

bool call_end(struct call *call, convoy_status status)
{
    call_pause(call);
    if (!call->raised && status != CONVOY_OK)
        raise_status(status);
    return !call->raised && status == CONVOY_OK;
}

int parse_id(PyObject *object, void *id)
{
    uint64_t value = UINT64_MAX;
    if (object != Py_None) {
        PyObject *number = PyNumber_Index(object);
        if (!number)
            return 0;
        value = PyLong_AsUnsignedLongLong(number);
        Py_DECREF(number);
        if (value == UINT64_MAX) {
            PyErr_Clear();
            raise_text(CONVOY_ERR_ARGUMENT, "ids and tags are from 0 to 2**64 - 2");
            return 0;
        }
    }
    *(uint64_t *)id = value;
    return 1;
}
