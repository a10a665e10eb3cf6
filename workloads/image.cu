using namespace sweepctl;

// A thread owns a tile of ROWS × WIDTH pixels, so that each row it loads serves several. WIDTH divides the image's.
#define EACH_TILE(x, y, n)                                                                                  \
    for (int y = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS; y < n; y += gridDim.y * blockDim.y * ROWS) \
        for (int x = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH; x < n; x += gridDim.x * blockDim.x * WIDTH)

// A row of the tile, and R pixels to either side. Borders repeat the edge.
template <int R> __device__ inline void load_row(IN(float) in, int x, int y, int n, float (&pixel)[WIDTH + 2 * R]) {
    constexpr int MARGIN = (R + WIDTH - 1) / WIDTH * WIDTH;
    const float *row = in + min(max(y, 0), n - 1) * n;
#pragma unroll
    for (int offset = -MARGIN; offset <= MARGIN; offset += WIDTH) {
        const bool before = offset < 0 && x + offset < 0, after = offset > 0 && x + offset >= n;
        const Pack<WIDTH> pack = load<WIDTH>(row + (before ? 0 : after ? n - WIDTH : x + offset));
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            const int at = R + offset + i;
            if (at >= 0 && at < WIDTH + 2 * R) pixel[at] = before ? pack.at[0] : after ? pack.at[WIDTH - 1] : pack.at[i];
        }
    }
}

template <int R> __device__ inline void blur(IN(float) in, OUT(float) out, float sigma, int n) {
    float weight[2 * R + 1], total = 0;
#pragma unroll
    for (int k = -R; k <= R; k++) total += weight[k + R] = __expf(__fdividef(-0.5f * k * k, sigma * sigma));
#pragma unroll
    for (int k = 0; k <= 2 * R; k++) weight[k] = __fdividef(weight[k], total);
    EACH_TILE(x, y, n) {
        float across[ROWS + 2 * R][WIDTH] = {};
#pragma unroll
        for (int j = 0; j < ROWS + 2 * R; j++) {
            float pixel[WIDTH + 2 * R];
            load_row<R>(in, x, y + j - R, n, pixel);
#pragma unroll
            for (int k = 0; k <= 2 * R; k++)
                for (int i = 0; i < WIDTH; i++) across[j][i] += weight[k] * pixel[i + k];
        }
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            Pack<WIDTH> sum = {};
#pragma unroll
            for (int k = 0; k <= 2 * R; k++)
                for (int i = 0; i < WIDTH; i++) sum.at[i] += weight[k] * across[j + k][i];
            if (y + j < n) store(out + (y + j) * n + x, sum);
        }
    }
}

KERNEL blur1(IN(float) in, OUT(float) out, float sigma, long long n) { blur<1>(in, out, sigma, n); }
KERNEL blur2(IN(float) in, OUT(float) out, float sigma, long long n) { blur<2>(in, out, sigma, n); }
KERNEL blur3(IN(float) in, OUT(float) out, float sigma, long long n) { blur<3>(in, out, sigma, n); }

// range holds the bits of the largest edge and the inverted bits of the smallest. Both only grow, from zero.
KERNEL sobel(IN(float) in, OUT(float) out, unsigned *range, long long size) {
    const int n = size;
    unsigned extreme[2] = {0, 0};
    EACH_TILE(x, y, n) {
        float slope[ROWS + 2][WIDTH], smooth[ROWS + 2][WIDTH];
#pragma unroll
        for (int j = 0; j < ROWS + 2; j++) {
            float pixel[WIDTH + 2];
            load_row<1>(in, x, y + j - 1, n, pixel);
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                slope[j][i] = pixel[i + 2] - pixel[i];
                smooth[j][i] = pixel[i] + 2 * pixel[i + 1] + pixel[i + 2];
            }
        }
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            if (y + j >= n) break;
            Pack<WIDTH> edges;
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                const float gx = slope[j][i] + 2 * slope[j + 1][i] + slope[j + 2][i], gy = smooth[j + 2][i] - smooth[j][i];
                edges.at[i] = sqrtf(gx * gx + gy * gy);
                extreme[0] = max(extreme[0], __float_as_uint(edges.at[i]));
                extreme[1] = max(extreme[1], ~__float_as_uint(edges.at[i]));
            }
            store(out + (y + j) * n + x, edges);
        }
    }
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const unsigned found = block_reduce(extreme[k], [](unsigned a, unsigned b) { return max(a, b); });
        if (thread_rank() == 0 && found > range[k]) atomicMax(range + k, found);
    }
}

__device__ inline float extended(float edge, IN(unsigned) range) {
    const float low = __uint_as_float(~range[1]);
    return __fdividef(edge - low, __uint_as_float(range[0]) - low + 1e-3f);
}

KERNEL blend(IN(float) image, IN(float) small, IN(float) large, IN(float) soft, IN(float) small_edges,
             IN(float) large_edges, IN(unsigned) range, OUT(float) out, float sharpening, long long pixels) {
    EACH(pack, pixels / WIDTH) {
        Pack<WIDTH> result;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            auto of = [=](const float *plane) { return load<WIDTH>(plane + pack * WIDTH).at[i]; };
            const float sharp = __saturatef(of(image) + sharpening * (of(image) - of(soft)));
            const float blended = of(large) + extended(of(large_edges), range + 2) * (sharp - of(large));
            result.at[i] = of(small) + extended(of(small_edges), range) * (blended - of(small));
        }
        store(out + pack * WIDTH, result);
    }
}
