from dataclasses import replace

import pytest

from orchestrator.answers.usage import comment_for
from orchestrator.errors import InputError
from orchestrator.gpu import probe
from orchestrator.gpu.rights import NEEDS_ROOT
from orchestrator.gpu.simulated import cards
from orchestrator.records import Origin, Setting
from orchestrator.slurm import submitting
from orchestrator.spec.model import Spec
from orchestrator.sweep import borrowing, planning

CAP = {"sweep": {"power_limit_w": [400]}}
SITE_SENSOR = {"sensors": {"node": {}}}


def spec_of(keys):
    return Spec.model_validate({"name": "test", "workload": {"command": ["true"]}} | keys)


@pytest.mark.parametrize(
    ("keys", "own_database", "borrows"),
    [
        ({}, False, True),
        ({}, True, False),
        (SITE_SENSOR, False, False),
        (CAP, True, True),
        ({"search": {"within": "10m"}}, True, True),
    ],
)
def test_a_sweep_that_needs_no_setter_keeps_to_its_own_database_and_sensors(monkeypatch, keys, own_database, borrows):
    monkeypatch.setenv("SWEEPCTL_DATABASE_URL", "sqlite:////own.db" if own_database else "")
    assert borrowing.DaemonOffer(None, allows_leases=True).should_lend_for(spec_of(keys)) == borrows


@pytest.mark.parametrize(
    ("lender", "warns"),
    [(None, True), (borrowing.DaemonOffer(None, False), True), (borrowing.DaemonOffer(None, True), False)],
)
def test_plan_warns_of_missing_root_only_if_no_daemon_lends(monkeypatch, tmp_path, lender, warns):
    card = replace(cards.survey("h100")[0], origin=Origin.MEASURED, refusal=NEEDS_ROOT)
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path))
    monkeypatch.setattr(probe, "full_survey", lambda **_: probe.Survey([card]))
    monkeypatch.setattr(borrowing, "find_lender", lambda _: lender)
    (preview,) = planning.preview(spec_of(CAP))
    assert any("needs root" in warning for warning in preview.warnings) == warns


def test_the_comment_that_best_prints_is_the_one_that_the_prolog_reads():
    comment = comment_for(Setting(graphics_mhz=1200, power_limit_w=400))
    assert submitting.asked_in(f"nightly {comment} run") == {"graphics_mhz": "1200", "power_limit_w": "400"}


@pytest.mark.parametrize("wish", ["", "clock", "clock=", "volts=1", "cap=1,cap=2"])
def test_a_comment_that_is_not_understood_says_how_to_write_it(wish):
    with pytest.raises(InputError, match="Write --comment="):
        submitting.asked_in(f"sweepctl:{wish}")
