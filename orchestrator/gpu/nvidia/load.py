"""What we ask of CUDA's driver library, with no CuPy and no toolkit: the order of its devices, and a steady load.

The load keeps every multiprocessor occupied with one chain of multiply-adds a thread, which draws little power.
That is enough for the clock to show what holds it.
"""

import ctypes
import sys
import time
import uuid

from orchestrator.gpu.device import GpuError

THREADS_PER_BLOCK = 64
ROUNDS = 1_000_000
"""A launch takes some milliseconds, far from the watchdog of a GPU that drives a display."""
_MULTIPROCESSOR_COUNT = 16  # a CUdevice_attribute

_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 result, .param .u32 rounds)
{
    .reg .pred %more;
    .reg .u32 %left;
    .reg .u64 %address;
    .reg .f32 %x;
    ld.param.u32 %left, [rounds];
    cvt.rn.f32.u32 %x, %left;
again:
    fma.rn.f32 %x, %x, 0f3F7FFFFF, 0f3F800000;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;
    ld.param.u64 %address, [result];
    cvta.to.global.u64 %address, %address;
    st.global.f32 [%address], %x;
    ret;
}
"""


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise GpuError("the driver's libcuda.so.1 cannot be loaded") from None

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status != 0:
            meaning = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(meaning))
            raise GpuError(f"{name} answered {(meaning.value or b'%d' % status).decode(errors='replace')}")


def run_load(duration_s: float) -> int:
    """Load the first visible GPU for this long, and at least once. Returns the number of launches."""
    driver = _Driver()
    device, blocks = ctypes.c_int(), ctypes.c_int()
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    result, rounds = ctypes.c_uint64(), ctypes.c_uint32(ROUNDS)
    driver.call("cuInit", 0)
    driver.call("cuDeviceGet", ctypes.byref(device), 0)
    driver.call("cuDeviceGetAttribute", ctypes.byref(blocks), _MULTIPROCESSOR_COUNT, device)
    driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    driver.call("cuCtxSetCurrent", context)
    driver.call("cuModuleLoadData", ctypes.byref(module), _PTX)
    driver.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    driver.call("cuMemAlloc_v2", ctypes.byref(result), ctypes.c_size_t(ctypes.sizeof(ctypes.c_float)))
    parameters = (ctypes.c_void_p * 2)(ctypes.addressof(result), ctypes.addressof(rounds))
    end_s, launches = time.monotonic() + duration_s, 0
    while launches == 0 or time.monotonic() < end_s:
        driver.call("cuLaunchKernel", kernel, blocks, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, None, parameters, None)
        driver.call("cuCtxSynchronize")
        launches += 1
    return launches


def visible_uuids() -> list[str]:
    """In CUDA's order. No context is made."""
    driver, count, device, raw = _Driver(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.call("cuInit", 0)
    driver.call("cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for ordinal in range(count.value):
        driver.call("cuDeviceGet", ctypes.byref(device), ordinal)
        driver.call("cuDeviceGetUuid", raw, device)
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return uuids


def main() -> None:
    try:
        if sys.argv[1] == "uuids":
            print(*visible_uuids())
            return
        print(f"{run_load(float(sys.argv[1]))} launches")
    except GpuError as error:
        sys.exit(str(error))
