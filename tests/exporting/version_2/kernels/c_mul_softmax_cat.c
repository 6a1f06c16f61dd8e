NOT_INLINE int compute(const float *restrict in0, const float *restrict in1, const float *restrict in2, const float *restrict in3, const float *restrict in4, const float *restrict in5, const float *restrict in6, const float *restrict in7, const float *restrict in8, const float *restrict in9, float *restrict out0, void *const *t, i64 part, i64 parts) {
    int error = 0;
    for (i64 task = 1 * part / parts, end = 1 * (part + 1) / parts; task < end; task++) {
        i64 tile = task;
        i64 width = 4;
        for (i64 lane = 0; lane < width; lane++) {
            i64 x0 = 4 * tile + lane;
            float v0 = in0[x0];
            out0[x0] = v0;
        }
    }
    for (i64 task = 3 * part / parts, end = 3 * (part + 1) / parts; task < end; task++) {
        i64 x0 = task;
        float row0[4] __attribute__((aligned(64)));
        float partial1[4];
        for (int lane = 0; lane < 4; lane++) partial1[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v2 = in1[4 * x0 + r0];
                float v3 = in2[r0];
                float v0 = v2 * v3;
                partial1[lane] = choose(v0 != v0, v0, v0 > partial1[lane] ? v0 : partial1[lane]);
                row0[r0] = v0;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial1[lane] = choose(partial1[lane + 2] != partial1[lane + 2], partial1[lane + 2], partial1[lane + 2] > partial1[lane] ? partial1[lane + 2] : partial1[lane]);
        for (int lane = 0; lane < 1; lane++) partial1[lane] = choose(partial1[lane + 1] != partial1[lane + 1], partial1[lane + 1], partial1[lane + 1] > partial1[lane] ? partial1[lane + 1] : partial1[lane]);
        float v1 = partial1[0];
        float row4[4] __attribute__((aligned(64)));
        float partial5[4];
        for (int lane = 0; lane < 4; lane++) partial5[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v0 = row0[r0];
                float v6 = v0 - v1;
                float v4 = exp_f32(v6);
                partial5[lane] = v4 + partial5[lane];
                row4[r0] = v4;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial5[lane] = partial5[lane + 2] + partial5[lane];
        for (int lane = 0; lane < 1; lane++) partial5[lane] = partial5[lane + 1] + partial5[lane];
        float v5 = partial5[0];
        float v7 = 1.0f / v5;
        float row8[4] __attribute__((aligned(64)));
        float partial9[4];
        for (int lane = 0; lane < 4; lane++) partial9[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v4 = row4[r0];
                float v10 = v4 * v7;
                float v11 = in3[r0];
                float v8 = v10 * v11;
                partial9[lane] = choose(v8 != v8, v8, v8 > partial9[lane] ? v8 : partial9[lane]);
                row8[r0] = v8;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial9[lane] = choose(partial9[lane + 2] != partial9[lane + 2], partial9[lane + 2], partial9[lane + 2] > partial9[lane] ? partial9[lane + 2] : partial9[lane]);
        for (int lane = 0; lane < 1; lane++) partial9[lane] = choose(partial9[lane + 1] != partial9[lane + 1], partial9[lane + 1], partial9[lane + 1] > partial9[lane] ? partial9[lane + 1] : partial9[lane]);
        float v9 = partial9[0];
        float row12[4] __attribute__((aligned(64)));
        float partial13[4];
        for (int lane = 0; lane < 4; lane++) partial13[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v8 = row8[r0];
                float v14 = v8 - v9;
                float v12 = exp_f32(v14);
                partial13[lane] = v12 + partial13[lane];
                row12[r0] = v12;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial13[lane] = partial13[lane + 2] + partial13[lane];
        for (int lane = 0; lane < 1; lane++) partial13[lane] = partial13[lane + 1] + partial13[lane];
        float v13 = partial13[0];
        float v15 = 1.0f / v13;
        float row16[4] __attribute__((aligned(64)));
        float partial17[4];
        for (int lane = 0; lane < 4; lane++) partial17[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v12 = row12[r0];
                float v18 = v12 * v15;
                float v19 = in4[r0];
                float v16 = v18 * v19;
                partial17[lane] = choose(v16 != v16, v16, v16 > partial17[lane] ? v16 : partial17[lane]);
                row16[r0] = v16;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial17[lane] = choose(partial17[lane + 2] != partial17[lane + 2], partial17[lane + 2], partial17[lane + 2] > partial17[lane] ? partial17[lane + 2] : partial17[lane]);
        for (int lane = 0; lane < 1; lane++) partial17[lane] = choose(partial17[lane + 1] != partial17[lane + 1], partial17[lane + 1], partial17[lane + 1] > partial17[lane] ? partial17[lane + 1] : partial17[lane]);
        float v17 = partial17[0];
        float row20[4] __attribute__((aligned(64)));
        float partial21[4];
        for (int lane = 0; lane < 4; lane++) partial21[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v16 = row16[r0];
                float v22 = v16 - v17;
                float v20 = exp_f32(v22);
                partial21[lane] = v20 + partial21[lane];
                row20[r0] = v20;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial21[lane] = partial21[lane + 2] + partial21[lane];
        for (int lane = 0; lane < 1; lane++) partial21[lane] = partial21[lane + 1] + partial21[lane];
        float v21 = partial21[0];
        float v23 = 1.0f / v21;
        float row24[4] __attribute__((aligned(64)));
        float partial25[4];
        for (int lane = 0; lane < 4; lane++) partial25[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v20 = row20[r0];
                float v26 = v20 * v23;
                float v27 = in5[r0];
                float v24 = v26 * v27;
                partial25[lane] = choose(v24 != v24, v24, v24 > partial25[lane] ? v24 : partial25[lane]);
                row24[r0] = v24;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial25[lane] = choose(partial25[lane + 2] != partial25[lane + 2], partial25[lane + 2], partial25[lane + 2] > partial25[lane] ? partial25[lane + 2] : partial25[lane]);
        for (int lane = 0; lane < 1; lane++) partial25[lane] = choose(partial25[lane + 1] != partial25[lane + 1], partial25[lane + 1], partial25[lane + 1] > partial25[lane] ? partial25[lane + 1] : partial25[lane]);
        float v25 = partial25[0];
        float row28[4] __attribute__((aligned(64)));
        float partial29[4];
        for (int lane = 0; lane < 4; lane++) partial29[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v24 = row24[r0];
                float v30 = v24 - v25;
                float v28 = exp_f32(v30);
                partial29[lane] = v28 + partial29[lane];
                row28[r0] = v28;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial29[lane] = partial29[lane + 2] + partial29[lane];
        for (int lane = 0; lane < 1; lane++) partial29[lane] = partial29[lane + 1] + partial29[lane];
        float v29 = partial29[0];
        float v31 = 1.0f / v29;
        float row32[4] __attribute__((aligned(64)));
        float partial33[4];
        for (int lane = 0; lane < 4; lane++) partial33[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v28 = row28[r0];
                float v34 = v28 * v31;
                float v35 = in6[r0];
                float v32 = v34 * v35;
                partial33[lane] = choose(v32 != v32, v32, v32 > partial33[lane] ? v32 : partial33[lane]);
                row32[r0] = v32;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial33[lane] = choose(partial33[lane + 2] != partial33[lane + 2], partial33[lane + 2], partial33[lane + 2] > partial33[lane] ? partial33[lane + 2] : partial33[lane]);
        for (int lane = 0; lane < 1; lane++) partial33[lane] = choose(partial33[lane + 1] != partial33[lane + 1], partial33[lane + 1], partial33[lane + 1] > partial33[lane] ? partial33[lane + 1] : partial33[lane]);
        float v33 = partial33[0];
        float row36[4] __attribute__((aligned(64)));
        float partial37[4];
        for (int lane = 0; lane < 4; lane++) partial37[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v32 = row32[r0];
                float v38 = v32 - v33;
                float v36 = exp_f32(v38);
                partial37[lane] = v36 + partial37[lane];
                row36[r0] = v36;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial37[lane] = partial37[lane + 2] + partial37[lane];
        for (int lane = 0; lane < 1; lane++) partial37[lane] = partial37[lane + 1] + partial37[lane];
        float v37 = partial37[0];
        float v39 = 1.0f / v37;
        float row40[4] __attribute__((aligned(64)));
        float partial41[4];
        for (int lane = 0; lane < 4; lane++) partial41[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v36 = row36[r0];
                float v42 = v36 * v39;
                float v43 = in7[r0];
                float v40 = v42 * v43;
                partial41[lane] = choose(v40 != v40, v40, v40 > partial41[lane] ? v40 : partial41[lane]);
                row40[r0] = v40;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial41[lane] = choose(partial41[lane + 2] != partial41[lane + 2], partial41[lane + 2], partial41[lane + 2] > partial41[lane] ? partial41[lane + 2] : partial41[lane]);
        for (int lane = 0; lane < 1; lane++) partial41[lane] = choose(partial41[lane + 1] != partial41[lane + 1], partial41[lane + 1], partial41[lane + 1] > partial41[lane] ? partial41[lane + 1] : partial41[lane]);
        float v41 = partial41[0];
        float row44[4] __attribute__((aligned(64)));
        float partial45[4];
        for (int lane = 0; lane < 4; lane++) partial45[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v40 = row40[r0];
                float v46 = v40 - v41;
                float v44 = exp_f32(v46);
                partial45[lane] = v44 + partial45[lane];
                row44[r0] = v44;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial45[lane] = partial45[lane + 2] + partial45[lane];
        for (int lane = 0; lane < 1; lane++) partial45[lane] = partial45[lane + 1] + partial45[lane];
        float v45 = partial45[0];
        float v47 = 1.0f / v45;
        float row48[4] __attribute__((aligned(64)));
        float partial49[4];
        for (int lane = 0; lane < 4; lane++) partial49[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v44 = row44[r0];
                float v50 = v44 * v47;
                float v51 = in8[r0];
                float v48 = v50 * v51;
                partial49[lane] = choose(v48 != v48, v48, v48 > partial49[lane] ? v48 : partial49[lane]);
                row48[r0] = v48;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial49[lane] = choose(partial49[lane + 2] != partial49[lane + 2], partial49[lane + 2], partial49[lane + 2] > partial49[lane] ? partial49[lane + 2] : partial49[lane]);
        for (int lane = 0; lane < 1; lane++) partial49[lane] = choose(partial49[lane + 1] != partial49[lane + 1], partial49[lane + 1], partial49[lane + 1] > partial49[lane] ? partial49[lane + 1] : partial49[lane]);
        float v49 = partial49[0];
        float row52[4] __attribute__((aligned(64)));
        float partial53[4];
        for (int lane = 0; lane < 4; lane++) partial53[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v48 = row48[r0];
                float v54 = v48 - v49;
                float v52 = exp_f32(v54);
                partial53[lane] = v52 + partial53[lane];
                row52[r0] = v52;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial53[lane] = partial53[lane + 2] + partial53[lane];
        for (int lane = 0; lane < 1; lane++) partial53[lane] = partial53[lane + 1] + partial53[lane];
        float v53 = partial53[0];
        float v55 = 1.0f / v53;
        float row56[4] __attribute__((aligned(64)));
        float partial57[4];
        for (int lane = 0; lane < 4; lane++) partial57[lane] = (-INF);
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v52 = row52[r0];
                float v58 = v52 * v55;
                float v59 = in9[r0];
                float v56 = v58 * v59;
                partial57[lane] = choose(v56 != v56, v56, v56 > partial57[lane] ? v56 : partial57[lane]);
                row56[r0] = v56;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial57[lane] = choose(partial57[lane + 2] != partial57[lane + 2], partial57[lane + 2], partial57[lane + 2] > partial57[lane] ? partial57[lane + 2] : partial57[lane]);
        for (int lane = 0; lane < 1; lane++) partial57[lane] = choose(partial57[lane + 1] != partial57[lane + 1], partial57[lane + 1], partial57[lane + 1] > partial57[lane] ? partial57[lane + 1] : partial57[lane]);
        float v57 = partial57[0];
        float row60[4] __attribute__((aligned(64)));
        float partial61[4];
        for (int lane = 0; lane < 4; lane++) partial61[lane] = 0.0f;
        for (i64 first = 0; first < 4; first += 4) {
            for (i64 lane = 0; lane < 4; lane++) {
                i64 r0 = first + lane;
                float v56 = row56[r0];
                float v62 = v56 - v57;
                float v60 = exp_f32(v62);
                partial61[lane] = v60 + partial61[lane];
                row60[r0] = v60;
            }
        }
        for (int lane = 0; lane < 2; lane++) partial61[lane] = partial61[lane + 2] + partial61[lane];
        for (int lane = 0; lane < 1; lane++) partial61[lane] = partial61[lane + 1] + partial61[lane];
        float v61 = partial61[0];
        float v63 = 1.0f / v61;
        for (i64 r0 = 0; r0 < 4; r0++) {
            float v60 = row60[r0];
            float v64 = v60 * v63;
            out0[4 * x0 + r0 + 4] = v64;
        }
    }
    return error;
}

static int compute_part(void *const *t, i64 part, i64 parts) {
    return compute(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10], t, part, parts);
}

int kernel(void * in0, void * in1, void * in2, void * in3, void * in4, void * in5, void * in6, void * in7, void * in8, void * in9, void * out0, int threads) {
    void *const arguments[] = {in0, in1, in2, in3, in4, in5, in6, in7, in8, in9, out0};
    return run(compute_part, arguments, threads, 1);
}

int step(const i64 *words, int threads) { return kernel((void *)words[0], (void *)words[1], (void *)words[2], (void *)words[3], (void *)words[4], (void *)words[5], (void *)words[6], (void *)words[7], (void *)words[8], (void *)words[9], (void *)words[10], threads); }

