// A thread owns a column of ROWS pixels, so that each row it loads serves several of them. Borders repeat the edge.
#define EACH_STRIP(x, y, n)                                                                             \
    for (int y = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS; y < n; y += gridDim.y * blockDim.y * ROWS) \
        for (int x = blockIdx.x * blockDim.x + threadIdx.x; x < n; x += gridDim.x * blockDim.x)

__device__ inline int inside(int i, int n) { return min(max(i, 0), n - 1); }

template <int R> __device__ inline void blur(IN(float) in, OUT(float) out, float sigma, int n) {
    float weight[2 * R + 1], total = 0;
#pragma unroll
    for (int k = -R; k <= R; k++) total += weight[k + R] = __expf(__fdividef(-0.5f * k * k, sigma * sigma));
    const float scale = 1 / (total * total);
    EACH_STRIP(x, y, n) {
        float across[ROWS + 2 * R];
#pragma unroll
        for (int j = 0; j < ROWS + 2 * R; j++) {
            const int row = inside(y + j - R, n) * n;
            across[j] = 0;
#pragma unroll
            for (int k = -R; k <= R; k++) across[j] += weight[k + R] * in[row + inside(x + k, n)];
        }
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            float sum = 0;
#pragma unroll
            for (int k = 0; k <= 2 * R; k++) sum += weight[k] * across[j + k];
            if (y + j < n) out[(y + j) * n + x] = sum * scale;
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
    EACH_STRIP(x, y, n) {
        float slope[ROWS + 2], smooth[ROWS + 2];
#pragma unroll
        for (int j = 0; j < ROWS + 2; j++) {
            const int row = inside(y + j - 1, n) * n;
            const float left = in[row + inside(x - 1, n)], right = in[row + inside(x + 1, n)];
            slope[j] = right - left;
            smooth[j] = left + 2 * in[row + x] + right;
        }
#pragma unroll
        for (int j = 0; j < ROWS; j++) {
            if (y + j >= n) break;
            const float gx = slope[j] + 2 * slope[j + 1] + slope[j + 2], gy = smooth[j + 2] - smooth[j];
            const float edge = out[(y + j) * n + x] = sqrtf(gx * gx + gy * gy);
            extreme[0] = max(extreme[0], __float_as_uint(edge));
            extreme[1] = max(extreme[1], ~__float_as_uint(edge));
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
    EACH(i, pixels) {
        const float sharp = __saturatef(image[i] + sharpening * (image[i] - soft[i]));
        const float blended = large[i] + extended(large_edges[i], range + 2) * (sharp - large[i]);
        out[i] = small[i] + extended(small_edges[i], range) * (blended - small[i]);
    }
}
