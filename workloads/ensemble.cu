using namespace sweepctl;

// x holds one feature after another, so that neighbouring threads read neighbouring rows. Each takes ROWS, which divides n.
KERNEL classify(IN(float) x, IN(float) weights, IN(float) bias, OUT(float) probability, long long n) {
    __shared__ __align__(16) float w[FEATURES][(CLASSES + 3) / 4 * 4];
    // Taking away the first class's weight leaves the softmax as it is, and keeps the sums small enough for float.
    for (int i = threadIdx.x; i < FEATURES * CLASSES; i += blockDim.x)
        w[i / CLASSES][i % CLASSES] = weights[i] - weights[i - i % CLASSES];
    __syncthreads();
    EACH(pack, n / ROWS) {
        Pack<ROWS> score[CLASSES];
#pragma unroll
        for (int c = 0; c < CLASSES; c++)
            for (int k = 0; k < ROWS; k++) score[c].at[k] = bias[c];
#pragma unroll 8
        for (int f = 0; f < FEATURES; f++) {
            const Pack<ROWS> feature = load<ROWS>(x + f * n + pack * ROWS);
#pragma unroll
            for (int c = 0; c < CLASSES; c++)
                for (int k = 0; k < ROWS; k++) score[c].at[k] += feature.at[k] * w[f][c];
        }
#pragma unroll
        for (int k = 0; k < ROWS; k++) {
            float top = score[0].at[k], sum = 0;
#pragma unroll
            for (int c = 1; c < CLASSES; c++) top = fmaxf(top, score[c].at[k]);
#pragma unroll
            for (int c = 0; c < CLASSES; c++) sum += score[c].at[k] = __expf(score[c].at[k] - top);
#pragma unroll
            for (int c = 0; c < CLASSES; c++) score[c].at[k] = __fdividef(score[c].at[k], sum);
        }
#pragma unroll
        for (int c = 0; c < CLASSES; c++) store(probability + c * n + pack * ROWS, score[c]);
    }
}

KERNEL vote(IN(float) bayes, IN(float) ridge, OUT(int) label, OUT(float) confidence, long long n) {
    EACH(row, n) {
        float best = -1;
        int winner = 0;
#pragma unroll
        for (int c = 0; c < CLASSES; c++) {
            const float votes = bayes[c * n + row] + ridge[c * n + row];
            if (votes > best) best = votes, winner = c;
        }
        label[row] = winner;
        confidence[row] = best / 2;
    }
}
