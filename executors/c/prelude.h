/* Included at the top of every kernel. It needs no system header, which keeps builds quick.
 *
 * Each function is free of branches and calls, so that the compiler can vectorize the loop around it.
 * The polynomials are minimax fits; tests/executors/c/test_math.py measures their error. */

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define INLINE static inline __attribute__((always_inline, unused))
#define NOT_INLINE static __attribute__((noinline)) /* inlining would lose what `restrict` promises */
#define INF __builtin_inff()
#define NAN __builtin_nanf("")

/* Kernels are built without contraction, so that `a * b + c` rounds twice as it does in eager. */
#if defined(__FMA__) || defined(__aarch64__)
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE u32 bits(float x) { union { float f; u32 u; } both = {.f = x}; return both.u; }
INLINE float from_bits(u32 x) { union { float f; u32 u; } both = {.u = x}; return both.f; }

/* Unlike ?:, this gives the compiler no branch to move work into. */
INLINE u32 choose_bits(i32 condition, u32 a, u32 b) { return (-(u32)condition & a) | (~-(u32)condition & b); }
INLINE float choose(i32 condition, float a, float b) { return from_bits(choose_bits(condition, bits(a), bits(b))); }

/* GCC 12 vectorizes a lookup at an index that it knows to be a boolean as one at 0 or -1. This hides that. */
static volatile i64 unknown_zero __attribute__((unused));

#define FETCH(address) __builtin_prefetch(address, 0, 2)

/* Copies whole cache lines to memory, without reading them first. Other threads see them after END_STREAMS. */
#if defined(__AVX__) && !defined(__SANITIZE_ADDRESS__) /* which does not see what assembly touches */
INLINE void stream(void *to, const void *from, i64 bytes) {
    typedef float part __attribute__((vector_size(32), aligned(1), may_alias));
    if ((u64)to % 64) return (void)__builtin_memcpy(to, from, bytes);
    for (i64 i = 0; i < bytes / 32; i++) __asm__ volatile("vmovntps %1, %0" : "=m"(((part *)to)[i]) : "x"(((const part *)from)[i]));
}
#define END_STREAMS __asm__ volatile("sfence" : : : "memory")
#else
#define stream __builtin_memcpy
#define END_STREAMS
#endif

/* GCC takes as many lanes at once as the loop's narrowest type fills, so storing a byte interleaves four vectors.
 * With AVX-512 it would only halve their width. */
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
#define INTERLEAVE(lane) unread[lane] = 0
#define INTERLEAVING u8 unread[32]; __asm__("" : : "r"(unread))
#define END_INTERLEAVING __asm__("" : : "m"(unread))
#else
#define INTERLEAVE(lane)
#define INTERLEAVING
#define END_INTERLEAVING
#endif

/* Has GCC alternate between the steps of independent polynomials. Before 12, this would reset its other flags. */
#if __GNUC__ >= 12 && !defined(__clang__) && defined(__AVX512F__)
#define SCHEDULED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define SCHEDULED
#endif

/* ----- Narrow floats, which are held as floats between a load and a store */

INLINE float from_bf16(u16 x) { return from_bits((u32)x << 16); }
/* Spoils a NaN that has something in its low 16 bits. */
INLINE float round_bf16_quickly(float x) { return from_bits((bits(x) + 0x7fff + (bits(x) >> 16 & 1)) & 0xffff0000); }
INLINE float round_bf16(float x) { return choose(x != x, NAN, round_bf16_quickly(x)); }
INLINE u16 to_bf16(float x) { return bits(x) >> 16; }

/* The value of a sign-less float with the given exponent bias and number of mantissa bits.
 * Subnormals go through an integer conversion, because arithmetic on float subnormals is slow. */
INLINE float widen(u32 magnitude, int bias, int mantissa) {
    u32 normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23);
    float subnormal = (float)(i32)magnitude * from_bits((128 - bias - mantissa) << 23);
    return choose((i32)magnitude < 1 << mantissa, subnormal, from_bits(normal));
}
/* Adding a power of two pushes the bits that such a float lacks off the end, rounding to even. */
INLINE float round_magnitude(float magnitude, int bias, int mantissa) {
    i32 exponent = bits(magnitude) & 0x7f800000, least = (128 - bias) << 23, most = (128 + bias + 1) << 23;
    exponent = exponent < least ? least : exponent;
    float pusher = from_bits((exponent > most ? most : exponent) + ((23 - mantissa) << 23));
    return magnitude + pusher - pusher;
}
/* The inverse of `widen`, for a finite magnitude that is already rounded. */
INLINE u32 narrow(float magnitude, int bias, int mantissa) {
    float pusher = from_bits((151 - bias - mantissa) << 23);
    u32 normal = (bits(magnitude) - ((127 - bias) << 23)) >> (23 - mantissa);
    return choose_bits(magnitude < from_bits((128 - bias) << 23), bits(magnitude + pusher) - bits(pusher), normal);
}

INLINE float from_f16(u16 x) {
    u32 magnitude = x & 0x7fff;
    float value = choose(magnitude >= 0x7c00, from_bits(magnitude << 13 | 0x7f800000), widen(magnitude, 15, 10));
    return from_bits(bits(value) | (u32)(x & 0x8000) << 16);
}
/* Scaling makes 65536 and more overflow. */
INLINE float round_f16(float x) {
    return __builtin_copysignf(round_magnitude(__builtin_fabsf(x), 15, 10) * 0x1p112f * 0x1p-112f, x);
}
INLINE u16 to_f16(float x) {
    float magnitude = __builtin_fabsf(x);
    u32 special = choose_bits(x != x, 0x7e00, 0x7c00);
    return choose_bits(magnitude < INF, narrow(magnitude, 15, 10), special) | (bits(x) >> 16 & 0x8000);
}

/* Whole runs, since compilers do not vectorize with the processor's own conversions. Narrowing rounds.
 * No load, here or in the loop between the two, is wider than the store before it, or it would have to wait. */
#if defined(__AVX512F__)
#define WIDENED_LANES 16
#else
#define WIDENED_LANES 8
#endif
#define LANES_OF(type, lanes) type __attribute__((vector_size(lanes * sizeof(type)), aligned(1), may_alias))

INLINE void widen_f16_run(float *to, const u16 *from, i64 count) {
    i64 i = 0;
#if defined(__F16C__)
    typedef LANES_OF(float, WIDENED_LANES) floats;
    typedef LANES_OF(u16, WIDENED_LANES) halves;
    for (floats wide; i + WIDENED_LANES <= count; i += WIDENED_LANES) {
        __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(*(const halves *)(from + i)));
        *(floats *)(to + i) = wide;
    }
#endif
    for (; i < count; i++) to[i] = from_f16(from[i]);
}
INLINE void narrow_f16_run(u16 *to, const float *from, i64 count) {
    i64 i = 0;
#if defined(__F16C__)
    typedef LANES_OF(float, 8) floats;
    typedef LANES_OF(u16, 8) halves;
    for (halves narrow; i + 8 <= count; i += 8) {
        __asm__("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(*(const floats *)(from + i)));
        *(halves *)(to + i) = narrow;
    }
#endif
    for (; i < count; i++) to[i] = to_f16(round_f16(from[i]));
}

INLINE float from_f8_e5m2(u8 x) { return from_f16((u16)x << 8); }
INLINE float round_f8_e5m2(float x) {
    float magnitude = round_magnitude(__builtin_fabsf(x), 15, 2);
    return __builtin_copysignf(choose(magnitude > 57344.0f, INF, magnitude), x);
}
INLINE u8 to_f8_e5m2(float x) { return to_f16(x) >> 8; }

INLINE float from_f8_e4m3fn(u8 x) {
    u32 magnitude = x & 0x7f;
    return from_bits(bits(choose(magnitude == 0x7f, NAN, widen(magnitude, 7, 3))) | (u32)(x & 0x80) << 24);
}
INLINE float round_f8_e4m3fn(float x, float overflow) {
    float magnitude = round_magnitude(__builtin_fabsf(x), 7, 3);
    return __builtin_copysignf(choose(magnitude > 448.0f, overflow, magnitude), x);
}
INLINE u8 to_f8_e4m3fn(float x) {
    return choose_bits(x != x, 0x7f, narrow(__builtin_fabsf(x), 7, 3)) | (bits(x) >> 24 & 0x80);
}

/* ----- Elementary functions of floats */

#define ROUNDER 12582912.0f /* 1.5 * 2**23: adding it leaves a float's nearest integer in the low bits */
#define LN2_HIGH 0.693145751953125f
#define LN2_LOW 1.42860682030941723e-6f

/* For r from -ln 2 / 2 to ln 2 / 2. */
INLINE float small_expm1(float r) {
    float p = FMA(1.394655445e-03f, r, 8.366643946e-03f);
    p = FMA(FMA(FMA(p, r, 4.166628063e-02f), r, 1.666654255e-01f), r, 0.5f);
    return FMA(p * r, r, r);
}
/* x = n ln 2 + r. Gives e**r - 1, and n. */
INLINE float reduced_expm1(float x, i32 *n) {
    float shifted = FMA(x, 1.44269504088896341f, ROUNDER), whole = shifted - ROUNDER;
    *n = (i32)(bits(shifted) - bits(ROUNDER));
    return small_expm1(FMA(whole, -LN2_LOW, FMA(whole, -LN2_HIGH, x)));
}
INLINE float power_of_two(i32 n) { return from_bits((u32)(n + 127) << 23); }
/* In two steps, to reach the subnormals and the largest floats. */
INLINE float times_power_of_two(float x, i32 n) { return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); }

INLINE float exp_f32(float x) {
    /* Masked logits are common, and computing their zero by underflow would be slow. */
    u32 kept = (u32)(x < -104.0f) - 1;
    x = from_bits(bits(choose(x > 89.0f, 89.0f, x)) & kept);
    /* The low bits of `shifted` are the sum of the biased exponents of two factors. */
    float shifted = FMA(x, 1.44269504088896341f, ROUNDER + 254), whole = shifted - (ROUNDER + 254);
    float e = small_expm1(FMA(whole, -LN2_LOW, FMA(whole, -LN2_HIGH, x)));
    u32 half = bits(shifted) << 22 & 0x7f800000;
    return FMA(e, from_bits(half), from_bits(half)) * from_bits((bits(shifted) << 23) - half & kept);
}

/* Exact for whole numbers. */
INLINE float exp2_f32(float x) {
    x = choose(x < -151.0f, -151.0f, choose(x > 129.0f, 129.0f, x));
    float shifted = x + ROUNDER, e = small_expm1((x - (shifted - ROUNDER)) * 0.693147180559945309f) + 1.0f;
    return times_power_of_two(e, (i32)(bits(shifted) - bits(ROUNDER)));
}

/* For x from -87 to 87. */
INLINE float moderate_expm1(float x) {
    i32 n;
    float e = reduced_expm1(x, &n), scale = power_of_two(n);
    return FMA(e, scale, scale - 1.0f);
}
INLINE float expm1_f32(float x) {
    float moderate = moderate_expm1(choose(x < -20.0f, -20.0f, choose(x > 20.0f, 20.0f, x)));
    return __builtin_copysignf(choose(x > 20.0f, exp_f32(x), moderate), x);
}

INLINE float tanh_f32(float x) {
    float magnitude = __builtin_fabsf(x);
    float e = moderate_expm1(2.0f * choose(magnitude > 10.0f, 10.0f, magnitude));
    return __builtin_copysignf(e / (e + 2.0f), x);
}

/* erf(x) = 1 - exp(-x q(x)) */
INLINE float erf_f32(float x) {
    float a = __builtin_fabsf(x);
    a = choose(a > 4.0f, 4.0f, a);
    float q = FMA(FMA(FMA(-9.256293946e-06f, a, 1.176415344e-04f), a, -6.328378191e-04f), a, 1.667029285e-03f);
    q = FMA(FMA(FMA(q, a, -1.603979748e-04f), a, -1.915306280e-02f), a, 1.027778302e-01f);
    q = FMA(FMA(q, a, 6.366193820e-01f), a, 1.128379172e+00f);
    return __builtin_copysignf(moderate_expm1(-a * q), x);
}

/* x = 2**n (1 + f), with 1 + f between the roots of 1/2 and 2, and log(1 + f) = 2 atanh(f / (2 + f)).
 * Gives log(1 + f), or the whole answer if that is not finite, and n. */
INLINE float reduced_log(float x, float *n) {
    i32 is_subnormal = x < 0x1p-126f;
    u32 scaled = bits(choose(is_subnormal, x * 0x1p23f, x));
    i32 exponent = (i32)(scaled - 0x3f3504f3) >> 23;
    float f = from_bits(scaled - ((u32)exponent << 23)) - 1.0f;
    float s = f / (2.0f + f), z = s * s;
    float tail = z * FMA(FMA(2.987459624e-01f, z, 3.997744346e-01f), z, 6.666677710e-01f);
    *n = (float)(exponent - (-is_subnormal & 23));
    return choose(x < 0.0f, NAN, choose(x == 0.0f, -INF, choose(x < INF, FMA(s, tail - f, f), x)));
}
INLINE float log_f32(float x) {
    float n, rest = reduced_log(x, &n);
    return FMA(n, LN2_HIGH, FMA(n, LN2_LOW, rest));
}
/* These two are exact for powers of their base, since programs round them to count digits. */
INLINE float log2_f32(float x) {
    float n, rest = reduced_log(x, &n);
    return FMA(rest, 1.44269504088896341f, n);
}
INLINE float log10_f32(float x) {
    float n, rest = reduced_log(x, &n);
    return (float)(n * 0.301029995663981195 + rest * 0.434294481903251828);
}

/* The second term puts back what rounding 1 + x lost. */
INLINE float log1p_f32(float x) {
    float u = 1.0f + x, correction = (x - (u - 1.0f)) / u;
    return choose(u == 1.0f, x, log_f32(u) + choose((u > 0.0f) & (u < INF), correction, 0.0f));
}

/* sin(x + phase pi). Each piece of 1/pi has 28 bits, so its product with a float is exact in a double,
 * and whole turns drop out without error however large x is. */
INLINE double without_turns(double half_turns) { return half_turns - 2.0 * __builtin_rint(0.5 * half_turns); }
INLINE float shifted_sin(double x, double phase) {
    double t = without_turns(x * 0x1.45f306cp-2) + phase + without_turns(x * 0x1.c9c882ap-30);
    t += without_turns(x * 0x1.4fe13aap-60) + without_turns(x * 0x1.e8fa9a6p-88);
    t += without_turns(x * 0x1.dc0db62p-117) + x * (0x1.2b32788p-146 + 0x1.c820ff2p-176);
    double whole = __builtin_rint(t);
    float r = (float)((t - whole) * 3.14159265358979323846), z = r * r;
    float p = FMA(FMA(-2.390959744e-08f, z, 2.752663930e-06f), z, -1.984089452e-04f);
    p = FMA(FMA(p, z, 8.333331327e-03f), z, -1.666666663e-01f);
    return from_bits(bits(FMA(p * z, r, r)) ^ bits((float)whole + ROUNDER) << 31);
}
INLINE float sin_f32(float x) { return choose(__builtin_fabsf(x) < 0x1p-12f, x, shifted_sin(x, 0.0)); }
INLINE float cos_f32(float x) { return choose(__builtin_fabsf(x) < 0x1p-12f, 1.0f, shifted_sin(x, 0.5)); }

#include "doubles.h"

/* ----- Threads come from the OpenMP runtime that torch has loaded, so the two share one pool */

struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread)(void);
    int (*threads)(void);
} openmp;

typedef int Part(void *const *tensors, i64 part, i64 parts);
struct Job { Part *part; void *const *tensors; int most_parts, error; };

static void work(void *data) {
    struct Job *job = data;
    int part = openmp.thread(), team = openmp.threads(), parts = team < job->most_parts ? team : job->most_parts;
    int error = part < parts ? job->part(job->tensors, part, parts) : 0;
    if (error) __atomic_store_n(&job->error, error, __ATOMIC_RELAXED);
}

/* Hands out numbered tasks, and lets them finish in that order. Each earlier task is with a running thread. */
typedef struct { i64 drawn, finished; } Queue;
int sched_yield(void);

INLINE i64 draw(Queue *queue) { return __atomic_fetch_add(&queue->drawn, 1, __ATOMIC_RELAXED); }
INLINE void await_turn(Queue *queue, i64 task) {
    for (i64 tries = 0; __atomic_load_n(&queue->finished, __ATOMIC_ACQUIRE) != task; tries++)
        if (tries > 4096) sched_yield();
}
INLINE void end_turn(Queue *queue) { __atomic_fetch_add(&queue->finished, 1, __ATOMIC_RELEASE); }

INLINE int between(i64 least, i64 value, i64 most) { return value < least ? least : value > most ? most : value; }

/* The team is always whole, even if some get no part: GNU's runtime ends the threads that a smaller team leaves out. */
INLINE int run(Part *part, void *const *tensors, int threads, int most_parts) {
    if (threads <= 1 || most_parts <= 1 || !openmp.parallel) return part(tensors, 0, 1);
    struct Job job = {part, tensors, most_parts, 0};
    openmp.parallel(work, &job, threads, 0);
    return job.error;
}
