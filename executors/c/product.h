/* Included after the prelude in kernels that multiply by a weight which they compute a tile at a time. */

#define TILE_ROWS 4

/* Code that can work in vectors of either width defines MAY_BE_WIDE. SUMS vectors fit in registers beside
 * their operands. */
#if defined(MAY_BE_WIDE) && defined(__AVX512F__)
#define VECTOR_LANES 16
#define SUMS 24
#else
#define VECTOR_LANES 8
#define SUMS 12
#endif
#define BLOCK_ROWS (SUMS / 3)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float vector __attribute__((vector_size(4 * VECTOR_LANES), aligned(4), may_alias));
typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef i32 integers __attribute__((vector_size(4 * VECTOR_LANES)));

#if defined(__clang__)
#define VECTOR_FMA(a, b, c) ({ _Pragma("clang fp contract(fast)") (a) * (b) + (c); })
#elif VECTOR_LANES == 16
#define VECTOR_FMA(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4) /* all lanes, the usual rounding */
#elif defined(__FMA__)
#define VECTOR_FMA __builtin_ia32_vfmaddps256
#else
#define VECTOR_FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE float total(vector sums) {
    typedef float four __attribute__((vector_size(16)));
    union { vector whole; eight eights[VECTOR_LANES / 8]; four fours[2]; } parts = {sums};
    if (VECTOR_LANES == 16) parts.eights[0] += parts.eights[VECTOR_LANES / 8 - 1];
    four s = parts.fours[0] + parts.fours[1];
    return (s[0] + s[2]) + (s[1] + s[3]);
}
INLINE integers wrap_i8(integers x) { return x << 24 >> 24; }
INLINE integers wrap_u8(integers x) { return x & 255; }
INLINE vector round_bf16_lanes(vector x) {
    integers raw = (integers)x;
    return (vector)((raw + (~(x != x) & (0x7fff + (raw >> 16 & 1)))) & -65536);
}

/* GCC would widen in several steps. */
typedef char bytes __attribute__((vector_size(16), aligned(1), may_alias));
typedef short shorts __attribute__((vector_size(2 * VECTOR_LANES), aligned(2), may_alias));
#if VECTOR_LANES == 16 && !defined(__clang__)
INLINE integers load_i8(const i8 *p) { return __builtin_ia32_pmovsxbd512_mask(*(const bytes *)p, (integers){0}, -1); }
INLINE integers load_u8(const u8 *p) { return __builtin_ia32_pmovzxbd512_mask(*(const bytes *)p, (integers){0}, -1); }
INLINE integers load_u16(const u16 *p) { return __builtin_ia32_pmovzxwd512_mask(*(const shorts *)p, (integers){0}, -1); }
#elif defined(__AVX2__) && !defined(__clang__)
typedef i64 unaligned_word __attribute__((aligned(1), may_alias));
typedef i64 words __attribute__((vector_size(16)));
INLINE bytes load_bytes(const void *p) { return (bytes)(words){*(const unaligned_word *)p, 0}; }
INLINE integers load_i8(const i8 *p) { return __builtin_ia32_pmovsxbd256(load_bytes(p)); }
INLINE integers load_u8(const u8 *p) { return __builtin_ia32_pmovzxbd256(load_bytes(p)); }
INLINE integers load_u16(const u16 *p) { return __builtin_ia32_pmovzxwd256(*(const shorts *)p); }
#else
#define WIDENING_LOAD(type)                                                                                   \
    INLINE integers load_##type(const type *p) {                                                              \
        typedef type narrow __attribute__((vector_size(VECTOR_LANES * sizeof(type)), aligned(1), may_alias)); \
        return __builtin_convertvector(*(const narrow *)p, integers);                                         \
    }
WIDENING_LOAD(i8)
WIDENING_LOAD(u8)
WIDENING_LOAD(u16)
#endif
INLINE vector load_bf16(const u16 *p) { return (vector)(load_u16(p) << 16); }
INLINE vector load_f32(const float *p) { return *(const vector *)p; }

/* See nibbles.py. Narrower vectors cannot hold the table, so there each lane computes its own weight. */
#if VECTOR_LANES == 16 && !defined(__clang__)
#define each_code(bytes, shift, wrap) wrap((integers){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << shift)
#define look_up(table, codes) __builtin_shuffle(table, codes)
#else
#define each_code(bytes, shift, wrap) (bytes)
#define look_up(table, codes) (table)
#endif

/* Left alone, the compiler loads it again for each multiplication, and loads become the limit. */
INLINE vector held(vector x) {
#ifdef __AVX__
    __asm__("" : "+v"(x));
#endif
    return x;
}
INLINE vector load_once(const float *p) { return held(load_f32(p)); }

/* Up to three rows of x times a tile: twelve sums, which stay in registers beside their operands.
 * Meanwhile the memory behind the next tile is fetched, `ahead_step` bytes for each step. */
INLINE void multiply_rows(int rows, const float *x, const float *tile, i64 length, float *out, i64 out_stride,
                          i64 valid, const char *ahead, i64 ahead_step) {
    vector sums[3][TILE_ROWS] = {0};
    i64 whole = length - length % VECTOR_LANES;
    for (i64 k = 0; k < whole; k += VECTOR_LANES) {
        if (ahead_step) __builtin_prefetch(ahead + k / VECTOR_LANES * ahead_step, 0, 2);
        vector xs[3];
        UNROLLED for (int m = 0; m < rows; m++) xs[m] = load_once(x + m * length + k);
        UNROLLED for (int n = 0; n < TILE_ROWS; n++) {
            vector weight = load_once(tile + n * length + k);
            UNROLLED for (int m = 0; m < rows; m++) sums[m][n] = VECTOR_FMA(xs[m], weight, sums[m][n]);
        }
    }
    UNROLLED for (int m = 0; m < rows; m++) {
        UNROLLED for (int n = 0; n < TILE_ROWS; n++) {
            float sum = total(sums[m][n]);
            for (i64 k = whole; k < length; k++) sum = FMA(x[m * length + k], tile[n * length + k], sum);
            if (n < valid) out[m * out_stride + n] = sum;
        }
    }
}

/* out[m][n] = x[m] . tile[n], for the first `valid` rows of the tile */
INLINE void multiply_tile(i64 rows, const float *x, const float *tile, i64 length, float *out, i64 out_stride,
                          i64 valid, const void *ahead, i64 ahead_bytes) {
    if (!rows) return;
    i64 passes = (rows + 2) / 3, share = ahead_bytes / passes, step = share * VECTOR_LANES / length + 1, m = 0;
    for (; m + 3 <= rows; m += 3)
        multiply_rows(3, x + m * length, tile, length, out + m * out_stride, out_stride, valid,
                      (const char *)ahead + m / 3 * share, step);
    if (m < rows)
        multiply_rows(rows % 3, x + m * length, tile, length, out + m * out_stride, out_stride, valid,
                      (const char *)ahead + m / 3 * share, step);
}
