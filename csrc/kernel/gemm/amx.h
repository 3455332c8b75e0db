// The product of pairs on AMX. Sums go in blocks of 2 x 2 tiles, so that each load serves two
// products:
//
//              tile 6   tile 7      <- b
//   tile 4  |    0    |    1    |
//   tile 5  |    2    |    3    |
//     ^ a
#ifndef FASTATTN_KERNEL_GEMM_AMX_H
#define FASTATTN_KERNEL_GEMM_AMX_H

#include "kernel/gemm/pairs.h"

#ifndef FA_TILES  // a test build names a file that has the same in plain C
#define FA_TILES "simd/amx.h"
#endif
#include FA_TILES

// One block, with a second row of tiles if it is `tall`, and a second column if it is `wide`.
INLINE void multiply_tiles(bool tall, bool wide, pair_product p, int row, int vector) {
    const ptrdiff_t size = sizeof(real), a_row = p.a_row * size, b_row = sizeof(vec),
                    c_row = p.c_row * size;
    const real *a = p.a + row * p.a_row;
    const real *b = p.b + vector * p.b_vector;
    real *top = p.c + row * p.c_row + vector * p.c_vector;
    real *bottom = top + LANES * p.c_row;
    if (p.add) {
        TILE_LOAD(0, top, c_row);
        if (wide) TILE_LOAD(1, top + p.c_vector, c_row);
        if (tall) TILE_LOAD(2, bottom, c_row);
        if (tall && wide) TILE_LOAD(3, bottom + p.c_vector, c_row);
    } else {
        TILE_ZERO(0);
        if (wide) TILE_ZERO(1);
        if (tall) TILE_ZERO(2);
        if (tall && wide) TILE_ZERO(3);
    }
    for (const real *end = a + p.depth; a < end; a += LANES, b += LANES * LANES) {
        TILE_LOAD(4, a, a_row);
        TILE_LOAD(6, b, b_row);
        TILE_MULTIPLY(0, 4, 6);
        if (wide) {
            TILE_LOAD(7, b + p.b_vector, b_row);
            TILE_MULTIPLY(1, 4, 7);
        }
        if (tall) {
            TILE_LOAD(5, a + LANES * p.a_row, a_row);
            TILE_MULTIPLY(2, 5, 6);
        }
        if (tall && wide) TILE_MULTIPLY(3, 5, 7);
    }
    TILE_STORE(0, top, c_row);
    if (wide) TILE_STORE(1, top + p.c_vector, c_row);
    if (tall) TILE_STORE(2, bottom, c_row);
    if (tall && wide) TILE_STORE(3, bottom + p.c_vector, c_row);
}

INLINE void multiply_tile_column(bool wide, prefetch_queue *prefetch, pair_product p, int vector) {
    int row = 0;
    for (; row + LANES < p.rows; row += 2 * LANES) {
        prefetch_step(prefetch);
        multiply_tiles(true, wide, p, row, vector);
    }
    if (row < p.rows) multiply_tiles(false, wide, p, row, vector);
}

static void multiply_pairs(prefetch_queue *prefetch, const pair_product *given) {
    FA_ASSERT(given->depth % LANES == 0);
    const pair_product p = *given;
    int vector = 0;
    for (; vector + 2 <= p.vectors; vector += 2) multiply_tile_column(true, prefetch, p, vector);
    if (vector < p.vectors) multiply_tile_column(false, prefetch, p, vector);
}

#endif
