// 24 of the 32 registers accumulate. A tile of scores and one of values fit in the L1 cache
// together.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 64, BACKWARD_ROWS = 64, BACKWARD_KEYS = 48, HANDOVER_ROWS = FA_DOUBLE ? 6 : 8 };
