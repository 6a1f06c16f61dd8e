NOT_INLINE int compute(const float *restrict in0, float *restrict in1, float *restrict out0, i64 n0, void *const *t, i64 part, i64 parts) {
    int error = 0;
    for (i64 task = 1 * part / parts, end = 1 * (part + 1) / parts; task < end; task++) {
        i64 tile = task;
        i64 width = 4;
        float partial0[4];
        for (int lane = 0; lane < 4; lane++) partial0[lane] = 0.0f;
        for (i64 r0 = 0; r0 < 4; r0++) {
            for (i64 lane = 0; lane < width; lane++) {
                i64 x0 = 4 * tile + lane;
                float v1 = in0[4 * r0 + x0];
                partial0[lane] = v1 + partial0[lane];
            }
        }
        float v0[4] __attribute__((aligned(64)));
        for (i64 lane = 0; lane < width; lane++) {
            i64 x0 = 4 * tile + lane;
            v0[lane] = partial0[lane];
        }
        float v2[4] __attribute__((aligned(64)));
        float v3[4] __attribute__((aligned(64)));
        float v4[4] __attribute__((aligned(64)));
        for (i64 lane = 0; lane < width; lane++) {
            i64 x0 = 4 * tile + lane;
            v2[lane] = in1[x0];
            v3[lane] = v2[lane] + v0[lane];
            v4[lane] = v3[lane] / (float)n0;
            in1[x0] = v3[lane];
            out0[x0] = v4[lane];
        }
    }
    return error;
}

static int compute_part(void *const *t, i64 part, i64 parts) {
    return compute(t[0], t[1], t[2], *(i64 *)t[3], t, part, parts);
}

int kernel(void * in0, void * in1, void * out0, i64 n0, int threads) {
    void *const arguments[] = {in0, in1, out0, &n0};
    return run(compute_part, arguments, threads, 1);
}

int step(const i64 *words, int threads) { return kernel((void *)words[0], (void *)words[1], (void *)words[2], ((i64 *)words)[3], threads); }

