/* With few rows the time goes into reading b, which is then read once, where it lies. */

#define MOST_DOT_ROWS 16
#define MOST_STREAMED_ROWS 4
#define DOT_ROWS 3
#define DOT_COLUMNS 4
#define DOT_BLOCK 256 /* columns */

INLINE sum total_of(sums v) {
    typedef sum four __attribute__((vector_size(16)));
    union { sums whole; four fours[LANES / 4]; } parts = {v};
    UNROLLED for (int i = LANES / 4 - 1; i > 0; i--) parts.fours[(i - 1) / 2] += parts.fours[i];
    return (parts.fours[0][0] + parts.fours[0][2]) + (parts.fours[0][1] + parts.fours[0][3]);
}

#define DOT_STEP (LANES * PACKED) /* elements */

/* The products of one vector of each row and column, from the element `k` on, without the bits that are not `kept`. */
INLINE void dot_step(sums totals[][DOT_COLUMNS], int rows, const element *a, i64 a_stride, const element **columns, i64 k, words kept) {
    UNROLLED for (int phase = 0; phase < PHASES; phase++) {
        words xs[DOT_ROWS];
        UNROLLED for (int m = 0; m < rows; m++) xs[m] = held(in_phase_of_a(load_words(a + m * a_stride + k) & kept, phase));
        UNROLLED for (int n = 0; n < DOT_COLUMNS; n++) {
            words weight = held(in_phase(raised(load_words(columns[n] + k) & kept), phase));
            UNROLLED for (int m = 0; m < rows; m++) totals[m][n] = multiply_add(xs[m], weight, totals[m][n]);
        }
    }
}

/* The bits of the last `count` elements of a vector. */
INLINE words last_elements(i64 count) {
    static const u32 edge[2 * LANES] = {[LANES ... 2 * LANES - 1] = ~0u};
    return *(const words *)((const char *)edge + count * (sizeof(u32) / PACKED));
}

/* The last vector moves back to fit, and leaves out what has been counted. */
INLINE void dot_tile(const Problem *job, int rows, const element *a, const element *b, i64 valid, sum *to) {
    const element *columns[DOT_COLUMNS];
    UNROLLED for (int n = 0; n < DOT_COLUMNS; n++) columns[n] = b + LESSER(n, valid - 1) * job->b_step.column;
    sums totals[DOT_ROWS][DOT_COLUMNS] = {0};
    i64 length = job->length, rest = length % DOT_STEP, a_stride = job->a_step.row;
    const element *ahead = b + 2 * DOT_COLUMNS * job->b_step.column;
    for (i64 k = 0; k < length - rest; k += DOT_STEP) {
        UNROLLED for (int byte = 0; byte < DOT_COLUMNS * DOT_STEP * (int)sizeof(element); byte += 64)
            FETCH((const char *)(ahead + DOT_COLUMNS * k) + byte);
        dot_step(totals, rows, a, a_stride, columns, k, ~(words){0});
    }
    if (rest && length > DOT_STEP) dot_step(totals, rows, a, a_stride, columns, length - DOT_STEP, last_elements(rest));
    UNROLLED for (int m = 0; m < rows; m++)
        UNROLLED for (int n = 0; n < DOT_COLUMNS; n++) to[m * DOT_BLOCK + n] = total_of(totals[m][n]);
    for (i64 k = 0; length < DOT_STEP && k < length; k++)
        for (i64 m = 0; m < rows; m++)
            for (i64 n = 0; n < valid; n++)
                to[m * DOT_BLOCK + n] += widened_from_a(a[m * a_stride + k]) * (widened(b[n * job->b_step.column + k]) + RAISED_BY);
}

/* One row, times columns that follow each other without gaps. Memory is quicker when it is read in that order
 * than as four columns side by side. */
#define CHAINS 4
#define BYTES_AHEAD 6144
INLINE sums add_dot(sums total, const element *a, const element *b, words kept) {
    __builtin_prefetch((const char *)b + BYTES_AHEAD);
    UNROLLED for (int phase = 0; phase < PHASES; phase++)
        total = multiply_add(in_phase_of_a(load_words(a) & kept, phase), in_phase(raised(load_words(b) & kept), phase), total);
    return total;
}

BY_HAND void by_single_dots(const element *a, const element *b, i64 length, i64 columns, sum *to) {
    for (i64 n = 0; n < columns; n++, b += length) {
        sums totals[CHAINS] = {0};
        i64 k = 0;
        while (k + CHAINS * DOT_STEP <= length)
            UNROLLED for (int i = 0; i < CHAINS; i++, k += DOT_STEP) totals[i] = add_dot(totals[i], a + k, b + k, ~(words){0});
        for (; k + DOT_STEP <= length; k += DOT_STEP) totals[0] = add_dot(totals[0], a + k, b + k, ~(words){0});
        if (k < length) totals[1] = add_dot(totals[1], a + length - DOT_STEP, b + length - DOT_STEP, last_elements(length - k));
        to[n] = total_of((totals[0] + totals[1]) + (totals[2] + totals[3]));
    }
}

/* The columns of b lie along memory. */
BY_HAND void by_dots(const Problem *job, const element *a, const element *b, i64 rows, i64 columns, sum *to) {
    if (job->rows == 1 && job->length == job->b_step.column && job->length >= 2 * CHAINS * DOT_STEP)
        return by_single_dots(a, b, job->length, columns, to);
    for (i64 n = 0; n < columns; n += DOT_COLUMNS, b += DOT_COLUMNS * job->b_step.column) {
        i64 m = 0, valid = LESSER(DOT_COLUMNS, columns - n);
        for (; m + 3 <= rows; m += 3) dot_tile(job, 3, a + m * job->a_step.row, b, valid, to + m * DOT_BLOCK + n);
        if (rows - m == 2) dot_tile(job, 2, a + m * job->a_step.row, b, valid, to + m * DOT_BLOCK + n);
        if (rows - m == 1) dot_tile(job, 1, a + m * job->a_step.row, b, valid, to + m * DOT_BLOCK + n);
    }
}

/* The rows of b lie along memory. */
BY_HAND void by_streams(const Problem *job, const element *a, const element *b, i64 rows, i64 columns, sum *to, i64 pitch) {
    enum { STEPS = 4 };
    i64 whole = columns - columns % LANES, stride = job->b_step.row;
    for (i64 m = 0; m < rows; m++) __builtin_memset(to + m * pitch, 0, columns * sizeof(sum));
    for (i64 k = 0; k < job->length; k += STEPS, b += STEPS * stride) {
        i64 steps = LESSER(STEPS, job->length - k);
        for (i64 m = 0; m < rows; m++) {
            sum x[STEPS], *own = to + m * pitch;
            for (i64 i = 0; i < steps; i++) x[i] = widened(a[m * job->a_step.row + (k + i) * job->a_step.column]);
            i64 n = 0;
            for (; steps == STEPS && n < whole; n += LANES) {
                sums total = *(sums *)(own + n);
                UNROLLED for (int i = 0; i < STEPS; i++) total += x[i] * load_widened(b + i * stride + n);
                *(sums *)(own + n) = total;
            }
            for (; n < columns; n++)
                for (i64 i = 0; i < steps; i++) own[n] += x[i] * widened(b[i * stride + n]);
        }
    }
}

/* This depends on the whole problem, and so not on the threads. */
INLINE int is_dots(const Problem *job) { return job->rows <= MOST_DOT_ROWS && job->a_step.column == 1 && job->b_step.row == 1; }
INLINE int has_few_rows(const Problem *job) {
    return is_dots(job) || (!IS_INTEGER && job->rows <= MOST_STREAMED_ROWS && job->b_step.column == 1);
}

INLINE i64 pitch_of(const Problem *job) { return is_dots(job) ? DOT_BLOCK : MOST_FINISHED / (job->is_turned ? PANEL : MOST_STREAMED_ROWS); }
INLINE Grain grain_of_few_rows(const Problem *job) { return (Grain){pitch_of(job), 1, job->rows, job->rows}; }

static void multiply_few_rows(const Problem *job, const Task *task) {
    static __thread sum totals[MOST_WEIGHTS][MOST_FINISHED] __attribute__((aligned(64)));
    const element *a = (const element *)job->a + task->batch * job->a_step.batch + task->row * job->a_step.row;
    for (i64 i = 0; i < job->weights; i++) {
        const element *b = (const element *)job->b[i] + task->batch * job->b_step.batch + task->column * job->b_step.column;
        if (is_dots(job)) by_dots(job, a, b, task->rows, task->columns, totals[i]);
        else by_streams(job, a, b, task->rows, task->columns, totals[i], pitch_of(job));
    }
    finish(job, (Block){totals, pitch_of(job), MOST_FINISHED, task->batch, task->row, task->rows, task->column, task->columns});
}

#ifndef MANY_ROWS
static Grain grain_of(const Problem *job, i64 columns) { return grain_of_few_rows(job); }
static void multiply_task(const Problem *job, const Task *task) { multiply_few_rows(job, task); }
#endif
