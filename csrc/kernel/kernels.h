// Every kernel, for one instruction set and one arithmetic type. A target includes its vector
// layer, sets the sizes below and the name KERNELS, and then includes this.
//
//   SCORE_ROWS, SCORE_VECTORS     the register block of the score product: keys by vectors of rows
//   VALUE_ROWS, VALUE_VECTORS     that of the value product: rows by vectors of features
//   TILE_KEYS                     keys in a forward tile
//   BACKWARD_ROWS, BACKWARD_KEYS  the backward tile
//   HANDOVER_ROWS                 the most rows that always go to the few-query kernel
#include "../plan.h"
#include "functions.h"
#include "loader.h"
#include "prefetch.h"
#include "product.h"
#include "scores.h"
#include "state.h"
#include "pairs.h"
#include "many.h"
#include "few.h"
#include "forward.h"
#include "backward_tile.h"
#include "backward.h"
#include "elementwise.h"

_Static_assert(TILE_KEYS % LANES == 0, "forward tile");
_Static_assert(BACKWARD_ROWS % PANEL_ROWS == 0 && BACKWARD_KEYS % 2 == 0, "backward tile");
_Static_assert(2 * HANDOVER_ROWS <= FA_FEW_ROWS, "few-query rows");

const fa_kernels KERNELS = {
    .panel_rows = PANEL_ROWS,
    .tile_keys = TILE_KEYS,
    .backward_keys = BACKWARD_KEYS,
    .few_rows = HANDOVER_ROWS,
    .state_bytes = state_bytes,
    .forward_scratch = forward_scratch,
    .backward_scratch = backward_scratch,
    .forward = forward,
    .backward = backward,
    .copy = copy,
    .activate = activate,
    .normalize = normalize,
};
