/* Launch many kernels with one call from Python.
 *
 * For each, `table` has the address of its `step`, its number of arguments, and for each argument a position
 * in `bases` and a constant to add. A zero ends it. The result is 0, or a kernel's error with its place,
 * or the -1 of a kernel that is out of memory. */

typedef int Step(const i64 *arguments, int threads);

i64 step(const i64 *table, const i64 *bases, int threads) {
    for (i64 place = 0; *table; place++) {
        Step *kernel = (Step *)*table++;
        i64 count = *table++, arguments[count + 1];
        for (i64 i = 0; i < count; i++, table += 2) arguments[i] = bases[table[0]] + table[1];
        int error = kernel(arguments, threads);
        if (error) return place << 8 | error;
    }
    return 0;
}
