/* A depthwise convolution: each column of the result reads its own channel. b has a row of floats for each tap.
 *
 * There are at least 16 channels. A last vector that would reach past them moves back, and overlaps. */

#define BAND 48 /* rows, and */
#define MOST_COLUMNS 128 /* columns, that go to the store together */

INLINE void stencil_tile(int vectors, const Problem *job, const Window *window, const Row *rows, i64 column, sum *to, i64 pitch) {
    static element zeros[TILE];
    sums totals[STRIP][TILE_VECTORS] = {0};
    u64 any = 0, all = -1;
    UNROLLED for (int m = 0; m < STRIP; m++) any |= rows[m].taps, all &= rows[m].taps;
    const float *weights = (const float *)job->b[0] + column;
    i64 columns = job->columns, last = taps_of(job) - 1, ahead = 3 * STRIP * job->axes[2].step * job->axes[2].stride * sizeof(element);
    for (; any; any &= any - 1) {
        i64 tap = __builtin_ctzll(any), bytes = window->bytes[tap] + column * sizeof(element);
        const char *a[STRIP];
        UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].start + bytes;
        if (!(all >> tap & 1)) UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].taps >> tap & 1 ? a[m] : (char *)zeros;
        if (tap == last) /* the only one that reads what no earlier row has */
            UNROLLED for (int m = 0; m < STRIP; m++)
                UNROLLED for (int v = 0; v < vectors * LANES * (int)sizeof(element); v += 64) FETCH(a[m] + ahead + v);
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums weight = (sums)held(((const words *)(weights + tap * columns))[v]);
            UNROLLED for (int m = 0; m < STRIP; m++) totals[m][v] += weight * load_widened((const element *)a[m] + v * LANES);
        }
    }
    UNROLLED for (int i = 0; i < STRIP * vectors; i++) ((sums *)(to + i / vectors * pitch))[i % vectors] = totals[i / vectors][i % vectors];
}

BY_HAND void stencil_strip(const Problem *job, const Window *window, const Row *rows, i64 first, i64 columns, sum *to, i64 pitch) {
    for (i64 n = 0; n < columns;) {
        if (n + TILE <= columns) {
            stencil_tile(TILE_VECTORS, job, window, rows, first + n, to + n, pitch);
            n += TILE;
        } else if (TILE_VECTORS > 2 && n + 2 * LANES <= columns) {
            stencil_tile(2, job, window, rows, first + n, to + n, pitch);
            n += 2 * LANES;
        } else {
            n = LESSER(n, columns - LANES);
            stencil_tile(1, job, window, rows, first + n, to + n, pitch);
            n += LANES;
        }
    }
}

static Grain grain_of(const Problem *job, i64 columns) { return (Grain){columns, STRIP, BAND, 8 * BAND}; }

BY_HAND void multiply_task(const Problem *job, const Task *task) {
    static __thread sum buffer[PANEL + BAND * (MOST_COLUMNS + PANEL)] __attribute__((aligned(64)));
    sum *totals = buffer + PANEL; /* a vector that moves back may start before the block */
    Row rows[BAND];
    Window window;
    describe_window(job, &window);
    i64 width = piece_of(task->columns, MOST_COLUMNS, PANEL), pitch = width + PANEL;
    for (i64 top = task->row, bottom = top + task->rows; top < bottom; top += BAND) {
        i64 count = LESSER(BAND, bottom - top);
        locate_rows(job, &window, job->a, top, count, rows);
        for (i64 m = count; m % STRIP; m++) rows[m] = rows[m - 1];
        for (i64 n = task->column, end = n + task->columns; n < end; n += width) {
            i64 columns = LESSER(width, end - n);
            for (i64 m = 0; m < count; m += STRIP) stencil_strip(job, &window, rows + m, n, columns, totals + m * pitch, pitch);
            finish(job, (Block){totals, pitch, 0, 0, top, count, n, columns});
        }
    }
}
