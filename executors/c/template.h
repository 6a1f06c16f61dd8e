/* What a product's kernel and the template that it calls agree on.
 *
 * The template is built once, for all sizes. It makes the sums a block at a time, and hands each block to the
 * kernel's `store` while it is in the cache. Sums are added in an order that does not depend on the threads. */

#define MOST_WEIGHTS 3 /* that multiply one input */
#define MOST_TAPS 64

/* The sums of weight i start at `sums + i * apart`. `pitch` leads to the next row, or column if they are turned. */
typedef struct { const void *sums; i64 pitch, apart, batch, row, rows, column, columns; } Block;
typedef void Store(void *const *arguments, const Block *block);

typedef struct { i64 batch, row, column; } Strides;

/* A window slides along it. `size` and `step` are the input's, `count` is the number of results. */
typedef struct { i64 size, step, count, taps, stride, padding, dilation; } Axis;

typedef struct {
    Store *store; /* null to time the multiplications alone */
    void *const *arguments;
    i64 is_turned; /* the store runs down the columns */
    const void *a, *b[MOST_WEIGHTS];
    i64 weights, batches, rows, columns, length;
    Strides a_step, b_step;
    /* With windows, the rows run over the images and then the axes, and `length` is that of one tap. */
    i64 is_transposed, image_step;
    Axis axes[3];
    const i8 *zero_points; /* of the rows of a quantized a, or null */
    i64 zero_point_step;
} Problem;

typedef int Template(const Problem *problem, int threads);
