/* Finds the input of a convolution's rows. No copy of the windows is made, and none with padding.
 *
 * A row starts somewhere in the input, and each tap lies at a fixed distance from there. A row's mask has a bit
 * for each tap that meets the input: not the padding, nor the gaps between a transposed convolution's inputs. */

/* Along one axis. A tap of a transposed convolution meets only the results that are in its phase. */
typedef struct { i64 distance[MOST_TAPS], phase[MOST_TAPS]; } Reach;
typedef struct { Reach axes[3]; i64 bytes[MOST_TAPS]; } Window;

BY_HAND void describe_window(const Problem *job, Window *window) {
    for (int i = 0; i < 3; i++) {
        for (i64 tap = 0; tap < job->axes[i].taps; tap++) {
            i64 distance = tap * job->axes[i].dilation, stride = job->axes[i].stride;
            window->axes[i].distance[tap] = job->is_transposed ? -(distance / stride) : distance;
            window->axes[i].phase[tap] = job->is_transposed ? distance % stride : 0;
        }
    }
    i64 *bytes = window->bytes;
    for (i64 d = 0; d < job->axes[0].taps; d++)
        for (i64 h = 0; h < job->axes[1].taps; h++)
            for (i64 w = 0; w < job->axes[2].taps; w++)
                *bytes++ = sizeof(element) * (window->axes[0].distance[d] * job->axes[0].step
                    + window->axes[1].distance[h] * job->axes[1].step + window->axes[2].distance[w] * job->axes[2].step);
}

typedef struct { i64 origin, phase; } Place;

INLINE Place place_of(const Problem *job, const Axis *axis, i64 result) {
    if (!job->is_transposed) return (Place){result * axis->stride - axis->padding, 0};
    return (Place){(result + axis->padding) / axis->stride, (result + axis->padding) % axis->stride};
}

/* The bits lie `gap` apart, so that the product of the three axes' masks is the row's. */
INLINE u64 taps_at(const Axis *axis, const Reach *reach, Place place, i64 gap) {
    u64 taps = 0;
    for (i64 tap = 0; tap < axis->taps; tap++)
        taps |= (u64)((reach->phase[tap] == place.phase) & ((u64)(place.origin + reach->distance[tap]) < (u64)axis->size)) << tap * gap;
    return taps;
}

BY_HAND void locate_rows(const Problem *job, const Window *window, const element *images, i64 first, i64 count, Row *rows) {
    const Axis *deep = job->axes, *high = job->axes + 1, wide = job->axes[2];
    i64 last_inside = job->is_transposed ? -1 : wide.size - 1 - (wide.taps - 1) * wide.dilation;
    u64 all = ~(u64)0 >> (64 - wide.taps);
    for (i64 line = first / wide.count, w = first % wide.count; count > 0; line++, w = 0) {
        i64 plane = line / high->count;
        Place d = place_of(job, deep, plane % deep->count), h = place_of(job, high, line % high->count);
        const element *start = images + plane / deep->count * job->image_step + d.origin * deep->step + h.origin * high->step;
        u64 lines = taps_at(deep, window->axes, d, high->taps * wide.taps) * taps_at(high, window->axes + 1, h, wide.taps);
        for (Place place = place_of(job, &wide, w); w < wide.count && count > 0; w++, count--) {
            int is_inside = place.origin >= 0 && place.origin <= last_inside;
            u64 taps = lines * (is_inside ? all : taps_at(&wide, window->axes + 2, place, 1));
            *rows++ = (Row){(const char *)(start + place.origin * wide.step), taps};
            if (!job->is_transposed) place.origin += wide.stride;
            else if (++place.phase == wide.stride) place.origin++, place.phase = 0;
        }
    }
}
