// What each kernel set is expected to do, written apart from the core's own table.
#include <string.h>

#include "harness.h"

static const kernel_set SETS[] = {
    {"generic", .is_base = true},
    {"avx2", .is_base = true, .serves_low = true, .serves_high = true},
    {"avx2-vnni", .serves_low = true, .serves_high = true},
    {"avx512", .is_base = true, .serves_low = true},
    {"avx512-vnni", .serves_low = true, .serves_high = true},
    {"avx512-bf16", .has_bfloat16 = true},  // its integers are those of avx512-vnni
    {"amx", .serves_low = true, .serves_high = true, .has_bfloat16 = true},
    {"plain-pairs", .has_bfloat16 = true},
    {"plain-tiles", .serves_low = true, .serves_high = true, .has_bfloat16 = true},
    {"neon", .is_base = true, .serves_low = true},
    {"neon-dot", .serves_low = true},
    {"neon-mm", .serves_low = true, .has_bfloat16 = true, .rounds_to_odd = true},
};

const kernel_set *selected_set(void) {
    for (size_t i = 0; i < sizeof SETS / sizeof *SETS; i++)
        if (!strcmp(SETS[i].name, fa_selected_target())) return &SETS[i];
    fail("kernel_sets.c lacks this kernel set");
}
