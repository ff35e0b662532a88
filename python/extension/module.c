/* The module, and its one type. */
#include "core.h"

FUNCTION(version)
{
    return PyUnicode_FromString(convoy_version());
}

FUNCTION(release)
{
    struct handle *handle = (struct handle *)self;
    if (!PyArg_ParseTuple(args, "|i", &handle->linger_ms))
        return NULL;
    return handle_close(handle) ? Py_NewRef(Py_None) : NULL;
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct handle *block = (struct handle *)self;
    return PyBuffer_FillInfo(view, self, block->pointer, block->size, 0, flags);
}

#define ENTRY(name) {#name, python_##name, METH_VARARGS, NULL},

static PyMethodDef functions[] = {FUNCTIONS(ENTRY){0}}, methods[] = {METHODS(ENTRY){0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {Py_bf_getbuffer, get_buffer}, {0}};

static PyType_Spec specification = {.name = "convoy._core.Handle",
                                    .basicsize = sizeof(struct handle),
                                    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                    .slots = slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "convoy._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *errors = PyImport_ImportModule("convoy._errors");
    make_error = errors ? PyObject_GetAttrString(errors, "make_error") : NULL;
    Py_XDECREF(errors);
    if (!make_error || !tensors_prepare() ||
        !(handle_type = (PyTypeObject *)PyType_FromSpec(&specification)))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, handle_type) != 0)
        Py_CLEAR(module);
    return module;
}
