// Blocks add into 1024 separate sums, so that their atomics rarely meet.
template <class Op>
__device__ inline void map_and_sum(IN(float) in, OUT(float) out, double *sums, float sign, long long n, Op op) {
    double sum = 0;
    const long long quads = n / 4;
    for (long long i = blockIdx.x * 2LL * blockDim.x + threadIdx.x; i < quads; i += 2LL * gridDim.x * blockDim.x) {
        float4 v[2];
#pragma unroll
        for (int k = 0; k < 2; k++)
            if (i + k * blockDim.x < quads) v[k] = ((const float4 *)in)[i + k * blockDim.x];
#pragma unroll
        for (int k = 0; k < 2; k++)
            if (i + k * blockDim.x < quads) {
                const float4 r = make_float4(op(v[k].x), op(v[k].y), op(v[k].z), op(v[k].w));
                ((float4 *)out)[i + k * blockDim.x] = r;
                sum += (r.x + r.y) + (r.z + r.w);
            }
    }
    EACH(i, n % 4) sum += out[n - 1 - i] = op(in[n - 1 - i]);
    add_to(sums + blockIdx.x % 1024, sign * sum);
}

KERNEL add_constant(IN(float) in, OUT(float) out, double *sums, float constant, float sign, long long n) {
    map_and_sum(in, out, sums, sign, n, [=](float x) { return x + constant; });
}

KERNEL square(IN(float) in, OUT(float) out, double *sums, float, float sign, long long n) {
    map_and_sum(in, out, sums, sign, n, [](float x) { return x * x; });
}

KERNEL join(IN(double) sums, OUT(double) result, long long count) {
    double sum = 0;
    EACH(i, count) sum += sums[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *result = sum;
}
