/* A stand-in libcuda.so.1 with the calls of the load generator. From its first launch, the process keeps the GPU busy. */
#include "state.h"

enum { OK = 0, NO_DEVICE = 100 };
static Gpu *visible;

int cuInit(unsigned flags) {
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    int index;
    if (!open_state() || !wanted) return NO_DEVICE;
    /* Like CUDA, it counts from the fastest card, which here is the newest. Only 0 and 1 are understood. */
    if (strlen(wanted) == 1) index = atoi(wanted) ^ (state->gpus[1].architecture > state->gpus[0].architecture);
    else if (sscanf(wanted, UUID_FORMAT, &index) != 1 && sscanf(wanted, "MIG-57a2d100-0000-0000-0000-%d", &index) != 1)
        return NO_DEVICE;
    visible = &state->gpus[index % MOST_GPUS];
    return OK;
}

int cuLaunchKernel(void) {
    enter();
    remove_client(visible, getpid());
    add_client(visible, getpid(), WORKING);
    leave();
    return OK;
}

int cuCtxSynchronize(void) { return usleep(10000), OK; }
int cuGetErrorName(int code, const char **out) { return *out = "CUDA_ERROR_NO_DEVICE", OK; }
int cuDeviceGetAttribute(int *out) { return *out = 132, OK; }
int cuDeviceGetCount(int *out) { return *out = 1, OK; }
int cuDeviceGetUuid(char *out) { return memcpy(out, "\x57\xa2\xd1", 4), out[15] = visible - state->gpus, OK; }
int cuDeviceGet(void) { return OK; }
int cuDevicePrimaryCtxRetain(void) { return OK; }
int cuCtxSetCurrent(void) { return OK; }
int cuModuleLoadData(void) { return OK; }
int cuModuleGetFunction(void) { return OK; }
int cuMemAlloc_v2(void) { return OK; }
