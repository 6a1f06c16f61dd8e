/* What every template does around its multiplications: sharing the work out, and handing blocks to the store. */

#define STRIP 6 /* rows, and */
#define TILE_VECTORS (REGISTERS / 8) /* vectors of columns, whose sums fill the registers */
#define TILE (TILE_VECTORS * LANES)
#define PANEL 16 /* columns, whose words fill a cache line */
#define MOST_FINISHED 12288 /* sums of one weight in a block for the store, with room to round its sides up */

/* Where a row of a starts, with a bit for each tap that meets the input. */
typedef struct { const char *start; u64 taps; } Row;

typedef struct { i64 batch, first_row, end_row, first_column, end_column; } Share;
static void multiply_share(const Problem *job, Share share);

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

/* Teams take whole batches, and cut each into a grid. */
static int multiply_part(void *const *arguments, i64 part, i64 parts) {
    const Problem *job = (const Problem *)arguments;
    i64 teams = parts;
    while (job->batches < 4 * teams && (job->batches % teams || parts % teams)) do teams--; while (parts % teams);
    i64 members = parts / teams, team = part / members, across = column_parts(job, members);
    i64 down = members / across, y = part % members / across, x = part % across;
    Share share = {0, boundary(job->rows, STRIP, y, down), boundary(job->rows, STRIP, y + 1, down),
                   boundary(job->columns, PANEL, x, across), boundary(job->columns, PANEL, x + 1, across)};
    if (share.first_row == share.end_row || share.first_column == share.end_column) return 0;
    for (share.batch = job->batches * team / teams; share.batch < job->batches * (team + 1) / teams; share.batch++)
        multiply_share(job, share);
    return 0;
}

int multiply(const Problem *job, int threads) {
    /* Reading b is worth a few rows, and a store is worth a few steps. */
    i64 work = job->weights * job->batches * (job->rows + 8) * job->columns * (taps_of(job) * job->length + 16);
    return job->batches ? run(multiply_part, (void *const *)job, threads, between(1, work >> 19, 1024)) : 0;
}
