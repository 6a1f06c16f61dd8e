/* The steps on blocks that attention takes, forward and backward. Included after attention.h.
 *
 * A block of scores has a row for each of up to KEYS keys, and QUERIES lanes. With the lanes along the queries,
 * the softmax never reduces across a vector. Operands are first copied to scratch memory as floats, in rows of
 * whole vectors, so only `load_rows` and `store_rows` know of dtypes, strides and ragged ends. */

#define TALL_TILE 6
#define SHORT_TILE 4
#define TILE_VECTORS (SUMS / TALL_TILE)
#define BLOCK (KEYS * QUERIES)
#define AT(p) (*(vector *)(p))
#define EACH_VECTOR(i, length) for (i64 i = 0; i < (length); i += VECTOR_LANES)

/* A ROUTINE is written as it should run, so more passes would only slow the build. One that is IN_REGISTERS has
 * arrays of vectors, which take those passes to get there, and keeps the order of its statements. */
#ifdef __clang__
#define OPTIMIZED(...) NOT_INLINE __attribute__((unused))
#else
#define OPTIMIZED(...) NOT_INLINE __attribute__((unused, optimize(__VA_ARGS__, "no-tree-vectorize", "fp-contract=off", "wrapv")))
#endif
#define ROUTINE OPTIMIZED("O1", "no-peel-loops", "no-tree-dominator-opts", "expensive-optimizations") /* for vzeroupper */
#define IN_REGISTERS OPTIMIZED("no-tree-ter")

/* Where the processor multiplies pairs of bfloat16, a lane of a factor holds two terms of a sum. */
#if !IS_FLOAT && defined(__AVX512BF16__)
#define TERMS 2
#else
#define TERMS 1
#endif

void *aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__);
void *calloc(__SIZE_TYPE__, __SIZE_TYPE__);
void free(void *);

INLINE i64 pieces(i64 length, i64 size) { return (length + size - 1) / size; }
INLINE i64 rounded_up(i64 length, i64 size) { return pieces(length, size) * size; }
INLINE i64 padded(i64 width) { return rounded_up(width, TERMS * VECTOR_LANES); }

/* Blocks of equal length, since a short last one would cost almost as much as the others. */
INLINE i64 keys_per_block(i64 keys) { return keys ? rounded_up(pieces(keys, pieces(keys, KEYS)), TALL_TILE) : KEYS; }

/* Gives each of `count` arrays its share of one allocation, which starts at the first. False if there is no memory. */
typedef struct { float **array; i64 length; } Share;
ROUTINE int allocate(const Share *shares, int count) {
    i64 length = 0;
    for (int i = 0; i < count; i++) length += rounded_up(shares[i].length, 16);
    float *next = aligned_alloc(64, length * sizeof(float));
    for (int i = 0; next && i < count; next += rounded_up(shares[i++].length, 16)) *shares[i].array = next;
    return next != 0;
}

/* ----- Vectors */

#if VECTOR_LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#else
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif

INLINE vector either(integers condition, vector a, vector b) { return (vector)(condition & (integers)a | ~condition & (integers)b); }
INLINE int any(integers condition) { return total((vector)(condition & (integers)spread(1.0f))) != 0.0f; }

/* `b` if either is NaN. */
INLINE vector greater(vector a, vector b) {
#ifdef __AVX__
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return either(a > b, a, b);
#endif
}

/* e**x in place, for x up to 0, with a relative error of 2e-7 near 0. From -88 down, the power of two is a zero.
 * Several vectors go in step, since a processor looks too short a way ahead to overlap their polynomials. */
#define CHAINS 4
#define EACH_CHAIN(c, count) UNROLLED for (int c = 0; c < (count); c++)
INLINE void exponentiate(vector *x, int count) {
    const float terms[] = {4.189793923e-02f, 1.666763627e-01f, 4.999914946e-01f, 9.999997072e-01f, 1.0f};
    vector shifted[CHAINS], p[CHAINS];
    EACH_CHAIN(c, count) x[c] = greater(spread(-88.0f), x[c]), p[c] = spread(8.290313249e-03f);
    EACH_CHAIN(c, count) shifted[c] = VECTOR_FMA(x[c], spread(1.44269504f), spread(ROUNDER + 127));
    EACH_CHAIN(c, count) x[c] = VECTOR_FMA(shifted[c] - (ROUNDER + 127), spread(-0.693147181f), x[c]);
    UNROLLED for (int i = 0; i < 5; i++) EACH_CHAIN(c, count) p[c] = VECTOR_FMA(p[c], x[c], spread(terms[i]));
    EACH_CHAIN(c, count) x[c] = p[c] * (vector)((integers)shifted[c] << 23);
}

/* ----- Between tensors and scratch memory */

/* `rows` rows of `width` elements. Zeros fill them up to `stride`, and the rows that follow up to `all_rows`. */
ROUTINE void load_rows(float *to, i64 stride, i64 all_rows, const Matrices *x, const char *from, i64 rows, i64 width) {
    i64 whole = x->column == 1 ? width - width % VECTOR_LANES : 0, column = x->column, step = x->row * x->itemsize;
    int is_float = IS_FLOAT || x->itemsize == sizeof(float);
    for (i64 i = 0; i < rows; i++, to += stride) {
        const float *floats = (const void *)(from + i * step);
        const u16 *halves = (const void *)(from + i * step);
        if (is_float) EACH_VECTOR(d, whole) AT(to + d) = held(load_f32(floats + d));
        else EACH_VECTOR(d, whole) AT(to + d) = load_bf16(halves + d);
        for (i64 d = whole; d < stride; d += VECTOR_LANES) AT(to + d) = held((vector){0});
        for (i64 d = whole; d < width; d++) to[d] = is_float ? floats[d * column] : from_bf16(halves[d * column]);
    }
    EACH_VECTOR(d, (all_rows - rows) * stride) AT(to + d) = (vector){0};
}

ROUTINE void store_rows(const Matrices *x, element *to, const float *from, i64 stride, i64 rows, i64 width) {
    i64 whole = x->column == 1 ? width - width % VECTOR_LANES : 0, column = x->column, step = x->row;
    for (i64 i = 0; i < rows; i++, from += stride) {
        element *row = to + i * step;
#if IS_FLOAT
        EACH_VECTOR(d, whole) AT(row + d) = held(AT(from + d));
#else
        EACH_VECTOR(d, whole) *(shorts *)(row + d) = __builtin_convertvector((integers)round_bf16_lanes(AT(from + d)) >> 16, shorts);
#endif
        for (i64 d = whole; d < width; d++) row[d * column] = narrowed(from[d]);
    }
}

/* In whole squares of vectors, so it may pass both ends. */
IN_REGISTERS void transpose(float *to, i64 to_stride, const float *from, i64 from_stride, i64 rows, i64 columns) {
    EACH_VECTOR(row, rows) EACH_VECTOR(column, columns) {
        vector lines[VECTOR_LANES], zipped[VECTOR_LANES];
        const float *source = from + row * from_stride + column;
        UNROLLED for (int i = 0; i < VECTOR_LANES; i++, source += from_stride) lines[i] = AT(source);
        UNROLLED for (int round = 0; round < __builtin_ctz(VECTOR_LANES); round++) {
            UNROLLED for (int i = 0; i < VECTOR_LANES / 2; i++) {
                zipped[2 * i] = SHUFFLE(lines[i], lines[i + VECTOR_LANES / 2], LOW_HALVES);
                zipped[2 * i + 1] = SHUFFLE(lines[i], lines[i + VECTOR_LANES / 2], HIGH_HALVES);
            }
            UNROLLED for (int i = 0; i < VECTOR_LANES; i++) lines[i] = zipped[i];
        }
        float *target = to + column * to_stride + row;
        UNROLLED for (int i = 0; i < VECTOR_LANES; i++, target += to_stride) AT(target) = lines[i];
    }
}

/* ----- Products
 *
 * `summed_along` makes a factor of rows that are each summed over, and `summed_across` one whose sums take a term
 * from each row. Each gives the factor, which is in `to` unless the rows will do as they are. `to` may be `from`. */

#if TERMS == 2
INLINE vector add_terms(vector a, vector b, vector sums) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
INLINE vector side_by_side(vector low, vector high) {
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
    return low;
}
INLINE vector interleaved(vector even, vector odd) {
    vector both = side_by_side(even, odd);
    __asm__("vpermw %0, %1, %0" : "+v"(both) : "v"((integers){LANE_NUMBERS} * 0x10001 + (16 << 16)));
    return both;
}
INLINE vector as_terms(const vector *x) { return interleaved(x[0], x[1]); }
ROUTINE const float *summed_along(float *to, const float *from, i64 stride, i64 rows) {
    EACH_VECTOR(i, rows * stride / 2) AT(to + i) = side_by_side(AT(from + 2 * i), AT(from + 2 * i + VECTOR_LANES));
    return to;
}
ROUTINE const float *summed_across(float *to, const float *from, i64 stride, i64 rows, i64 width) {
    for (i64 i = 0; i < rows; i += 2)
        EACH_VECTOR(d, width)
            AT(to + i / 2 * stride + d) =
                interleaved(AT(from + i * stride + d), i + 1 < rows ? AT(from + (i + 1) * stride + d) : (vector){0});
    return to;
}
#else
#define add_terms VECTOR_FMA
#define as_terms(x) (*(x))
#define summed_along(to, from, stride, rows) (from)
#define summed_across(to, from, stride, rows, width) (from)
#endif

/* Rows of tensors that will be needed next. Products fetch a `quota` of them between their tiles. */
typedef struct { const char *row; i64 step, bytes, rows; } Rows;
typedef struct { Rows waiting[4]; i64 count, quota; } Ahead;

ROUTINE void fetch_some(Ahead *ahead) {
    for (i64 quota = ahead->quota; quota && ahead->count; quota--) {
        Rows *next = ahead->waiting + ahead->count - 1;
        for (const char *line = next->row - (u64)next->row % 64; line < next->row + next->bytes; line += 64) FETCH(line);
        next->row += next->step;
        ahead->count -= !--next->rows;
    }
}

/* out[i][lane] = out[i][lane] * keep[lane] + the sum over k of left[i * left_row + k * left_term] * right[k][lane].
 * Without `keep`, `out` is not read. */
typedef struct {
    float *out;
    i64 stride; /* of `out` and `right` */
    const float *keep, *left;
    i64 left_row, left_term;
    const float *right;
    i64 rows, lanes, terms;
    Ahead *ahead; /* may be null */
} Product;

INLINE void multiply_in_registers(int height, int vectors, const Product *p, i64 row, i64 lane) {
    i64 valid = p->rows - row, stride = p->stride, step = p->left_term;
    const float *left[TALL_TILE], *right = p->right + lane;
    vector sums[TALL_TILE][TILE_VECTORS];
    UNROLLED for (int i = 0; i < height; i++) {
        left[i] = p->left + (row + LESSER(i, valid - 1)) * p->left_row;
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (vector){0};
    }
    for (i64 k = 0, remaining = pieces(p->terms, TERMS); remaining > 0; remaining--, k += step, right += stride) {
        vector columns[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) columns[v] = load_once(right + v * VECTOR_LANES);
        UNROLLED for (int i = 0; i < height; i++) {
            vector term = spread(left[i][k]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = add_terms(term, columns[v], sums[i][v]);
        }
    }
    float *out = p->out + row * stride + lane;
    const float *keep = p->keep;
    UNROLLED for (int i = 0; i < height; i++, out += stride) {
        if (i >= valid) break;
        if (keep) UNROLLED for (int v = 0; v < vectors; v++)
            sums[i][v] = VECTOR_FMA(AT(out + v * VECTOR_LANES), AT(keep + lane + v * VECTOR_LANES), sums[i][v]);
        UNROLLED for (int v = 0; v < vectors; v++) AT(out + v * VECTOR_LANES) = sums[i][v];
    }
}

#define TILE(name, height, vectors) \
    IN_REGISTERS void name(const Product *p, i64 row, i64 lane) { multiply_in_registers(height, vectors, p, row, lane); }
TILE(tall_tile, TALL_TILE, TILE_VECTORS)
TILE(short_tile, SHORT_TILE, TILE_VECTORS)
TILE(half_tile, TALL_TILE, TILE_VECTORS / 2)
#if TILE_VECTORS > 2
TILE(thin_tile, TALL_TILE, 1)
#else
#define thin_tile half_tile
#endif

ROUTINE void multiply(const Product *p) {
    i64 lanes = rounded_up(p->lanes, VECTOR_LANES), wide = TILE_VECTORS * VECTOR_LANES, whole = lanes - lanes % wide;
    for (i64 row = 0; row < p->rows;) {
        i64 left = p->rows - row;
        int is_short = left <= SHORT_TILE || (left > TALL_TILE && left <= 2 * SHORT_TILE);
        for (i64 lane = 0; lane < whole; lane += wide) (is_short ? short_tile : tall_tile)(p, row, lane);
        if (p->ahead) fetch_some(p->ahead);
        row += is_short ? SHORT_TILE : TALL_TILE;
    }
    for (i64 lane = whole; lane < lanes; lane += wide / 2)
        for (i64 row = 0; row < p->rows; row += TALL_TILE) (lanes - lane >= wide / 2 ? half_tile : thin_tile)(p, row, lane);
}

/* ----- Masks */

typedef struct { i64 matrix, first_query, queries, first_key, keys; } Place;

/* The mask's block. `spare` has room for another. */
ROUTINE void load_mask(float *bias, float *spare, const Problem *job, const Place *at) {
    const Matrices *mask = &job->mask;
    const char *from = (char *)row_of(job, mask, at->matrix, at->first_query) + at->first_key * mask->column * mask->itemsize;
    i64 stride = rounded_up(at->keys, VECTOR_LANES), lanes = rounded_up(at->queries, VECTOR_LANES);
    /* Rows are mostly alike under padding, and away from the edges of a window. Then one will do. */
    i64 alike = !mask->row ? at->queries : mask->column == 1;
    i64 step = mask->row * mask->itemsize, bytes = at->keys * mask->itemsize;
    while (alike && alike < at->queries && !__builtin_memcmp(from, from + alike * step, bytes)) alike++;
    if (alike < at->queries) {
        load_rows(spare, stride, lanes, mask, from, at->queries, at->keys);
        return transpose(bias, QUERIES, spare, stride, lanes, at->keys);
    }
    load_rows(spare, stride, 1, mask, from, 1, at->keys);
    for (i64 j = 0; j < at->keys; j++) UNROLLED EACH_VECTOR(i, QUERIES) AT(bias + j * QUERIES + i) = spread(spare[j]);
}

/* Whether all are finite, and so small that their products cannot overflow. Only then does a masked key surely
 * add nothing: in eager, a NaN gets through a mask that is added, and through a weight of zero. */
ROUTINE int are_tame(const float *x, i64 count) {
    integers wild = {0};
    EACH_VECTOR(i, count) wild |= (i32)bits(0x1p24f) - ((integers)AT(x + i) & 0x7fffffff);
    return !any(wild < 0);
}

/* A huge negative bias, such as the least float, hides a key too, but only from a query that has a better one.
 * `best` is a score that the query is known to reach, or thereabouts. If it is null, only -INF hides. */
ROUTINE int are_hidden(const float *bias, i64 keys, const float *best, i64 queries) {
    integers shows = {0};
    EACH_VECTOR(i, queries) {
        vector limit = best ? either(AT(best + i) > -1e20f, spread(-1e30f), spread(-INF)) : spread(-INF);
        integers is_query = (integers){LANE_NUMBERS} < (i32)(queries - i);
        for (i64 j = 0; j < keys; j++) shows |= ~(AT(bias + j * QUERIES + i) <= limit) & is_query;
    }
    return !any(shows);
}

/* The place without the tiles of hidden keys at its two ends. */
ROUTINE Place visible_part(Place at, const float *bias, const float *best) {
    i64 first = 0, end = at.keys, last = rounded_up(end, TALL_TILE) - TALL_TILE;
    while (end && are_hidden(bias + last * QUERIES, end - last, best, at.queries)) end = last, last -= TALL_TILE;
    while (first + TALL_TILE < end && are_hidden(bias + first * QUERIES, TALL_TILE, best, at.queries)) first += TALL_TILE;
    at.first_key += first, at.keys = end - first;
    return at;
}

/* The number of keys, from the first of a place on, that its queries may see if attention is causal. */
INLINE i64 keys_in_reach(const Problem *job, const Place *at) {
    return job->is_causal ? LESSER(at->keys, at->first_query + at->queries - at->first_key) : at->keys;
}

/* Makes scores of products, and raises each query's `peaks` to its largest. `bias` may be null.
 * Hidden keys are added up to a multiple of CHAINS. */
ROUTINE void finish_scores(float *scores, float *peaks, const float *bias, const Problem *job, const Place *at) {
    vector scale = spread(scale_of(job)), none = {0};
    i64 keys = at->keys, step = bias ? QUERIES : 0;
    EACH_VECTOR(i, at->queries) {
        i64 ahead = job->is_causal ? at->first_query + i - at->first_key : KEYS; /* the first lane's last key */
        i64 open = LESSER(ahead + 1, keys), j = 0;
        vector even = AT(peaks + i), odd = even;
        float *score = scores + i;
        const float *added = bias ? bias + i : (const float *)&none;
        for (; j + 2 <= open; j += 2, score += 2 * QUERIES, added += 2 * step) {
            even = greater(AT(score) = VECTOR_FMA(AT(score), scale, AT(added)), even);
            odd = greater(AT(score + QUERIES) = VECTOR_FMA(AT(score + QUERIES), scale, AT(added + step)), odd);
        }
        for (; j < keys; j++, score += QUERIES, added += step) {
            integers is_past = (integers){LANE_NUMBERS} < (i32)(j - ahead);
            even = greater(AT(score) = either(is_past, spread(-INF), VECTOR_FMA(AT(score), scale, AT(added))), even);
        }
        for (; j % CHAINS; j++, score += QUERIES) AT(score) = spread(-INF);
        AT(peaks + i) = greater(even, odd);
    }
}
