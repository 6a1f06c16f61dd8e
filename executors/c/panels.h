/* Many rows times panels of b: those that the trace has made, if there are WINDOWS, or else our own.
 *
 * A chunk of b stays in the second-level cache while strips of a pass over it. Own panels are packed a chunk at
 * a time, just before they are used. None outlives the call, so none can go stale. */

#if LANES == 16 && !defined(WINDOWS) /* wider vectors come with larger caches, and a may be packed for each chunk */
#define CHUNK_WORDS 65536
#else
#define CHUNK_WORDS 32768
#endif
#define MOST_STEPS (LANES == 16 ? 512 : 384) /* of a chunk, along the sum */
#define MOST_COLUMNS 256
#define MOST_ROWS 288 /* whose sums wait for the next chunk */
#define MOST_INTERLEAVED 8
#define SEGMENT 64 /* steps between two rounds of fetching ahead */

/* Steps that follow each other in a. */
typedef struct { u64 tap; i64 bytes, steps; } Segment;

/* The memory of the next chunk: so many lines, which lie in runs. */
typedef struct { const char *run; i64 stride, lines_per_run, line, left; } Ahead;

typedef struct {
    Segment segments[MOST_STEPS / SEGMENT + MOST_TAPS + 1], *end;
    i64 a_stride, panel_bytes, pitch, is_first;
    u64 taps_of_any, taps_of_all; /* among the rows of the strip */
    Ahead *ahead;
    i64 fetched_per_segment;
    i64 next_strip; /* how many bytes further on it lies in a, for the first tile to fetch; windows overlap anyway */
} Pass;

INLINE void fetch_ahead(Pass *pass) {
    Ahead *ahead = pass->ahead;
    i64 count = LESSER(pass->fetched_per_segment, LESSER(ahead->left, ahead->lines_per_run - ahead->line));
    const char *line = ahead->run + 64 * ahead->line;
    for (i64 i = 0; i < count; i++) FETCH(line + 64 * i);
    ahead->left -= count, ahead->line += count;
    if (ahead->line == ahead->lines_per_run) ahead->line = 0, ahead->run += ahead->stride;
}

INLINE void multiply_tile(int vectors, Pass *pass, const Row *rows, const char *panels, sum *to) {
    static u32 zeros[SEGMENT];
    sums totals[STRIP][TILE_VECTORS] = {0};
    i64 panel_bytes = pass->panel_bytes, next_strip = pass->next_strip;
    pass->next_strip = 0;
    for (const Segment *segment = pass->segments; segment < pass->end; segment++) {
        const char *a[STRIP], *end = panels + 64 * segment->steps;
#ifdef WINDOWS
        enum { a_stride = 4 };
        if (!(pass->taps_of_any & segment->tap)) {
            panels = end;
            continue;
        }
        UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].start + segment->bytes;
        if (__builtin_expect(!(pass->taps_of_all & segment->tap), 0))
            UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].taps & segment->tap ? a[m] : (char *)zeros;
#else
        i64 a_stride = pass->a_stride;
        UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].start + segment->bytes;
#endif
        if (pass->ahead->left) fetch_ahead(pass);
        if (next_strip)
            for (i64 byte = 0; byte < 4 * segment->steps; byte += 64)
                UNROLLED for (int m = 0; m < STRIP; m++) __builtin_prefetch(a[m] + next_strip + byte, 0, 3);
        i64 k = 0;
        do {
            UNROLLED for (int phase = 0; phase < PHASES; phase++) {
                words b[TILE_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const char *own = panels + v * LANES / PANEL * panel_bytes + v * LANES % PANEL * 4;
                    b[v] = in_phase(raised(load_in_order(own)), phase);
                }
                UNROLLED for (int m = 0; m < STRIP; m++) {
                    words x = in_phase_of_a(spread_in_order(a[m] + k), phase);
                    UNROLLED for (int v = 0; v < vectors; v++) totals[m][v] = multiply_add(x, b[v], totals[m][v]);
                }
            }
            k += a_stride, panels += 64;
        } while (panels != end);
    }
    i64 pitch = pass->pitch;
    if (!pass->is_first)
        UNROLLED for (int i = 0; i < STRIP * vectors; i++) totals[i / vectors][i % vectors] += ((sums *)(to + i / vectors * pitch))[i % vectors];
    UNROLLED for (int i = 0; i < STRIP * vectors; i++) ((sums *)(to + i / vectors * pitch))[i % vectors] = totals[i / vectors][i % vectors];
}

BY_HAND void multiply_strip(Pass *pass, const Row *rows, const char *panels, i64 columns, sum *to) {
    for (u64 n = 0, left = (columns + LANES - 1) / LANES, vectors; left; left -= vectors, n += vectors * LANES) {
        const char *own = panels + n / PANEL * pass->panel_bytes + n % PANEL * 4;
        vectors = LANES == PANEL && (left == 5 || left == 6) ? 3 : LESSER(left, TILE_VECTORS); /* a thin tile is slow */
        if (LANES < PANEL || vectors == TILE_VECTORS) multiply_tile(TILE_VECTORS, pass, rows, own, to + n);
        else if (vectors == 3) multiply_tile(3, pass, rows, own, to + n);
        else if (vectors == 2) multiply_tile(2, pass, rows, own, to + n);
        else multiply_tile(1, pass, rows, own, to + n);
    }
}

/* So many steps along the sum, from `step` on, of so many columns. */
typedef struct { i64 step, steps, column, columns; } Chunk;

INLINE i64 steps_per_tap(const Problem *job) { return (job->length + PACKED - 1) / PACKED; }

INLINE const element *source_of(const Problem *job, i64 weight, i64 batch, Chunk chunk) {
    const element *b = (const element *)job->b[weight] + batch * job->b_step.batch;
#ifdef WINDOWS
    return b + chunk.column / PANEL * job->b_step.column + chunk.step * PANEL * PACKED;
#else
    return b + chunk.column * job->b_step.column + chunk.step * PACKED * job->b_step.row;
#endif
}

INLINE Ahead lines_of(const Problem *job, i64 weight, i64 batch, Chunk chunk) {
    Ahead ahead = {(const char *)source_of(job, weight, batch, chunk), job->b_step.column * sizeof(element)};
#ifdef WINDOWS
    i64 runs = (chunk.columns + PANEL - 1) / PANEL;
    ahead.lines_per_run = chunk.steps;
#else
    i64 runs = job->b_step.row == 1 ? chunk.columns : 0, run = chunk.steps * PACKED;
    if (job->b_step.column == 1) ahead.stride = job->b_step.row * sizeof(element), runs = run, run = chunk.columns;
    ahead.lines_per_run = (run * sizeof(element) + 63) / 64;
#endif
    ahead.left = runs * ahead.lines_per_run;
    return ahead;
}

BY_HAND void cut_into_segments(Pass *pass, Chunk chunk, i64 per_tap, const i64 *tap_bytes) {
    pass->end = pass->segments;
    for (i64 step = chunk.step, end = chunk.step + chunk.steps; step < end; step += pass->end++->steps) {
        i64 tap = step / per_tap, within = step % per_tap, steps = LESSER(SEGMENT, LESSER(per_tap - within, end - step));
        *pass->end = (Segment){(u64)1 << tap, tap_bytes[tap] + within * pass->a_stride, steps};
    }
}

#ifdef WINDOWS
#define IS_B_PACKED 1
#define packs_a(job) 0
/* The rows of a strip are in one phase, so that it can skip the taps of the others. */
INLINE i64 interleaving(const Problem *job) {
    return job->is_transposed && MOST_INTERLEAVED % job->axes[2].stride == 0 ? job->axes[2].stride : 1;
}
#else
#define IS_B_PACKED 0
INLINE int packs_a(const Problem *job) { return ELEMENT == F16 || job->a_step.column != 1 || job->length % PACKED; }
#define interleaving(job) 1
#endif

/* The steps of a chunk. */
static i64 depth_of(const Problem *job) {
    i64 most = LESSER(MOST_STEPS >> packs_a(job), CHUNK_WORDS / (job->weights * TILE) / PANEL * PANEL);
    return piece_of(taps_of(job) * steps_per_tap(job), most, PANEL);
}

static Grain grain_of(const Problem *job, i64 columns) {
#ifdef FEW_ROWS
    if (has_few_rows(job)) return grain_of_few_rows(job);
#endif
    i64 depth = depth_of(job), unit = TILE < PANEL ? PANEL : TILE;
    i64 most_columns = LESSER(CHUNK_WORDS / depth, MOST_COLUMNS) / job->weights / unit * unit;
    /* Each task of a long sum fetches b again, and may have to pack it. */
    i64 least_rows = taps_of(job) * steps_per_tap(job) <= depth ? 48 : IS_B_PACKED ? 96 : 192;
    return (Grain){piece_of(columns, most_columns, unit), STRIP * interleaving(job), least_rows, MOST_ROWS};
}

/* What one chunk's multiplications read. */
typedef struct {
    Row rows[MOST_ROWS];
    const char *panels[MOST_WEIGHTS];
    Ahead aheads[MOST_WEIGHTS];
    Pass pass;
#if defined(WINDOWS) || defined(GATHERS)
    Window window;
#endif
} Factors;

#ifdef WINDOWS
INLINE void find_factors(const Problem *job, const Task *task, Chunk chunk, i64 depth, Factors *f) {
    const element *a = (const element *)job->a + task->batch * job->a_step.batch;
    if (!chunk.step) locate_rows(job, &f->window, a, task->row, task->rows, f->rows);
    for (i64 i = 0; i < job->weights; i++) f->panels[i] = (const char *)source_of(job, i, task->batch, chunk);
    f->pass.a_stride = 4, f->pass.panel_bytes = job->b_step.column * sizeof(element);
    cut_into_segments(&f->pass, chunk, steps_per_tap(job), f->window.bytes);
}
#else
INLINE void find_factors(const Problem *job, const Task *task, Chunk chunk, i64 depth, Factors *f) {
    static __thread u32 packed_b[CHUNK_WORDS + MOST_COLUMNS] __attribute__((aligned(64)));
    static __thread u32 packed_a[MOST_ROWS * (MOST_STEPS / 2 + 1)] __attribute__((aligned(64)));
    i64 first = chunk.step * PACKED, length = LESSER(chunk.steps * PACKED, job->length - first);
    i64 panel_words = (depth + 1) * PANEL; /* an odd number of lines, which do not crowd into the same sets of a cache */
    for (i64 i = 0; i < job->weights; i++) {
        u32 *own = packed_b + i * rounded_up(chunk.columns, PANEL) / PANEL * panel_words;
        f->panels[i] = (const char *)own;
        if (task->has_same_columns && length == job->length) continue;
#ifdef GATHERS
        Row places[MOST_STEPS * PACKED];
        locate_rows(job, &f->window, job->b[i], first, length, places);
        pack_windows(job, &f->window, places, own, panel_words, length, chunk.column, chunk.columns);
#else
        pack(own, panel_words, source_of(job, i, task->batch, chunk), job->b_step.row, job->b_step.column, length, chunk.columns);
#endif
    }
    const element *a = (const element *)job->a + task->batch * job->a_step.batch + task->row * job->a_step.row + first * job->a_step.column;
    int is_packed = packs_a(job);
    if (is_packed) pack(packed_a, panel_words, a, job->a_step.column, job->a_step.row, length, LESSER(rounded_up(task->rows, PANEL), job->rows - task->row));
    for (i64 m = 0; m < task->rows; m++)
        f->rows[m] = (Row){is_packed ? (const char *)(packed_a + m / PANEL * panel_words + m % PANEL) : (const char *)(a + m * job->a_step.row), 1};
    f->pass.a_stride = is_packed ? 4 * PANEL : 4, f->pass.panel_bytes = 4 * panel_words;
    cut_into_segments(&f->pass, (Chunk){0, chunk.steps}, depth, (const i64[]){0});
}
#endif

/* The rows from `top` to `end`, whose sums start at `to`. */
INLINE void multiply_band(const Problem *job, Factors *f, i64 top, i64 end, i64 columns, sum *to, i64 pitch) {
    i64 apart = interleaving(job);
    for (i64 group = top; group < end; group += STRIP * apart) {
        for (i64 m = group; m < LESSER(group + apart, end); m++) {
            u64 any = 0, all = -1;
            Row strip[STRIP]; /* rows past the end repeat the first, and are dropped */
            UNROLLED for (int i = 0; i < STRIP; i++) {
                strip[i] = f->rows[m + i * apart < end ? m + i * apart : m];
                any |= strip[i].taps, all &= strip[i].taps;
            }
            f->pass.taps_of_any = any, f->pass.taps_of_all = all;
            f->pass.next_strip = packs_a(job) || taps_of(job) > 1 ? 0 : STRIP * (strip[1].start - strip[0].start);
            for (i64 i = 0; i < job->weights; i++) {
                f->pass.ahead = f->aheads + i;
                multiply_strip(&f->pass, strip, f->panels[i], columns, to + (m - top) * pitch + i * rounded_up(columns, PANEL));
            }
        }
    }
}

BY_HAND void multiply_task(const Problem *job, const Task *task) {
#ifdef FEW_ROWS
    if (has_few_rows(job)) return multiply_few_rows(job, task);
#endif
    static __thread sum totals[(MOST_ROWS + STRIP * MOST_INTERLEAVED) * (MOST_COLUMNS + PANEL)] __attribute__((aligned(64)));
    Factors f;
#if defined(WINDOWS) || defined(GATHERS)
    describe_window(job, &f.window);
#endif
    i64 all_steps = taps_of(job) * steps_per_tap(job), depth = depth_of(job);
    i64 apart = rounded_up(task->columns, PANEL), pitch = job->weights * apart + PANEL;
    /* So many rows go to the store together. Turned, they are its runs. */
    i64 band = job->is_turned ? 48 * between(1, MOST_FINISHED / 48 / apart, 3) : STRIP * between(2, 256 / pitch, 8);
    band = rounded_up(band, STRIP * interleaving(job));
    f.pass.pitch = pitch * interleaving(job);

    for (i64 step = 0; step < all_steps || !step; step += depth) {
        Chunk chunk = {step, LESSER(depth, all_steps - step), task->column, task->columns}, next = chunk;
        int is_last = step + depth >= all_steps;
        next.step = is_last ? 0 : step + depth, next.steps = LESSER(depth, all_steps - next.step);
        if (is_last && task->following >= 0) next.column += task->columns, next.columns = task->following;
        else if (is_last && !step) next.columns = 0;
        find_factors(job, task, chunk, depth, &f);
        for (i64 i = 0; i < job->weights; i++) f.aheads[i] = lines_of(job, i, task->batch, next);
        i64 rounds = (task->rows + STRIP - 1) / STRIP * ((task->columns + TILE - 1) / TILE) * (f.pass.end - f.pass.segments);
        f.pass.fetched_per_segment = f.aheads[0].left / (rounds + 1) + 1;
        f.pass.is_first = !step;

        for (i64 top = 0; top < task->rows; top += band) {
            i64 end = LESSER(top + band, task->rows);
            sum *own = totals + (all_steps > depth ? top * pitch : 0);
            multiply_band(job, &f, top, end, task->columns, own, pitch);
            if (is_last) finish(job, (Block){own, pitch, apart, task->batch, task->row + top, end - top, task->column, task->columns});
        }
    }
}
