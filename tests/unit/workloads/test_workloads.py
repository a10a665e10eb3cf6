"""What can be known of the workloads without a GPU."""

import itertools
import os

import numpy as np
import pytest
from scipy import signal, sparse

from orchestrator.sweep.profiling import parse_counters
from workloads import catalogue, prerequisites, schedule, tiles
from workloads.data import Source, difference
from workloads.pipeline import Pipeline

PIPELINES = [name for name in catalogue.BUILT_IN if issubclass(catalogue.find(name), Pipeline)]


def small(name, **params):
    workload = catalogue.find(name)({"n": 21} | params)
    inputs = workload.inputs(Source(workload.p))
    return workload, inputs, workload.expected(inputs)


@pytest.mark.parametrize(("name", "kind"), list(itertools.product(PIPELINES, ("random", "fixed"))))
def test_inputs_and_references_fit_their_buffers(name, kind):
    workload, inputs, expected = small(name, input=kind)
    buffers, written = workload.buffers(), {a.buffer for step in workload.steps() for a in step.accesses if a.writes}
    assert all((values.shape, values.dtype) == buffers[key] for key, values in inputs.items())
    assert all(
        values.size == np.prod(buffers[key][0]) and np.isfinite(values).all() for key, values in expected.items()
    )
    assert set(expected) <= written and not written & set(inputs)
    reseeded = small(name, input=kind, seed=1)[1]
    assert all(np.array_equal(inputs[key], reseeded[key]) for key in inputs) == (kind == "fixed")


def test_references_against_independent_answers():
    textbook = {"spot": np.array([100.0]), "strike": np.array([100.0]), "years": np.array([1.0])}
    assert small("black-scholes")[0].expected(textbook)["call"] == pytest.approx(11.3485, abs=1e-3)
    _, data, found = small("two-branch")
    assert found["result"] == pytest.approx(
        sum(x * x - y * y + z + 2 for x, y, z in zip(*data.values(), strict=True)), rel=1e-5
    )
    _, data, found = small("cg", iterations=60)
    assert sparse.csr_matrix((data["values"], data["columns"], data["starts"])) @ found["x"] == pytest.approx(data["b"])
    _, data, found = small("hits", iterations=200)
    links = sparse.csr_matrix((np.ones(21 * 8), data["out_links"], data["out_starts"]), shape=(21, 21)).toarray()
    principal = np.abs(np.linalg.svd(links)[0][:, 0])
    assert found["hub"] == pytest.approx(principal / principal.sum(), rel=1e-4)
    assert small("image")[0].expected({"image": np.full((9, 9), 0.25)})["result"] == pytest.approx(0.25)
    _, data, found = small("ensemble", n=1)
    odds = [
        np.exp(data["x"][:, 0].astype(float) @ data[f"{m}_weights"] + data[f"{m}_bias"]) for m in ("bayes", "ridge")
    ]
    assert found["label"][0] == np.argmax(sum(one / one.sum() for one in odds))


def test_the_cnn_reference_against_plain_correlation():
    _, data, found = small("cnn", n=10, batch=1)

    def layer(planes, filters):
        return np.maximum([signal.correlate(planes, filters[..., k], "valid")[0] for k in range(8)], 0)

    pooled = [layer(data["images"][t, 0], data["first"][t]).reshape(8, 4, 2, 4, 2).max(axis=(2, 4)) for t in (0, 1)]
    logits = sum(layer(pooled[t], data["second"][t]).ravel() @ data["dense"][t].T for t in (0, 1))
    assert found["logits"][0] == pytest.approx(logits, rel=1e-3)


def test_a_kernel_is_charged_for_its_own_arguments():
    def costs(name, **params):
        workload = catalogue.find(name)(params)
        return workload, [workload.step_cost(step) for step in workload.steps() if step.kernel != schedule.ZERO]

    assert costs("stream", n=100, op="copy")[1][0].bytes == 800
    assert [cost.bytes for cost in costs("image", n=10)[1]] == [800, 800, 800, 808, 808, 2816]
    assert costs("cg", n=100, iterations=1)[1][-1].bytes == 3 * 800 + 2 * 8
    for name in ("cnn", "ensemble"):
        workload, each = costs(name)
        assert sum(cost.flops for cost in each) == workload.cost().flops


def test_a_nan_is_never_right():
    assert not difference(np, np.array([1.0, np.nan]), np.array([1.0, 2.0])) <= 1


@pytest.mark.parametrize("name", PIPELINES)
def test_every_schedule_orders_every_conflict(name):
    steps = catalogue.find(name)({}).steps()
    for options in itertools.product((False, True), repeat=3):
        placements, follows = schedule.place(steps, *options), []
        for index, placement in enumerate(placements):
            direct = [*placement.waits_for, *(i for i in range(index) if placements[i].stream == placement.stream)]
            follows.append(set(direct).union(*(follows[i] for i in direct)))
        for earlier, later in itertools.combinations(range(len(steps)), 2):
            pairs = itertools.product(steps[earlier].accesses, steps[later].accesses)
            assert earlier in follows[later] or not any(a.overlaps(b) and (a.writes or b.writes) for a, b in pairs)


def test_stream_options_change_the_schedule():
    read, write = schedule.read, schedule.write
    steps = [
        schedule.Step("k", arguments)
        for arguments in (
            (read("x"), write("a")),
            (read("x"), write("b")),
            (read("a"), read("b"), write("c")),
            (write("c"),),
        )
    ]

    def streams(reuse=True, inherit=True, reads_conflict=False):
        return [placement.stream for placement in schedule.place(steps, reuse, inherit, reads_conflict)]

    assert (streams(), streams(reads_conflict=True)) == ([0, 1, 0, 0], [0, 0, 0, 0])
    assert (streams(inherit=False), streams(inherit=False, reuse=False)) == ([0, 1, 2, 0], [0, 1, 2, 3])


@pytest.mark.parametrize("budget", [3, 7, 48])
def test_blocked_products_keep_the_budget_and_load_each_result_once(budget):
    sizes = dict.fromkeys(tiles.Tiling(count=4, size=8, per_row=1).tiles(), 1)
    resident = set()
    moves = list(tiles.moves(4, sizes, budget))
    for action, involved in moves:
        assert (action == "load") != (set(involved) <= resident)
        if action != "multiply":
            resident ^= set(involved)
        assert len(resident) <= budget
    assert not resident and len({move.tiles for move in moves if move.action == "multiply"}) == 64
    assert sum(move.action == "load" and move.tiles[0].matrix == "c" for move in moves) == 16
    assert any(move.action == "evict" for move in moves) == (budget < 48)


def test_a_blocked_product_counts_its_sparse_tiles_and_matches_tile_by_tile_products():
    workload = catalogue.find("blocked-gemm")({"n": 40, "tile": 10, "density": 0.2})
    operands = workload.operands()
    found = {tile: np.zeros((10, 10)) for tile in workload.tiling.tiles("c")}
    flops = 0
    for a, b, c in (move.tiles for move in workload.plan() if move.action == "multiply"):
        found[c] += operands[a].astype(float) @ operands[b]
        flops += 2 * np.count_nonzero(operands[a]) * 10
    joined = np.block([[found["c", i, j] for j in range(4)] for i in range(4)])
    assert workload.reference(operands) == pytest.approx(joined)
    assert workload.cost().flops == flops


def test_nsight_counters_are_summed_into_rates():
    values = {
        "gpu__time_duration.sum": "1,000",
        "dram__bytes.sum": "2,000,000",
        "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum": "5",
    }
    rows = "".join(f'"k","{name}","{value}"\n' for name, value in values.items()) * 2
    total = parse_counters('==PROF== Connected\n"Kernel Name","Metric Name","Metric Value"\n' + rows)["total"]
    assert (total["dram_gbytes_per_s"], total["fp32_flops"], total["ipc"]) == (pytest.approx(2000), 20, None)


def test_what_cupy_lacks_comes_with_its_remedy(monkeypatch, tmp_path):
    missing = {
        ModuleNotFoundError("No module named 'cupy'"): "sweepctl[cuda13]",
        RuntimeError("CuPy failed to load libnvrtc.so.13: OSError"): "[ctk]",
        ImportError("Failed to import CuPy. libcublas.so.13: cannot open shared object file"): "[ctk]",
        RuntimeError("Failed to find CUDA headers."): "[ctk]",
    }
    assert all(remedy in prerequisites.explain(error) for error, remedy in missing.items())
    for usable in ((12090, 60), (13000, 75)):
        prerequisites.check_card(*usable)
    with pytest.raises(RuntimeError, match="cupy-cuda12x"):
        prerequisites.check_card(13000, 70)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "not/yet"))
    prerequisites.ensure_kernel_cache()
    assert os.environ["CUPY_CACHE_DIR"] == str(tmp_path / "not/yet")
    monkeypatch.setenv("CUPY_CACHE_DIR", "/proc/self/no/home")
    prerequisites.ensure_kernel_cache()
    assert os.access(os.environ["CUPY_CACHE_DIR"], os.W_OK)
