/* Lets one template serve every dtype and processor. ELEMENT is F32, BF16, F16, I8, or U8 for a alone
 * beside a b of int8.
 *
 * Factors travel in words of 32 bits, each with PACKED elements that follow each other along the sum.
 * `multiply_add` adds the products of two vectors of words to a vector of sums. */

#define F32 1
#define BF16 2
#define F16 3
#define I8 4
#define U8 5
#define IS_INTEGER (ELEMENT >= I8)

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f, s) FOUR(f, s, 0), FOUR(f, s, 4), FOUR(f, s, 8), FOUR(f, s, 12)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f, s) FOUR(f, s, 0), FOUR(f, s, 4)
#else
#define LANES 4
#define EACH_LANE(f, s) FOUR(f, s, 0)
#endif
#define FOUR(f, s, i) f(s, i), f(s, (i + 1)), f(s, (i + 2)), f(s, (i + 3))

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED _Pragma("GCC unroll 32")

/* Multiplications and additions may fuse here, where none is the user's. The hot loops are written in vectors,
 * and vectorizing the others would only slow the build. */
#ifdef __clang__
#pragma clang fp contract(fast)
#define BY_HAND static __attribute__((noinline))
#else
#define BY_HAND static __attribute__((noinline, optimize("no-tree-vectorize", "fp-contract=fast", "wrapv")))
#endif

#if ELEMENT == F32
typedef float element, sum;
#define PACKED 1
#define widened(x) (x)
#elif ELEMENT == BF16
typedef u16 element;
typedef float sum;
#define PACKED 2
#define widened from_bf16
#elif ELEMENT == F16 /* which becomes float32 as it is loaded */
typedef u16 element;
typedef float sum;
#define PACKED 1
#define widened from_f16
#else
typedef i8 element;
typedef i32 sum;
#define PACKED 4
#define widened(x) ((i32)(x))
#endif

#define widened_from_a(x) (ELEMENT == U8 ? (u8)(x) : widened(x))

#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
typedef VECTOR_OF(u32) words;
typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(sum) sums;
typedef VECTOR_OF(u16) halves;
typedef VECTOR_OF(u8) quarters;
typedef u32 word __attribute__((aligned(1), may_alias));

/* Keeps a vector in a register. Left alone, the compiler loads it again for each multiplication. */
INLINE words held(words x) {
#ifdef __AVX2__
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* A tile needs all of x86's registers, and compilers spill unless they are told each step, in order. */
#if defined(__AVX2__) && defined(__FMA__)
#define IS_SPELLED_OUT
#endif
#if defined(IS_SPELLED_OUT) && !defined(__SANITIZE_ADDRESS__) /* which does not see what assembly touches */
#define LOADED(instruction, type, p) ({ words x_; __asm__ volatile(instruction " %1, %0" : "=v"(x_) : "m"(*(const type *)(p))); x_; })
#define load_in_order(p) LOADED("vmovups", words, p)
#define spread_in_order(p) LOADED("vbroadcastss", word, p)
#else
#define load_in_order(p) (*(const words *)(p))
#define spread_in_order(p) (*(const word *)(p) + (words){0})
#endif

INLINE words from_halves(halves x) {
#if defined(__AVX2__) && !defined(__clang__) /* GCC would widen in several steps */
    words wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
#else
    return __builtin_convertvector(x, words);
#endif
}

/* LANES elements, each as a sum. */
INLINE sums load_widened(const element *p) {
    sums wide;
#if ELEMENT == F32
    wide = *(const sums *)p;
#elif ELEMENT == BF16
    wide = (sums)(from_halves(*(const halves *)p) << 16);
#elif ELEMENT == F16 && defined(__F16C__) && LANES >= 8
    halves narrow = *(const halves *)p;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(narrow));
#elif ELEMENT == F16 && defined(__aarch64__)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*(const halves *)p));
#else
    for (int lane = 0; lane < LANES; lane++) wide[lane] = widened(p[lane]);
#endif
    return wide;
}

/* LANES words of elements that follow each other. */
INLINE words load_words(const element *p) {
    if (ELEMENT == F16) return (words)load_widened(p);
    return *(const words *)p;
}

/* Without an instruction for a whole word, each of its elements takes a phase. */
#if (ELEMENT == BF16 && defined(__AVX512BF16__)) || (IS_INTEGER && defined(__AVX512VNNI__))
#define PHASES 1
#define WHOLE_WORDS ""
#define IN_REGISTER "v"
#elif IS_INTEGER && defined(__AVXVNNI__)
#define PHASES 1
#define WHOLE_WORDS "%{vex%} "
#define IN_REGISTER "x"
#else
#define PHASES PACKED
#endif

INLINE words in_phase(words x, int phase) {
    typedef VECTOR_OF(i32) integers;
    if (PHASES == 1) return x;
    if (PHASES == 4) return (words)((integers)(x << (24 - 8 * phase)) >> 24);
    if (phase) return x & 0xffff0000;
    return x << 16;
}

INLINE words in_phase_of_a(words x, int phase) {
    if (ELEMENT == U8 && PHASES == 4) return x >> 8 * phase & 255;
    return in_phase(x, phase);
}

/* VNNI takes one factor without a sign. If a has one, b is raised by this, and the sums are mended at the end. */
#if ELEMENT == I8 && defined(WHOLE_WORDS)
#define RAISED_BY 128
#else
#define RAISED_BY 0
#endif
INLINE words raised(words b) { return b ^ RAISED_BY * 0x01010101u; }

INLINE sums multiply_add(words a, words b, sums total) {
#if !defined(WHOLE_WORDS) && defined(IS_SPELLED_OUT) && !IS_INTEGER
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#elif !defined(WHOLE_WORDS)
    total += (sums)a * (sums)b;
#elif ELEMENT == BF16
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
    words pair[] = {a, b}, without_sign = pair[ELEMENT == I8], with_sign = pair[ELEMENT == U8];
    __asm__ volatile(WHOLE_WORDS "vpdpbusd %2, %1, %0" : "+" IN_REGISTER(total) : IN_REGISTER(without_sign), IN_REGISTER(with_sign));
#endif
    return total;
}

#ifdef __clang__
#define SHUFFLE(a, b, f, s) __builtin_shufflevector(a, b, EACH_LANE(f, s))
#else
#define SHUFFLE(a, b, f, s) __builtin_shuffle(a, b, (words){EACH_LANE(f, s)})
#endif
#define ZIPPED(from, i) ((i & ~3) + from + (i & 3) / 2 + (i & 1) * LANES)
#define FIRST_BLOCKS(size, i) (i & size ? LANES + i - size : i)
#define SECOND_BLOCKS(size, i) (i & size ? LANES + i : i + size)
#define EXCHANGE_BLOCKS(v, size)                                            \
    UNROLLED for (int i = 0; i < LANES; i++) {                              \
        if (i & size) continue;                                             \
        words first = SHUFFLE(v[i], v[i + size], FIRST_BLOCKS, size);       \
        v[i + size] = SHUFFLE(v[i], v[i + size], SECOND_BLOCKS, size);      \
        v[i] = first;                                                       \
    }

INLINE void transpose(words v[LANES]) {
    UNROLLED for (int i = 0; i < 2 * LANES; i += 4) { /* zipping twice transposes each square of four */
        words *own = v + i % LANES, a = own[0], b = own[1], c = own[2], d = own[3];
        own[0] = SHUFFLE(a, c, ZIPPED, 0), own[1] = SHUFFLE(a, c, ZIPPED, 2);
        own[2] = SHUFFLE(b, d, ZIPPED, 0), own[3] = SHUFFLE(b, d, ZIPPED, 2);
    }
#if LANES > 4
    EXCHANGE_BLOCKS(v, 4)
#endif
#if LANES > 8
    EXCHANGE_BLOCKS(v, 8)
#endif
}
