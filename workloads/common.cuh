// Put before every kernel file. All of it works for any block size from 32 to 1024, whole warps or not.

// Allowing for the largest block leaves a thread 64 registers. Kernels that need more define their block's size.
#ifndef BLOCK_THREADS
#define BLOCK_THREADS 1024
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
#define IN(type) const type *__restrict__
#define OUT(type) type *__restrict__
#define EACH(i, count) \
    for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < (count); i += (long long)gridDim.x * blockDim.x)

__device__ inline int thread_rank() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Every thread of the block must call it. Only thread 0 gets the result.
template <class T, class Op> __device__ inline T block_reduce(T value, Op op) {
    __shared__ T of_warp[32];
    const int rank = thread_rank(), threads = blockDim.x * blockDim.y, lane = rank % 32;
    const int lanes = min(32, threads - (rank - lane));
    const unsigned mask = 0xffffffffu >> (32 - lanes);
    for (int step = 16; step; step /= 2) {
        const bool paired = lane + step < lanes;
        const T other = __shfl_sync(mask, value, paired ? lane + step : lane);
        if (paired) value = op(value, other);
    }
    __syncthreads();  // an earlier call may still be reading of_warp
    if (lane == 0) of_warp[rank / 32] = value;
    __syncthreads();
    if (rank == 0)
        for (int warp = 1; warp * 32 < threads; warp++) value = op(value, of_warp[warp]);
    return value;
}

template <class T> __device__ inline T block_sum(T value) {
    return block_reduce(value, [](T a, T b) { return a + b; });
}

__device__ inline void add_to(double *total, double value) {
    value = block_sum(value);
    if (thread_rank() == 0) atomicAdd(total, value);
}

// Sums term(k) over each row of a CSR matrix, TEAM threads to a row, and hands the sum to done(row, sum).
template <class T, int TEAM, class Term, class Done>
__device__ inline void each_row(IN(int) starts, long long rows, Term term, Done done) {
    const int teams = blockDim.x / TEAM, team = threadIdx.x / TEAM, seat = threadIdx.x % TEAM;
    const unsigned mask = 0xffffffffu >> (32 - TEAM) << (threadIdx.x % 32 - seat);
    if (team >= teams) return;
    for (long long row = blockIdx.x * (long long)teams + team; row < rows; row += (long long)gridDim.x * teams) {
        T sum = 0;
        const long long end = starts[row + 1];
#pragma unroll 4
        for (long long k = starts[row] + seat; k < end; k += TEAM) sum += term(k);
#pragma unroll
        for (int step = 1; step < TEAM; step *= 2) sum += __shfl_xor_sync(mask, sum, step);
        if (seat == 0) done(row, sum);
    }
}

namespace sweepctl {
// Neighbouring floats that one instruction loads or stores. Their address must be a multiple of their size.
template <int COUNT> struct alignas(4 * COUNT) Pack {
    float at[COUNT];
};
template <int COUNT> __device__ inline Pack<COUNT> load(const float *from) { return *(const Pack<COUNT> *)from; }
template <int COUNT> __device__ inline void store(float *to, const Pack<COUNT> &pack) { *(Pack<COUNT> *)to = pack; }
}  // namespace sweepctl
