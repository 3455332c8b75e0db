// Every kernel, for one instruction set and one arithmetic type. A target sets what target.h asks
// for, and the name KERNELS, and then includes this.
#include "backward.h"
#include "elementwise.h"
#include "forward.h"
#include "merge.h"
#include "page_tasks.h"

_Static_assert(TILE_KEYS % LANES == 0, "forward tile");
_Static_assert(BACKWARD_ROWS % PANEL_ROWS == 0 && BACKWARD_KEYS % 2 == 0, "backward tile");
_Static_assert(2 * HANDOVER_ROWS <= FA_FEW_ROWS, "few-query rows");

const fa_kernels KERNELS = {
    .panel_rows = PANEL_ROWS,
    .tile_keys = TILE_KEYS,
    .backward_rows = BACKWARD_ROWS,
    .backward_keys = BACKWARD_KEYS,
    .most_kv_heads = MOST_TILE_ROWS,
    .few_rows = HANDOVER_ROWS,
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
