"""A knob that sweepctl has never heard of, defined in one place."""

import pytest

from orchestrator import boot

# The whole definition. As sitecustomize.py it reaches every process, as a definition in knobs.py would.
DEFINITION = """
from orchestrator import knobs
from orchestrator.gpu.simulated.simulator import add_knob


class Boost(knobs.Control):
    def found(self, gpu):
        return (20,)


add_knob(
    knobs.Knob(
        name="boost_mv",
        label="voltage boost",
        unit="mV",
        template="boost {:g} mV",
        parse=float,
        allowed=lambda gpu, chosen: knobs.Range(low=0, high=40, step=10),
        found=lambda gpu: 20,
        controls={Boost("boost", "voltage boost"): lambda gpu, chosen: (round(chosen["boost_mv"]),)},
    ),
    effect=lambda steady, value: steady._replace(power_w=steady.power_w * (0.8 + value[0] / 100)),
)
"""
KILLED_AND_RESTORED = """
import json
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.undoing import recover
from orchestrator.gpu.journal import Journal
from orchestrator.records import Setting

(gpu,) = backend_for("v100").open([0])
journal, seen = Journal(gpu.info.uuid), []
custody = Custody(gpu, journal, None)
for step in (
    lambda: custody.apply(Setting(boost_mv=0)),
    custody.restore,
    lambda: custody.apply(Setting(boost_mv=40)),
    lambda: recover(gpu, journal, retry_s=0),
):
    step()
    seen += gpu.controls().values["boost"]
print(json.dumps(seen))
"""


@pytest.fixture
def machine(machine):
    (machine.root / "sitecustomize.py").write_text(DEFINITION)
    machine.env["PYTHONPATH"] = f"{machine.root}:{boot.ROOT}"
    return machine


def printed_json(machine, *words):
    """From a process of its own, since this one lacks the knob."""
    return machine.json(*words, cwd=machine.root)


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_it_is_swept_exported_and_recommended(machine, strategy):
    spec = machine.spec(
        None,
        workload={"builtin": "stream"},
        protocol={"min_measure": 1},
        sweep={"boost_mv": "all"},
        search={"strategy": strategy},
        repeats=2,
    )
    machine.cli("run", spec, "--simulate", "v100")
    rows = printed_json(machine, "export", "test")
    assert {row["verdict"] for row in rows} == {"valid"}
    assert {row["boost_mv"] for row in rows if row["baseline"]} == {None}
    swept = {row["boost_mv"] for row in rows if not row["baseline"]}
    assert swept == {0, 10, 20, 30, 40} if strategy == "grid" else 0 in swept
    answer = printed_json(machine, "best", "test")
    assert answer["setting"]["boost_mv"] == 0 and answer["beats_baseline"]
    assert answer["energy_saving_pct"] == pytest.approx(20, abs=2)
    assert [line.rpartition(" ")[2] for line in answer["apply"] + answer["undo"]] == ["set_boost(0)", "set_boost(20)"]


def test_it_is_planned_and_restored(machine):
    plan = machine.json("plan", machine.spec(sweep={"boost_mv": "min", "power_limit_w": 200}), "--simulate", "v100")
    assert plan["points"][1]["calls"] == ["nvmlDeviceSetPowerManagementLimit(200000)", "set_boost(0)"]
    assert plan["restore_calls"] == ["nvmlDeviceSetPowerManagementLimit(250000)", "set_boost(20)"]
    assert "has no call for" in machine.cli("plan", machine.spec(sweep={"boost_mv": "min"}), status=2).stderr
    assert machine.python(KILLED_AND_RESTORED) == [0, 20, 40, 20]
