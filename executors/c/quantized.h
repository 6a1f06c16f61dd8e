/* Multiply rows of bytes by a weight of four bits in panels, which ir/codes.py describes. It needs AVX2.
 *
 * The instructions take one factor without a sign, so the codes are stored 8 too high. With u for those, q for
 * the bytes and z for their zero point, a run's sum is  q.u - z * sum(u) - 8 * sum(q - z),  which is exact. */

#define RUN 32
#define QUADS (RUN / 8)               /* lines of a run, each with four bytes for each column */
#define RUN_BYTES (64 * (QUADS + 1))  /* the last line has the scales */
#define LONGEST_ROW 32768
#define MOST_STRIP (REGISTERS / 4)    /* rows that share the unpacking */
#define CHUNK 256                     /* columns of a task */
#define AHEAD (20 * RUN_BYTES)

typedef VECTOR_OF(i32) integers;

/* `add_products` adds those of four pairs of bytes to each lane, and `as_integers` ends that. */
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && LANES == 8)
INLINE words add_products(words total, words without_sign, words with_sign) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(without_sign), "v"(with_sign));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(without_sign), "x"(with_sign));
#endif
    return total;
}
#define as_integers(total) ((integers)(total))
#else /* in two halves of 16 bits, which hold a run's: 16 * 15 * 128 < 2^15 */
INLINE words add_products(words total, words without_sign, words with_sign) {
    words pairs;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(without_sign), "v"(with_sign));
    __asm__("vpaddw %1, %0, %0" : "+v"(total) : "v"(pairs));
    return total;
}
INLINE integers as_integers(words total) {
    __asm__("vpmaddwd %1, %0, %0" : "+v"(total) : "v"(0x00010001 + (words){0}));
    return (integers)total;
}
#endif

/* Some rows times LANES columns. `excess` has the last term of the sum above, for each run and row. */
INLINE void multiply_strip(int rows, const i8 *a, i64 runs, const i32 *zeros, const i32 *excess, const u8 *b, float *to) {
    floats totals[MOST_STRIP] = {0};
    for (i64 run = 0; run < runs; run++, b += RUN_BYTES, excess += MOST_STRIP) {
        words u[2 * QUADS], added = {0};
        UNROLLED for (int line = 0; line <= QUADS; line++) __builtin_prefetch(b + AHEAD + 64 * line);
        UNROLLED for (int i = 0; i < QUADS; i++) {
            words both = *(const words *)(b + 64 * i);
            u[i] = both & 0x0f0f0f0f, u[QUADS + i] = both >> 4 & 0x0f0f0f0f;
            added += u[i] + u[QUADS + i]; /* no byte carries */
        }
        integers sum_of_u = as_integers(add_products((words){0}, added, 0x01010101 + (words){0}));
        floats scale = *(const floats *)(b + 64 * QUADS);
        UNROLLED for (int m = 0; m < rows; m++) {
            const word *q = (const word *)(a + (m * runs + run) * RUN);
            words products = {0};
            UNROLLED for (int i = 0; i < 2 * QUADS; i++) products = add_products(products, u[i], q[i] + (words){0});
            integers exact = as_integers(products) - (zeros[m] * sum_of_u + excess[m]);
            totals[m] += __builtin_convertvector(exact, floats) * scale;
        }
    }
    UNROLLED for (int m = 0; m < rows; m++) *(floats *)(to + m * CHUNK) = totals[m];
}

INLINE i32 sum_of_run(const i8 *q) {
    typedef u64 four __attribute__((vector_size(RUN), aligned(1), may_alias));
    four parts = *(const four *)q ^ 0x8080808080808080u;
    __asm__("vpsadbw %1, %0, %0" : "+x"(parts) : "x"((four){0}));
    return parts[0] + parts[1] + parts[2] + parts[3] - 128 * RUN;
}

/* Rows from `row` on, times the task's columns of one weight. */
BY_HAND void multiply_rows(const Problem *job, const Task *task, i64 row, int rows, const u8 *b, float *to) {
    static __thread i32 excess[LONGEST_ROW / RUN * MOST_STRIP];
    i64 runs = job->length / RUN;
    const i8 *a = (const i8 *)job->a + row * job->length;
    i32 zeros[MOST_STRIP];
    for (int m = 0; m < rows; m++) {
        zeros[m] = job->zero_points ? job->zero_points[(row + m) * job->zero_point_step] : 0;
        for (i64 run = 0; run < runs; run++)
            excess[run * MOST_STRIP + m] = 8 * (sum_of_run(a + (m * runs + run) * RUN) - RUN * zeros[m]);
    }
    for (i64 n = 0; n < task->columns; n += LANES) {
        const u8 *own = b + (task->column + n) / PANEL * runs * RUN_BYTES + n % PANEL * 4;
        UNROLLED for (int size = 1; size <= MOST_STRIP; size *= 2)
            if (rows == size) multiply_strip(size, a, runs, zeros, excess, own, to + n);
    }
}

static Grain grain_of(const Problem *job, i64 columns) { return (Grain){CHUNK, MOST_STRIP, MOST_STRIP, MOST_FINISHED / CHUNK}; }

static void multiply_task(const Problem *job, const Task *task) {
    static __thread sum totals[MOST_WEIGHTS][MOST_FINISHED] __attribute__((aligned(64)));
    for (i64 i = 0; i < job->weights; i++) {
        for (i64 m = 0, rows = MOST_STRIP; m < task->rows; m += rows) {
            while (m + rows > task->rows) rows /= 2;
            multiply_rows(job, task, task->row + m, rows, job->b[i], totals[i] + m * CHUNK);
        }
    }
    finish(job, (Block){totals, CHUNK, MOST_FINISHED, task->batch, task->row, task->rows, task->column, task->columns});
}
