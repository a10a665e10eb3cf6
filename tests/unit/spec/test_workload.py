"""The [workload] section."""

import pytest

from orchestrator.errors import InputError
from orchestrator.spec.model import Spec
from orchestrator.validation import validate

RATE = {"metrics": {"speed": {"regex": r"(\d+)"}}}
PROGRESS = {"progress": {"regex": "step"}}


def spec_of(**keys):
    return validate(Spec, {"workload": {"command": "job"} | keys})


def test_the_keys_survive_being_stored():
    spec = spec_of(attach=["vllm*", "4242"], window="active", visible_devices="index", rate="speed", **RATE)
    assert spec.workload.attach == ["vllm*", 4242] and validate(Spec, spec.to_json()) == spec
    assert {"units_per_s", "energy_per_unit_j"} <= spec.metric_names()


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        *(({"attach": [one]}, "process ids or name patterns") for one in (0, -1, "", True, 1.5, "a\nb")),
        ({"window": "busy"}, 'give "active"'),
        ({"window": {"strat": "go"}}, "Did you mean 'start'"),
        ({"window": "active", **PROGRESS}, "a command that ends"),
        ({"rate": "sped", **RATE}, "Did you mean 'speed'"),
        ({"rate": "speed", "work": "speed", **RATE}, "not both"),
        ({"rate": "speed", **RATE, **PROGRESS}, "counts its work"),
        ({"progress": {}}, "give either `regex`, or `counters = true`"),
        ({"progress": {"regex": "step", "counters": True}}, "give either"),
        ({"progress": {"counters": True, "unit": "image"}}, "cannot count the job's own units"),
        ({"visible_devices": "all"}, "'uuid', 'index' or 'inherit'"),
    ],
)
def test_mistakes(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        spec_of(**keys)


def test_only_a_continuous_job_is_said_to_be_killed():
    assert "killed when the sweep ends" in spec_of(**PROGRESS).workload.notes()[0] and spec_of().workload.notes() == []


def test_work_from_the_counters_is_not_called_a_step():
    spec = spec_of(progress={"counters": True})
    assert spec.workload.progress.unit == "unit of GPU work" and validate(Spec, spec.to_json()) == spec


@pytest.mark.parametrize("sweep", [{"memory_mhz": "all"}, {"params": {"batch": [1, 2]}}])
def test_nor_is_it_compared_where_the_counters_change_their_meaning(sweep):
    with pytest.raises(InputError, match="cannot be swept with progress"):
        validate(Spec, {"workload": {"command": "job", "progress": {"counters": True}}, "sweep": sweep})
