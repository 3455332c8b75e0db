// A backward task owns a block of keys with their dk and dv. It recomputes the weights tile by
// tile, in five products, and adds to dq in the order of the keys, which fixes every bit.

enum { BACKWARD_PANELS = BACKWARD_ROWS / PANEL_ROWS };

typedef struct {
    fa_worker *worker;
    const fa_plan *plan;
    const fa_problem *problem;
    fa_task task;
    fa_sequence sequence;
    int64_t number, first_key, end_key;
    int64_t oldest;  // the first task that this one may have to wait for
    int key_stride, value_stride;
    wish_list wishes;

    // The block of keys.
    real *keys, *values, *dk, *dv, *d_bias;
    packed scaled_keys;

    // The block of rows.
    fa_row rows[BACKWARD_ROWS];
    int row_count;
    real *query_panels, *d_out_panels, *dq;
    packed scaled_queries, d_out;
    real *max, *inverse_sum, *delta;

    real *weights, *d_scores, *bias, *spare, *cap_slopes;
} gradient_space;

// A bias without a query axis is summed over the task's rows in scratch, one line for each head.
INLINE int64_t d_bias_lines(const fa_problem *p) {
    if (!p->d_bias.data || p->d_bias.row) return 0;
    return p->d_bias.head ? p->heads / p->kv_heads : 1;
}

static size_t lay_out_backward(gradient_space *g, const fa_plan *plan, char *scratch) {
    const fa_problem *p = plan->problem;
    arena a = {scratch, 0};
    int keys = (int)plan->most_keys;
    g->key_stride = padded(p->features), g->value_stride = padded(p->value_features);
    size_t key_size = (size_t)keys * (size_t)g->key_stride,
           value_size = (size_t)keys * (size_t)g->value_stride;
    g->keys = TAKE(&a, real, key_size), g->dk = TAKE(&a, real, key_size);
    g->values = TAKE(&a, real, value_size), g->dv = TAKE(&a, real, value_size);
    g->scaled_keys = by_blocks(TAKE(&a, real, blocks_size(keys, p->features)), keys);
    g->d_bias = TAKE(&a, real, plan->units ? d_bias_lines(p) * keys : 0);
    g->query_panels = TAKE(&a, real, BACKWARD_PANELS * panel_size(p->features));
    g->d_out_panels = TAKE(&a, real, BACKWARD_PANELS * panel_size(p->value_features));
    g->dq = TAKE(&a, real, BACKWARD_ROWS * g->key_stride);
    g->scaled_queries =
        by_blocks(TAKE(&a, real, blocks_size(BACKWARD_ROWS, p->features)), BACKWARD_ROWS);
    g->d_out =
        by_blocks(TAKE(&a, real, blocks_size(BACKWARD_ROWS, p->value_features)), BACKWARD_ROWS);
    real **by_row[] = {&g->max, &g->inverse_sum, &g->delta};
    for (int i = 0; i < 3; i++) *by_row[i] = TAKE(&a, real, BACKWARD_ROWS);
    real **tiles[] = {&g->weights, &g->d_scores, &g->bias, &g->spare, &g->cap_slopes};
    for (int i = 0; i < 5; i++) *tiles[i] = TAKE(&a, real, BACKWARD_ROWS * padded(BACKWARD_KEYS));
    return a.used;
}

static size_t backward_scratch(const fa_plan *plan) {
    gradient_space g;
    return lay_out_backward(&g, plan, NULL);
}

enum { ALL_DONE = -1 };

// Waits until the tasks before this one have made their additions for all queries from `query` on.
// Tasks are claimed in order, so each of those is finished or running. False if cancelled.
static bool wait_for_turn(gradient_space *g, int64_t query) {
    int64_t spacing = g->plan->chained ? 1 : g->task.spacing;
    for (int64_t task = g->oldest; task < g->number; task += spacing) {
        int64_t progress;
        for (int rounds = 0; (progress = atomic_load(&g->plan->progress[task])) > query; rounds++) {
            if (fa_cancelled(g->worker)) return false;
            fa_pause(rounds);
        }
        if (progress == ALL_DONE && task == g->oldest) g->oldest += spacing;
    }
    return true;
}

INLINE void load_panels(real *to, const matrix *from, const ptrdiff_t *offsets, int rows,
                        real factor) {
    for (int first = 0; first < rows; first += PANEL_ROWS, to += panel_size(from->columns))
        pack_transposed(to, PANEL_ROWS, from, offsets + first,
                        (int)fa_min(PANEL_ROWS, rows - first), factor);
}

// Loads d_out, and for each row its maximum, its sum, and delta = d_out . out - d_lse.
static void load_row_sums(gradient_space *g) {
    const fa_problem *p = g->problem;
    const fa_sequence *s = &g->sequence;
    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix d_out = queries_of(&p->d_out, s, p->value_features),
           out = queries_of(&p->out, s, p->value_features);
    // The panels' memory holds `out` first.
    packed results = by_rows(g->d_out_panels, g->value_stride);
    find_rows(offsets, &p->out, g->rows, g->row_count);
    pack(results, &out, offsets, g->row_count);
    find_rows(offsets, &p->d_out, g->rows, g->row_count);
    pack(g->d_out, &d_out, offsets, g->row_count);
    const char *stats = fa_by_query(&p->stats, s);
    for (int r = 0; r < g->row_count; r++) {
        vec products = splat(0);
        for (int c = 0; c < d_out.columns; c += LANES)
            products = fmadd(load(packed_at(g->d_out, r, c)),
                             load(results.data + r * results.row + c), products);
        g->delta[r] = sum_lanes(products)[0];
        if (p->d_lse.data)
            g->delta[r] -= read_one(
                &p->d_lse, fa_by_query(&p->d_lse, s) + fa_row_offset(&p->d_lse, &g->rows[r]));
        const char *at = stats + fa_row_offset(&p->stats, &g->rows[r]);
        real sum = read_one(&p->stats, at + p->stats.column);
        g->max[r] = read_one(&p->stats, at), g->inverse_sum[r] = sum == 0 ? 0 : 1 / sum;
    }
    load_panels(g->d_out_panels, &d_out, offsets, g->row_count, (real)(1 / (1 - p->dropout)));
}

// Operands that multiply d_scores lose what is not finite, which hidden entries would let in as
// 0 * NaN. A visible one has made its row's d_scores NaN already.
static void load_queries(gradient_space *g) {
    const fa_problem *p = g->problem;
    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix q = queries_of(&p->q, &g->sequence, p->features);
    find_rows(offsets, &p->q, g->rows, g->row_count);
    load_panels(g->query_panels, &q, offsets, g->row_count, (real)p->scale);
    pack(g->scaled_queries, &q, offsets, g->row_count);
    keep_finite(g->scaled_queries, g->row_count, q.columns, (real)p->scale);
}

static void load_keys(gradient_space *g) {
    const fa_problem *p = g->problem;
    int count = (int)(g->end_key - g->first_key);
    matrix k = from_row(keys_of(&p->k, &g->sequence, g->task.kv_head, p->features), g->first_key);
    matrix v =
        from_row(keys_of(&p->v, &g->sequence, g->task.kv_head, p->value_features), g->first_key);
    pack(by_rows(g->keys, g->key_stride), &k, NULL, count);
    pack(by_rows(g->values, g->value_stride), &v, NULL, count);
    pack(g->scaled_keys, &k, NULL, count);
    keep_finite(g->scaled_keys, count, k.columns, (real)p->scale);
    memset(g->dk, 0, sizeof(real) * (size_t)count * (size_t)g->key_stride);
    memset(g->dv, 0, sizeof(real) * (size_t)count * (size_t)g->value_stride);
    memset(g->d_bias, 0, sizeof(real) * (size_t)(d_bias_lines(p) * count));
}

// Turns scores into weights, and the weights' gradient into the scores'.
OUTLINE void differentiate(const gradient_space *g, tile t) {
    real *d_scores = g->d_scores;
    t.rows_across = true, t.stride = BACKWARD_ROWS;
    for (int lane = 0; lane < t.row_count; lane += LANES) {
        vec max = load(g->max + lane), inverse = load(g->inverse_sum + lane),
            delta = load(g->delta + lane);
        for (ptrdiff_t at = lane; at < t.keys * t.stride; at += t.stride) {
            vec score = load(t.scores + at), weight = exp_neg(score - max) * inverse;
            bits visible = (bits)(score != splat(-INFINITY));
            store(t.scores + at, (vec)((bits)weight & visible));
            store(d_scores + at, (vec)((bits)(weight * (load(d_scores + at) - delta)) & visible));
        }
    }
}

static void add_d_bias(gradient_space *g, const tile *t) {
    const fa_array *d_bias = &g->problem->d_bias;
    int64_t lines = d_bias_lines(g->problem);
    for (int r = 0; r < t->row_count; r++) {
        const fa_row *row = &t->rows[r];
        char *to = fa_by_query(d_bias, &g->sequence) + fa_row_offset(d_bias, row) +
                   t->first_key * d_bias->column;
        if (lines)
            to = (char *)(g->d_bias + row->head % lines * (g->end_key - g->first_key) +
                          (t->first_key - g->first_key));
        ptrdiff_t step = lines ? (ptrdiff_t)sizeof(real) : d_bias->column;
        for (int key = 0; key < t->keys; key++)
            add_one(to + key * step, g->d_scores[key * BACKWARD_ROWS + r]);
    }
}

// c[key][feature] += tile[key][row] b[row][feature]
OUTLINE void multiply_by_key(const product *shape, wish_list *wishes) {
    product p = *shape;
    p.a_row = BACKWARD_ROWS, p.a_step = 1, p.b_step = BLOCK_COLUMNS * sizeof(real), p.add = true,
    p.decay = NULL;
    multiply((form){VALUE_ROWS, VALUE_VECTORS, REAL_TYPE, false}, p, wishes);
}

// c[row][feature] += tile[key][row] b[key][feature]
OUTLINE void multiply_by_row(const product *shape, wish_list *wishes) {
    product p = *shape;
    p.add = true, p.decay = NULL;
    multiply_values_as(false, BACKWARD_ROWS, p, wishes);
}

static void backward_tile(gradient_space *g, const tile *t) {
    const fa_problem *p = g->problem;
    ptrdiff_t key = t->first_key - g->first_key;
    product scores = {.a = g->keys + key * g->key_stride,
                      .a_row = g->key_stride,
                      .b = (const char *)g->query_panels,
                      .c = g->weights,
                      .c_row = BACKWARD_ROWS,
                      .rows = t->keys,
                      .vectors = padded(t->row_count) / LANES,
                      .depth = (int)p->features};
    multiply_scores(&scores, &g->wishes);
    adjust_scores(t);
    scores.a = g->values + key * g->value_stride, scores.a_row = g->value_stride;
    scores.b = (const char *)g->d_out_panels, scores.c = g->d_scores,
    scores.depth = (int)p->value_features;
    multiply_scores(&scores, &g->wishes);
    if (p->dropout) drop(t, g->d_scores);
    differentiate(g, *t);
    if (p->dropout) drop(t, g->weights);
    if (p->d_bias.data) add_d_bias(g, t);
    if (p->softcap) {
        EACH_VECTOR(*t) {
            vec x = load(g->d_scores + at);
            store(g->d_scores + at, WHERE(x == splat(0), x, x * load(g->cap_slopes + at)));
        }
    }

    product dv = {.a = g->weights,
                  .c = g->dv + key * g->value_stride,
                  .c_row = g->value_stride,
                  .rows = t->keys,
                  .depth = t->row_count};
    product dk = {.a = g->d_scores,
                  .c = g->dk + key * g->key_stride,
                  .c_row = g->key_stride,
                  .rows = t->keys,
                  .depth = t->row_count};
    product dq = {.a = g->d_scores,
                  .c = g->dq,
                  .c_row = g->key_stride,
                  .rows = t->row_count,
                  .depth = t->keys};
    dv = with_blocks(dv, g->d_out, 0, g->value_stride);
    dk = with_blocks(dk, g->scaled_queries, 0, g->key_stride);
    dq = with_blocks(dq, g->scaled_keys, (int)key, g->key_stride);
    if (p->dv.data) multiply_by_key(&dv, &g->wishes);
    if (p->dk.data) multiply_by_key(&dk, &g->wishes);
    if (p->dq.data) multiply_by_row(&dq, &g->wishes);
}

static void wish_for_block(gradient_space *g, int64_t first_row) {
    const fa_problem *p = g->problem;
    const fa_array *arrays[] = {&p->dq, &p->q, &p->d_out, &p->out};
    g->wishes.count = 0;
    for (int i = 0; first_row >= 0 && i < 4; i++)
        if (arrays[i]->data)
            wish_for_rows(&g->wishes, arrays[i], &g->sequence, g->task.kv_head, first_row,
                          BACKWARD_ROWS, 0, i < 2 ? p->features : p->value_features);
}

// False if cancelled.
static bool backward_rows(gradient_space *g, int64_t first_row) {
    const fa_problem *p = g->problem;
    fa_band band =
        fa_describe_rows(&g->sequence, g->task.kv_head, first_row, g->row_count, g->rows);
    if (band.first >= g->end_key || band.end <= g->first_key) return true;
    if (fa_cancelled(g->worker)) return false;
    load_row_sums(g);
    load_queries(g);
    wish_for_block(g, first_row - BACKWARD_ROWS);
    if ((p->dq.data || p->d_bias.data) && !wait_for_turn(g, g->rows[0].query)) return false;

    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix dq = {0};
    if (p->dq.data) {
        dq = queries_of(&p->dq, &g->sequence, p->features);
        find_rows(offsets, &p->dq, g->rows, g->row_count);
        pack(by_rows(g->dq, g->key_stride), &dq, offsets, g->row_count);
    }
    tile t = {.sequence = &g->sequence,
              .rows = g->rows,
              .band = &band,
              .row_count = g->row_count,
              .rows_across = true,
              .stride = BACKWARD_ROWS,
              .scores = g->weights,
              .bias = g->bias,
              .spare = g->spare,
              .cap_slopes = g->cap_slopes};
    for (int64_t key = g->first_key; key < g->end_key; key += BACKWARD_KEYS)
        if (open_tile(&t, key, fa_min(key + BACKWARD_KEYS, g->end_key))) backward_tile(g, &t);
    if (p->dq.data) unpack(&dq, offsets, g->row_count, g->dq, g->key_stride, NULL);
    return true;
}

static void add_to_keys(const gradient_space *g, const fa_array *gradient, const real *sums,
                        int columns, real factor) {
    if (!gradient->data) return;
    char *line = fa_by_key(gradient, &g->sequence, g->task.kv_head);
    ptrdiff_t step = gradient->column;
    for (int64_t key = g->first_key; key < g->end_key; key++, sums += padded(columns)) {
        for (int c = 0; c < columns; c += LANES) {
            char *at = line + key * gradient->row + c * step;
            vec sum =
                fmadd(load(sums + c), splat(factor), read_vector(REAL_TYPE, at, step, columns - c));
            write_vector(REAL_TYPE, at, step, columns - c, sum);
        }
    }
}

// Rows go from last to first: under a causal mask every block of keys starts at the last row.
static void backward_keys(gradient_space *g) {
    const fa_problem *p = g->problem;
    int64_t group = p->heads / p->kv_heads, rows = g->task.piece->rows, lines = d_bias_lines(p);
    load_keys(g);
    for (int64_t first = (rows - 1) / BACKWARD_ROWS * BACKWARD_ROWS; first >= 0;
         first -= BACKWARD_ROWS) {
        g->row_count = (int)fa_min(BACKWARD_ROWS, rows - first);
        int64_t first_key, end_key, unused;
        fa_query_band(&g->sequence, first / group, &first_key, &unused);
        fa_query_band(&g->sequence, (first + g->row_count - 1) / group, &unused, &end_key);
        if (end_key <= g->first_key) break;
        if (first_key < g->end_key && !backward_rows(g, first)) return;
        atomic_store_explicit(&g->plan->progress[g->number], fa_blocks(first, group),
                              memory_order_release);
    }
    atomic_store(&g->plan->progress[g->number], 0);
    if ((g->plan->chained || lines) && !wait_for_turn(g, ALL_DONE)) return;
    add_to_keys(g, &p->dk, g->dk, (int)p->features, 1);
    add_to_keys(g, &p->dv, g->dv, (int)p->value_features, (real)(1 / (1 - p->dropout)));
    const real *sum = g->d_bias;
    for (int64_t line = 0; line < lines; line++) {
        char *to = fa_by_query(&p->d_bias, &g->sequence) +
                   (g->task.kv_head * group + line) * p->d_bias.head;
        for (int64_t key = g->first_key; key < g->end_key; key++)
            add_one(to + key * p->d_bias.column, *sum++);
    }
}

// A sink's gradient is minus the sum over rows of its weight times delta. One task does them all.
static void backward_sinks(gradient_space *g) {
    const fa_problem *p = g->problem;
    fa_sequence *s = &g->sequence;
    for (int64_t number = 0; number < fa_batch_size(&p->batch); number++) {
        fa_open_sequence(s, p, NULL, number);
        for (int64_t head = 0; head < p->heads; head++) {
            vec sink = splat(read_by_head(&p->sinks, s, &(fa_row){.head = head}));
            double total = 0;
            for (int64_t first = 0; first < s->queries; first += BACKWARD_ROWS) {
                if (fa_cancelled(g->worker)) return;
                g->row_count = (int)fa_min(BACKWARD_ROWS, s->queries - first);
                for (int r = 0; r < g->row_count; r++)
                    g->rows[r] = (fa_row){.query = first + r, .head = head};
                load_row_sums(g);
                for (int r = 0; r < g->row_count; r++)
                    if (g->inverse_sum[r] != 0)
                        total -=
                            exp_neg(sink - splat(g->max[r]))[0] * g->inverse_sum[r] * g->delta[r];
            }
            add_one(fa_entry(&p->d_sinks, &p->batch, s->index) + head * p->d_sinks.head,
                    (real)total);
        }
    }
}

static void backward(fa_worker *worker) {
    const fa_plan *plan = worker->job->context;
    gradient_space g = {.worker = worker, .plan = plan, .problem = plan->problem};
    lay_out_backward(&g, plan, worker->scratch);
    // The sinks' task is a long one, so it comes first.
    for (int64_t claimed; (claimed = fa_claim(worker)) >= 0;) {
        g.number = claimed - (worker->job->tasks - plan->tasks);
        if (g.number < 0) {
            backward_sinks(&g);
            continue;
        }
        g.task = fa_find_task(plan, g.number);
        const fa_piece *piece = g.task.piece;
        fa_open_sequence(&g.sequence, g.problem, plan->summaries, g.task.sequence);
        if (!plan->chained) g.oldest = g.number - piece->part * g.task.spacing;
        g.first_key = piece->first_key, g.end_key = fa_min(piece->end_key, g.sequence.live_keys);
        if (g.first_key < g.end_key) backward_keys(&g);
        atomic_store(&plan->progress[g.number], ALL_DONE);
    }
}
