/* ----- Elementary functions of doubles, and those of floats that need a double's precision
 *
 * The polynomials are Taylor's. Exponents are handled as doubles, since AVX2 converts no 64-bit integers. */

#if defined(__FMA__) || defined(__aarch64__)
#define FMA64 __builtin_fma
#else
#define FMA64(a, b, c) ((a) * (b) + (c))
#endif

#define ROUNDER64 0x1.8p52
#define LN2_HIGH64 0x1.62e42ffp-1 /* its product with any exponent is exact */
#define LN2_LOW64 -0x1.718432a1b0e26p-35
#define LOG2_E 1.44269504088896341

INLINE u64 bits64(double x) { union { double f; u64 u; } both = {.f = x}; return both.u; }
INLINE double from_bits64(u64 x) { union { double f; u64 u; } both = {.u = x}; return both.f; }
INLINE double choose64(i64 condition, double a, double b) {
    return from_bits64((-(u64)condition & bits64(a)) | (~-(u64)condition & bits64(b)));
}
INLINE double nearest_whole(double x) { return x + ROUNDER64 - ROUNDER64; }
INLINE double power_of_two64(double n) { return from_bits64(bits64(n + (ROUNDER64 + 1023)) << 52); }
/* In two steps, to reach the subnormals and the largest doubles. */
INLINE double times_power_of_two64(double x, double n) {
    double half = nearest_whole(0.5 * n);
    return x * power_of_two64(half) * power_of_two64(n - half);
}

/* For r from -ln 2 / 2 to ln 2 / 2. Even and odd terms make two short chains. */
INLINE double small_expm1_64(double r) {
    double z = r * r;
    double even = FMA64(FMA64(FMA64(1.0 / 479001600, z, 1.0 / 3628800), z, 1.0 / 40320), z, 1.0 / 720);
    double odd = FMA64(FMA64(FMA64(1.0 / 6227020800, z, 1.0 / 39916800), z, 1.0 / 362880), z, 1.0 / 5040);
    even = FMA64(FMA64(even, z, 1.0 / 24), z, 0.5);
    odd = FMA64(FMA64(odd, z, 1.0 / 120), z, 1.0 / 6);
    return FMA64(FMA64(odd, r, even), z, r);
}
/* x = n ln 2 + r. Gives e**r - 1, and n. */
INLINE double reduced_expm1_64(double x, double *n) {
    *n = nearest_whole(x * LOG2_E);
    return small_expm1_64(FMA64(*n, -LN2_LOW64, FMA64(*n, -LN2_HIGH64, x)));
}

INLINE double exp_f64(double x) {
    i64 vanishes = x < -746.0; /* as in `exp_f32`, no underflow computes that zero */
    double n, e = reduced_expm1_64(choose64(vanishes, 0.0, choose64(x > 710.0, 710.0, x)), &n);
    return choose64(vanishes, 0.0, times_power_of_two64(e + 1.0, n));
}
INLINE double exp2_f64(double x) {
    x = choose64(x < -1076.0, -1076.0, choose64(x > 1025.0, 1025.0, x));
    double n = nearest_whole(x);
    return times_power_of_two64(small_expm1_64((x - n) * 0.693147180559945309) + 1.0, n);
}
INLINE double expm1_f64(double x) {
    double n, e = reduced_expm1_64(choose64(x < -40.0, -40.0, choose64(x > 710.0, 710.0, x)), &n);
    double half = power_of_two64(n - 1.0); /* the whole power may overflow where the result does not */
    return __builtin_copysign(2.0 * FMA64(e, half, half - 0.5), x);
}
INLINE double tanh_f64(double x) {
    double magnitude = __builtin_fabs(x);
    double n, e = reduced_expm1_64(2.0 * choose64(magnitude > 20.0, 20.0, magnitude), &n);
    e = FMA64(e, power_of_two64(n), power_of_two64(n) - 1.0);
    return __builtin_copysign(e / (e + 2.0), x);
}

/* Like `reduced_log`, for a positive number that is normal. */
INLINE double normal_log64(double x, double *n) {
    u64 biased = (bits64(x) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
    double f = from_bits64(bits64(x) - (biased << 52) + bits64(1.0)) - 1.0;
    double s = f / (2.0 + f), z = s * s, w = z * z;
    double even = FMA64(FMA64(FMA64(FMA64(2.0 / 19, w, 2.0 / 15), w, 2.0 / 11), w, 2.0 / 7), w, 2.0 / 3);
    double odd = FMA64(FMA64(FMA64(FMA64(2.0 / 21, w, 2.0 / 17), w, 2.0 / 13), w, 2.0 / 9), w, 2.0 / 5);
    *n = from_bits64(biased | bits64(0x1p52)) - (0x1p52 + 1023);
    return FMA64(s, FMA64(FMA64(odd, z, even), z, -f), f);
}
INLINE double reduced_log64(double x, double *n) {
    i64 is_subnormal = x < 0x1p-1022;
    double rest = normal_log64(x * choose64(is_subnormal, 0x1p52, 1.0), n);
    *n -= choose64(is_subnormal, 52.0, 0.0);
    return choose64(x < 0.0, NAN, choose64(x == 0.0, -INF, choose64(x < INF, rest, x)));
}
INLINE double log_f64(double x) {
    double n, rest = reduced_log64(x, &n);
    return FMA64(n, LN2_HIGH64, FMA64(n, LN2_LOW64, rest));
}
INLINE double log2_f64(double x) {
    double n, rest = reduced_log64(x, &n);
    return FMA64(rest, LOG2_E, n);
}
INLINE double log1p_f64(double x) {
    double u = 1.0 + x, correction = (x - (u - 1.0)) / u;
    return choose64(u == 1.0, x, log_f64(u) + choose64((u > 0.0) & (u < INF), correction, 0.0));
}

INLINE float pow_f32(float x, float y) {
    float magnitude = __builtin_fabsf(x), unbounded_log = choose(magnitude == 0.0f, -INF, magnitude);
    double n, rest = normal_log64(magnitude, &n);
    double t = y * (FMA64(rest, LOG2_E, n) + choose((magnitude > 0.0f) & (magnitude < INF), 0.0f, unbounded_log));
    t = choose64(t < -160.0, -160.0, choose64(t > 130.0, 130.0, t));
    n = nearest_whole(t);
    float size = (float)((small_expm1_64((t - n) * 0.693147180559945309) + 1.0) * power_of_two64(n));
    i32 is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (2.0f * __builtin_rintf(0.5f * y) != y);
    i32 is_one = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & (__builtin_fabsf(y) == INF));
    float power = from_bits(bits(size) | (bits(x) & (u32)is_odd << 31));
    return choose(is_one, 1.0f, choose((x < 0.0f) & (x > -INF) & (is_whole ^ 1), NAN, power));
}

/* Exact. A quotient has up to 277 bits, and each step takes away 48 of them without rounding. */
#if defined(__FMA__) || defined(__aarch64__)
INLINE double without_multiples(double x, double divisor, double inverse, double scale) {
    return FMA64(ROUNDER64 - FMA64(x, inverse * (1.0 / scale), ROUNDER64), divisor * scale, x);
}
INLINE float fmod_f32(float x, float y) {
    double divisor = __builtin_fabsf(y), inverse = 1.0 / divisor, rest = __builtin_fabsf(x);
    rest = without_multiples(without_multiples(rest, divisor, inverse, 0x1p240), divisor, inverse, 0x1p192);
    rest = without_multiples(without_multiples(rest, divisor, inverse, 0x1p144), divisor, inverse, 0x1p96);
    rest = without_multiples(without_multiples(rest, divisor, inverse, 0x1p48), divisor, inverse, 1.0);
    float least = (float)(rest + choose64(rest < 0.0, divisor, 0.0));
    return choose(__builtin_fabsf(x) < __builtin_fabsf(y), x, __builtin_copysignf(least, x));
}
#else
#define fmod_f32 __builtin_fmodf
#endif

/* An angle of up to 45 degrees is measured from 0 or from 45, whichever is nearer. */
INLINE float atan2_f32(float y, float x) {
    float up = __builtin_fabsf(y), across = __builtin_fabsf(x);
    i32 is_steep = up > across, is_even = up == across;
    double low = choose(is_even, choose(up == 0.0f, 0.0f, 1.0f), choose(is_steep, across, up));
    double high = choose(is_even, 1.0f, choose(is_steep, up, across));
    i64 is_wide = low > 0.41421356 * high;
    double t = choose64(is_wide, low - high, low) / choose64(is_wide, low + high, high), z = t * t;
    double p = FMA64(FMA64(FMA64(FMA64(-1.0 / 19, z, 1.0 / 17), z, -1.0 / 15), z, 1.0 / 13), z, -1.0 / 11);
    p = FMA64(FMA64(FMA64(FMA64(p, z, 1.0 / 9), z, -1.0 / 7), z, 1.0 / 5), z, -1.0 / 3);
    double angle = FMA64(p * z, t, t) + choose64(is_wide, 0.785398163397448310, 0.0);
    double start = choose(is_steep, 0.5f, choose((i32)bits(x) < 0, 1.0f, 0.0f));
    double direction = choose(is_steep ^ ((i32)bits(x) < 0), -1.0f, 1.0f);
    return __builtin_copysignf((float)FMA64(direction, angle, start * 3.14159265358979324), y);
}
