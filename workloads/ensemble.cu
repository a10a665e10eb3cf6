// x holds one feature after another, so that neighbouring threads read neighbouring rows. Each thread takes two rows.
KERNEL classify(IN(float) x, IN(float) weights, IN(float) bias, OUT(float) probability, long long n) {
    __shared__ __align__(16) float w[FEATURES][(CLASSES + 3) / 4 * 4];
    // Taking away the first class's weight leaves the softmax as it is, and keeps the sums small enough for float.
    for (int i = threadIdx.x; i < FEATURES * CLASSES; i += blockDim.x)
        w[i / CLASSES][i % CLASSES] = weights[i] - weights[i - i % CLASSES];
    __syncthreads();
    const long long half = (n + 1) / 2;
    EACH(first, half) {
        const long long rows[2] = {first, min(first + half, n - 1)};
        float score[2][CLASSES];
#pragma unroll
        for (int c = 0; c < CLASSES; c++) score[0][c] = score[1][c] = bias[c];
#pragma unroll 8
        for (int f = 0; f < FEATURES; f++) {
            const float a = x[f * n + rows[0]], b = x[f * n + rows[1]];
#pragma unroll
            for (int c = 0; c < CLASSES; c++) score[0][c] += a * w[f][c], score[1][c] += b * w[f][c];
        }
#pragma unroll
        for (int k = 0; k < 2; k++) {
            float top = score[k][0], sum = 0;
#pragma unroll
            for (int c = 1; c < CLASSES; c++) top = fmaxf(top, score[k][c]);
#pragma unroll
            for (int c = 0; c < CLASSES; c++) sum += score[k][c] = __expf(score[k][c] - top);
            if (first + k * half >= n) break;
#pragma unroll
            for (int c = 0; c < CLASSES; c++) probability[c * n + rows[k]] = __fdividef(score[k][c], sum);
        }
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
