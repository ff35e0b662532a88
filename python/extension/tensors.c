/* Describes any DLPack tensor without a copy, and keeps its memory alive. */
#include "core.h"

#include "dlpack_abi.h"

#include <convoy_dlpack.h>
#include <string.h>

#define VERSIONED "dltensor_versioned"

static PyObject *exporters; /* by type, the bytes of a struct exporter */
static PyObject *no_arguments, *export_options, *detach, *is_neg, *is_conj;

bool tensors_prepare(void)
{
    return (exporters = PyDict_New()) && (no_arguments = PyTuple_New(0)) &&
           (export_options =
                Py_BuildValue("{s(ii)sO}", "max_version", DLPACK_MAJOR, 1, "stream", Py_None)) &&
           (detach = PyUnicode_InternFromString("detach")) &&
           (is_neg = PyUnicode_InternFromString("is_neg")) &&
           (is_conj = PyUnicode_InternFromString("is_conj"));
}

struct tensors *tensors_create(size_t capacity)
{
    struct tensors *tensors =
        PyMem_Malloc(sizeof *tensors + capacity * (sizeof(convoy_tensor) + sizeof(PyObject *)));
    if (!tensors) {
        PyErr_NoMemory();
        return NULL;
    }
    tensors->count = 0;
    tensors->exports = (PyObject **)&tensors->items[capacity];
    return tensors;
}

void tensors_free(struct tensors *tensors)
{
    /* An exporter's code must not find an exception pending. */
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    for (size_t i = 0; tensors && i < tensors->count; i++)
        Py_DECREF(tensors->exports[i]);
    PyMem_Free(tensors);
    PyErr_Restore(type, error, traceback);
}

/* What is worth knowing of a type of tensor. */
struct exporter {
    const struct dlpack_exchange *exchange; /* may be NULL */
    bool is_torch;
    bool is_wrapper; /* such as a DTensor, which exports an address although it has no memory */
};

static struct exporter examine(PyObject *type)
{
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const struct dlpack_exchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    while (exchange && exchange->major != DLPACK_MAJOR)
        exchange = exchange->older;
    PyObject *dispatch = PyObject_GetAttrString(type, "__torch_dispatch__");
    struct exporter exporter = {exchange, dispatch != NULL,
                                dispatch && !PyCFunction_Check(dispatch)};
    Py_XDECREF(dispatch);
    PyErr_Clear();
    return exporter;
}

/* Raises for a type whose instances hold more than their elements. */
static bool admit(PyObject *type)
{
    PyObject *module = PyImport_ImportModule("convoy._data");
    PyObject *result = module ? PyObject_CallMethod(module, "check_type", "(O)", type) : NULL;
    bool admitted = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(module);
    return admitted;
}

static bool find_exporter(PyObject *object, struct exporter *exporter)
{
    PyObject *type = (PyObject *)Py_TYPE(object), *known = PyDict_GetItem(exporters, type);
    if (known) {
        memcpy(exporter, PyBytes_AsString(known), sizeof *exporter);
        return true;
    }
    if (!admit(type))
        return false;
    *exporter = examine(type);
    known = PyBytes_FromStringAndSize((char *)exporter, sizeof *exporter);
    bool kept = known && PyDict_SetItem(exporters, type, known) == 0;
    Py_XDECREF(known);
    return kept;
}

static void release_export(PyObject *capsule)
{
    struct dlpack_export *exported = PyCapsule_GetPointer(capsule, VERSIONED);
    if (exported->release)
        exported->release(exported);
}

static PyObject *export_by_table(PyObject *object, const struct dlpack_exchange *exchange)
{
    struct dlpack_export *exported;
    if (exchange->export(object, &exported) != 0)
        return NULL;
    PyObject *capsule = PyCapsule_New(exported, VERSIONED, release_export);
    if (!capsule && exported->release)
        exported->release(exported);
    return capsule;
}

/* Given None for a stream, the exporter puts its pending work before CUDA's default stream, which
 * is the one that the descriptor names. PyTorch's own default is to order nothing. */
static PyObject *export_by_method(PyObject *object, const char *argument)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    if (!method && PyErr_ExceptionMatches(PyExc_AttributeError))
        return PyErr_Format(PyExc_TypeError, "argument `%s` is a %R, which is no DLPack tensor",
                            argument, Py_TYPE(object));
    if (!method)
        return NULL;
    PyObject *capsule = PyObject_Call(method, no_arguments, export_options);
    if (!capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* from before DLPack 1.0 */
        PyErr_Clear();
        capsule = PyObject_CallNoArgs(method);
    }
    Py_DECREF(method);
    return capsule;
}

static bool says_yes(PyObject *object, PyObject *question)
{
    PyObject *answer = PyObject_CallMethodObjArgs(object, question, NULL);
    bool yes = answer == Py_True;
    Py_XDECREF(answer);
    PyErr_Clear();
    return yes;
}

/* PyTorch negates and conjugates by a flag, which DLPack cannot carry. */
static bool is_lazy(PyObject *object, convoy_dtype dtype)
{
    return (dtype >= CONVOY_FLOAT16 && says_yes(object, is_neg)) ||
           (dtype >= CONVOY_COMPLEX64 && says_yes(object, is_conj));
}

/* The capsule is never marked as consumed, so dropping it ends the export. */
static const DLTensor *open_capsule(PyObject *capsule, enum access access, const char *argument)
{
    if (!PyCapsule_IsValid(capsule, VERSIONED))
        return PyCapsule_GetPointer(capsule, "dltensor");
    const struct dlpack_export *exported = PyCapsule_GetPointer(capsule, VERSIONED);
    if (exported->major != DLPACK_MAJOR)
        raise_text(CONVOY_ERR_UNSUPPORTED, "argument `%s` is of DLPack %u", argument,
                   exported->major);
    else if (access == WRITE && exported->flags & (DLPACK_READ_ONLY | DLPACK_IS_COPY))
        raise_text(CONVOY_ERR_ARGUMENT, "argument `%s` is read-only", argument);
    else
        return &exported->tensor;
    return NULL;
}

bool tensors_add(struct tensors *tensors, PyObject *object, enum access access,
                 const char *argument)
{
    struct exporter exporter;
    if (!find_exporter(object, &exporter))
        return false;
    if (exporter.is_wrapper)
        return PyErr_Format(PyExc_TypeError,
                            "argument `%s` is a %R; pass the plain tensor inside it", argument,
                            Py_TYPE(object));
    /* PyTorch's export keeps the tensor alive, but not the memory once its `data` is replaced. */
    PyObject *alias =
        exporter.is_torch ? PyObject_CallMethodObjArgs(object, detach, NULL) : Py_NewRef(object);
    if (!alias)
        return false;
    const struct dlpack_exchange *exchange = exporter.exchange;
    PyObject *capsule = exchange ? export_by_table(alias, exchange) : NULL;
    if (!capsule) {
        PyErr_Clear(); /* the method says why in a line, and PyTorch's table in a C++ backtrace */
        capsule = export_by_method(alias, argument);
    }
    Py_DECREF(alias);
    if (!capsule)
        return false;
    convoy_tensor *tensor = &tensors->items[tensors->count];
    tensors->exports[tensors->count++] = capsule;
    const DLTensor *theirs = open_capsule(capsule, access, argument);
    if (!theirs)
        return false;
    convoy_status status = convoy_from_dlpack(theirs, tensor);
    if (status != CONVOY_OK)
        return raise_text(status, "argument `%s`: %s", argument, convoy_last_error());
    if (exporter.is_torch && is_lazy(object, tensor->dtype))
        return raise_text(
            CONVOY_ERR_ARGUMENT,
            "argument `%s` is a lazy view; call resolve_conj() and resolve_neg() first", argument);
    return !exchange || tensor->memory == CONVOY_MEMORY_HOST ||
           exchange->current_stream(theirs->device.device_type, theirs->device.device_id,
                                    &tensor->stream) == 0;
}

bool tensors_add_all(struct tensors *tensors, PyObject *tuple, enum access access,
                     const char *argument)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++)
        if (!tensors_add(tensors, PyTuple_GetItem(tuple, i), access, argument))
            return false;
    return true;
}
