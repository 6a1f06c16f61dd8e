/* Lays a factor out in panels: for each step along the sum, a cache line with a word for each of 16 columns. */

/* A word for each of LANES columns that follow each other. */
INLINE words interleaved(const element *from, i64 along) {
    if (PACKED == 1) return load_words(from);
    words all = {0};
    UNROLLED for (int i = 0; i < PACKED; i++) {
        const element *own = from + i * along;
        if (PACKED == 2) all |= from_halves(*(const halves *)own) << 16 * i;
        else all |= __builtin_convertvector(*(const quarters *)own, words) << 8 * i;
    }
    return all;
}

INLINE u32 word_at(const element *from, i64 along, i64 available) {
    if (PACKED == 1) return bits(widened(*from));
    u32 all = 0;
    for (int i = 0; i < PACKED && i < available; i++) all |= (PACKED == 2 ? (u16)from[i * along] : (u8)from[i * along]) * (1u << 32 / PACKED * i);
    return all;
}

/* Element k of column n lies at `from[k * along + n * across]`. What the last word and panel lack is zero. */
BY_HAND void pack(u32 *to, i64 panel_words, const element *from, i64 along, i64 across, i64 length, i64 columns) {
    i64 done_steps = 0, done_columns = columns - columns % LANES, steps = (length + PACKED - 1) / PACKED;
#define PLACE(step, n) (to + (n) / PANEL * panel_words + (step) * PANEL + (n) % PANEL)
    if (across == 1) {
        for (; done_steps < length / PACKED; done_steps++)
            for (u64 n = 0; n < (u64)done_columns; n += LANES)
                *(words *)PLACE(done_steps, n) = interleaved(from + done_steps * PACKED * along + n, along);
    } else if (along == 1) {
        done_steps = length / PACKED / LANES * LANES;
        for (u64 n = 0; n < (u64)done_columns; n += LANES) {
            for (i64 step = 0; step < done_steps; step += LANES) {
                words v[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) v[i] = load_words(from + step * PACKED + (n + i) * across);
                transpose(v);
                UNROLLED for (int i = 0; i < LANES; i++) *(words *)PLACE(step + i, n) = v[i];
            }
        }
    }
    for (i64 n = done_steps == steps ? done_columns : 0; n < rounded_up(columns, PANEL); n++)
        for (i64 step = n < done_columns ? done_steps : 0; step < steps; step++)
            *PLACE(step, n) = n < columns ? word_at(from + step * PACKED * along + n * across, along, length - step * PACKED) : 0;
#undef PLACE
}
