/* The extension `shm._port`: a blocking end's send and recv. Through cffi these would take twice
 * as long, for its argument conversions and for a second copy of each message. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "ring.h"

struct port {
    PyObject base;
    struct ring *ring; /* null if the end is closed */
    struct ring_end *end;
    PyObject *owners;      /* of that memory */
    PyObject *lent;        /* the bytes that a long message is arriving in */
    PyThreadState *thread; /* while a call runs without the GIL */
};

static char *lend(void *lender, uint32_t size) {
    struct port *port = lender;
    PyEval_RestoreThread(port->thread);
    Py_XDECREF(port->lent);
    port->lent = PyBytes_FromStringAndSize(NULL, size);
    char *room = port->lent ? PyBytes_AsString(port->lent) : NULL;
    port->thread = PyEval_SaveThread();
    return room;
}

static PyObject *port_send(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    struct port *port = (struct port *)self;
    char *data;
    Py_ssize_t size;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "send takes bytes and a timeout");
    if (PyBytes_AsStringAndSize(arguments[0], &data, &size)) return NULL;
    double timeout = PyFloat_AsDouble(arguments[1]);
    if (timeout == -1 && PyErr_Occurred()) return NULL;

    for (bool resume = false;; resume = true) {
        PyThreadState *thread = PyEval_SaveThread();
        int status = ring_send(port->ring, port->end, data, size, timeout, resume);
        PyEval_RestoreThread(thread);
        if (status != RING_AGAIN) return PyLong_FromLong(status);
        if (PyErr_CheckSignals()) return NULL;
    }
}

static PyObject *take_message(struct port *port) {
    PyObject *lent = port->lent;
    port->lent = NULL;
    if (port->end->message != port->end->buffer) return lent;
    Py_XDECREF(lent); /* its message was cancelled */
    return PyBytes_FromStringAndSize(port->end->message, port->end->total);
}

static PyObject *port_recv(PyObject *self, PyObject *argument) {
    struct port *port = (struct port *)self;
    double timeout = PyFloat_AsDouble(argument);
    if (timeout == -1 && PyErr_Occurred()) return NULL;

    port->end->lend = lend;
    port->end->lender = port;
    for (bool resume = false;; resume = true) {
        port->thread = PyEval_SaveThread();
        int status = ring_recv(port->ring, port->end, timeout, resume);
        PyEval_RestoreThread(port->thread);
        if (status >= 0) return take_message(port);
        if (status == RING_ERRNO) return PyErr_NoMemory();
        if (status != RING_AGAIN) return PyLong_FromLong(status);
        if (PyErr_CheckSignals()) return NULL;
    }
}

static PyObject *port_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    unsigned long long ring, end;
    PyObject *owners;
    if (!PyArg_ParseTuple(arguments, "KKO", &ring, &end, &owners)) return NULL;
    struct port *port = (struct port *)PyType_GenericNew(type, arguments, keywords);
    if (!port) return NULL;
    port->ring = (struct ring *)(uintptr_t)ring;
    port->end = (struct ring_end *)(uintptr_t)end;
    port->owners = Py_NewRef(owners);
    return &port->base;
}

static void port_free(PyObject *self) {
    struct port *port = (struct port *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    Py_XDECREF(port->lent);
    Py_DECREF(port->owners);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"send", (PyCFunction)(void (*)(void))port_send, METH_FASTCALL, NULL},
    {"recv", port_recv, METH_O, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, port_new}, {Py_tp_dealloc, port_free}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"shm._port.Port", sizeof(struct port), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shm._port"};

PyMODINIT_FUNC PyInit__port(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Port", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
