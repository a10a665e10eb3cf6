// A native CUDA program that marks its own region: saxpy MEBI_ELEMENTS STEPS
#include "sweepctl.h"

__global__ void fill(float *x, long n) {
    const long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < n) x[i] = __sinf(i % 100003);
}

__global__ void saxpy(float a, const float *x, float *y, long n) {
    const long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * y[i] + x[i];
}

int main(int argc, char **argv) {
    const long n = (argc > 1 ? atol(argv[1]) : 64) << 20, steps = argc > 2 ? atol(argv[2]) : 2000;
    float *x, *y;
    if (cudaMalloc(&x, n * sizeof *x) || cudaMalloc(&y, n * sizeof *y)) return puts("no GPU memory"), 1;
    fill<<<n / 256, 256>>>(x, n);
    fill<<<n / 256, 256>>>(y, n);
    saxpy<<<n / 256, 256>>>(0.5f, x, y, n);
    cudaDeviceSynchronize();

    sweepctl_begin("solve");
    for (long step = 0; step < steps; step++) saxpy<<<n / 256, 256>>>(step % 2 ? 0.5f : -0.7f, x, y, n);
    const cudaError_t status = cudaDeviceSynchronize();
    sweepctl_end("solve");
    sweepctl_count("elements", (double)n * steps);
    return status != cudaSuccess;
}
