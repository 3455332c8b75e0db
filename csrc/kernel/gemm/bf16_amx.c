// bfloat16 products on AMX.
#define KR (2 * LANES)
#define NR 2

#include "kernel/gemm/amx.h"
#include "kernel/gemm/bf16.h"

static void enter_tiles(void *saved) {
    enum { TILES = 8 };
    struct {
        uint8_t palette, first_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    _Static_assert(sizeof config == FA_UNIT_STATE_BYTES, "a tile configuration");
    for (int tile = 0; tile < TILES; tile++) {
        config.row_bytes[tile] = VECTOR_BYTES;
        config.rows[tile] = LANES;
    }
    store_tile_config(saved);
    load_tile_config(&config);
}

static void leave_tiles(const void *saved) { load_tile_config(saved); }

static const fa_matrix_unit UNIT = {enter_tiles, leave_tiles};

const fa_gemm ENTRY = {
    .name = "bfloat16 tiles",
    .mr = 2 * LANES,
    .nr = NR * LANES,
    .kr = KR,
    .tile_keys = AMX_TILE_KEYS,
    .backward_keys = AMX_BACKWARD_KEYS,
    .operand_bytes = 2,
    .calls = &BF16_CALLS,
    .unit = &UNIT,
};
