# What the extension uses of the C core.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint64_t, uintptr_t

cdef extern from "fastattn.h" nogil:
    ctypedef bint flag "bool"
    enum: FA_MAX_AXES, FA_MAX_DIMS, FA_MAX_FEATURES, FA_MAX_THREADS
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

    ctypedef enum fa_quantization: FA_UNQUANTIZED, FA_QUANTIZED_INT8, FA_QUANTIZED_INT4

    ctypedef struct fa_page_list:
        const int64_t *entries
        int64_t first, count, quantized_end

    ctypedef struct fa_paging:
        const fa_page_list *lists
        int64_t page_keys
        uintptr_t k_origin, v_origin
        ptrdiff_t k_step, v_step
        fa_quantization quantization
        ptrdiff_t quantized_bytes

    enum:
        FA_MAX_INSTRUCTIONS, FA_MAX_SLOTS

    ctypedef enum fa_operation:
        FA_OP_SCORE, FA_OP_LOAD, FA_OP_GATHER, FA_OP_CHECK, FA_OP_COUNT

    ctypedef struct fa_instruction:
        fa_operation operation
        int operands[3]
        int table
        double number

    ctypedef struct fa_table_view:
        char *data
        fa_type type
        int integer_bytes
        ptrdiff_t origin, entry, head, query, key, slot

    ctypedef struct fa_table:
        fa_table_view values, gradient
        int64_t slots
        flag by_distance

    ctypedef struct fa_program:
        const fa_instruction *instructions
        const fa_table *tables
        int length, table_count
        int *faults

    const char *fa_operation_name(int)
    int fa_operand_count(int)

    ctypedef struct fa_problem:
        fa_runner runner
        fa_type arithmetic
        fa_precision precision
        fa_batch batch
        int64_t heads, kv_heads, queries, keys, features, value_features
        fa_array q, k, v
        fa_paging paging
        const void *structure  # an fa_structure
        const fa_program *program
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
        flag decode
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

    ctypedef enum fa_bias_kind:
        FA_NO_BIAS, FA_RELATIVE_BIAS, FA_GRID_BIAS

    ctypedef struct fa_structure:
        fa_array entries
        const int *words
        int64_t word_count
        fa_bias_kind bias_kind
        fa_array parts[2]
        fa_array d_parts[2]
        int64_t widths[2]

    ctypedef struct fa_merge_problem:
        fa_runner runner
        int64_t parts, rows, columns
        const fa_array *outs
        const fa_array *lses
        fa_array out, lse

    fa_status fa_merge(const fa_merge_problem *)

    ctypedef struct fa_strided:
        const char *data
        int axes, item_bytes
        int64_t sizes[FA_MAX_DIMS]
        ptrdiff_t strides[FA_MAX_DIMS]

    fa_status fa_checksum(const fa_strided *, const fa_runner *, uint64_t *)

cdef extern from "cache/page.h" nogil:
    void fa_hold_page(char *)
    void fa_drop_page(char *)
    int64_t fa_live_pages()

cdef extern from "cache/cache.h" nogil:
    enum: FA_PAGE_TOKENS

    ctypedef struct fa_cache_format:
        int64_t kv_heads
        int features, value_features
        fa_type type
        fa_quantization quantization
        int64_t window

    ctypedef struct fa_cache:
        fa_cache_format format
        int64_t batch, longest, appended
        fa_page_list *lists
        int64_t *lengths
        int64_t *starts
        int64_t *counts

    ctypedef struct fa_tokens:
        fa_runner runner
        fa_array k, v
        int64_t count
        const int64_t *counts
        flag packed, refused_keys

    ptrdiff_t fa_head_bytes(const fa_cache_format *, flag)
    fa_paging fa_paging_of(const fa_cache *)
    fa_cache *fa_new_cache(const fa_cache_format *, int64_t)
    fa_cache *fa_gather_cache(const fa_cache *, const int64_t *, int64_t)
    fa_cache *fa_truncate_cache(const fa_cache *, const int64_t *)
    void fa_free_cache(fa_cache *)
    int64_t fa_first_needed(const fa_cache_format *, int64_t)
    fa_status fa_append_tokens(const fa_cache *, fa_tokens *, fa_cache **)
    fa_status fa_read_tokens(const fa_cache *, fa_tokens *)
    int64_t *fa_give_table(fa_cache *, int64_t, fa_page_list)
    void fa_set_length(fa_cache *, int64_t, int64_t, int64_t)
    ptrdiff_t fa_saved_bytes(const fa_cache_format *, flag, int)
    void fa_save_page(const fa_cache_format *, flag, int, const char *, char *)
    char *fa_load_page(const fa_cache_format *, flag, int, const char *)

cdef extern from "plan/sequence.h" nogil:
    int64_t fa_batch_size(const fa_batch *)
    void fa_unravel(const fa_batch *, int64_t, int64_t *)
    char *fa_entry(const fa_array *, const fa_batch *, const int64_t *)
    int64_t fa_integer(const fa_array *, const fa_batch *, const int64_t *, int64_t)

cdef extern from "runtime/kernel_sets.h":
    int fa_integer_bits(fa_precision)
    const char *fa_arithmetic_name(fa_type, fa_precision)
