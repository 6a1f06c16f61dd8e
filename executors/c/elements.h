/* Lets attention serve float32 and, where IS_FLOAT is 0, bfloat16. Included after product.h. */

#ifdef __clang__
#define SCALAR
#else /* The hot loops are written in vectors, and vectorizing the others would only slow the build. */
#define SCALAR __attribute__((optimize("no-tree-vectorize", "fp-contract=off", "wrapv")))
#endif

#if IS_FLOAT
typedef float element;
#define widened(x) (x)
#define narrowed(x) (x)
#define load_elements load_f32
#else
typedef u16 element;
#define widened from_bf16
#define narrowed(x) to_bf16(round_bf16(x))
#define load_elements load_bf16
#endif

INLINE vector spread(float x) { return x - (vector){0}; }
