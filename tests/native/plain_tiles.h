// csrc/simd/amx.h in plain C, for the test build that FASTATTN_PLAIN_TILES=1 asks for. It lets the
// Python tests run the AMX kernels' text on AVX2, where a tile is 8 x 8. Misuse aborts, as it
// faults on the real unit.
#include <stdlib.h>

#include "kernel/common/target.h"

typedef struct {
    unsigned char config[64];
    vec rows[8][LANES];
} plain_unit;

// One for all the units of the build.
__attribute__((weak)) _Thread_local plain_unit fa_plain_unit;

static vec *plain_tile(int tile) {
    const unsigned char *config = fa_plain_unit.config;
    if (config[0] != 1 || config[16 + 2 * tile] != VECTOR_BYTES || config[48 + tile] != LANES)
        abort();
    return fa_plain_unit.rows[tile];
}

static void plain_load(int tile, const void *from, ptrdiff_t stride) {
    vec *rows = plain_tile(tile);
    for (int r = 0; r < LANES; r++) rows[r] = load((const char *)from + r * stride);
}

static void plain_store(int tile, void *to, ptrdiff_t stride) {
    const vec *rows = plain_tile(tile);
    for (int r = 0; r < LANES; r++) store((char *)to + r * stride, rows[r]);
}

static void plain_multiply(vec *c, const vec *a, const vec *b) {
    for (int m = 0; m < LANES; m++) {
        vec sum = splat(0);
        UNROLLED(word, LANES)
            sum = fmadd_pairs((vec)splat_word((const real *)&a[m] + word), b[word], sum);
        c[m] += sum;
    }
}

#define TILE_ZERO(tile) memset(plain_tile(tile), 0, LANES * sizeof(vec))
#define TILE_LOAD plain_load
#define TILE_STORE plain_store
#define TILE_MULTIPLY(c, a, b) plain_multiply(plain_tile(c), plain_tile(a), plain_tile(b))

static void load_tile_config(const void *from) { memcpy(fa_plain_unit.config, from, 64); }
static void store_tile_config(void *to) { memcpy(to, fa_plain_unit.config, 64); }
