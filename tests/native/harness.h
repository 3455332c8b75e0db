// What the parts of the self-test share. All state belongs to the calling thread.
#ifndef HARNESS_H
#define HARNESS_H

#include "fastattn.h"

// Starts a test. The seed fixes every random choice, and fail() prints it.
void begin_test(const char *name, uint64_t seed);
// Call first. Goes on in a child process, whose last seed the parent prints if it fails or crashes.
void report_crashes(void);
// Frees the test's memory.
void end_test(void);
void *test_memory(size_t bytes);  // zeroed
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void seed_random(uint64_t seed);
uint64_t split_mix(uint64_t z);
uint64_t random_bits(void);
int64_t between(int64_t low, int64_t high);  // both included
double uniform(double low, double high);
bool one_in(int n);
fa_type any_float_type(void);

size_t size_of(fa_type type);
double epsilon_of(fa_type type);
double round_to(fa_type type, double x);
double get(fa_type type, const char *from);
void put(fa_type type, char *to, double x);

// An array's sizes. `entry` numbers the batch entries in C order.
typedef struct {
    fa_batch batch;
    int64_t heads, rows, columns;
} shape;

int64_t entries_of(const fa_batch *batch);
char *element(const fa_array *array, const fa_batch *batch, int64_t entry, int64_t head,
              int64_t row, int64_t column);

#define EACH_ELEMENT(s)                                              \
    for (int64_t entry = 0; entry < entries_of(&(s).batch); entry++) \
        for (int64_t head = 0; head < (s).heads; head++)             \
            for (int64_t row = 0; row < (s).rows; row++)             \
                for (int64_t column = 0; column < (s).columns; column++)

// An array with a random order of axes, random gaps, reversals and misalignment, in a heap block
// that ends with its last element. Axes of size 1 are broadcast. Every byte starts as 0xff: a NaN.
fa_array new_array(fa_type type, shape s);
fa_array new_dense_array(fa_type type, shape s);
void fill(fa_array *array, shape s, double low, double high);

// An array that the core writes. `adds` makes it start as zeros.
fa_array as_result(const char *name, fa_array array, shape s, bool adds);
// Adds `value` to what an element must hold, and `error` to how far off it may be, besides the
// rounding to its own type.
void expect(const fa_array *result, char *at, double value, double error);

// Calls the core on one thread, on several, and with each of its allocations failing in turn.
// Afterwards the results made since the last call are checked: they are as expected, the same to
// the bit on any number of threads, and no byte between their elements has changed.
void run_and_check(fa_status (*call)(const void *), const void *problem, fa_runner *runner);

// Calls the core once, and checks its status and that it frees all that it allocates.
void run_once(fa_status (*call)(const void *), const void *problem, fa_status wanted);

// The largest error that this thread has seen, as a fraction of what was allowed.
double worst_error(void);

// kernel_sets.c
typedef struct {
    const char *name;
    bool is_base;  // it has kernels of its own; the others only add gemms to those of a base
    bool serves_low, serves_high;  // with gemms of its own
    bool has_bfloat16;             // products, for calls whose q, k and v all have that type
    bool rounds_to_odd;            // in the sums of those products
} kernel_set;

const kernel_set *selected_set(void);

// selftest.c
void test_bfloat16(fa_type arithmetic);

// amx.c
void test_refused_tiles(fa_type arithmetic);
void test_foreign_tiles(fa_type arithmetic);

// patterns.c
typedef enum {
    BLOCKS,
    KEY_STRIPES,
    ROW_STRIPES,
    RAGGED_ROWS,
    STAIRCASE,
    DIAGONAL_BLOCKS,
    BAND,
    CORNER,
    FIGURE_KINDS,
} figure_kind;

typedef struct {
    figure_kind kind;
    int64_t height, width;  // of a block
    int64_t row, key;       // where it starts, or how far its blocks are shifted
    int64_t count;          // blocks in a period or a band
    uint64_t salt;
    bool inverted;
    bool adds;  // to the figures before it; otherwise it is intersected with them
} figure;

enum { MOST_FIGURES = 3 };

typedef struct {
    figure figures[MOST_FIGURES];
    int count;
    int64_t leading_keys;        // that every query sees
    int64_t gap_first, gap_end;  // keys that no query sees
    int64_t late_row, late_key;  // the queries from this one on see the keys from this one on
    bool speckled;               // with single holes
    bool varies;                 // between planes, which are heads and batch entries
} pattern;

int64_t tile_scale(int64_t limit);
int64_t any_edge(int64_t limit);  // from 0 to `limit`, and mostly at or beside the end of a tile
pattern random_pattern(int64_t rows, int64_t keys);
bool pattern_keeps(const pattern *p, int64_t plane, int64_t row, int64_t key);
// Draws a pattern over an array's rows and columns, and puts `hidden` where it keeps nothing.
fa_array with_pattern(fa_array array, shape s, double hidden);

// problems.c
typedef enum {
    ANY_PROBLEM,
    TILED_PROBLEM,     // small heads, several tiles each way, and many masks
    BFLOAT16_PROBLEM,  // for bfloat16 products, and small enough for an emulator
} problem_style;

fa_problem random_problem(fa_type arithmetic, problem_style style);
// The same problem, with copies of its keys and values in shuffled pages.
fa_problem in_pages(fa_problem p);
void add_results(fa_problem *p, bool for_backward);
void add_gradients(fa_problem *p);

// structures.c. The shapes are those of scores, with some axes broadcast.
void add_random_mask(fa_problem *p, shape s);
void damage_mask(fa_problem *p);  // puts anything into its entries and words
bool mask_keeps(const fa_problem *p, int64_t entry, int64_t head, int64_t query, int64_t key);
void add_random_bias(fa_problem *p, shape first, shape second);
int bias_parts(const fa_problem *p);  // 0 without a structured bias
// The column of a part that the query at `position` reads for a key.
int64_t bias_column(const fa_problem *p, int part, int64_t position, int64_t key);

// reference.c
typedef struct {
    int64_t entry, first_query, first_key, queries, keys, offset;
} sequence;

sequence sequence_of(const fa_problem *p, int64_t entry);
bool is_visible(const fa_problem *p, const sequence *s, int64_t head, int64_t query, int64_t key);
void expect_forward(const fa_problem *p);
void expect_backward(const fa_problem *p);

// precision.c
void test_precision(fa_type arithmetic);

// programs.c
void test_program(fa_type arithmetic);

// cache.c
void test_cache(fa_type arithmetic);

// elementwise.c
void test_copy(fa_type arithmetic);
void test_layer_pass(fa_type type);

#endif
