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
#pragma unroll 1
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
#pragma unroll 1
        for (int input = 0; input < CHANNELS; input++) {
            float pixel[CONVOLUTION_ROWS + 2][3];
#pragma unroll
            for (int j = 0; j < CONVOLUTION_ROWS + 2; j++)
                for (int i = 0; i < 3; i++) pixel[j][i] = corner[(input * POOLED + j) * POOLED + i];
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

// A block holds the weights for a SLICE of one tower's features. Each whole warp applies them to a GROUP of images.
KERNEL dense(IN(float) features, IN(float) weights, float *logits, long long batch) {
    __shared__ Pack<4> held[CLASSES][SLICE / 4];
    constexpr int SLICES = (LENGTH + SLICE - 1) / SLICE;
    const int warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int parts = ((int)batch + warps * GROUP - 1) / (warps * GROUP);
    for (unsigned job = blockIdx.x; job < 2 * SLICES * parts; job += gridDim.x) {
        const int tower = job / parts / SLICES, begin = job / parts % SLICES * SLICE, packs = min(SLICE, LENGTH - begin) / 4;
        __syncthreads();  // the last job may still be reading its weights
        for (int i = threadIdx.x; i < packs; i += blockDim.x)
            for (int c = 0; c < CLASSES; c++) held[c][i] = load<4>(weights + (tower * CLASSES + c) * LENGTH + begin + 4 * i);
        __syncthreads();
        const int first = (job % parts * warps + warp) * GROUP, images = min((int)batch - first, GROUP);
        if (warp >= warps || images <= 0) continue;
        const float *rows = features + (tower * batch + first) * LENGTH + begin;
        float sum[GROUP][CLASSES] = {};
#pragma unroll 1
        for (int i = lane; i < packs; i += 32) {
            Pack<4> feature[GROUP];
#pragma unroll
            for (int q = 0; q < GROUP; q++) feature[q] = load<4>(rows + min(q, images - 1) * LENGTH + 4 * i);
#pragma unroll
            for (int c = 0; c < CLASSES; c++)
                for (int k = 0; k < 4; k++)
                    for (int q = 0; q < GROUP; q++) sum[q][c] += feature[q].at[k] * held[c][i].at[k];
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
