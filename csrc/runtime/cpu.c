#include "runtime/cpu.h"

#include <stdatomic.h>

#include "runtime/os.h"

__attribute__((unused)) static inline bool has_all(unsigned long bits, unsigned long wanted) {
    return (bits & wanted) == wanted;
}

#if defined(__x86_64__)
#include <cpuid.h>

// Bits that older compilers' cpuid.h lacks: in ECX of leaf 7.0, and in EAX of leaf 7.1.
enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
// Likewise in EDX of leaf 7.0.
enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 };
// The register sets that the operating system must save.
enum { AVX_STATE = 0x06, AVX512_STATE = 0xe6, TILE_STATE = 3 << 17 };

typedef struct {
    unsigned a, b, c, d;
} registers;

static registers cpuid(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

// AMD's cores before Zen 3, and Hygon's, start one integer multiplication a cycle and two FMAs. On
// Intel's, the bfloat16 dot product has half the rate of the FMA.
static unsigned identity(void) {
    enum { HYGON = 0x6f677948, ZEN_3_FAMILY = 0x19 };
    unsigned vendor = cpuid(0, 0).b;
    unsigned version = cpuid(1, 0).a;
    unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    bool amd = vendor == signature_AMD_ebx || vendor == HYGON;
    if (!amd) return FA_FAST_INT16;
    return family < ZEN_3_FAMILY ? 0 : FA_FAST_INT16 | FA_FAST_PAIRS;
}

// Some hypervisors advertise AMX without the palette that describes its tiles.
static bool has_tile_palette(void) {
    enum { TILE_LEAF = 0x1d, TILES = 8, ROW_BYTES = 64, ROWS = 16 };
    registers palette = cpuid(TILE_LEAF, 1);
    return cpuid(TILE_LEAF, 0).a >= 1 && palette.b >> 16 >= TILES &&
           (palette.b & 0xffff) >= ROW_BYTES && (palette.c & 0xffff) >= ROWS;
}

unsigned fa_cpu_features(void) {
    if (!has_all(cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    unsigned state = saved_state();
    registers extended = cpuid(7, 0);
    unsigned newer = extended.a >= 1 ? cpuid(7, 1).a : 0;
    if (!has_all(state, AVX_STATE) || !has_all(extended.b, bit_AVX2)) return 0;

    unsigned found = FA_AVX2 | identity();
    if (newer & AVX_VNNI) found |= FA_AVX_VNNI;
    if (!has_all(state, AVX512_STATE) ||
        !has_all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        return found;
    found |= FA_AVX512;
    if (extended.c & AVX512_VNNI) found |= FA_AVX512_VNNI;
    if (newer & AVX512_BF16) found |= FA_AVX512_BF16;
    if (has_all(extended.d, AMX_TILE | AMX_BF16) && has_all(state, TILE_STATE) &&
        has_tile_palette())
        found |= FA_AMX;
    return found;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

// Arm's own cores with matrix instructions, from Neoverse V1 and N2 on, run them faster than FMAs.
// Apple's do not, and they run Linux too, often in a virtual machine that hides their maker.
static unsigned identity(void) {
    enum { READS_MIDR = 1 << 11, ARM = 0x41, MICROSOFT = 0x6d };  // whose Cobalt is a Neoverse
    if (!has_all(getauxval(AT_HWCAP), READS_MIDR)) return 0;
    unsigned long midr;
    __asm__ volatile("mrs %0, midr_el1" : "=r"(midr));
    unsigned long maker = midr >> 24 & 0xff;
    return maker == ARM || maker == MICROSOFT ? FA_FAST_MMLA : 0;
}

unsigned fa_cpu_features(void) {
    enum { ASIMDDP = 1 << 20, I8MM = 1 << 13, BF16 = 1 << 14 };
    if (!has_all(getauxval(AT_HWCAP), ASIMDDP)) return 0;
    if (!has_all(getauxval(AT_HWCAP2), I8MM | BF16)) return FA_NEON_DOT;
    return FA_NEON_DOT | FA_NEON_MM | identity();
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <stddef.h>
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

// Every Mac with an Arm core has the dot product.
unsigned fa_cpu_features(void) {
    bool has_mmla =
        has_feature("hw.optional.arm.FEAT_I8MM") && has_feature("hw.optional.arm.FEAT_BF16");
    return FA_NEON_DOT | (has_mmla ? FA_NEON_MM : 0);
}

#else
unsigned fa_cpu_features(void) { return 0; }
#endif

enum { UNASKED, GRANTED, REFUSED };
static atomic_int tiles;

// The first answer stands, so that both passes of training use the same products.
bool fa_request_tiles(void) {
    if (tiles == UNASKED) {
        int unasked = UNASKED;
        atomic_compare_exchange_strong(&tiles, &unasked, fa_os_request_tiles() ? GRANTED : REFUSED);
    }
    return tiles == GRANTED;
}

bool fa_tiles_were_refused(void) { return tiles == REFUSED; }
