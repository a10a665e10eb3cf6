"""An upgrade in the middle of the night: a release's home restores and resumes, with the daemon and without."""

import json

import pytest

from tests.support.released import answers
from tests.support.released.compare import changed_values, lost_keys, lost_names
from tests.support.released.home import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)

POINTS = [(900, 400), (1200, 400), (None, None)]
RATE = 5  # what the pinned job prints, from its environment


def finished_runs(machine, name):
    """Checks that each point was measured once, by a job that had its environment."""
    runs = json.loads(answers.invoke(machine.root, f"export {name} --json"))
    assert sorted(((run["graphics_mhz"], run["power_limit_w"]) for run in runs), key=POINTS.index) == POINTS
    assert [run["rate"] for run in runs] == [RATE] * len(POINTS)
    return runs


def assert_kept_its_runs(release, machine, name):
    before = release.read_json("stored.json", machine.root)[f"export {name} --all --json"]
    assert len(before) == 2 and changed_values(before, finished_runs(machine, name)[:2]) == []


def test_without_the_daemon_it_restores_and_resumes(release, machine):
    release.unpack_on(machine)
    machine.env["RATE"] = str(RATE)  # a sweep resumed in the foreground may take the caller's environment
    (unsaved,) = (json.loads(path.read_text()) for path in machine.home.glob("spool/*.unsaved"))
    assert not machine.restored() and machine.journals()

    machine.cli("restore")
    assert machine.restored() and not machine.journals()

    release.leave_changed(machine)
    assert lost_keys(release.read_json("without-daemon.json"), answers.without_daemon(machine)) == []
    assert machine.restored() and not machine.journals()
    assert_kept_its_runs(release, machine, "paused")
    recovered = finished_runs(machine, "unsaved")[-1]
    assert (recovered["energy_j"], recovered["time_s"]) == (unsaved["run"]["energy_j"], unsaved["run"]["time_s"])
    assert len(answers.load(machine.root, "unsaved").samples(recovered["run_id"])) == len(unsaved["samples"])
    assert not list(machine.home.glob("spool/*.unsaved"))


def test_the_daemon_carries_on_and_answers_every_route(release, machine):
    untouched = machine.controls(1)
    release.unpack_on(machine)
    metrics_address = answers.start_daemon(machine)
    assert lost_names(release.read_json("metrics.json"), answers.metric_names(metrics_address)) == []
    stored = release.read_json("stored-over-http.json", machine.root)
    assert changed_values(stored, answers.stored_over_http(machine)) == []
    assert lost_keys(release.read_json("with-daemon.json"), answers.with_daemon(machine)) == []

    assert machine.restored() and not machine.journals()
    for name in ("killed", "paused"):
        assert_kept_its_runs(release, machine, name)
    finished_runs(machine, "queued")
    assert json.loads(answers.invoke(machine.root, "export later --json")) == []
    if release.has_leases:
        assert machine.controls(1) == untouched | {"limit_mw": 500_000}
        assert lost_keys(release.read_json("with-leases.json"), answers.with_leases(machine)) == []
        assert machine.controls(1) == untouched
