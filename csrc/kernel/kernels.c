// Every kernel, for one instruction set and one arithmetic type. units.py sets the name ENTRY.
#include "kernel/backward/backward.h"
#include "kernel/common/elementwise.h"
#include "kernel/forward.h"
#include "kernel/gemm/float.h"
#include "kernel/kv/page_copy.h"
#include "kernel/softmax/merge.h"

_Static_assert(TILE_KEYS % LANES == 0, "forward tile");
_Static_assert(BACKWARD_ROWS % PANEL_ROWS == 0 && BACKWARD_KEYS % 2 == 0, "backward tile");
_Static_assert(2 * DECODE_ROWS <= FA_DECODE_ROWS, "decode rows");

const fa_kernels ENTRY = {
    .gemm = &FLOAT_GEMM,
    .lanes = LANES,
    .panel_rows = PANEL_ROWS,
    .backward_rows = BACKWARD_ROWS,
    .most_kv_heads = MOST_TILE_ROWS,
    .decode_rows = DECODE_ROWS,
    .state_bytes = state_bytes,
    .forward_scratch = forward_scratch,
    .backward_scratch = backward_scratch,
    .forward = forward,
    .backward = backward,
    .merge = merge,
    .copy = copy,
    .activate = activate,
    .normalize = normalize,
    .write_pages = write_pages,
    .read_pages = read_pages,
};
