/* Many rows times panels of b: those that the trace has made, if there are WINDOWS, or else our own.
 *
 * A chunk of b stays in the second-level cache while strips of a pass over it. Own panels are packed a chunk at
 * a time, just before they are used. None outlives the call, so none can go stale. */

#define CHUNK_WORDS (LANES == 16 ? 65536 : 32768) /* wider vectors come with larger caches */
#define MOST_STEPS (LANES == 16 ? 512 : 384)      /* of a chunk, along the sum */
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
    Ahead ahead;
    i64 fetched_per_segment;
} Pass;

INLINE void fetch_ahead(Pass *pass) {
    Ahead *ahead = &pass->ahead;
    i64 count = LESSER(pass->fetched_per_segment, LESSER(ahead->left, ahead->lines_per_run - ahead->line));
    const char *line = ahead->run + 64 * ahead->line;
    for (i64 i = 0; i < count; i++) FETCH(line + 64 * i);
    ahead->left -= count, ahead->line += count;
    if (ahead->line == ahead->lines_per_run) ahead->line = 0, ahead->run += ahead->stride;
}

INLINE void multiply_tile(int vectors, Pass *pass, const Row *rows, const char *panels, sum *to) {
    static u32 zeros[SEGMENT];
    sums totals[STRIP][TILE_VECTORS] = {0};
    i64 panel_bytes = pass->panel_bytes;
    for (const Segment *segment = pass->segments; segment < pass->end; segment++) {
        const char *a[STRIP], *end = panels + 64 * segment->steps;
#ifdef WINDOWS
        enum { a_stride = 4 };
        if (!(rows[STRIP].taps & segment->tap)) {
            panels = end;
            continue;
        }
        UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].taps & segment->tap ? rows[m].start + segment->bytes : (char *)zeros;
#else
        i64 a_stride = pass->a_stride;
        UNROLLED for (int m = 0; m < STRIP; m++) a[m] = rows[m].start + segment->bytes;
#endif
        if (pass->ahead.left) fetch_ahead(pass);
        i64 k = 0;
        do {
            UNROLLED for (int phase = 0; phase < PHASES; phase++) {
                words b[TILE_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const char *own = panels + v * LANES / PANEL * panel_bytes + v * LANES % PANEL * 4;
                    b[v] = in_phase(raised(load_in_order(own)), phase);
                }
                UNROLLED for (int m = 0; m < STRIP; m++) {
                    words x = in_phase(spread_in_order(a[m] + k), phase);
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

/* `rows[STRIP]` has the taps that any row meets. */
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

BY_HAND void multiply_share(const Problem *job, Share share) {
    enum { PITCH = MOST_COLUMNS + PANEL, SPARE_ROWS = STRIP * MOST_INTERLEAVED };
    static __thread sum totals[(MOST_ROWS + SPARE_ROWS) * (PITCH + MOST_WEIGHTS * PANEL)] __attribute__((aligned(64)));
    Row rows[MOST_ROWS];
    Pass pass = {.a_stride = 4};
    const element *a = (const element *)job->a + share.batch * job->a_step.batch;
    i64 per_tap = steps_per_tap(job), all_steps = taps_of(job) * per_tap, weights = job->weights;
#if defined(WINDOWS) || defined(GATHERS)
    Window window;
    describe_window(job, &window);
#endif
#ifdef WINDOWS
    const i64 *tap_bytes = window.bytes;
    /* The rows of a strip are in one phase, so that it can skip the taps of the others. */
    i64 interleaved = job->is_transposed && MOST_INTERLEAVED % job->axes[2].stride == 0 ? job->axes[2].stride : 1;
    i64 most_steps = MOST_STEPS;
    pass.panel_bytes = job->b_step.column * sizeof(element);
#else
#ifdef FEW_ROWS
    if (multiply_few_rows(job, share)) return;
#endif
    static __thread u32 packed_b[CHUNK_WORDS + MOST_COLUMNS * 4] __attribute__((aligned(64)));
    static __thread u32 packed_a[MOST_ROWS * (MOST_STEPS / 2 + 1)] __attribute__((aligned(64)));
    const i64 tap_bytes[] = {0}, interleaved = 1;
    int packs_a = ELEMENT == F16 || job->a_step.column != 1 || job->length % PACKED;
    i64 most_steps = packs_a ? MOST_STEPS / 2 : MOST_STEPS;
    if (packs_a) pass.a_stride = 64;
#endif
    most_steps = LESSER(most_steps, CHUNK_WORDS / (weights * TILE) / PANEL * PANEL);
    i64 depth = piece_of(all_steps, most_steps, PANEL), unit = TILE < PANEL ? PANEL : TILE;
    i64 most_columns = LESSER(CHUNK_WORDS / depth, MOST_COLUMNS) / weights / unit * unit;
    i64 width = piece_of(share.end_column - share.first_column, most_columns, unit);
    i64 height = piece_of(share.end_row - share.first_row, MOST_ROWS, STRIP * interleaved);
    i64 apart = rounded_up(LESSER(width, share.end_column - share.first_column), PANEL), pitch = weights * apart + PANEL;
    /* So many rows go to the store together. Turned, they are its runs. */
    i64 band = job->is_turned ? 48 * between(1, MOST_FINISHED / 48 / apart, 3) : STRIP * between(2, 512 / pitch, 8);
    band = rounded_up(band, STRIP * interleaved);
    pass.pitch = pitch * interleaved;

    for (i64 n = share.first_column; n < share.end_column; n += width) {
        for (i64 top = share.first_row; top < share.end_row; top += height) {
            i64 count = LESSER(height, share.end_row - top), is_last_block = top + count == share.end_row;
#ifdef WINDOWS
            locate_rows(job, &window, a, top, count, rows);
#else
            for (i64 m = 0; m < count; m++) {
                const void *start = packs_a ? (void *)(packed_a + m / PANEL * (depth + 1) * PANEL + m % PANEL) : a + (top + m) * job->a_step.row;
                rows[m] = (Row){start, 1};
            }
#endif
            for (i64 step = 0; step < all_steps || !step; step += depth) {
                Chunk chunk = {step, LESSER(depth, all_steps - step), n, LESSER(width, share.end_column - n)}, next = chunk;
                int is_last = step + depth >= all_steps;
                next.step = is_last ? 0 : step + depth, next.steps = LESSER(depth, all_steps - next.step);
                if (is_last && is_last_block) next.column += width, next.columns = LESSER(width, share.end_column - next.column);
                if (next.columns < 0 || (all_steps <= depth && !is_last_block)) next.columns = 0;

                const char *panels[MOST_WEIGHTS];
                Ahead aheads[MOST_WEIGHTS];
                for (i64 i = 0; i < weights; i++) {
                    panels[i] = (const char *)source_of(job, i, share.batch, chunk);
                    aheads[i] = lines_of(job, i, share.batch, next);
                }
#ifdef WINDOWS
                cut_into_segments(&pass, chunk, per_tap, tap_bytes);
#else
                i64 length = LESSER(chunk.steps * PACKED, job->length - step * PACKED), panel_words = (depth + 1) * PANEL;
                pass.panel_bytes = 4 * panel_words;
                for (i64 i = 0; i < weights; i++) {
                    u32 *own = packed_b + i * apart / PANEL * panel_words;
                    if (all_steps > depth || top == share.first_row) {
#ifdef GATHERS
                        Row places[MOST_STEPS * PACKED];
                        locate_rows(job, &window, job->b[i], step * PACKED, length, places);
                        pack_windows(job, &window, places, own, panel_words, length, n, chunk.columns);
#else
                        pack(own, panel_words, (const element *)panels[i], job->b_step.row, job->b_step.column, length, chunk.columns);
#endif
                    }
                    panels[i] = (const char *)own;
                }
                if (packs_a) {
                    const element *own = a + top * job->a_step.row + step * PACKED * job->a_step.column;
                    pack(packed_a, panel_words, own, job->a_step.column, job->a_step.row, length, LESSER(rounded_up(count, PANEL), job->rows - top));
                }
                cut_into_segments(&pass, (Chunk){packs_a ? 0 : step, chunk.steps}, per_tap, tap_bytes);
#endif
                i64 rounds = (count + STRIP - 1) / STRIP * ((chunk.columns + TILE - 1) / TILE) * (pass.end - pass.segments);
                pass.fetched_per_segment = 3 * aheads[0].left / (2 * rounds + 1) + 1;
                pass.is_first = !step;

                for (i64 m0 = 0; m0 < count; m0 += band) {
                    i64 end = LESSER(m0 + band, count);
                    sum *own = totals + (all_steps > depth ? m0 * pitch : 0);
                    for (i64 group = m0; group < end; group += STRIP * interleaved) {
                        for (i64 m = group; m < LESSER(group + interleaved, end); m++) {
                            Row strip[STRIP + 1] = {0}; /* rows past the end repeat the first, and are dropped */
                            UNROLLED for (int i = 0; i < STRIP; i++) {
                                strip[i] = rows[m + i * interleaved < end ? m + i * interleaved : m];
                                strip[STRIP].taps |= strip[i].taps;
                            }
                            for (i64 i = 0; i < weights; i++) {
                                pass.ahead = aheads[i];
                                multiply_strip(&pass, strip, panels[i], chunk.columns, own + (m - m0) * pitch + i * apart);
                                aheads[i] = pass.ahead;
                            }
                        }
                    }
                    if (is_last) finish(job, (Block){own, pitch, apart, share.batch, top + m0, end - m0, n, chunk.columns});
                }
            }
        }
    }
}
