/* Attention at any length, with a softmax that is updated block by block. Included after attention_blocks.h. */

#define MOST_BANDS 4 /* of QUERIES queries each, which share the copies of keys and values in one task */

/* Generated code, which works on one block. It gives 0, or the number of an error. */
typedef int Hole(const i64 *words, i64 matrix, i64 first_query, i64 queries, i64 first_key, i64 keys, float *block,
                 const float *staged);

typedef struct {
    Problem job;
    i64 mask_varies[3]; /* with each leading index */
    Hole *modify; /* turns products into scores; may be null */
    Hole *probe;  /* writes the scores that products of zero would get, to find the hidden keys; may be null */
    Hole *stage;  /* copies the `staged` blocks of tensors that lie along the keys, a row for each query */
    i64 staged, words[];
} Forward;

/* Tasks share what they find out about each block of keys, so that a hidden one is looked at once and not for every
 * head. That only saves work: whoever comes too early finds out the same. Both tables are null without a mask. */
typedef struct {
    const Forward *call;
    i64 bands_per_task, blocks;
    u8 *is_hidden; /* for each mask and band */
    u8 *tameness;  /* of the keys and values, for each matrix */
    Queue queue;
} Work;
enum { UNKNOWN, TAME, WILD };
#define RECALL(note) __atomic_load_n(note, __ATOMIC_RELAXED)
#define NOTE(note, value) __atomic_store_n(note, value, __ATOMIC_RELAXED)

typedef struct { i64 matrix, first_query, queries; } Task; /* without queries if none is left */
typedef struct { float *queries, *outs, *peaks, *sums; u8 *is_hidden; int is_tame; } Band; /* the lanes run along the queries */
typedef struct {
    float *keys, *values, *paired_keys, *paired_values, *scores, *bias, *staged, *spare, *bands;
    const float *key_factor, *value_factor;
    i64 stride, value_stride;
    i64 block, loaded; /* the number of the block of keys, and its length */
    u8 *tameness;
    Ahead ahead;
} Scratch;

INLINE int call_hole(Hole *hole, const Forward *call, const Place *at, float *block, const float *staged) {
    return hole(call->words, at->matrix, at->first_query, at->queries, at->first_key, at->keys, block, staged);
}

/* Turns scores into weights relative to the new peaks, as a factor. `keep` is what earlier weights shrink by. */
IN_REGISTERS void weigh(float *scores, float *keep, const float *peaks, Band *band, const Place *at) {
    i64 keys = at->keys;
    EACH_VECTOR(i, at->queries) {
        vector shift = either(AT(peaks + i) == -INF, (vector){0}, AT(peaks + i)), sum = {0};
        for (i64 j = 0; j < keys; j += CHAINS) {
            vector x[CHAINS];
            EACH_CHAIN(c, CHAINS) x[c] = AT(scores + (j + c) * QUERIES + i) - shift;
            exponentiate(x, CHAINS);
            sum += (x[0] + x[1]) + (x[2] + x[3]);
            EACH_CHAIN(c, CHAINS / TERMS) AT(scores + (j / TERMS + c) * QUERIES + i) = as_terms(x + c * TERMS);
        }
        AT(keep + i) = AT(band->peaks + i) - shift;
        exponentiate(&AT(keep + i), 1);
        AT(band->sums + i) = VECTOR_FMA(AT(band->sums + i), AT(keep + i), sum);
        AT(band->peaks + i) = AT(peaks + i);
    }
}

ROUTINE int is_block_tame(const Scratch *s) {
    if (RECALL(s->tameness) == UNKNOWN)
        NOTE(s->tameness, are_tame(s->keys, s->loaded * s->stride) && are_tame(s->values, s->loaded * s->value_stride) ? TAME : WILD);
    return RECALL(s->tameness) == TAME;
}

INLINE int is_known_hidden(const Scratch *s, const Band *band) {
    return band->is_hidden && band->is_tame && RECALL(band->is_hidden + s->block);
}

/* Adds the block of keys that is loaded to a band. */
ROUTINE int attend_block(const Forward *call, Scratch *s, Band *band, Place at) {
    if (is_known_hidden(s, band) && is_block_tame(s)) return 0;
    const Problem *job = &call->job;
    i64 first_key = at.first_key;
    int error = 0;
    if (call->staged) call_hole(call->stage, call, &at, s->spare, 0);
    for (i64 i = 0; i < call->staged; i++)
        transpose(s->staged + i * BLOCK, QUERIES, s->spare + i * BLOCK, KEYS, at.queries, at.keys);
    if (job->mask.data) load_mask(s->bias, s->spare, job, &at);
    if (call->probe) error = call_hole(call->probe, call, &at, s->bias, s->staged);
    if (error) return error;
    if (band->is_hidden && band->is_tame) {
        Place visible = visible_part(at, s->bias, band->peaks);
        if (!visible.keys && are_hidden(s->bias, at.keys, 0, at.queries)) NOTE(band->is_hidden + s->block, 1);
        if (visible.keys < at.keys && is_block_tame(s)) at = visible;
    }
    if (!at.keys) return 0;

    i64 skipped = at.first_key - first_key, key_row = s->stride / TERMS;
    float peaks[QUERIES], keep[QUERIES];
    multiply(&(Product){s->scores, QUERIES, 0, s->key_factor + skipped * key_row, key_row, 1,
                        band->queries, at.keys, at.queries, job->width, &s->ahead});
    if (call->modify) error = call_hole(call->modify, call, &at, s->scores, s->staged + skipped * QUERIES);
    __builtin_memcpy(peaks, band->peaks, sizeof peaks);
    finish_scores(s->scores, peaks, job->mask.data ? s->bias + skipped * QUERIES : 0, job, &at);
    weigh(s->scores, keep, peaks, band, &at);
    const float *values = s->value_factor + skipped / TERMS * s->value_stride;
    multiply(&(Product){band->outs, QUERIES, keep, values, 1, s->value_stride,
                        s->scores, job->value_width, at.queries, at.keys, &s->ahead});
    return error;
}

ROUTINE void start_band(const Problem *job, const Scratch *s, Band *band, const Place *at) {
    i64 lanes = rounded_up(at->queries, VECTOR_LANES), row = s->stride / TERMS;
    load_rows(s->spare, s->stride, lanes, &job->query, row_of(job, &job->query, at->matrix, at->first_query), at->queries, job->width);
    band->is_tame = are_tame(s->spare, lanes * s->stride);
    transpose(band->queries, QUERIES, summed_along(s->spare, s->spare, s->stride, lanes), row, lanes, row);
    __builtin_memset(band->outs, 0, s->value_stride * QUERIES * sizeof(float));
    EACH_VECTOR(i, QUERIES) AT(band->peaks + i) = spread(-INF), AT(band->sums + i) = (vector){0};
}

NOT_INLINE void add_logs(float *restrict peaks, const float *restrict sums) {
    for (int i = 0; i < QUERIES; i++) peaks[i] = choose(sums[i] == 0.0f, 0.0f, peaks[i] + log_f32(sums[i]));
}

ROUTINE void finish_band(const Problem *job, const Scratch *s, const Band *band, const Place *at) {
    EACH_VECTOR(i, at->queries) {
        vector sum = AT(band->sums + i), factor = either(sum == 0.0f, spread(job->is_safe || !job->keys ? 1.0f : NAN), 1.0f / sum);
        for (float *out = band->outs + i, *end = out + job->value_width * QUERIES; out < end; out += QUERIES) AT(out) *= factor;
    }
    transpose(s->spare, s->value_stride, band->outs, QUERIES, job->value_width, at->queries);
    store_rows(&job->out, row_of(job, &job->out, at->matrix, at->first_query), s->spare, s->value_stride, at->queries, job->value_width);
    if (!job->log_sum.data) return;
    add_logs(band->peaks, band->sums);
    float *log_sum = row_of(job, &job->log_sum, at->matrix, at->first_query);
    for (i64 i = 0; i < at->queries; i++) log_sum[i * job->log_sum.row] = band->peaks[i];
}

INLINE i64 band_length(const Scratch *s) { return (s->stride + s->value_stride + 2) * QUERIES; }

/* The number of a matrix's mask among those that differ. */
ROUTINE i64 mask_of(const Forward *call, i64 matrix) {
    i64 number = 0;
    for (int i = 2; i >= 0; matrix /= call->job.leads[i--])
        if (call->mask_varies[i]) number = number * call->job.leads[i] + matrix % call->job.leads[i];
    return number;
}

ROUTINE Task task_numbered(const Work *work, i64 number) {
    const Problem *job = &work->call->job;
    i64 length = work->bands_per_task * QUERIES, per_matrix = pieces(job->queries, length), matrix = number / per_matrix;
    i64 first = (per_matrix - 1 - number % per_matrix) * length; /* the last queries may have most to do */
    return (Task){matrix, first, matrix < matrix_count(job) ? LESSER(length, job->queries - first) : 0};
}

/* What is wanted last is fetched first. It is spread over the `passes` that products will make over their tiles. */
ROUTINE void want(Ahead *ahead, i64 passes, const Problem *job, const Matrices *x, i64 matrix, i64 first, i64 rows, i64 width) {
    if (x->column != 1 || rows <= 0) return;
    ahead->waiting[ahead->count++] = (Rows){row_of(job, x, matrix, first), x->row * x->itemsize, width * x->itemsize, rows};
    ahead->quota += pieces(rows, passes);
}

/* Runs a task. It draws the next one during its last block of keys, so as to fetch what that starts with. */
ROUTINE int attend(Work *work, Scratch *s, Task *task, i64 parts) {
    const Forward *call = work->call;
    const Problem *job = &call->job;
    i64 matrix = task->matrix, first_query = task->first_query, end_query = first_query + task->queries;
    i64 count = pieces(task->queries, QUERIES), step = keys_per_block(job->keys);
    i64 end_key = job->is_causal ? LESSER(job->keys, end_query) : job->keys;
    Band bands[MOST_BANDS];
    Place places[MOST_BANDS];
    for (i64 i = 0; i < count; i++, first_query += QUERIES) {
        float *peaks = s->bands + i * band_length(s), *queries = peaks + 2 * QUERIES;
        bands[i] = (Band){queries, queries + s->stride * QUERIES, peaks, peaks + QUERIES};
        i64 number = mask_of(call, matrix) * pieces(job->queries, QUERIES) + first_query / QUERIES;
        if (work->is_hidden) bands[i].is_hidden = work->is_hidden + number * work->blocks;
        places[i] = (Place){matrix, first_query, LESSER(QUERIES, end_query - first_query)};
        start_band(job, s, bands + i, places + i);
    }
    for (i64 first = 0, is_last = 0; !is_last; first += step) {
        i64 keys = LESSER(step, job->keys - first), passes = count * pieces(step + job->value_width, TALL_TILE);
        i64 next_key = first + step;
        s->ahead.count = s->ahead.quota = 0;
        if ((is_last = next_key >= end_key)) {
            want(&s->ahead, passes, job, &job->out, matrix, task->first_query, task->queries, job->value_width);
            *task = task_numbered(work, parts + draw(&work->queue)), next_key = 0;
            want(&s->ahead, passes, job, &job->query, task->matrix, task->first_query, task->queries, job->width);
        }
        i64 next_keys = task->queries ? LESSER(step, job->keys - next_key) : 0;
        want(&s->ahead, passes, job, &job->value, task->matrix, next_key, next_keys, job->value_width);
        want(&s->ahead, passes, job, &job->key, task->matrix, next_key, next_keys, job->width);
        s->block = first / step, s->loaded = keys;
        if (work->tameness) s->tameness = work->tameness + matrix * work->blocks + s->block;
        i64 hidden = 0;
        for (i64 i = 0; i < count; i++) hidden += is_known_hidden(s, bands + i);
        if (hidden == count && RECALL(s->tameness) == TAME) continue;
        load_rows(s->keys, s->stride, keys, &job->key, row_of(job, &job->key, matrix, first), keys, job->width);
        load_rows(s->values, s->value_stride, keys, &job->value, row_of(job, &job->value, matrix, first), keys, job->value_width);
        s->key_factor = summed_along(s->paired_keys, s->keys, s->stride, keys);
        s->value_factor = summed_across(s->paired_values, s->values, s->value_stride, keys, job->value_width);
        for (i64 i = 0; i < count; i++) {
            Place at = places[i];
            at.first_key = first, at.keys = keys;
            at.keys = keys_in_reach(job, &at);
            int error = at.keys > 0 ? attend_block(call, s, bands + i, at) : 0;
            if (error) return error;
        }
    }
    for (i64 i = 0; i < count; i++) finish_band(job, s, bands + i, places + i);
    return 0;
}

ROUTINE int attend_part(void *const *arguments, i64 part, i64 parts) {
    Work *work = (Work *)arguments;
    const Forward *call = work->call;
    const Problem *job = &call->job;
    Scratch s = {.stride = padded(job->width), .value_stride = padded(job->value_width)};
    i64 keys = KEYS * s.stride, values = KEYS * s.value_stride;
    Share shares[] = {
        {&s.scores, BLOCK}, {&s.keys, keys}, {&s.values, values}, {&s.paired_keys, keys / 2 * (TERMS - 1)},
        {&s.paired_values, values / 2 * (TERMS - 1)}, {&s.bias, BLOCK}, {&s.staged, call->staged * BLOCK},
        {&s.spare, (call->staged + 1) * BLOCK + band_length(&s)}, {&s.bands, work->bands_per_task * band_length(&s)},
    };
    if (!allocate(shares, sizeof shares / sizeof *shares)) return -1;
    /* The holes leave the lanes past the last query alone, and stray subnormals there would be slow. */
    if (call->modify) __builtin_memset(s.bias, 0, (char *)s.bands - (char *)s.bias);
    int error = 0;
    for (Task task = task_numbered(work, part); task.queries && !error;) error = attend(work, &s, &task, parts);
    free(s.scores);
    return error;
}

/* A band's result does not depend on its task, so the size of the tasks may follow the threads. */
int step(const Forward *call, int threads) {
    const Problem *job = &call->job;
    i64 matrices = matrix_count(job), per_matrix = pieces(job->queries, QUERIES), bands = matrices * per_matrix;
    if (!bands) return 0;
    i64 tasks_per_matrix = pieces(per_matrix, between(1, bands / (4 * threads), MOST_BANDS));
    Work work = {call, pieces(per_matrix, tasks_per_matrix), pieces(job->keys, keys_per_block(job->keys))};
    if ((job->mask.data || call->probe) && job->keys) {
        i64 masks = mask_of(call, matrices - 1) + 1;
        if (!(work.tameness = calloc(matrices + masks * per_matrix, work.blocks))) return -1;
        work.is_hidden = work.tameness + matrices * work.blocks;
    }
    int error = run(attend_part, (void *const *)&work, threads, between(1, matrices * tasks_per_matrix, useful_threads(job)));
    free(work.tameness);
    return error;
}
