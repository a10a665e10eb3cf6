"""Number formats, and the `decode` workload's arithmetic."""

import numpy as np
import pytest

from orchestrator.errors import RunFailure
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.sweep.jobs.simulated import load_of
from tests.support.simulated import plan_of, runs_of
from workloads.base import UnsupportedError
from workloads.decode import Decode
from workloads.products import FORMATS, format_on


def test_bf16_rounds_to_nearest_and_ties_to_even():
    bf16 = FORMATS["bf16"]
    values = np.array([1, -2, np.pi, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 2 - 2**-9])
    assert bf16.encode(values).tolist() == [0x3F80, 0xC000, 0x4049, 0x3F80, 0x3F82, 0x3F81, 0x4000]
    assert bf16.decode(bf16.encode(values[:3])).tolist() == [1, -2, 3.140625]


def test_cards_before_ampere_lack_bf16_and_run_tf32_as_fp32():
    assert (format_on(70, "tf32"), format_on(80, "tf32")) == (FORMATS["fp32"], FORMATS["tf32"])
    with pytest.raises(UnsupportedError, match="fp16"):
        format_on(70, "bf16")
    with pytest.raises(RunFailure, match="fp16") as failure:
        load_of(CARDS["v100"], "gemm", {"precision": "bf16"})
    assert failure.value.unsupported


@pytest.mark.parametrize("precision", Decode.PARAMS["precision"].choices)
def test_each_layer_multiplies_its_input_by_its_own_weights(precision):
    workload = Decode({"n": 7, "layers": 9, "batch": 2, "precision": precision})
    stored = workload.operands()
    inputs, weights = map(FORMATS[precision].decode, stored)
    expected = [[np.roll(weights, k, axis=0) @ vector for vector in inputs[k]] for k in range(9)]
    assert workload.reference(*stored) == pytest.approx(np.array(expected))
    assert workload.device_bytes() == 2 * stored[0].nbytes + 9 * stored[1].nbytes
    assert workload.rates(0.5)["tokens_per_s"] == 4


def test_a_larger_batch_moves_decoding_from_memory_to_arithmetic():
    one, many = (load_of(CARDS["h100"], "decode", {"batch": batch}) for batch in (1, 1024))
    assert one.compute_s < one.memory_s and many.memory_s < many.compute_s


def test_a_sweep_of_decode_gives_the_energy_of_a_token():
    runs = runs_of(plan_of("h100", workload={"builtin": "decode"}, sweep={"params": {"batch": [1, 64]}}, repeats=1))
    assert len(runs) == 2
    for run in runs:
        assert run.metrics["energy_per_token_j"] == pytest.approx(run.energy_j / run.params["batch"], rel=1e-3)
