/* out = bias + a times b, for batches of matrices with any sizes and strides. Included after product.h and
 * elements.h. Sums are in float32, in an order that does not depend on the threads.
 *
 * With few rows the time goes into reading b, which is then read once, where it lies. Otherwise b is packed a
 * panel at a time, just before it is used. No copy outlives the call, so none can go stale. */

#define STRIP 6   /* rows of a, and */
#define PANEL (2 * VECTOR_LANES) /* columns of b, whose sums fill the registers */
#define DEPTH 256 /* steps along a row: a panel stays in the first-level cache */
#define BLOCK 258 /* rows of a, which stay in the second-level cache */
#define CHUNK 512 /* columns whose sums are finished together */
#define MOST_DOT_ROWS 16
#define MOST_STREAMED_ROWS 4

typedef struct { i64 batch, row, column; } Strides;
typedef struct {
    const element *a, *b, *bias; /* the bias may be null */
    element *out;
    i64 batches, rows, columns, length;
    Strides a_step, b_step, bias_step;
} Problem;

INLINE float bias_at(const Problem *job, i64 m, i64 n) {
    return job->bias ? widened(job->bias[m * job->bias_step.row + n * job->bias_step.column]) : 0.0f;
}

/* ----- Few rows, and the columns of b lie along memory */

INLINE void dot_tile(const Problem *job, int rows, i64 m0, i64 n0, i64 valid) {
    const element *a = job->a + m0 * job->a_step.row, *columns[TILE_ROWS];
    UNROLLED for (int n = 0; n < TILE_ROWS; n++) columns[n] = job->b + (n0 + LESSER(n, valid - 1)) * job->b_step.column;
    vector sums[3][TILE_ROWS] = {0};
    i64 length = job->length, whole = length - length % VECTOR_LANES, a_stride = job->a_step.row;
    const element *ahead = columns[0] + 2 * TILE_ROWS * job->b_step.column;
    for (i64 k = 0; k < whole; k += VECTOR_LANES) {
        UNROLLED for (int line = 0; line < TILE_ROWS * VECTOR_LANES * (int)sizeof(element) / 64; line++)
            FETCH((const char *)(ahead + TILE_ROWS * k) + 64 * line);
        vector xs[3];
        UNROLLED for (int m = 0; m < rows; m++) xs[m] = held(load_elements(a + m * a_stride + k));
        UNROLLED for (int n = 0; n < TILE_ROWS; n++) {
            vector weight = held(load_elements(columns[n] + k));
            UNROLLED for (int m = 0; m < rows; m++) sums[m][n] = VECTOR_FMA(xs[m], weight, sums[m][n]);
        }
    }
    float totals[3][TILE_ROWS];
    UNROLLED for (int i = 0; i < rows * TILE_ROWS; i++) totals[i / TILE_ROWS][i % TILE_ROWS] = total(sums[i / TILE_ROWS][i % TILE_ROWS]);
    for (int m = 0; m < rows; m++) {
        for (int n = 0; n < valid; n++) {
            float sum = totals[m][n];
            for (i64 k = whole; k < length; k++) sum = FMA(widened(a[m * a_stride + k]), widened(columns[n][k]), sum);
            job->out[(m0 + m) * job->columns + n0 + n] = narrowed(sum + bias_at(job, m0 + m, n0 + n));
        }
    }
}

SCALAR static void by_dots(const Problem *job, i64 first, i64 end) {
    for (i64 n = first; n < end; n += TILE_ROWS) {
        i64 m = 0, valid = LESSER(TILE_ROWS, end - n);
        for (; m + 3 <= job->rows; m += 3) dot_tile(job, 3, m, n, valid);
        if (job->rows - m == 2) dot_tile(job, 2, m, n, valid);
        if (job->rows - m == 1) dot_tile(job, 1, m, n, valid);
    }
}

/* ----- Few rows, and the rows of b lie along memory */

SCALAR static void by_streams(const Problem *job, i64 first, i64 end) {
    enum { WIDTH = 2048, STEPS = 4 };
    float sums[MOST_STREAMED_ROWS][WIDTH] __attribute__((aligned(64)));
    for (i64 n0 = first; n0 < end; n0 += WIDTH) {
        i64 width = LESSER(WIDTH, end - n0), whole = width - width % VECTOR_LANES, stride = job->b_step.row;
        for (i64 m = 0; m < job->rows; m++) __builtin_memset(sums[m], 0, width * sizeof(float));
        for (i64 k = 0; k < job->length; k += STEPS) {
            i64 steps = LESSER(STEPS, job->length - k);
            const element *b = job->b + k * stride + n0;
            for (i64 m = 0; m < job->rows; m++) {
                float x[STEPS];
                for (i64 i = 0; i < steps; i++) x[i] = widened(job->a[m * job->a_step.row + (k + i) * job->a_step.column]);
                i64 n = 0;
                for (; steps == STEPS && n < whole; n += VECTOR_LANES) {
                    vector sum = load_f32(sums[m] + n);
                    UNROLLED for (int i = 0; i < STEPS; i++) sum = VECTOR_FMA(spread(x[i]), load_elements(b + i * stride + n), sum);
                    *(vector *)(sums[m] + n) = sum;
                }
                for (; n < width; n++)
                    for (i64 i = 0; i < steps; i++) sums[m][n] = FMA(x[i], widened(b[i * stride + n]), sums[m][n]);
            }
        }
        for (i64 m = 0; m < job->rows; m++)
            for (i64 n = 0; n < width; n++)
                job->out[m * job->columns + n0 + n] = narrowed(sums[m][n] + bias_at(job, m, n0 + n));
    }
}

/* ----- Many rows */

#ifndef FEW_ROWS

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (i32 __attribute__((vector_size(32)))){__VA_ARGS__})
#endif

INLINE eight load_eight(const element *p) {
#if VECTOR_LANES == 8
    return load_elements(p);
#else
    typedef u16 halves __attribute__((vector_size(16), aligned(2), may_alias));
    typedef u32 words __attribute__((vector_size(32)));
    return IS_FLOAT ? *(const eight *)p : (eight)(__builtin_convertvector(*(const halves *)p, words) << 16);
#endif
}

INLINE void transpose(eight v[8]) {
    eight t[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        t[i] = SHUFFLE(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        t[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    eight u[8];
    UNROLLED for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        u[2 * i] = SHUFFLE(t[from], t[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        u[2 * i + 1] = SHUFFLE(t[from], t[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        v[i] = SHUFFLE(u[i], u[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = SHUFFLE(u[i], u[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* to[i * pitch + j] = from[i * down + j * across] */
SCALAR NOT_INLINE void pack(float *to, i64 pitch, const element *from, i64 down, i64 across, i64 height, i64 width) {
    i64 done_rows = 0, done_columns = width - width % 8;
    if (across == 1) {
        for (done_rows = 0; done_rows < height; done_rows++)
            for (i64 j = 0; j < done_columns; j += 8)
                *(eight *)(to + done_rows * pitch + j) = load_eight(from + done_rows * down + j);
    } else if (down == 1) {
        done_rows = height - height % 8;
        for (i64 j = 0; j < done_columns; j += 8) {
            for (i64 i = 0; i < done_rows; i += 8) {
                eight v[8];
                UNROLLED for (int n = 0; n < 8; n++) v[n] = load_eight(from + i + (j + n) * across);
                transpose(v);
                UNROLLED for (int n = 0; n < 8; n++) *(eight *)(to + (i + n) * pitch + j) = v[n];
            }
        }
    }
    for (i64 i = done_columns == width ? done_rows : 0; i < height; i++)
        for (i64 j = i < done_rows ? done_columns : 0; j < width; j++) to[i * pitch + j] = widened(from[i * down + j * across]);
}

/* Twelve sums need fifteen of x86's sixteen vector registers, and compilers spill unless told the order. */
#if defined(__x86_64__) && defined(__FMA__) && !defined(__SANITIZE_ADDRESS__)
#define LOAD_STEP(k) \
    __asm__ volatile("vmovaps %2, %0; vmovaps %3, %1" : "=v"(low), "=v"(high) : "m"(panel[2 * (k)]), "m"(panel[2 * (k) + 1]))
#define MULTIPLY(sum, x)                                                                       \
    __asm__ volatile("vbroadcastss %5, %2; vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"     \
                     : "+v"(sum[0]), "+v"(sum[1]), "=&v"(factor) : "v"(low), "v"(high), "m"(x))
#else
#define LOAD_STEP(k) low = panel[2 * (k)], high = panel[2 * (k) + 1]
#define MULTIPLY(sum, x) factor = spread(x), sum[0] = VECTOR_FMA(factor, low, sum[0]), sum[1] = VECTOR_FMA(factor, high, sum[1])
#endif
#define STEP(k) LOAD_STEP(k); UNROLLED for (int m = 0; m < rows; m++) MULTIPLY(sums[m], strip[m][k]);

/* to = start + a strip times a panel. Rows past the `valid` ones repeat the last, and are dropped. */
INLINE void multiply_strip(int rows, i64 valid, const float *a, i64 a_stride, const vector *panel, i64 depth,
                           const float *start, i64 start_stride, float *to, i64 stride) {
    const float *strip[STRIP];
    UNROLLED for (int m = 0; m < rows; m++) strip[m] = a + LESSER(m, valid - 1) * a_stride;
    vector sums[STRIP][2] = {0}, low, high, factor;
    i64 k = 0;
    for (; k + 4 <= depth; k += 4) { STEP(k) STEP(k + 1) STEP(k + 2) STEP(k + 3) }
    for (; k < depth; k++) { STEP(k) }
    UNROLLED for (int i = 0; i < 2 * rows; i++)
        if (i / 2 < valid) *(vector *)(to + i / 2 * stride + i % 2 * VECTOR_LANES) = sums[i / 2][i % 2] + load_f32(start + i / 2 * start_stride + i % 2 * VECTOR_LANES);
}

/* Memory that the next panel will be packed from: so many lines, which lie in runs. */
typedef struct { const char *run; i64 stride, lines_per_run, line, left; } Ahead;

SCALAR NOT_INLINE void multiply_panel(i64 rows, const float *a, i64 a_stride, const float *panel, i64 depth,
                                      const float *start, i64 start_stride, float *to, i64 stride, Ahead ahead) {
    i64 share = ahead.left * STRIP / rows + 1;
    for (i64 m = 0; m < rows; m += STRIP, a += STRIP * a_stride, start += STRIP * start_stride, to += STRIP * stride) {
        for (i64 i = 0; i < share && ahead.left > 0; i++, ahead.left--) {
            __builtin_prefetch(ahead.run + 64 * ahead.line, 0, 2);
            if (++ahead.line == ahead.lines_per_run) ahead.line = 0, ahead.run += ahead.stride;
        }
        UNROLLED for (int i = 0; i < STRIP; i++)
            UNROLLED for (int j = PANEL - 1; j > 0; j -= 16) __builtin_prefetch(to + i * stride + j, 1, 3);
        if (rows - m > 2)
            multiply_strip(STRIP, LESSER(STRIP, rows - m), a, a_stride, (const vector *)panel, depth, start, start_stride, to, stride);
        else
            multiply_strip(2, rows - m, a, a_stride, (const vector *)panel, depth, start, start_stride, to, stride);
    }
}

INLINE Ahead lines_of(const Problem *job, i64 k, i64 n, i64 depth) {
    const char *first = (const char *)(job->b + k * job->b_step.row + n * job->b_step.column);
    enum { BYTES = PANEL * sizeof(element), LINES = (BYTES + 63) / 64 };
    if (job->b_step.column == 1) return (Ahead){first + (BYTES - 1) % 64, job->b_step.row * sizeof(element), LINES, 0, LINES * depth};
    i64 lines = depth * sizeof(element) / 64 + 1;
    return (Ahead){first, job->b_step.column * sizeof(element), lines, 0, job->b_step.row == 1 ? PANEL * lines : 0};
}

/* Some rows times some columns, over the whole length. */
SCALAR static void multiply_block(const Problem *job, i64 m0, i64 rows, i64 n0, i64 end) {
    static __thread float packed[BLOCK][DEPTH + 16] __attribute__((aligned(64)));
    /* Sums that cannot be built up in `out`: all of a narrow type, or else those of a ragged last panel. */
    static __thread float aside[BLOCK][(IS_FLOAT ? PANEL : CHUNK) + 16] __attribute__((aligned(64)));
    float panel[DEPTH * PANEL] __attribute__((aligned(64))), bias[PANEL];
    i64 passes = (job->length + DEPTH - 1) / DEPTH, most_depth = passes ? ((job->length + passes - 1) / passes + 7) / 8 * 8 : 1;
    i64 first_aside = IS_FLOAT ? end - (end - n0) % PANEL : n0, pitch = sizeof aside[0] / sizeof(float);
    int is_bias_first = !job->bias_step.row;
    for (i64 k0 = 0; k0 < job->length || !k0; k0 += most_depth) {
        i64 depth = LESSER(most_depth, job->length - k0), a_stride = job->a_step.row;
        const element *own = job->a + m0 * job->a_step.row + k0 * job->a_step.column;
        const float *a = (const float *)own;
        if (!IS_FLOAT || job->a_step.column != 1 || end - n0 >= 8 * PANEL) { /* far-apart rows share cache sets */
            pack(packed[0], DEPTH + 16, own, job->a_step.row, job->a_step.column, rows, depth);
            a = packed[0], a_stride = DEPTH + 16;
        }
        for (i64 n = n0; n < end; n += PANEL) {
            i64 width = LESSER(PANEL, end - n), stride = n < first_aside ? job->columns : pitch;
            if (width < PANEL) __builtin_memset(panel, 0, sizeof panel);
            pack(panel, PANEL, job->b + k0 * job->b_step.row + n * job->b_step.column, job->b_step.row, job->b_step.column, depth, width);
            for (i64 j = 0; !k0 && j < PANEL; j++) bias[j] = is_bias_first && j < width ? bias_at(job, 0, n + j) : 0.0f;
            float *to = n < first_aside ? (float *)job->out + m0 * job->columns + n : aside[0] + (n - first_aside);
            Ahead ahead = n + PANEL < end ? lines_of(job, k0, n + PANEL, depth)
                          : k0 + depth < job->length ? lines_of(job, k0 + depth, n0, depth) : lines_of(job, 0, end, depth);
            multiply_panel(rows, a, a_stride, panel, depth, k0 ? to : bias, k0 ? stride : 0, to, stride, ahead);
        }
    }
    for (i64 m = 0; m < rows; m++) {
        element *out = job->out + (m0 + m) * job->columns;
        for (i64 n = n0; !is_bias_first && n < end; n++)
            *(n < first_aside ? (float *)out + n : aside[m] + (n - first_aside)) += bias_at(job, m0 + m, n);
        narrow_all(out + first_aside, aside[m], end - first_aside);
    }
}

static void by_panels(const Problem *job, i64 first_row, i64 end_row, i64 first, i64 end) {
    i64 blocks = (end_row - first_row + BLOCK - 1) / BLOCK;
    i64 height = blocks ? ((end_row - first_row + blocks - 1) / blocks + STRIP - 1) / STRIP * STRIP : 1;
    for (i64 m = first_row; m < end_row; m += height)
        for (i64 n = first; n < end; n += CHUNK) multiply_block(job, m, LESSER(height, end_row - m), n, LESSER(n + CHUNK, end));
}

#endif

/* ----- Sharing out */

/* Where a part begins, in whole units. */
INLINE i64 boundary(i64 count, i64 unit, i64 part, i64 parts) { return LESSER(count, (count + unit - 1) / unit * part / parts * unit); }

static void multiply_matrix(const Problem *job, i64 part, i64 parts) {
    i64 first = boundary(job->columns, PANEL, part, parts), end = boundary(job->columns, PANEL, part + 1, parts);
    if (job->rows <= MOST_DOT_ROWS && job->a_step.column == 1 && job->b_step.row == 1) return by_dots(job, first, end);
    if (job->rows <= MOST_STREAMED_ROWS && job->b_step.column == 1) return by_streams(job, first, end);
#ifndef FEW_ROWS
    /* Each part packs the columns that it multiplies, so rows are shared out only if they fill its blocks. */
    if (job->rows >= parts * BLOCK / 2 && job->rows >= job->columns / 2)
        return by_panels(job, boundary(job->rows, STRIP, part, parts), boundary(job->rows, STRIP, part + 1, parts), 0, job->columns);
    by_panels(job, 0, job->rows, first, end);
#endif
}

static int multiply_part(void *const *arguments, i64 part, i64 parts) {
    const Problem *whole = (const Problem *)arguments;
    int by_batches = whole->batches % parts == 0 || whole->batches >= 4 * parts;
    i64 end = by_batches ? whole->batches * (part + 1) / parts : whole->batches;
    for (i64 batch = by_batches ? whole->batches * part / parts : 0; batch < end; batch++) {
        Problem job = *whole;
        job.a += batch * job.a_step.batch, job.b += batch * job.b_step.batch, job.out += batch * job.rows * job.columns;
        if (job.bias) job.bias += batch * job.bias_step.batch;
        multiply_matrix(&job, by_batches ? 0 : part, by_batches ? 1 : parts);
    }
    return 0;
}

int step(const Problem *job, int threads) {
    i64 work = job->batches * (job->rows + 8) * job->columns * job->length; /* reading b is worth a few rows */
    return run(multiply_part, (void *const *)job, threads, between(1, work >> 19, 1024));
}
