"""On a GPU: `gemm` and `stream` through a whole sweep, beside bare CuPy loops; and the time between runs."""

import itertools
import statistics
import time
from datetime import datetime

import cupy

from benchmarks.common import scratch_home, show, sweepctl, sweepctl_json

N = 8192
ELEMENTS = 1 << 27
WINDOW_S = 3
TRIAD = """extern "C" __global__ void triad(const float4 *a, const float4 *b, float4 *c) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const float4 x = a[i], y = b[i];
    c[i] = make_float4(x.x + 3 * y.x, x.y + 3 * y.y, x.z + 3 * y.z, x.w + 3 * y.w);
}"""


def per_second(step, batch, warm_s):
    for seconds in (warm_s, WINDOW_S):
        count = 0
        began_s = time.perf_counter()
        while time.perf_counter() - began_s < seconds:
            for _ in range(batch):
                step()
            cupy.cuda.runtime.deviceSynchronize()
            count += batch
    return count / (time.perf_counter() - began_s)


def bare_gemm():
    a, b = (cupy.random.uniform(-1, 1, (N, N)) for _ in "ab")
    return per_second(lambda: cupy.matmul(a, b), batch=20, warm_s=5) * 2 * N**3 / 1e9


def bare_triad():
    arrays = [cupy.random.random(ELEMENTS, dtype="float32") for _ in "abc"]
    kernel = cupy.RawKernel(TRIAD, "triad")
    return (
        per_second(lambda: kernel((ELEMENTS // 1024,), (256,), tuple(arrays)), batch=500, warm_s=1)
        * 12
        * ELEMENTS
        / 1e9
    )


def swept(name, *more):
    sweepctl("run", "--builtin", name, "--set", "protocol.warmup_runs=0", *more)
    return sweepctl_json("export", name)


def in_child(function):
    import multiprocessing

    with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that no context of ours stays on the GPU
        return pool.apply(function)


def beside_bare_loops():
    rows = []
    for name, metric, bare in (("gemm", "gflops", bare_gemm), ("stream", "gbytes_per_s", bare_triad)):
        before = in_child(bare)
        ours = statistics.fmean(
            run[metric] for run in swept(name, "--repeats", 2, "--set", f"protocol.min_measure={WINDOW_S}")
        )
        theirs = (before + in_child(bare)) / 2
        rows.append(
            {"workload": name, "unit": metric, "sweepctl": ours, "bare loop": theirs, "share %": 100 * ours / theirs}
        )
    show("Throughput", rows)


def between_runs():
    runs = swept("stream", "--repeats", 21, "--set", "protocol.min_measure=0.3", "--set", "protocol.steady_timeout=0")[
        1:
    ]
    extra_ms = [
        1000
        * (
            (datetime.fromisoformat(b["started_at"]) - datetime.fromisoformat(a["started_at"])).total_seconds()
            - a["window_s"]
        )
        for a, b in itertools.pairwise(runs)
    ]
    show(
        "Time per run outside its window, with validation",
        [{"median ms": statistics.median(extra_ms), "most ms": max(extra_ms)}],
    )


if __name__ == "__main__":
    scratch_home()
    between_runs()
    beside_bare_loops()
