// How the core shares AMX with the system, and with other code on the same thread.
#define _DEFAULT_SOURCE
#include "harness.h"

#ifdef __x86_64__
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CONFIG_BYTES = 64 };

static bool may_use_tiles(void) {
    enum { GET_PERMISSION = 0x1022, TILE_DATA = 18 };
    uint64_t permitted;
    if (syscall(SYS_arch_prctl, GET_PERMISSION, &permitted)) fail("Linux knows nothing of AMX");
    return permitted >> TILE_DATA & 1;
}

// Linux refuses AMX while a signal stack is too small for the tiles. Call before any use of them.
void test_refused_tiles(fa_type arithmetic) {
    static char stack[8192];
    if (may_use_tiles()) fail("the core asked for AMX before it needed it");
    if (sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL))
        fail("no signal stack");
    test_bfloat16(arithmetic);
    test_precision(arithmetic);
    if (may_use_tiles()) fail("AMX was not refused");
}

static void load_config(const unsigned char *from) {
    __asm__ volatile("ldtilecfg (%0)" ::"r"(from) : "memory");
}

// PyTorch configures a thread's tiles once, and expects to find them so.
void test_foreign_tiles(fa_type arithmetic) {
    enum { ROW_BYTES = 16, ROWS = 48 };  // where a configuration has these
    const unsigned char released[CONFIG_BYTES] = {0};
    const unsigned char foreign[CONFIG_BYTES] = {1, [ROW_BYTES] = 12, [ROWS] = 5};
    if (!may_use_tiles()) fail("no test has used AMX");
    for (int i = 0; i < 2; i++) {
        const unsigned char *before = i ? released : foreign;
        unsigned char after[CONFIG_BYTES];
        load_config(before);
        test_bfloat16(arithmetic);
        if (before == foreign) test_precision(arithmetic);
        __asm__ volatile("sttilecfg (%0)" ::"r"(after) : "memory");
        if (memcmp(before, after, CONFIG_BYTES)) fail("a call changed the tiles' configuration");
    }
}
#else
void test_refused_tiles(fa_type arithmetic) { fail("there is no AMX for type %d", arithmetic); }
void test_foreign_tiles(fa_type arithmetic) { test_refused_tiles(arithmetic); }
#endif
