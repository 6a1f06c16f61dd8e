/* Included after the prelude in kernels that multiply by a weight which they compute a tile at a time. */

#define TILE_ROWS 4

typedef float vector __attribute__((vector_size(32), aligned(4), may_alias));
#define VECTOR_LANES 8

#if defined(__clang__)
#define VECTOR_FMA(a, b, c) ({ _Pragma("clang fp contract(fast)") (a) * (b) + (c); })
#elif defined(__FMA__)
#define VECTOR_FMA __builtin_ia32_vfmaddps256
#else
#define VECTOR_FMA(a, b, c) ((a) * (b) + (c))
#endif

/* Up to three rows of x times a tile: twelve sums, which stay in registers beside their operands.
 * Meanwhile the memory behind the next tile is fetched, `ahead_step` bytes for each step. */
INLINE void multiply_rows(int rows, const float *x, const float *tile, i64 length, float *out, i64 out_stride,
                          i64 valid, const char *ahead, i64 ahead_step) {
    vector sums[3][TILE_ROWS] = {0};
    i64 whole = length - length % VECTOR_LANES;
    for (i64 k = 0; k < whole; k += VECTOR_LANES) {
        if (ahead_step) __builtin_prefetch(ahead + k / VECTOR_LANES * ahead_step, 0, 2);
        _Pragma("GCC unroll 4") for (int n = 0; n < TILE_ROWS; n++) {
            vector weight = *(const vector *)(tile + n * length + k);
            _Pragma("GCC unroll 3") for (int m = 0; m < rows; m++)
                sums[m][n] = VECTOR_FMA(*(const vector *)(x + m * length + k), weight, sums[m][n]);
        }
    }
    _Pragma("GCC unroll 3") for (int m = 0; m < rows; m++) {
        _Pragma("GCC unroll 4") for (int n = 0; n < TILE_ROWS; n++) {
            vector s = sums[m][n];
            float sum = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
            for (i64 k = whole; k < length; k++) sum = FMA(x[m * length + k], tile[n * length + k], sum);
            if (n < valid) out[m * out_stride + n] = sum;
        }
    }
}

/* out[m][n] = x[m] . tile[n], for the first `valid` rows of the tile */
INLINE void multiply_tile(i64 rows, const float *x, const float *tile, i64 length, float *out, i64 out_stride,
                          i64 valid, const void *ahead, i64 ahead_bytes) {
    i64 passes = (rows + 2) / 3, share = ahead_bytes / passes, step = share * VECTOR_LANES / length + 1, m = 0;
    for (; m + 3 <= rows; m += 3)
        multiply_rows(3, x + m * length, tile, length, out + m * out_stride, out_stride, valid,
                      (const char *)ahead + m / 3 * share, step);
    if (m < rows)
        multiply_rows(rows % 3, x + m * length, tile, length, out + m * out_stride, out_stride, valid,
                      (const char *)ahead + m / 3 * share, step);
}
