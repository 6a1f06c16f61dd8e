/* What every template does around its multiplications: sharing the work out, and handing blocks to the store. */

#define STRIP 6 /* rows, and */
#define TILE_VECTORS (REGISTERS / 8) /* vectors of columns, whose sums fill the registers */
#define TILE (TILE_VECTORS * LANES)
#define PANEL 16 /* columns, whose words fill a cache line */
#define MOST_FINISHED 12288 /* sums of one weight in a block for the store, with room to round its sides up */

/* Where a row of a starts, with a bit for each tap that meets the input. */
typedef struct { const char *start; u64 taps; } Row;

/* A template takes at most so many rows and columns at once, and is slow on fewer than the least rows. */
typedef struct { i64 columns, row_unit, least_rows, most_rows; } Grain;
static Grain grain_of(const Problem *job, i64 columns);

/* So many `following` columns come next and are worth fetching, or with -1 the same ones for other rows. */
typedef struct { i64 batch, row, rows, column, columns, following, has_same_columns; } Task;
static void multiply_task(const Problem *job, const Task *task); /* its thread's last may have had the same columns */

INLINE i64 rounded_up(i64 count, i64 unit) { return (count + unit - 1) / unit * unit; }

INLINE i64 taps_in(const Axis *axes) { return axes[0].taps * axes[1].taps * axes[2].taps; }

/* Of a row of a. */
#if defined(WINDOWS) || defined(STENCILS)
#define taps_of(job) taps_in((job)->axes)
#else
#define taps_of(job) 1
#endif

/* Where a part begins, in whole units. */
INLINE i64 boundary(i64 count, i64 unit, i64 part, i64 parts) { return LESSER(count, (count + unit - 1) / unit * part / parts * unit); }

/* The length of equal pieces that cover a count, in whole units, and are no longer than `most`. */
INLINE i64 piece_of(i64 count, i64 most, i64 unit) {
    i64 pieces = (count + most - 1) / most;
    return pieces ? rounded_up((count + pieces - 1) / pieces, unit) : unit;
}

BY_HAND void turn(sum *to, i64 to_pitch, const sum *from, i64 pitch, i64 rows, i64 columns) {
    for (i64 n = 0; n < columns; n += LANES) {
        for (i64 m = 0; m < rows; m += LANES) {
            words v[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) v[i] = *(const words *)(from + (m + i) * pitch + n);
            transpose(v);
            UNROLLED for (int i = 0; i < LANES; i++) *(words *)(to + (n + i) * to_pitch + m) = v[i];
        }
    }
}

/* Takes away what raising b has added. */
NOT_INLINE __attribute__((unused)) void mend(const Problem *job, const Block *block) {
    for (i64 m = 0; m < block->rows; m++) {
        const element *a = (const element *)job->a + block->batch * job->a_step.batch;
        a += (block->row + m) * job->a_step.row;
        sum excess = 0, *row = (sum *)block->sums + m * block->pitch;
        if (job->a_step.column == 1) for (i64 k = 0; k < job->length; k++) excess += a[k];
        else for (i64 k = 0; k < job->length; k++) excess += a[k * job->a_step.column];
        for (i64 i = 0; i < job->weights; i++)
            for (i64 n = 0, columns = block->columns; n < columns; n++) row[i * block->apart + n] -= RAISED_BY * excess;
    }
}

static void finish(const Problem *job, Block block) {
    if (RAISED_BY) mend(job, &block);
#ifdef TURNS
    static __thread sum turned[MOST_WEIGHTS][MOST_FINISHED] __attribute__((aligned(64)));
    if (job->is_turned) {
        i64 pitch = rounded_up(block.rows, LANES);
        for (i64 i = 0; i < job->weights; i++)
            turn(turned[i], pitch, (const sum *)block.sums + i * block.apart, block.pitch, block.rows, block.columns);
        block.sums = turned, block.pitch = pitch, block.apart = MOST_FINISHED;
    }
#endif
    if (job->store) job->store(job->arguments, &block);
}

/* Into how many parts the columns are cut. A part fetches its columns of b, and its rows of a. */
static i64 column_parts(const Problem *job, i64 parts) {
    i64 best = 1, least = -1;
    for (i64 across = 1; across <= parts; across++) {
        if (parts % across) continue;
        i64 rows = rounded_up((job->rows * across + parts - 1) / parts, STRIP);
        i64 cost = (rows + 16) * (rounded_up((job->columns + across - 1) / across, PANEL) + 16);
        if (least < 0 || cost < least) best = across, least = cost;
    }
    return best;
}

#define MOST_PARTS 256
#define HELPED_PARTS 3

typedef struct { const Problem *job; struct { i64 rows __attribute__((aligned(64))); } taken[MOST_PARTS]; } Work;

/* Teams have whole batches, and cut each into a grid with a share for each part. A share's rows are counted
 * through all its batches and chunks of columns. Tasks are taken from its front, and get smaller near its end. */
BY_HAND void work_on_share(Work *work, i64 part, i64 parts, Task *last) {
    const Problem *job = work->job;
    i64 teams = parts;
    while (job->batches < 4 * teams && job->batches % teams) do teams--; while (parts % teams);
    i64 members = parts / teams, team = part / members, across = column_parts(job, members);
    i64 down = members / across, y = part % members / across, x = part % across, batch = job->batches * team / teams;
    i64 top = boundary(job->rows, STRIP, y, down), rows = boundary(job->rows, STRIP, y + 1, down) - top;
    i64 left = boundary(job->columns, PANEL, x, across), columns = boundary(job->columns, PANEL, x + 1, across) - left;
    if (!rows || !columns) return;
    Grain grain = grain_of(job, columns);
    i64 chunks = (columns + grain.columns - 1) / grain.columns, all = (job->batches * (team + 1) / teams - batch) * chunks * rows;
    i64 *taken = &work->taken[part].rows;
    for (i64 first = __atomic_load_n(taken, __ATOMIC_RELAXED); first < all;) {
        i64 row = first % rows, chunk = first / rows % chunks * grain.columns, most = grain.most_rows;
        if (parts > 1) most = between(grain.least_rows, rounded_up((all - first) / 2, grain.row_unit), most);
        i64 count = LESSER(rows - row, piece_of(rows - row, most, grain.row_unit));
        if (!__atomic_compare_exchange_n(taken, &first, first + count, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        Task task = {batch + first / rows / chunks, top + row, count, left + chunk, LESSER(grain.columns, columns - chunk)};
        task.following = row + count < rows ? -1 : LESSER(grain.columns, columns - chunk - task.columns);
        task.has_same_columns = last->rows && last->batch == task.batch && last->column == task.column;
        multiply_task(job, &task);
        *last = task, first += count;
    }
}

/* Cores differ in speed, or are busy with something else. So whoever has finished helps the next few. */
static int multiply_part(void *const *work, i64 part, i64 parts) {
    Task last = {0};
    for (i64 i = 0; i <= HELPED_PARTS && i < parts; i++) work_on_share((Work *)work, (part + i) % parts, parts, &last);
    return 0;
}

int multiply(const Problem *job, int threads) {
    /* Reading b is worth a few rows, and a store is worth a few steps. */
    i64 size = job->weights * job->batches * (job->rows + 8) * job->columns * (taps_of(job) * job->length + 16);
    int parts = between(1, size >> 19, LESSER(threads, MOST_PARTS));
    Work work;
    work.job = job;
    for (int part = 0; part < parts; part++) work.taken[part].rows = 0;
    return job->batches ? run(multiply_part, (void *const *)&work, threads, parts) : 0;
}
