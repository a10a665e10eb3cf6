"""On a GPU: each workload's share of its roofline, beside an idiomatic CuPy version; and what policies gain.

The idiomatic version is the workload's own reference, run on CuPy in the workload's precision. Ceilings are measured
here: `stream` triad, cuBLAS, and a pinned copy. Bytes are the compulsory ones.
"""

import gc
import sys
import time
from types import SimpleNamespace

import cupy
import numpy as np
from cupyx.scipy import ndimage, sparse, special

from benchmarks.common import prepared, show
from workloads.cuda import pinned
from workloads.pipeline import Pipeline
from workloads.tiles import Tile
from workloads.timing import Loop

STATISTICS_ROUNDS = 80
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


def time_s(step, least_s=0.3):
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
    found = {}
    for precision in ("fp32", "fp64"):
        workload = prepared("gemm", precision=precision, validate=False)
        found[precision] = workload.cost().flops / time_s(workload.execute)
    host, device = pinned(np.random.default_rng(0).random(1 << 26, np.float32)), cupy.empty(1 << 26, "float32")
    return found | {"link": host.nbytes / time_s(lambda: device.set(host))}


def roofline(names):
    top = ceilings()
    rows = []
    for name in dict.fromkeys(["stream", *names]):
        workload = prepared(name, validate=False, **LARGE[name])
        cost = workload.cost()
        ours_s = time_s(workload.execute)
        theirs_s = time_s(idiomatic(name, workload))
        top.setdefault("bytes", cost.bytes / ours_s)
        bounds = {
            "compute": cost.flops / top[cost.precision],
            "memory": cost.bytes / top["bytes"],
            "link": cost.link_bytes / top["link"],
        }
        workload.stats.reset()
        workload.time_in_detail()
        heaviest = ", ".join(f"{op['name']} {1000 * op['time_s']:.2f}" for op in workload.stats.heaviest()[:4])
        rows.append(
            {"workload": name, "ms": 1000 * ours_s, "CuPy ms": 1000 * theirs_s, "GB/s": cost.bytes / ours_s / 1e9}
            | {
                "bound": max(bounds, key=bounds.get),
                "roofline %": 100 * max(bounds.values()) / ours_s,
                "heaviest, ms": heaviest,
            }
        )
        del workload
        gc.collect()
    show("Ceilings: " + ", ".join(f"{name} {value / 1e9:,.0f} G/s" for name, value in top.items()), rows)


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
    roofline(sys.argv[1:] or LARGE)
    policies()
    statistics_cost()
