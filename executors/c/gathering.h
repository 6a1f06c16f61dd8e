/* For the gradient of a convolution's weight: the sum runs over the windows, which are packed as b.
 *
 * A panel has 16 channels of one tap. The taps of those channels follow each other, as in torch's weights. */

BY_HAND void pack_windows(const Problem *job, const Window *window, const Row *rows, u32 *to, i64 panel_words,
                          i64 length, i64 first_column, i64 columns) {
    static element zeros[PANEL];
    i64 taps = taps_in(job->axes);
    for (i64 panel = first_column / PANEL; panel < (first_column + columns) / PANEL; panel++, to += panel_words) {
        i64 tap = panel % taps, bytes = window->bytes[tap] + panel / taps * PANEL * sizeof(element);
        for (i64 k = 0; k < length; k += PACKED) {
            const element *from[PACKED];
            UNROLLED for (int i = 0; i < PACKED; i++)
                from[i] = k + i < length && rows[k + i].taps >> tap & 1 ? (const element *)(rows[k + i].start + bytes) : zeros;
            UNROLLED for (int n = 0; n < PANEL; n += LANES)
                *(words *)(to + k / PACKED * PANEL + n) = interleaved(from[0] + n, from[PACKED - 1] - from[0]);
        }
    }
}
