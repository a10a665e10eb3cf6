// Convolutions are 3×3 without padding, followed by ReLU. Sizes are constants, so that addresses cost no arithmetic.
using namespace sweepctl;

constexpr int POOLED = (SIZE - 2) / 2, SIDE = POOLED - 2, LENGTH = CHANNELS * SIDE * SIDE;

// A thread makes a column of ROWS pixels of every output channel, so that each pixel and weight it loads serves several.
// An image's last strip is moved up to fit, and then its first `repeated` rows belong to the strip above.
template <int WIDTH, int ROWS> struct Strip {
    static constexpr int PER_IMAGE = (WIDTH + ROWS - 1) / ROWS * WIDTH;
    long long image;
    int x, y, repeated;

    __device__ Strip(long long index) : image(index / PER_IMAGE) {
        const int at = index % PER_IMAGE, top = at / WIDTH * ROWS;
        x = at % WIDTH;
        y = min(top, WIDTH - ROWS);
        repeated = top - y;
    }

    __device__ void store_rectified(OUT(float) out, int channel, int row, float value) const {
        float *corner = out + image * CHANNELS * WIDTH * WIDTH + y * WIDTH + x;
        if (row >= repeated) corner[(channel * WIDTH + row) * WIDTH] = fmaxf(value, 0);
    }
};

template <int COUNT> __device__ inline const float *in_shared(IN(float) values) {
    __shared__ __align__(16) float copy[COUNT];
    for (int i = threadIdx.x; i < COUNT; i += blockDim.x) copy[i] = values[i];
    __syncthreads();
    return copy;
}

KERNEL convolve_and_pool(IN(float) images, IN(float) filters, OUT(float) out, long long batch) {
    using Column = Strip<POOLED, POOLING_ROWS>;
    constexpr int PACKED = SIZE % 2 ? 1 : 2;
    const float *weights = in_shared<9 * CHANNELS>(filters);
    EACH(index, batch * Column::PER_IMAGE) {
        const Column strip(index);
        const float *corner = images + strip.image * SIZE * SIZE + 2 * (strip.y * SIZE + strip.x);
        float pixel[2 * POOLING_ROWS + 2][4];
#pragma unroll
        for (int j = 0; j < 2 * POOLING_ROWS + 2; j++)
            for (int i = 0; i < 4; i += PACKED) {
                const Pack<PACKED> pack = load<PACKED>(corner + j * SIZE + i);
                for (int k = 0; k < PACKED; k++) pixel[j][i + k] = pack.at[k];
            }
        constexpr int unroll = POOL_UNROLL;
#pragma unroll unroll
        for (int c = 0; c < CHANNELS; c++) {
#pragma unroll
            for (int j = 0; j < POOLING_ROWS; j++) {
                float sum[4] = {};
#pragma unroll
                for (int k = 0; k < 9; k++)
                    for (int q = 0; q < 4; q++) sum[q] += weights[k * CHANNELS + c] * pixel[2 * j + q / 2 + k / 3][q % 2 + k % 3];
                strip.store_rectified(out, c, j, fmaxf(fmaxf(sum[0], sum[1]), fmaxf(sum[2], sum[3])));
            }
        }
    }
}

KERNEL convolve(IN(float) in, IN(float) filters, OUT(float) out, long long batch) {
    using Column = Strip<SIDE, CONVOLUTION_ROWS>;
    const float *weights = in_shared<9 * CHANNELS * CHANNELS>(filters);
    EACH(index, batch * Column::PER_IMAGE) {
        const Column strip(index);
        const float *corner = in + strip.image * CHANNELS * POOLED * POOLED + strip.y * POOLED + strip.x;
        float sum[CONVOLUTION_ROWS][CHANNELS] = {};
#if PREFETCH == 2
        float next[CONVOLUTION_ROWS + 2][3];
#pragma unroll
        for (int j = 0; j < CONVOLUTION_ROWS + 2; j++)
            for (int i = 0; i < 3; i++) next[j][i] = corner[j * POOLED + i];
#endif
        constexpr int unroll = UNROLL;
#pragma unroll unroll
        for (int input = 0; input < CHANNELS; input++) {
            float pixel[CONVOLUTION_ROWS + 2][3];
#pragma unroll
            for (int j = 0; j < CONVOLUTION_ROWS + 2; j++)
                for (int i = 0; i < 3; i++) {
#if PREFETCH == 2
                    pixel[j][i] = next[j][i];
                    if (input + 1 < CHANNELS) next[j][i] = corner[((input + 1) * POOLED + j) * POOLED + i];
#else
                    pixel[j][i] = corner[(input * POOLED + j) * POOLED + i];
#endif
                }
#if PREFETCH == 1
#pragma unroll
            for (int j = 0; j < CONVOLUTION_ROWS + 2; j++)
                if (input + 1 < CHANNELS) asm volatile("prefetch.global.L2 [%0];" ::"l"(corner + ((input + 1) * POOLED + j) * POOLED + 1));
#endif
#pragma unroll
            for (int k = 0; k < 9; k++)
                for (int c = 0; c < CHANNELS; c++)
                    for (int j = 0; j < CONVOLUTION_ROWS; j++)
                        sum[j][c] += weights[(input * 9 + k) * CHANNELS + c] * pixel[j + k / 3][k % 3];
        }
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            for (int j = 0; j < CONVOLUTION_ROWS; j++) strip.store_rectified(out, c, j, sum[j][c]);
    }
}

// A warp takes a SLICE of one tower's features for a GROUP of images, so that each weight it loads serves them all.
// Its neighbours take the same slice of other images, and find the weights in the cache. A part of a warp idles.
KERNEL dense(IN(float) features, IN(float) weights, float *logits, long long batch) {
    constexpr int SLICES = (LENGTH + SLICE - 1) / SLICE;
    const int warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const long long groups = (batch + GROUP - 1) / GROUP;
    if (warp >= warps) return;
    for (long long job = (long long)blockIdx.x * warps + warp; job < 2 * SLICES * groups; job += (long long)gridDim.x * warps) {
        const int first = job % groups * GROUP, begin = job / groups % SLICES * SLICE, tower = job / groups / SLICES;
        const int images = min((int)batch - first, GROUP);
        const float *rows = features + (tower * batch + first) * LENGTH;
        float sum[GROUP][CLASSES] = {};
        for (int i = begin + 4 * lane; i < min(begin + SLICE, LENGTH); i += 4 * 32) {
            Pack<4> feature[GROUP] = {};
#pragma unroll
            for (int q = 0; q < GROUP; q++)
                if (q < images) feature[q] = load<4>(rows + q * LENGTH + i);
#pragma unroll
            for (int c = 0; c < CLASSES; c++) {
                const Pack<4> weight = load<4>(weights + (tower * CLASSES + c) * LENGTH + i);
#pragma unroll
                for (int k = 0; k < 4; k++)
                    for (int q = 0; q < GROUP; q++) sum[q][c] += feature[q].at[k] * weight.at[k];
            }
        }
#pragma unroll
        for (int q = 0; q < GROUP; q++) {
            float mine = 0;
#pragma unroll
            for (int c = 0; c < CLASSES; c++) {
                for (int step = 1; step < 32; step *= 2) sum[q][c] += __shfl_xor_sync(0xffffffffu, sum[q][c], step);
                if (lane == c) mine = sum[q][c];
            }
            if (q < images && lane < CLASSES) atomicAdd(logits + (first + q) * CLASSES + lane, mine);
        }
    }
}
