/* The ways into a job and out of it, and those to and from MPI. */
#include "core.h"

#include "mpi_calls.h"

#include <dlfcn.h>
#include <string.h>

static convoy_config *parse_settings(PyObject *settings)
{
    convoy_config *config;
    convoy_status status = convoy_config_create(&config);
    bool parsed = true;
    for (Py_ssize_t i = 0; status == CONVOY_OK && parsed && i < PyTuple_Size(settings); i++) {
        const char *key, *value;
        parsed = PyArg_ParseTuple(PyTuple_GetItem(settings, i), "sy", &key, &value);
        if (parsed)
            status = convoy_config_set(config, key, value);
    }
    if (status == CONVOY_OK && parsed)
        return config;
    if (parsed)
        raise_status(status);
    convoy_config_free(config);
    return NULL;
}

struct entry {
    struct call call;
    struct handle *handle;
    convoy_config *config;
    convoy_member *member;
};

static bool entry_begin(struct entry *entry, PyObject *settings)
{
    entry->member = NULL;
    entry->config = parse_settings(settings);
    entry->handle = entry->config ? handle_create(MEMBER, NULL) : NULL;
    if (entry->handle)
        call_begin(&entry->call, NULL);
    else
        convoy_config_free(entry->config);
    return entry->handle;
}

static PyObject *entry_end(struct entry *entry, convoy_status status)
{
    bool succeeded = call_end(&entry->call, status);
    convoy_config_free(entry->config);
    return handle_conclude(entry->handle, entry->member, succeeded);
}

struct launch {
    struct entry entry;
    PyObject *allgather;
    int size;
};

static int call_allgather(void *context, const void *mine, void *all, size_t size)
{
    struct launch *launch = context;
    size_t wanted = size * (size_t)launch->size;
    call_pause(&launch->entry.call);
    PyObject *bytes = PyObject_CallFunction(launch->allgather, "y#", mine, (Py_ssize_t)size);
    char *data;
    Py_ssize_t length;
    if (bytes && PyBytes_AsStringAndSize(bytes, &data, &length) == 0) {
        if ((size_t)length == wanted)
            memcpy(all, data, wanted);
        else
            raise_text(CONVOY_ERR_ARGUMENT, "`allgather` returned %zd bytes in all, not %zu",
                       length, wanted);
    }
    Py_XDECREF(bytes);
    launch->entry.call.raised = PyErr_Occurred();
    call_resume(&launch->entry.call);
    return launch->entry.call.raised;
}

FUNCTION(init)
{
    PyObject *settings;
    struct launch launch;
    convoy_launcher launcher = {.allgather = call_allgather, .context = &launch};
    if (!PyArg_ParseTuple(args, "iiOO!", &launcher.rank, &launcher.size, &launch.allgather,
                          &PyTuple_Type, &settings) ||
        !entry_begin(&launch.entry, settings))
        return NULL;
    launch.size = launcher.size;
    return entry_end(&launch.entry,
                     convoy_init(&launcher, launch.entry.config, &launch.entry.member));
}

FUNCTION(create)
{
    PyObject *settings;
    struct entry entry;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &settings) || !entry_begin(&entry, settings))
        return NULL;
    return entry_end(&entry, convoy_create(entry.config, &entry.member));
}

FUNCTION(join)
{
    const char *where;
    PyObject *settings;
    struct entry entry;
    if (!PyArg_ParseTuple(args, "yO!", &where, &PyTuple_Type, &settings) ||
        !entry_begin(&entry, settings))
        return NULL;
    return entry_end(&entry, convoy_join(where, entry.config, &entry.member));
}

/* It lies beside the extension, and is never unloaded. */
static const struct mpi_calls *load_mpi(void)
{
    void *module = dlopen("$ORIGIN/" MPI_CALLS_MODULE, RTLD_NOW);
    const struct mpi_calls *calls = module ? dlsym(module, MPI_CALLS_SYMBOL) : NULL;
    if (!calls)
        raise_text(CONVOY_ERR_UNSUPPORTED,
                   "this package was built without MPI, or cannot load it (%s)", dlerror());
    return calls;
}

FUNCTION(init_mpi)
{
    PyObject *settings;
    int comm;
    struct entry entry;
    if (!PyArg_ParseTuple(args, "O!|i", &PyTuple_Type, &settings, &comm))
        return NULL;
    const int *chosen = PyTuple_Size(args) > 1 ? &comm : NULL;
    const struct mpi_calls *mpi = load_mpi();
    if (!mpi || !entry_begin(&entry, settings))
        return NULL;
    return entry_end(&entry, mpi->init(chosen, entry.config, &entry.member));
}

METHOD(to_mpi, GROUP)
{
    const struct mpi_calls *mpi = load_mpi();
    if (!mpi)
        return NULL;
    int comm = 0;
    struct call call;
    call_begin_collective(&call, self);
    return call_end(&call, mpi->group_to_mpi(self->pointer, &comm)) ? PyLong_FromLong(comm) : NULL;
}

FUNCTION(leave)
{
    struct handle *member = (struct handle *)self;
    int at_exit;
    if (!PyArg_ParseTuple(args, "p", &at_exit))
        return NULL;
    list_each (struct handle, child, &member->children, node)
        if (child->kind == BLOCK && !at_exit)
            return PyErr_Format(PyExc_BufferError,
                                "leaving would unmap an array from Member.zeros() "
                                "that is still in use; delete it first");
    return handle_close(member) ? Py_NewRef(Py_None) : NULL;
}
