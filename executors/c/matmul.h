/* out = bias + x times the transpose of a large weight, in float32, for x86 processors with 256-bit vectors.
 * Included after product.h.
 *
 * A block of x is packed into panels of 16 rows, and stays in the second-level cache. The weight is read
 * where it lies, a strip of six rows at a time, so there is no copy of it that could go stale. */

#define STRIP 6
#define PANEL 16
#define BLOCK 256 /* rows of x */
#define DEPTH 384 /* steps along a row */

typedef struct { i64 row, k; } Strides;
typedef struct {
    i64 rows, columns, length;
    Strides x;
    i64 weight_stride;
} Problem;

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 16")
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

INLINE void transpose(vector v[8]) {
    vector t[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        t[i] = SHUFFLE(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        t[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    vector u[8];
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

/* packed[panel][k][lane], with zeros for the rows that the last panel lacks */
static void pack(float *packed, const float *x, Strides step, i64 rows, i64 depth) {
    i64 whole = step.k == 1 ? rows - rows % 8 : 0, even = depth - depth % 8;
    for (i64 m = 0; m < (rows + PANEL - 1) / PANEL * PANEL; m++) {
        float *lane = packed + m / PANEL * PANEL * depth + m % PANEL;
        for (i64 k = 0; m < whole && m % 8 == 0 && k < even; k += 8) {
            vector v[8];
            UNROLLED for (int i = 0; i < 8; i++) v[i] = load_f32(x + (m + i) * step.row + k);
            transpose(v);
            UNROLLED for (int i = 0; i < 8; i++) *(vector *)(lane + (k + i) * PANEL) = v[i];
        }
        for (i64 k = m < whole ? even : 0; k < depth; k++) lane[k * PANEL] = m < rows ? x[m * step.row + k * step.k] : 0;
    }
}

/* result = a strip times a panel, while fetching the memory at `ahead`. This needs fifteen of the sixteen
 * vector registers, and compilers spill unless the order of its instructions is given. */
NOT_INLINE void multiply_strip(vector result[STRIP][2], const float *weight, i64 stride, i64 valid,
                               const float *panel, i64 depth, const float *ahead) {
    const float *strip[STRIP];
    UNROLLED for (int n = 0; n < STRIP; n++) strip[n] = weight + LESSER(n, valid - 1) * stride;
    vector sums[STRIP][2] = {0}, low, high, spread;
#define STEP(k)                                                                                      \
    __asm__ volatile("vmovaps %2, %0; vmovaps %3, %1"                                                \
                     : "=x"(low), "=x"(high)                                                         \
                     : "m"(((const vector *)panel)[2 * (k)]), "m"(((const vector *)panel)[2 * (k) + 1])); \
    UNROLLED for (int n = 0; n < STRIP; n++)                                                         \
        __asm__ volatile("vbroadcastss %5, %2; vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"       \
                         : "+x"(sums[n][0]), "+x"(sums[n][1]), "=&x"(spread)                         \
                         : "x"(low), "x"(high), "m"(strip[n][k]));
    i64 k = 0;
    for (; k + 4 <= depth; k += 4) {
        __builtin_prefetch(ahead + k, 0, 2);
        STEP(k) STEP(k + 1) STEP(k + 2) STEP(k + 3)
    }
    for (; k < depth; k++) { STEP(k) }
    UNROLLED for (int i = 0; i < 2 * STRIP; i++) result[i / 2][i % 2] = sums[i / 2][i % 2];
}

/* out[m][n] = start[m][n] + sums[n][m], where `start` is the bias at first and `out` itself afterwards */
INLINE void write_sums(vector sums[STRIP][2], float *out, i64 stride, const float *start, i64 start_stride,
                       i64 rows, i64 valid) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    typedef float two __attribute__((vector_size(8), aligned(4), may_alias));
    for (int half = 0; half < 2; half++) {
        vector v[8] = {sums[0][half], sums[1][half], sums[2][half], sums[3][half], sums[4][half], sums[5][half]};
        transpose(v);
        for (i64 i = 0, m = 8 * half; i < 8 && m < rows; i++, m++) {
            const float *own = (const float *)&v[i], *before = start + m * start_stride;
            float *to = out + m * stride;
            if (valid == STRIP) {
                *(four *)to = *(const four *)own + *(const four *)before;
                *(two *)(to + 4) = *(const two *)(own + 4) + *(const two *)(before + 4);
            } else {
                for (i64 n = 0; n < valid; n++) to[n] = own[n] + before[n];
            }
        }
    }
}

/* tensors: x, the weight, the bias or null, out, the Problem */
static int multiply_part(void *const *tensors, i64 part, i64 parts) {
    static __thread float panels[BLOCK * DEPTH] __attribute__((aligned(64)));
    static const float zeros[STRIP];
    const float *x = tensors[0], *weight = tensors[1], *bias = tensors[2];
    float *out = tensors[3], *packed = panels;
    const Problem job = *(const Problem *)tensors[4];
    i64 strips = (job.columns + STRIP - 1) / STRIP, passes = (job.length + DEPTH - 1) / DEPTH;
    i64 first = strips * part / parts * STRIP, end = LESSER(strips * (part + 1) / parts * STRIP, job.columns);
    i64 most_depth = ((job.length + passes - 1) / passes + 7) / 8 * 8;

    for (i64 m0 = 0; m0 < job.rows; m0 += BLOCK) {
        for (i64 k0 = 0; k0 < job.length; k0 += most_depth) {
            i64 block = LESSER(BLOCK, job.rows - m0), depth = LESSER(most_depth, job.length - k0);
            pack(packed, x + m0 * job.x.row + k0 * job.x.k, job.x, block, depth);
            for (i64 n = first; n < end; n += STRIP) {
                const float *strip = weight + n * job.weight_stride + k0;
                for (i64 m = 0; m < block; m += PANEL) {
                    vector sums[STRIP][2];
                    float *to = out + (m0 + m) * job.columns + n;
                    i64 valid = LESSER(STRIP, end - n);
                    for (int i = 0; i < PANEL; i++) __builtin_prefetch(to + i * job.columns + STRIP - 1, 1, 2);
                    multiply_strip(sums, strip, job.weight_stride, valid, packed + m * depth, depth,
                                   strip + (STRIP + m / PANEL % STRIP) * job.weight_stride);
                    write_sums(sums, to, job.columns, k0 ? to : bias ? bias + n : zeros, k0 ? job.columns : 0,
                               LESSER(PANEL, block - m), valid);
                }
            }
        }
    }
    return 0;
}

int kernel(void *x, void *weight, void *bias, void *out, void *problem, int threads) {
    void *const tensors[] = {x, weight, bias, out, problem};
    return run(multiply_part, tensors, threads, (((Problem *)problem)->columns + 127) / 128);
}
