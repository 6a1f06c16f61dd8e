/* The gradients of attention, from weights that are computed again block by block. Included after attention_blocks.h.
 *
 * Each gradient is summed by one thread, in a fixed order. A task takes all the heads that share their keys. If that
 * would leave threads idle, some tasks take a block of keys and others a band of queries instead. Both then compute
 * the weights, which makes seven products of five, and the results keep their bits. */

typedef struct { Problem job; Matrices out_grad, query_grad, key_grad, value_grad; } Backward;
typedef struct { const Backward *call; int is_split; Queue queue; } Work;

typedef struct {
    float *weights, *score_grads, *bias, *spare, *paired, *ones;
    float *keys, *values, *key_grads, *value_grads;
    float *query_rows, *grad_rows;                           /* of the band */
    float *queries, *grads, *query_grads, *log_sums, *drifts; /* of the band, with the lanes along the queries */
    i64 stride;
    int is_tame, wants_queries, wants_keys;
} Scratch;

ROUTINE void load(const Problem *job, const Scratch *s, float *to, const Matrices *x, i64 matrix, i64 first, i64 rows) {
    load_rows(to, s->stride, rounded_up(rows, VECTOR_LANES), x, row_of(job, x, matrix, first), rows, job->width);
}

/* Makes both kinds of factor from a band's rows. One takes their place. */
ROUTINE void make_factors(const Problem *job, const Scratch *s, float *transposed, float *rows, i64 count) {
    i64 lanes = rounded_up(count, VECTOR_LANES), row = s->stride / TERMS;
    transpose(transposed, QUERIES, summed_along(s->spare, rows, s->stride, lanes), row, lanes, row);
    (void)summed_across(rows, rows, s->stride, count, job->width);
}

ROUTINE void start_band(const Backward *call, Scratch *s, const Place *at) {
    const Problem *job = &call->job;
    i64 length = at->queries * s->stride;
    load(job, s, s->query_rows, &job->query, at->matrix, at->first_query, at->queries);
    load(job, s, s->grad_rows, &call->out_grad, at->matrix, at->first_query, at->queries);
    load(job, s, s->spare, &job->out, at->matrix, at->first_query, at->queries);
    s->is_tame = are_tame(s->query_rows, length) && are_tame(s->grad_rows, length) && are_tame(s->spare, length);
    /* A query's drift is the mean of its weights' gradients, which the softmax takes off each of them. */
    const float *log_sum = row_of(job, &job->log_sum, at->matrix, at->first_query);
    for (i64 i = 0; i < QUERIES; i++) {
        vector sum = {0};
        if (i < at->queries)
            EACH_VECTOR(d, s->stride) sum = VECTOR_FMA(AT(s->grad_rows + i * s->stride + d), AT(s->spare + i * s->stride + d), sum);
        s->drifts[i] = total(sum);
        s->log_sums[i] = i < at->queries ? log_sum[i * job->log_sum.row] : INF;
    }
    make_factors(job, s, s->queries, s->query_rows, at->queries);
    make_factors(job, s, s->grads, s->grad_rows, at->queries);
    __builtin_memset(s->query_grads, 0, s->stride * QUERIES * sizeof(float));
}

/* Turns scores into weights, and the gradients of the weights into those of the products of queries and keys. */
IN_REGISTERS void weigh(const Scratch *s, const Place *at, float scale) {
    float *weights = s->weights, *grads = s->score_grads;
    i64 end = at->keys * QUERIES;
    EACH_VECTOR(i, at->queries) {
        vector log_sum = AT(s->log_sums + i), drift = AT(s->drifts + i);
        for (i64 j = i; j < end; j += CHAINS * QUERIES) {
            vector x[CHAINS];
            EACH_CHAIN(c, CHAINS) x[c] = AT(weights + j + c * QUERIES) - log_sum;
            exponentiate(x, CHAINS);
            EACH_CHAIN(c, CHAINS) {
                AT(weights + j + c * QUERIES) = x[c];
                AT(grads + j + c * QUERIES) = (AT(grads + j + c * QUERIES) - drift) * scale * x[c];
            }
        }
    }
}

/* The task's gradients of keys and values start at `first_held`. */
ROUTINE void add_block(const Problem *job, Scratch *s, Place at, i64 first_held) {
    i64 stride = s->stride, row = stride / TERMS, skipped = 0;
    load(job, s, s->keys, &job->key, at.matrix, at.first_key, at.keys);
    load(job, s, s->values, &job->value, at.matrix, at.first_key, at.keys);
    if (job->mask.data) {
        load_mask(s->bias, s->spare, job, &at);
        Place visible = visible_part(at, s->bias, s->log_sums);
        if (visible.keys < at.keys && s->is_tame && are_tame(s->keys, at.keys * stride) && are_tame(s->values, at.keys * stride))
            skipped = visible.first_key - at.first_key, at = visible;
    }
    if (!at.keys) return;
    float *keys = s->keys + skipped * stride, *values = s->values + skipped * stride, peaks[QUERIES] = {0};
    const float *left = summed_along(s->paired, keys, stride, at.keys);
    multiply(&(Product){s->weights, QUERIES, 0, left, row, 1, s->queries, at.keys, at.queries, job->width});
    finish_scores(s->weights, peaks, job->mask.data ? s->bias + skipped * QUERIES : 0, job, &at);
    left = summed_along(values, values, stride, at.keys);
    multiply(&(Product){s->score_grads, QUERIES, 0, left, row, 1, s->grads, at.keys, at.queries, job->width});
    weigh(s, &at, scale_of(job));
    if (s->wants_queries) {
        left = summed_across(keys, keys, stride, at.keys, job->width);
        const float *right = summed_across(s->paired, s->score_grads, QUERIES, at.keys, at.queries);
        multiply(&(Product){s->query_grads, QUERIES, s->ones, left, 1, stride, right, job->width, at.queries, at.keys});
    }
    if (s->wants_keys) {
        i64 held_at = (at.first_key - first_held) * stride;
        left = summed_along(s->weights, s->weights, QUERIES, at.keys);
        multiply(&(Product){s->value_grads + held_at, stride, s->ones, left, QUERIES / TERMS, 1,
                            s->grad_rows, at.keys, job->width, at.queries});
        left = summed_along(s->score_grads, s->score_grads, QUERIES, at.keys);
        multiply(&(Product){s->key_grads + held_at, stride, s->ones, left, QUERIES / TERMS, 1,
                            s->query_rows, at.keys, job->width, at.queries});
    }
}

ROUTINE void add_band(const Backward *call, Scratch *s, i64 matrix, i64 first_query, i64 first_key, i64 end_key) {
    const Problem *job = &call->job;
    i64 step = keys_per_block(job->keys);
    Place at = {matrix, first_query, LESSER(QUERIES, job->queries - first_query), first_key, end_key - first_key};
    end_key = first_key + keys_in_reach(job, &at);
    if (end_key <= first_key && !s->wants_queries) return;
    start_band(call, s, &at);
    for (; at.first_key < end_key; at.first_key += step) {
        at.keys = LESSER(step, end_key - at.first_key);
        add_block(job, s, at, first_key);
    }
    if (!s->wants_queries) return;
    transpose(s->spare, s->stride, s->query_grads, QUERIES, job->width, at.queries);
    store_rows(&call->query_grad, row_of(job, &call->query_grad, matrix, first_query), s->spare, s->stride, at.queries, job->width);
}

/* All that the heads of a group give to some keys. */
ROUTINE void add_group(const Backward *call, Scratch *s, i64 group, i64 first_key, i64 keys) {
    const Problem *job = &call->job;
    i64 first = group * job->leads[2];
    __builtin_memset(s->key_grads, 0, keys * s->stride * sizeof(float));
    __builtin_memset(s->value_grads, 0, keys * s->stride * sizeof(float));
    for (i64 matrix = first; matrix < first + job->leads[2]; matrix++)
        for (i64 query = 0; query < job->queries; query += QUERIES) add_band(call, s, matrix, query, first_key, first_key + keys);
    store_rows(&call->key_grad, row_of(job, &call->key_grad, first, first_key), s->key_grads, s->stride, keys, job->width);
    store_rows(&call->value_grad, row_of(job, &call->value_grad, first, first_key), s->value_grads, s->stride, keys, job->width);
}

ROUTINE int differentiate_part(void *const *arguments, i64 part, i64 parts) {
    Work *work = (Work *)arguments;
    const Problem *job = &work->call->job;
    Scratch s = {.stride = padded(job->width)};
    i64 held_keys = work->is_split ? keys_per_block(job->keys) : job->keys, band = QUERIES * s.stride, keys = KEYS * s.stride;
    Share shares[] = {
        {&s.weights, BLOCK}, {&s.score_grads, BLOCK}, {&s.bias, BLOCK}, {&s.spare, BLOCK + band},
        {&s.paired, (BLOCK + keys) / 2 * (TERMS - 1)}, {&s.ones, QUERIES + s.stride}, {&s.keys, keys}, {&s.values, keys},
        {&s.key_grads, held_keys * s.stride}, {&s.value_grads, held_keys * s.stride}, {&s.query_rows, band},
        {&s.grad_rows, band}, {&s.queries, band}, {&s.grads, band}, {&s.query_grads, band}, {&s.log_sums, QUERIES},
        {&s.drifts, QUERIES},
    };
    if (!allocate(shares, sizeof shares / sizeof *shares)) return -1;
    __builtin_memset(s.score_grads, 0, BLOCK * sizeof(float)); /* `weigh` passes its end, and subnormals are slow */
    EACH_VECTOR(i, QUERIES + s.stride) AT(s.ones + i) = spread(1.0f);
    i64 per_group = work->is_split ? pieces(job->keys, held_keys) : 1, key_tasks = job->leads[0] * job->leads[1] * per_group;
    i64 bands = work->is_split ? pieces(job->queries, QUERIES) : 0;
    for (i64 task; (task = draw(&work->queue)) < key_tasks + matrix_count(job) * bands;) {
        s.wants_keys = task < key_tasks, s.wants_queries = !s.wants_keys || !work->is_split;
        if (s.wants_keys) {
            i64 first = task % per_group * held_keys;
            add_group(work->call, &s, task / per_group, first, LESSER(held_keys, job->keys - first));
        } else {
            task -= key_tasks;
            add_band(work->call, &s, task / bands, (bands - 1 - task % bands) * QUERIES, 0, job->keys);
        }
    }
    free(s.weights);
    return 0;
}

int step(const Backward *call, int threads) {
    i64 groups = call->job.leads[0] * call->job.leads[1], team = between(1, threads, useful_threads(&call->job));
    Work work = {call, 2 * rounded_up(groups, team) > 3 * groups}; /* a third of the threads' time would be idle */
    return run(differentiate_part, (void *const *)&work, threads, work.is_split ? team : LESSER(groups, team));
}
