/* Attention for a few queries, each of which passes over its keys once. Included after attention.h. */

#define KEYS 256   /* whose scores are held at a time */
#define WIDEST 512 /* head */

SCALAR NOT_INLINE void score(float *scores, const element *query, const element *key, i64 stride, i64 count, i64 width) {
    i64 whole = width - width % VECTOR_LANES;
    for (i64 j = 0; j < count; j++, key += stride) {
        vector sums = {0};
        for (i64 d = 0; d < whole; d += VECTOR_LANES) sums = VECTOR_FMA(load_elements(query + d), load_elements(key + d), sums);
        scores[j] = total(sums);
        for (i64 d = whole; d < width; d++) scores[j] = FMA(widened(query[d]), widened(key[d]), scores[j]);
    }
}

SCALAR NOT_INLINE void add_values(float *sums, const float *weights, const element *value, i64 stride, i64 count, i64 width) {
    i64 d = 0;
    for (; d + 4 * VECTOR_LANES <= width; d += 4 * VECTOR_LANES) {
        vector parts[4] = {0};
        for (i64 j = 0; j < count; j++)
            UNROLLED for (int i = 0; i < 4; i++)
                parts[i] = VECTOR_FMA(spread(weights[j]), load_elements(value + j * stride + d + i * VECTOR_LANES), parts[i]);
        UNROLLED for (int i = 0; i < 4; i++) ((vector *)(sums + d))[i] += parts[i];
    }
    for (; d + VECTOR_LANES <= width; d += VECTOR_LANES) {
        vector part = {0};
        for (i64 j = 0; j < count; j++) part = VECTOR_FMA(spread(weights[j]), load_elements(value + j * stride + d), part);
        *(vector *)(sums + d) += part;
    }
    for (; d < width; d++)
        for (i64 j = 0; j < count; j++) sums[d] = FMA(weights[j], widened(value[j * stride + d]), sums[d]);
}

static void attend(const Problem *job, i64 matrix, i64 row) {
    i64 keys = job->is_causal ? LESSER(job->keys, row + 1) : job->keys;
    const element *query = row_of(job, &job->query, matrix, row), *key = row_of(job, &job->key, matrix, 0);
    const element *value = row_of(job, &job->value, matrix, 0), *mask = job->mask.data ? row_of(job, &job->mask, matrix, row) : 0;
    float scores[KEYS], sums[WIDEST], peak = -INF, sum = 0.0f, scale = scale_of(job);
    __builtin_memset(sums, 0, job->width * sizeof(float));
    for (i64 first = 0; first < keys; first += KEYS) {
        i64 count = LESSER(KEYS, keys - first);
        score(scores, query, key + first * job->key.row, job->key.row, count, job->width);
        float earlier = peak;
        for (i64 j = 0; j < count; j++) {
            scores[j] = FMA(scores[j], scale, mask ? widened(mask[(first + j) * job->mask.column]) : 0.0f);
            peak = scores[j] > peak ? scores[j] : peak;
        }
        float shift = peak == -INF ? 0.0f : peak, rescale = exp_f32(earlier - shift), added = 0.0f;
        for (i64 j = 0; j < count; j++) scores[j] = exp_f32(scores[j] - shift);
        for (i64 j = 0; j < count; j++) added += scores[j];
        sum = sum * rescale + added;
        for (i64 d = 0; first && d < job->width; d++) sums[d] *= rescale;
        add_values(sums, scores, value + first * job->value.row, job->value.row, count, job->width);
    }
    /* A query that may see no key gives zeros, as in eager. */
    float factor = sum == 0.0f ? 1.0f : 1.0f / sum;
    element *out = row_of(job, &job->out, matrix, row);
    for (i64 d = 0; d < job->width; d++) out[d] = narrowed(sums[d] * factor);
    *(float *)row_of(job, &job->log_sum, matrix, row) = sum == 0.0f ? 0.0f : peak + log_f32(sum);
}

static int attend_part(void *const *arguments, i64 part, i64 parts) {
    const Problem *job = (const Problem *)arguments;
    i64 count = matrix_count(job) * job->queries;
    for (i64 task = count * part / parts; task < count * (part + 1) / parts; task++)
        attend(job, task / job->queries, task % job->queries);
    return 0;
}

int step(const Problem *job, int threads) { return run(attend_part, (void *const *)job, threads, useful_threads(job)); }
