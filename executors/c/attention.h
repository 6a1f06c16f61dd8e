/* What every attention kernel is given, in the words that attention.py writes. Included after product.h and elements.h. */

/* A stack of matrices, of float32 or bfloat16. Heads that share their keys differ in the last leading index alone. */
typedef struct { char *data; i64 itemsize, offset, lead[3], row, column; } Matrices;

typedef struct {
    i64 leads[3], queries, keys, width, value_width, is_causal;
    i64 is_safe; /* a query that may see no key gives zeros, and not NaN */
    i64 has_scale;
    double scale;
    Matrices query, key, value, mask, out, log_sum; /* the data of `mask` and `log_sum` may be null */
} Problem;

INLINE i64 matrix_count(const Problem *job) { return job->leads[0] * job->leads[1] * job->leads[2]; }
INLINE float scale_of(const Problem *job) { return job->has_scale ? job->scale : 1.0 / __builtin_sqrt(job->width); }

SCALAR NOT_INLINE void *row_of(const Problem *job, const Matrices *x, i64 matrix, i64 row) {
    i64 outer = matrix / job->leads[2], at = x->offset + matrix % job->leads[2] * x->lead[2] + row * x->row;
    return x->data + (at + outer / job->leads[1] * x->lead[0] + outer % job->leads[1] * x->lead[1]) * x->itemsize;
}

/* How many threads have enough to do. */
INLINE int useful_threads(const Problem *job) {
    return between(1, matrix_count(job) * job->queries * job->keys * job->width >> 15, 1024);
}
