/* Launch many kernels with one call from Python.
 *
 * `table` is a list of batches, and a zero ends it. A batch is one or more independent calls of one kernel.
 * Its `arguments` have, for each argument of each call, a position in `bases` and a constant to add.
 * The result is 0, or a kernel's error with its batch's place, or the -1 of a kernel that is out of memory. */

typedef int Step(const i64 *arguments, int threads);

typedef struct {
    Step *kernel;
    i64 calls, count;
    i64 threads_of_one, threads_of_all; /* how many a call can keep busy, and how many whole calls can */
    i64 arguments[];
} Batch;

static int call(const Batch *batch, const i64 *bases, i64 first, i64 stride, int threads) {
    i64 arguments[batch->count + 1];
    for (i64 number = first; number < batch->calls; number += stride) {
        const i64 *pair = batch->arguments + 2 * number * batch->count;
        for (i64 i = 0; i < batch->count; i++, pair += 2) arguments[i] = bases[pair[0]] + pair[1];
        int error = batch->kernel(arguments, threads);
        if (error) return error;
    }
    return 0;
}

static int call_share(void *const *shared, i64 part, i64 parts) { return call(shared[0], shared[1], part, parts, 1); }

i64 step(i64 *table, i64 *bases, int threads) {
    for (i64 place = 0; *table; place++) {
        Batch *batch = (Batch *)table;
        void *const shared[] = {batch, bases};
        int shares_calls = batch->threads_of_one < threads && batch->threads_of_one < batch->threads_of_all;
        int error = shares_calls ? run(call_share, shared, threads, batch->threads_of_all)
                                 : call(batch, bases, 0, 1, threads);
        if (error) return place << 8 | error;
        table = batch->arguments + 2 * batch->calls * batch->count;
    }
    return 0;
}
