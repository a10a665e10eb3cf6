"""On a GPU: every workload under every policy at awkward sizes, its counters and timeline, and compute-sanitizer.

`quick` leaves out the sanitizer. Other arguments choose its tools.
"""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import prepared
from workloads import catalogue, products, stream, transfer
from workloads.base import UnsupportedError
from workloads.pipeline import Pipeline
from workloads.timing import Loop

SANITIZER_LIMIT_S = 150
SIZES = {
    "gemm": [{"n": n, "precision": precision} for n in (1, 257) for precision in products.FORMATS],
    "stream": [{"n": n, "op": op} for n in (3, 10007) for op in stream.INPUTS],
    "vector-sum": [{"n": 1}, {"n": 100003}],
    "vector-squares": [{"n": 6}, {"n": 100003, "iterations": 3}],
    "two-branch": [{"n": 100003}, {"n": 1025, "input": "fixed"}],
    "black-scholes": [{"n": 10007, "batches": 3}, {"n": 1028, "batches": 1}],
    "cg": [{"n": 10007, "iterations": 7}, {"n": 37, "iterations": 3, "bands": 2}],
    "hits": [{"n": 10007, "iterations": 5, "degree": 7}, {"n": 33, "iterations": 1, "degree": 29}],
    "ensemble": [{"n": 10007, "features": 37, "classes": 7}, {"n": 1}, {"n": 10012, "classes": 16}],
    "image": [{"n": 257, "block_x": 11, "block_y": 5}, {"n": 14, "block_x": 32, "block_y": 32}, {"n": 268}],
    "cnn": [{"n": 29, "batch": 7}, {"n": 8, "batch": 1}, {"n": 44, "batch": 9}],
    "transfer": [{"n": 10007, "strategy": name, "kernel_repeats": 3, "block": 97} for name in transfer.STRATEGIES],
    "blocked-gemm": [{"n": 300, "tile": 67, "budget_tiles": 4, "density": 0.1}, {"n": 64, "tile": 64}],
    "decode": [
        size | {"precision": precision}
        for size in ({"n": 257, "layers": 3}, {"n": 1000, "batch": 37, "input": "fixed"})
        for precision in ("fp16", "bf16", "fp32")
    ],
}
OPTIONS = [
    {"block": 33},
    {"block": 1024, "blocks": 3, "streams": "new"},
    {"block": 100, "parent_stream": False, "read_dependencies": True},
    {"parent_stream": False, "streams": "new", "refresh": "reinitialise"},
    {"memory": "managed", "refresh": "reallocate"},
    {"memory": "managed", "prefetch": True, "refresh": "reinitialise"},
]


def cases(name, options):
    if not issubclass(catalogue.find(name), Pipeline):
        return SIZES[name]
    combinations = itertools.product(SIZES[name], options, ("sync", "async", "graph"))
    return [size | option | {"policy": policy} for size, option, policy in combinations]


def known_counts(name, workload):
    """What one execution must count."""
    if name == "blocked-gemm":
        moves = workload.plan()
        loads = [move.tiles[0] for move in moves if move.action == "load"]
        kinds = [(workload.tiling.storage(tile), tile.matrix) for tile in loads]
        conversions = {
            "sparse_to_sparse": sum(kind == "sparse" for kind, _ in kinds),
            "sparse_to_dense": kinds.count(("sparse", "b")),
            "dense_to_sparse": kinds.count(("hollow", "a")),
        }
        traffic = {"to_device": sum(side != "c" for _, side in kinds), "from_device": workload.tiling.count**2}
        evictions = sum(move.action == "evict" for move in moves)
        return (
            conversions
            | traffic
            | {"evict": evictions, "kernels": workload.tiling.count**3 + sum(conversions.values())}
        )
    counts = {"kernels": workload.cost().launches}
    if isinstance(workload, Pipeline):
        buffers = len(workload.buffers()) if workload.p.refresh == "reallocate" else 0
        counts |= {"allocate": buffers, "free": buffers, "memset": len(workload.steps()) - counts["kernels"]}
    return counts


def problem(name, params):
    loop = Loop(prepared(name, **params))
    for _ in range(2):  # twice, because counters must start from zero in each run
        loop.workload.spoil()
        start_s, end_s, executions = loop.measure(0)
        result = loop.result(end_s - start_s)
    expected = {key: executions * count for key, count in known_counts(name, loop.workload).items()}
    counted = {key: result.stats.counters[key]["count"] for key in expected}
    if result.wrong:
        return f"difference {result.metrics['difference']}"
    if counted != expected:
        return f"counted {counted}, not {expected}"
    spans = loop.workload.timeline()
    timed = result.stats.operations
    if len(spans) < loop.workload.cost().launches / params.get("kernel_repeats", 1):
        return f"the timeline has only {len(spans)} spans"
    plausible = timed and all(op["time_s"] > 0 for op in timed) and all(span.end_s >= span.start_s for span in spans)
    return None if plausible else f"timed {timed} and {spans}"


def check(names, options):
    failures = 0
    for name in names:
        found = []
        for params in cases(name, options):
            try:
                if text := problem(name, params):
                    found.append(f"{params}: {text}")
            except UnsupportedError as error:
                print(f"  {name} {params}: unsupported: {error}")
            except Exception as error:
                found.append(f"{params}: {error!r}"[:600])
        print(
            f"{name}: {len(cases(name, options)) - len(found)} of {len(cases(name, options))} right",
            *found[:2],
            sep="\n  ",
        )
        failures += len(found)
    return failures


def sanitize(tool, name):
    """One process for each tool and workload, so that a slow one shows by name and holds up no other."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command = ["timeout", str(SANITIZER_LIMIT_S), *command, sys.executable, "-m", "benchmarks.validate", "small", name]
    done = subprocess.run(command, capture_output=True, text=True)
    verdict = {0: "clean", 124: "did not finish"}.get(done.returncode) or (done.stdout + done.stderr)[-1500:]
    print(f"compute-sanitizer {tool} {name}: {verdict}", flush=True)
    return done.returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["small"]:
        sys.exit(check(sys.argv[2:], OPTIONS[:1]))
    wrong = check(SIZES, OPTIONS)
    if sys.argv[1:] == ["quick"]:
        sys.exit(bool(wrong))
    with ThreadPoolExecutor(len(SIZES)) as pool:
        passes = itertools.product(sys.argv[1:] or ["memcheck", "racecheck", "synccheck"], SIZES)
        sys.exit(bool(wrong + sum(pool.map(lambda pair: sanitize(*pair), passes))))
