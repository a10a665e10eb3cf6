from dataclasses import replace

import pytest

from orchestrator.errors import InputError
from orchestrator.hardware import GpuInfo
from orchestrator.records import Origin, Sweep
from orchestrator.results.recommending import check_applies

CARD = GpuInfo(0, "GPU-1", "NVIDIA H100 80GB HBM3", "580.65")
SWEEP = Sweep("s0", "train", gpu_name=CARD.name, driver=CARD.driver)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"origin": Origin.SIMULATED}, "simulated"),
        ({"origin": Origin.REPLAYED}, "simulated"),
        ({"gpu_name": "NVIDIA H100 PCIe"}, "does not carry over"),
    ],
)
def test_an_answer_that_is_not_from_such_a_card_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check_applies(replace(SWEEP, **changes), CARD, print)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"gpu_name": f"{CARD.name} + {CARD.name}"}, None),
        ({"gpu_name": "H100 80GB HBM3"}, None),
        ({"driver": "535.1"}, "driver 535.1"),
        ({"gpu_name": None, "driver": None, "origin": Origin.IMPORTED}, "does not say which card"),
    ],
)
def test_what_may_have_moved_the_answer_is_a_warning(changes, warning):
    told = []
    check_applies(replace(SWEEP, **changes), CARD, told.append)
    assert [warning in text for text in told] == ([True] if warning else [])
