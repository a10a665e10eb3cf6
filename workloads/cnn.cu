// Convolutions are 3×3 without padding, followed by ReLU. A thread makes a 2×2 patch of every output channel.
template <int INPUTS>
__device__ inline void patch(IN(float) in, const float *weights, int n, int y, int x, float (&sum)[4][CHANNELS]) {
#pragma unroll
    for (int k = 0; k < 4 * CHANNELS; k++) sum[k / CHANNELS][k % CHANNELS] = 0;
#pragma unroll 1
    for (int channel = 0; channel < INPUTS; channel++, in += n * n, weights += 9 * CHANNELS) {
        float pixel[4][4];
#pragma unroll
        for (int k = 0; k < 16; k++) pixel[k / 4][k % 4] = in[min(y + k / 4, n - 1) * n + min(x + k % 4, n - 1)];
#pragma unroll
        for (int k = 0; k < 9 * CHANNELS; k++) {
            const int j = k / CHANNELS / 3, i = k / CHANNELS % 3;
#pragma unroll
            for (int q = 0; q < 4; q++) sum[q][k % CHANNELS] += weights[k] * pixel[j + q / 2][i + q % 2];
        }
    }
}

template <int COUNT> __device__ inline const float *in_shared(IN(float) values) {
    __shared__ __align__(16) float copy[COUNT];
    for (int i = threadIdx.x; i < COUNT; i += blockDim.x) copy[i] = values[i];
    __syncthreads();
    return copy;
}

KERNEL convolve_and_pool(IN(float) images, IN(float) filters, OUT(float) out, long long batch, long long size) {
    const float *weights = in_shared<9 * CHANNELS>(filters);
    const int n = size, side = (n - 2) / 2, area = side * side;
    EACH(i, batch * area) {
        const long long image = i / area;
        const int at = i - image * area;
        float sum[4][CHANNELS];
        patch<1>(images + image * n * n, weights, n, at / side * 2, at % side * 2, sum);
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            out[(image * CHANNELS + c) * area + at] = fmaxf(fmaxf(fmaxf(sum[0][c], sum[1][c]), fmaxf(sum[2][c], sum[3][c])), 0);
    }
}

KERNEL convolve(IN(float) in, IN(float) filters, OUT(float) out, long long batch, long long size) {
    const float *weights = in_shared<9 * CHANNELS * CHANNELS>(filters);
    const int n = size, side = n - 2, across = (side + 1) / 2, patches = across * across;
    EACH(i, batch * patches) {
        const long long image = i / patches;
        const int at = i - image * patches, y = at / across * 2, x = at % across * 2;
        float sum[4][CHANNELS];
        patch<CHANNELS>(in + image * CHANNELS * n * n, weights, n, y, x, sum);
        float *planes = out + image * CHANNELS * side * side;
#pragma unroll
        for (int k = 0; k < 4 * CHANNELS; k++) {
            const int q = k % 4, row = y + q / 2, column = x + q % 2;
            if (row < side && column < side) planes[(k / 4 * side + row) * side + column] = fmaxf(sum[q][k / 4], 0);
        }
    }
}

// A block takes one tower of four images, so that each weight it loads is used four times.
KERNEL dense(IN(float) features, IN(float) weights, float *logits, long long batch, long long length) {
    for (long long job = blockIdx.x; job < (batch + 3) / 4 * 2; job += gridDim.x) {
        const long long tower = job % 2, first = job / 2 * 4;
        float sum[4][CLASSES] = {};
        for (long long i = threadIdx.x; i < length; i += blockDim.x) {
            float value[4];
#pragma unroll
            for (int q = 0; q < 4; q++) value[q] = features[(tower * batch + min(first + q, batch - 1)) * length + i];
#pragma unroll
            for (int c = 0; c < CLASSES; c += 2) {
                const float2 w = *(const float2 *)(weights + (tower * length + i) * CLASSES + c);
#pragma unroll
                for (int q = 0; q < 4; q++) sum[q][c] += value[q] * w.x, sum[q][c + 1] += value[q] * w.y;
            }
        }
#pragma unroll
        for (int k = 0; k < 4 * CLASSES; k++) {
            const float total = block_sum(sum[k / CLASSES][k % CLASSES]);
            if (threadIdx.x == 0 && first + k / CLASSES < batch) atomicAdd(logits + first * CLASSES + k, total);
        }
    }
}
