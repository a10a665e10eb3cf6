"""On a GPU: each workload's and kernel's share of its roofline, beside idiomatic CuPy; and what policies gain.

The idiomatic version is the workload's own reference, run on CuPy in the workload's precision. Ceilings are measured
here: `stream` triad, cuBLAS, and a pinned copy. A workload's bytes are the compulsory ones, and a kernel's are those of
its own arguments. With names of workloads as arguments, it measures only their rooflines.
"""

import contextlib
import gc
import math
import sys
import time
from collections import defaultdict
from types import SimpleNamespace

import cupy
import numpy as np
from cupyx.scipy import ndimage, sparse, special

from benchmarks.common import prepared, show
from workloads import cuda
from workloads.base import Cost, UnsupportedError
from workloads.pipeline import Pipeline
from workloads.schedule import ZERO
from workloads.tiles import Tile
from workloads.timing import Loop

STATISTICS_ROUNDS = 80
LEAST_S = 0.3
LARGE = {
    "stream": {"n": 1 << 27},
    "vector-sum": {"n": 1 << 27},
    "vector-squares": {"n": 1 << 27},
    "two-branch": {"n": 1 << 27},
    "black-scholes": {"n": 1 << 23},
    "cg": {"n": 1 << 23},
    "hits": {"n": 1 << 22, "degree": 32},
    "ensemble": {"n": 1 << 22},
    "image": {"n": 16384},
    "cnn": {"n": 128, "batch": 1024},
    "transfer": {"n": 1 << 27, "strategy": "registered-copy"},
    "blocked-gemm": {"n": 8192, "tile": 2048},
    **{f"decode batch={batch}": {"batch": batch} for batch in (1, 16, 128, 1024)},
}
SMALL = {
    "vector-sum": {"n": 1 << 20, "blocks": 16},
    "vector-squares": {"n": 1 << 20, "blocks": 16},
    "two-branch": {"n": 1 << 20, "blocks": 16},
    "black-scholes": {"n": 1 << 18, "blocks": 8},
    "cg": {"n": 1 << 16},
    "hits": {"n": 1 << 16, "blocks": 32},
    "ensemble": {"n": 1 << 16, "blocks": 32},
    "image": {"n": 1024, "blocks": 8},
    "cnn": {"batch": 32, "blocks": 16},
}


def time_s(step, least_s=LEAST_S):
    step()
    count = 1
    while True:
        cupy.cuda.runtime.deviceSynchronize()
        began_s = time.perf_counter()
        for _ in range(count):
            step()
        cupy.cuda.runtime.deviceSynchronize()
        if (took_s := time.perf_counter() - began_s) > least_s:
            return took_s / count
        count = max(2 * count, int(1.1 * count * least_s / took_s))


def idiomatic(name, workload):
    if isinstance(workload, Pipeline):
        built = {}

        def csr_matrix(parts, shape):
            """Built once, outside the timing, as ours is."""
            if id(parts[1]) not in built:
                built[id(parts[1])] = sparse.csr_matrix(parts, shape=shape, copy=True)
                built[id(parts[1])].sum_duplicates()
            return built[id(parts[1])]

        lib = SimpleNamespace(xp=cupy, sparse=SimpleNamespace(csr_matrix=csr_matrix), ndimage=ndimage, special=special)
        return lambda: workload.reference(lib, workload.engine.arrays)
    if name == "transfer":
        a, b, c = workload.arrays
        return lambda: (cupy.asarray(a) + cupy.asarray(b)).get(out=c)
    if name == "decode":
        return lambda: [x @ weights.T for x, weights in zip(workload.inputs, workload.weights, strict=True)]
    import scipy.sparse

    tiling = workload.tiling
    tiles = {
        t: scipy.sparse.coo_matrix(v) if tiling.storage(t) == "sparse" else v for t, v in workload.operands().items()
    }
    span = range(tiling.count)

    def upload(tile):
        if tiling.storage(tile) == "sparse":
            matrix = sparse.coo_matrix(tiles[tile]).tocsr()
            return matrix if tiling.is_csr(tile) else matrix.toarray()
        return sparse.csr_matrix(cupy.asarray(tiles[tile])) if tiling.is_csr(tile) else cupy.asarray(tiles[tile])

    def blocked():
        for i in span:
            row = [upload(Tile("a", i, k)) for k in span]  # a row of A fits the budget
            for j in span:
                sum(row[k] @ upload(Tile("b", k, j)) for k in span).get()

    return blocked


def ceilings():
    """Each per second: FLOP in a number format, and bytes of device memory and over the link."""
    found = {}
    for precision in ("fp64", "fp32", "fp16", "bf16"):
        with contextlib.suppress(UnsupportedError):
            workload = prepared("gemm", precision=precision, validate=False)
            found[precision] = workload.cost().flops / time_s(workload.execute)
    workload = prepared("stream", validate=False, **LARGE["stream"])
    found["memory"] = workload.cost().bytes / time_s(workload.execute)
    host, device = cuda.pinned(np.random.default_rng(0).random(1 << 26, np.float32)), cupy.empty(1 << 26, "float32")
    return found | {"link": host.nbytes / time_s(lambda: device.set(host))}


def share(cost, took_s, top):
    least_s = {
        "compute": cost.flops / top[cost.precision],
        "memory": cost.bytes / top["memory"],
        "link": cost.link_bytes / top["link"],
    }
    return {"bound": max(least_s, key=least_s.get), "roofline %": 100 * max(least_s.values()) / took_s}


def kernel_costs(name, workload):
    """The work of one launch of each kernel. Conversions of tiles are left out."""
    if isinstance(workload, Pipeline):
        return {step.kernel: workload.step_cost(step) for step in workload.steps() if step.kernel != ZERO}
    whole = workload.cost()
    if name == "blocked-gemm":
        size, entries = workload.tiling.size, workload.tiling.size * workload.tiling.per_row
        return {
            "dense product": Cost(2 * size**3, 16 * size**2),
            "sparse product": Cost(2 * entries * size, 12 * size**2 + 8 * entries),
        }
    each = Cost(whole.flops / whole.launches, whole.bytes / whole.launches, whole.precision)
    return {"layer" if name == "decode" else "stream_add": each}


def kernel_times_s(name, workload, rounds):
    """Each launch's time, by kernel. Executions are queued on one stream, so that the host keeps ahead of it."""
    if name == "transfer":  # it waits between its phases, and times the kernel itself
        return {"stream_add": [workload.metrics()["kernel_event_s"]] * rounds}
    execute = workload.engine.execute_serially if isinstance(workload, Pipeline) else workload.execute
    if name == "blocked-gemm":
        execute = workload.engine.execute
    workload.synchronise()
    times_s = defaultdict(list)
    for span in cuda.spans_between_marks(lambda mark: [execute(mark=mark) for _ in range(rounds)]):
        times_s[span.name].append(span.end_s - span.start_s)
    return times_s


def kernel_rows(name, workload, rounds, top):
    """Heaviest first."""
    times_s = kernel_times_s(name, workload, rounds)
    rows = []
    for kernel, cost in kernel_costs(name, workload).items():
        each_s = float(np.median(times_s[kernel]))
        launches = len(times_s[kernel]) // rounds
        rows.append({"kernel": kernel, "launches": launches, "ms each": 1000 * each_s} | share(cost, each_s, top))
    return sorted(rows, key=lambda row: -row["launches"] * row["ms each"])


def roofline(labels, top):
    workloads, kernels = [], []
    for label in labels:
        name = label.split()[0]
        workload = prepared(name, validate=False, **LARGE[label])
        ours_s = time_s(workload.execute)
        rounds = math.ceil(LEAST_S / ours_s)  # as long as the whole is timed, since the clock swings under a power cap
        kernels += [{"workload": label} | row for row in kernel_rows(name, workload, rounds, top)]
        times = {"ms": 1000 * ours_s, "CuPy ms": 1000 * time_s(idiomatic(name, workload))}
        workloads.append({"workload": label} | times | share(workload.cost(), ours_s, top))
        del workload
        gc.collect()
    show("Ceilings: " + ", ".join(f"{name} {value / 1e9:,.0f} G/s" for name, value in top.items()), workloads)
    show("Kernels, each against its own roofline", kernels)


def policies():
    rows = []
    for name, params in SMALL.items():
        times = {
            p: 1e6 * time_s(prepared(name, validate=False, policy=p, **params).execute, 0.1)
            for p in ("sync", "async", "graph")
        }
        rows.append({"workload": name} | {f"{policy} µs": value for policy, value in times.items()})
    show("Policies, where branches leave room", rows)


def statistics_cost():
    """Many short rounds in the order on, off, off, on, so that drift cancels and the noise can be stated."""
    rows = []
    for name in ("vector-sum", "black-scholes", "cg", "blocked-gemm"):
        loop = Loop(prepared(name, validate=False, stats="summary"))
        costs = []
        loop.measure(0.2)
        for _ in range(STATISTICS_ROUNDS):
            each_s = {True: 0, False: 0}
            for enabled in (True, False, False, True):
                loop.workload.stats.enabled = enabled
                start_s, end_s, executions = loop.measure(0)
                each_s[enabled] += (end_s - start_s) / executions
            costs.append(100 * (each_s[True] / each_s[False] - 1))
        rows.append({"workload": name, "cost %": np.mean(costs), "± 95%": 2 * np.std(costs) / len(costs) ** 0.5})
    show("Summary statistics against none, at default sizes", rows)


if __name__ == "__main__":
    names = sys.argv[1:]
    roofline([label for label in LARGE if not names or label.split()[0] in names], ceilings())
    if not names:
        policies()
        statistics_cost()
