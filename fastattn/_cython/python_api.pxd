# What the extension uses of CPython's stable ABI, and one builtin of the compiler.

from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

cdef extern from "Python.h":
    enum: PyBUF_STRIDES
    int PyObject_GetBuffer(object, Py_buffer *, int) except -1
    int PyBuffer_FillInfo(Py_buffer *, object, void *, Py_ssize_t, int, int) except -1
    void *PyMem_Malloc(size_t)
    void PyMem_Free(void *)
    void PyBuffer_Release(Py_buffer *)
    int PyCapsule_IsValid(object, const char *)
    void *PyCapsule_GetPointer(object, const char *) except NULL
    ctypedef struct PyTypeObject
    bint PyType_IsSubtype(PyTypeObject *, PyTypeObject *)
    tuple PyTuple_New(Py_ssize_t)
    PyObject *PyLong_FromLongLong(long long) except NULL
    PyObject *PyTuple_GetItem(object, Py_ssize_t) except NULL
    int PyTuple_SetItem(object, Py_ssize_t, PyObject *) except -1
    int PyErr_CheckSignals()
    unsigned long PyThread_get_thread_ident()

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t *)
