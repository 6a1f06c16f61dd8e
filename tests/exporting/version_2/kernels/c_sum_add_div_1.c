NOT_INLINE int compute(const float *restrict in0, float *restrict in1, float *restrict out0, i64 n0, i64 n1, void *const *t, i64 part, i64 parts) {
    int error = 0;
    for (i64 task = 4 * part / parts, end = 4 * (part + 1) / parts; task < end; task++) {
        i64 x0 = task;
        float partial0[32];
        for (int lane = 0; lane < 32; lane++) partial0[lane] = 0.0f;
        for (i64 first = 0; first < ((n0 + 3) / 32 * 32); first += 32) {
            for (i64 lane = 0; lane < 32; lane++) {
                i64 r0 = first + lane;
                float v1 = in0[4 * r0 + x0];
                partial0[lane] = v1 + partial0[lane];
            }
        }
        for (i64 lane = 0; lane < ((n0 + 3) % 32); lane++) {
            i64 r0 = ((n0 + 3) / 32 * 32) + lane;
            float v1 = in0[4 * r0 + x0];
            partial0[lane] = v1 + partial0[lane];
        }
        for (int lane = 0; lane < 16; lane++) partial0[lane] = partial0[lane + 16] + partial0[lane];
        for (int lane = 0; lane < 8; lane++) partial0[lane] = partial0[lane + 8] + partial0[lane];
        for (int lane = 0; lane < 4; lane++) partial0[lane] = partial0[lane + 4] + partial0[lane];
        for (int lane = 0; lane < 2; lane++) partial0[lane] = partial0[lane + 2] + partial0[lane];
        for (int lane = 0; lane < 1; lane++) partial0[lane] = partial0[lane + 1] + partial0[lane];
        float v0 = partial0[0];
        float v2 = in1[x0];
        float v3 = v2 + v0;
        float v4 = v3 / (float)n1;
        in1[x0] = v3;
        out0[x0] = v4;
    }
    return error;
}

static int compute_part(void *const *t, i64 part, i64 parts) {
    return compute(t[0], t[1], t[2], *(i64 *)t[3], *(i64 *)t[4], t, part, parts);
}

int kernel(void * in0, void * in1, void * out0, i64 n0, i64 n1, int threads) {
    void *const arguments[] = {in0, in1, out0, &n0, &n1};
    return run(compute_part, arguments, threads, between(1, (4 * n0 + 56) / 98304, 1024));
}

int step(const i64 *words, int threads) { return kernel((void *)words[0], (void *)words[1], (void *)words[2], ((i64 *)words)[3], ((i64 *)words)[4], threads); }

