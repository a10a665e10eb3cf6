"""The activity counters, through the real bindings and the stand-in library."""

import pytest

from tests.support.standin import NO_PERMISSION, NOT_SUPPORTED

OPEN = """
import json, subprocess, time
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import counters_of
def standin(*words): subprocess.run(["standin", *map(str, words)], check=True)
(gpu,) = backend_for().open([0])
counters = counters_of(gpu)
def read(after_s=0.15):
    time.sleep(after_s)
    activity = counters.read()
    return activity._asdict() if activity else counters.failure
"""


def test_counters_follow_the_jobs_true_pace_under_a_lock_and_under_a_cap(machine):
    machine.set(compute_pct=50)
    first, free, locked, capped, memory_pct = machine.python(f"""{OPEN}
found = [read(), read()]
for fields in (["lock_mhz", 990], ["lock_mhz", 0, "limit_mw", 350000]):
    standin("set", 0, *fields)
    read()
    found.append(read())
print(json.dumps([*found, gpu.state().memory_utilization_pct]))""")
    assert first is None
    assert (free["graphics_pct"], free["sm_pct"], free["dram_pct"]) == pytest.approx((100, 92, 50))
    assert free["integer_pct"] is None, "a metric whose own status is an error is missing"
    assert (locked["dram_pct"], capped["dram_pct"]) == pytest.approx((50 / 1.5, 50 / 1.5))
    assert memory_pct == 43
    assert machine.calls() == [], "reading calls no setter"


@pytest.mark.parametrize("call", ["GpmSampleGet", "GpmMetricsGet"])
def test_counters_that_fail_say_why_and_can_come_back(machine, call):
    machine.fault(call, NOT_SUPPORTED)
    claimed, mended, lost, back = machine.python(f"""{OPEN}
found = [[read(), read()][1]]
for words in (["mend"], ["fault", 0, "{call}", {NO_PERMISSION}, -1], ["mend"]):
    standin(*words)
    found.append([read(), read()][1])
print(json.dumps(found))""")
    assert (claimed, lost) == ("GPM answered Not Supported", "GPM answered Insufficient Permissions")
    assert (mended["dram_pct"], back["dram_pct"]) == pytest.approx((50, 50))


def test_an_older_card_has_no_counters(machine):
    machine.become("a100")
    assert machine.python(f"{OPEN}print(json.dumps(counters))") is None
