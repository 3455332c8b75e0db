// Random choices, and storage types in plain C that shares nothing with the core's conversions.
#include <math.h>
#include <string.h>

#include "harness.h"

static _Thread_local uint64_t state;

void seed_random(uint64_t seed) { state = split_mix(seed); }

uint64_t split_mix(uint64_t z) {
    z += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

uint64_t random_bits(void) { return split_mix(state++); }
double uniform(double low, double high) {
    return low + (high - low) * (double)(random_bits() >> 11) * 0x1p-53;
}
int64_t between(int64_t low, int64_t high) {
    return low + (int64_t)(random_bits() % (uint64_t)(high - low + 1));
}
bool one_in(int n) { return between(1, n) == 1; }
fa_type any_float_type(void) { return (fa_type)between(FA_FLOAT32, FA_BFLOAT16); }

static const struct {
    int bytes, fraction_bits, top_exponent;
} formats[] = {[FA_FLOAT32] = {4, 23, 127}, [FA_FLOAT64] = {8, 52, 1023},
               [FA_FLOAT16] = {2, 10, 15},  [FA_BFLOAT16] = {2, 7, 127},
               [FA_BOOL] = {1, 0, 0},       [FA_INT64] = {8, 0, 0}};

size_t size_of(fa_type type) { return (size_t)formats[type].bytes; }
double epsilon_of(fa_type type) { return ldexp(1, -formats[type].fraction_bits); }

// The exponent of a finite number's last place.
static int last_place(fa_type type, double x) {
    int lowest = 1 - formats[type].top_exponent, exponent = x ? ilogb(x) : lowest;
    return (exponent < lowest ? lowest : exponent) - formats[type].fraction_bits;
}

double round_to(fa_type type, double x) {
    if (type == FA_FLOAT64 || !isfinite(x)) return x;
    int place = last_place(type, x);
    x = ldexp(nearbyint(ldexp(x, -place)), place);
    return fabs(x) >= ldexp(2, formats[type].top_exponent) ? x * INFINITY : x;
}

typedef union {
    double float64;
    float float32;
    int64_t int64;
    uint32_t word;
    uint16_t half;
    uint8_t byte;
} storage;

double get(fa_type type, const char *from) {
    storage x;
    if (type == FA_BOOL) return *from != 0;
    memcpy(&x, from, size_of(type));
    if (type == FA_FLOAT32) return x.float32;
    if (type == FA_FLOAT64) return x.float64;
    if (type == FA_INT64) return (double)x.int64;
    if (type == FA_BFLOAT16) return (storage){.word = (uint32_t)x.half << 16}.float32;
    int exponent = x.half >> 10 & 31, fraction = x.half & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return x.half >> 15 ? -size : size;
}

static uint16_t float16_bits(double x) {
    int sign = signbit(x) ? 0x8000 : 0;
    if (!isfinite(x)) return (uint16_t)(sign | (isnan(x) ? 0x7e00 : 0x7c00));
    int place = last_place(FA_FLOAT16, x);
    return (uint16_t)(sign | (((place + 24) << 10) + (int)ldexp(fabs(x), -place)));
}

void put(fa_type type, char *to, double x) {
    storage y;
    if (type == FA_BOOL) y.byte = x != 0;
    if (type == FA_INT64) y.int64 = (int64_t)x;
    if (type == FA_FLOAT64) y.float64 = x;
    if (type == FA_FLOAT32) y.float32 = (float)x;
    if (type == FA_FLOAT16) y.half = float16_bits(round_to(type, x));
    if (type == FA_BFLOAT16)
        y.half = (uint16_t)((storage){.float32 = (float)round_to(type, x)}.word >> 16);
    memcpy(to, &y, size_of(type));
}
