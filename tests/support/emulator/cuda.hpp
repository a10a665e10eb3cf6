// Enough of CUDA to run our kernels on the CPU. Blocks run in turn, and a block's threads are coroutines.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf std::exp
using std::max, std::min;

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
struct Thread {
    ucontext_t context;
    char stack[1 << 16];
    bool done;
    double offered;
};
static Thread threads[1024];
static ucontext_t scheduler;
static unsigned rank;
static std::function<void()> kernel;

struct Barrier {
    unsigned arrived = 0, passes = 0;
    void wait(unsigned count) {
        const unsigned before = passes;
        if (++arrived == count) arrived = 0, passes++;
        while (passes == before) swapcontext(&threads[rank].context, &scheduler);
    }
};

static void run_block() {
    const unsigned count = blockDim.x * blockDim.y;
    for (rank = 0; rank < count; rank++) {
        Thread &thread = threads[rank];
        thread.done = false;
        getcontext(&thread.context);
        thread.context.uc_stack.ss_sp = thread.stack;
        thread.context.uc_stack.ss_size = sizeof thread.stack;
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, [] { kernel(), threads[rank].done = true; }, 0);
    }
    while (!std::all_of(threads, threads + count, [](const Thread &thread) { return thread.done; }))
        for (rank = 0; rank < count; rank++) {
            threadIdx = {rank % blockDim.x, rank / blockDim.x};
            if (!threads[rank].done) swapcontext(&scheduler, &threads[rank].context);
        }
}

// As in cuLaunchKernel, `arguments` holds the address of each.
template <class... Types> void launch(void (*function)(Types...), void **arguments, Index grid, Index block) {
    kernel = [=] {
        [=]<size_t... I>(std::index_sequence<I...>) { function(*(Types *)arguments[I]...); }(std::index_sequence_for<Types...>());
    };
    gridDim = grid, blockDim = block;
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
}
}  // namespace emulator

inline void __syncthreads() {
    static emulator::Barrier barrier;
    barrier.wait(blockDim.x * blockDim.y);
}

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    using namespace emulator;
    static std::map<std::pair<unsigned, unsigned>, Barrier> barriers;
    Barrier &barrier = barriers[{rank / 32, mask}];
    threads[rank].offered = value;
    barrier.wait(std::popcount(mask));
    value = threads[rank / 32 * 32 + lane].offered;
    barrier.wait(std::popcount(mask));
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, (emulator::rank % 32) ^ bits); }
template <class T> void atomicAdd(T *total, T value) { *total += value; }
template <class T> void atomicMax(T *largest, T value) { *largest = max(*largest, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return std::clamp(value, 0.f, 1.f); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
