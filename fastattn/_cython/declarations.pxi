# What the extension uses of C: the core, DLPack, and a little of CPython's stable ABI.

from cpython.ref cimport PyObject
from libc.math cimport isfinite
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport getenv
from libc.string cimport memcpy, memset

cdef extern from "Python.h":
    enum: PyBUF_STRIDES
    int PyObject_GetBuffer(object, Py_buffer *, int) except -1
    int PyBuffer_FillInfo(Py_buffer *, object, void *, Py_ssize_t, int, int) except -1
    void *PyMem_Malloc(size_t)
    void PyMem_Free(void *)
    void PyBuffer_Release(Py_buffer *)
    int PyCapsule_IsValid(object, const char *)
    void *PyCapsule_GetPointer(object, const char *) except NULL
    tuple PyTuple_New(Py_ssize_t)
    PyObject *PyLong_FromLongLong(long long) except NULL
    PyObject *PyTuple_GetItem(object, Py_ssize_t) except NULL
    int PyTuple_SetItem(object, Py_ssize_t, PyObject *) except -1
    int PyErr_CheckSignals()
    unsigned long PyThread_get_thread_ident()

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t *)

cdef extern from "fastattn.h" nogil:
    ctypedef bint flag "bool"
    enum: FA_MAX_AXES, FA_MAX_FEATURES, FA_MAX_THREADS
    ctypedef enum fa_type: FA_FLOAT32, FA_FLOAT64, FA_FLOAT16, FA_BFLOAT16, FA_BOOL, FA_INT64
    ctypedef enum fa_status: FA_OK, FA_NO_MEMORY, FA_INTERRUPTED, FA_OVERFLOW, FA_FORKED
    ctypedef enum fa_precision: FA_HIGHEST, FA_HIGH, FA_LOW
    ctypedef enum fa_activation: FA_IDENTITY, FA_RELU, FA_GELU

    ctypedef struct fa_array:
        char *data
        fa_type type
        ptrdiff_t head, row, column
        ptrdiff_t batch[FA_MAX_AXES]

    ctypedef struct fa_batch:
        int axes
        int64_t sizes[FA_MAX_AXES]

    ctypedef struct fa_runner:
        int threads
        flag openmp
        flag (*interrupted)() noexcept nogil

    ctypedef enum fa_coding: FA_UNCODED, FA_CODED_INT8, FA_CODED_INT4

    ctypedef struct fa_page_list:
        const int64_t *entries
        int64_t first, count, coded_end

    ctypedef struct fa_paging:
        const fa_page_list *lists
        int64_t page_keys
        uintptr_t k_origin, v_origin
        ptrdiff_t k_step, v_step
        fa_coding coding
        ptrdiff_t coded_bytes

    ctypedef struct fa_problem:
        fa_runner runner
        fa_type arithmetic
        fa_precision precision
        fa_batch batch
        int64_t heads, kv_heads, queries, keys, features, value_features
        fa_array q, k, v
        fa_paging paging
        const void *structure  # masks.pxi declares its type
        const int64_t *query_starts
        const int64_t *key_starts
        const int64_t *picked
        int64_t picked_count
        double scale, softcap, dropout
        uint64_t seed
        flag has_left, has_right
        int64_t left, right
        fa_array additive, bias, slopes, sinks, offsets, kv_lengths, q_lengths
        fa_array masks[2]
        fa_array out, lse, stats, weights
        flag only_to_merge
        fa_array d_out, d_lse, dq, dk, dv, d_bias, d_sinks

    ctypedef struct fa_task_report:
        int64_t sequence, kv_head, kv_heads, first_row, rows, first_key, end_key
        flag few
        double cost

    ctypedef struct fa_copy_problem:
        fa_runner runner
        fa_batch batch
        int64_t heads, rows, columns
        fa_array source "from"
        fa_array to, starts, counts
        flag refuse_overflow

    ctypedef struct fa_matrix_problem:
        fa_runner runner
        fa_type type
        int64_t rows, columns
        void *out
        const void *x
        const void *residual
        const void *weight
        const void *bias
        fa_activation activation
        double epsilon

    fa_status fa_forward(const fa_problem *)
    fa_status fa_backward(const fa_problem *)
    fa_status fa_copy(const fa_copy_problem *)
    fa_status fa_activate(const fa_matrix_problem *)
    fa_status fa_normalize(const fa_matrix_problem *)
    flag fa_wants_threads(const fa_problem *)
    void fa_share_small_work(flag)
    double fa_default_scale(int64_t)
    int64_t fa_list_tasks(const fa_problem *, flag, fa_task_report *, int64_t, int *)
    void fa_init()
    const char *fa_target_name(int)
    flag fa_select_target(const char *)
    const char *fa_selected_target()
    int fa_allowed_cpus()

# DLPack's two structures, as far as they are read.
cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct DLVersioned:
    uint32_t major, minor
    void *context
    void *deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    DL_CPU = 1, DL_CUDA_HOST = 3
    DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6
    DL_READ_ONLY = 1, DL_COPIED = 2
