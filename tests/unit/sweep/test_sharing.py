"""Strangers, residents and attached processes. This process's parent plays the one that sweepctl did not start."""

import os
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.gpu.device import GpuProcess
from orchestrator.job import neighbours
from orchestrator.job.neighbours import Claims, Neighbours, Resident, residents
from orchestrator.records import Run
from orchestrator.spec.workload import DEFAULT_RESIDENTS
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.measuring.sharing import Sharing, SharingRules, attach_line
from orchestrator.sweep.messages import RunnerOutcome

THEIRS = os.getppid()
ANOTHER_UID = psutil.Process(THEIRS).uids().real + 1
DAEMON = SharingRules(waits=True, changes_settings=True, through_daemon=True)


class Scene:
    def __init__(self, clients, rules=DAEMON, is_first_run=True, **claims):
        self.clients = clients
        self.cautions = []
        channel = Channel(None, None)
        channel.caution = self.cautions.append
        gpu = SimpleNamespace(clients=lambda: self.clients, state=lambda: SimpleNamespace(utilization_pct=0))
        self.sharing = Sharing(Neighbours([gpu], Claims(**claims)), rules, channel, is_first_run=is_first_run)

    def run(self, arriving=None):
        self.sharing.begin_run()
        self.clients = arriving or self.clients
        self.sharing.begin_window()
        run = Run()
        self.sharing.flag(run)
        return run

    def stop(self):
        with pytest.raises(Interrupted) as caught:
            self.run()
        return caught.value.outcome, str(caught.value)

    def end_job(self, condition):
        self.clients = []
        return condition()


@pytest.fixture
def called(monkeypatch):
    return lambda name: monkeypatch.setattr(neighbours, "_names", lambda _: ([name], None))


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        *((name, True) for name in ("Xorg", "gnome-remote-desktop-daemon", "nvidia-cuda-mps-server", "nv-hostengine")),
        *((name, False) for name in ("python3", "VLLM::EngineCore", "xgboost", "ollama")),
    ],
)
def test_the_default_residents(called, name, ignored):
    called(name)
    assert [resident.ignored for resident in residents([GpuProcess(THEIRS)], DEFAULT_RESIDENTS)] == [ignored]
    scene = Scene([GpuProcess(THEIRS)], ignore=DEFAULT_RESIDENTS)
    if ignored:
        assert scene.run().flags == []
    else:
        outcome, reason = scene.stop()
        assert outcome == RunnerOutcome.BUSY and f"process {THEIRS} ({name}, " in reason


@pytest.mark.parametrize("attach", [[THEIRS], ["vllm*"], ["*"]])
def test_an_attached_process_is_the_jobs(called, attach):
    called("VLLM::EngineCore")
    assert Scene([GpuProcess(THEIRS)], attach=attach).run().flags == []


@pytest.mark.parametrize(("attach", "outcome"), [([THEIRS], RunnerOutcome.REFUSED), (["*"], RunnerOutcome.BUSY)])
def test_another_users_process_cannot_be_attached(attach, outcome):
    found, reason = Scene([GpuProcess(THEIRS)], attach=attach, only_uid=ANOTHER_UID).stop()
    assert found == outcome and "allow_attaching_others" in reason


def test_a_process_that_cannot_be_seen_is_nobodys_own():
    assert Scene([GpuProcess(2**22)], attach=[2**22], only_uid=os.getuid()).stop()[0] == RunnerOutcome.REFUSED


def test_a_graphics_client_is_remarked_on_and_another_users_is_waited_for():
    scene = Scene([GpuProcess(THEIRS, graphics=True)])
    assert scene.run().flags == ["graphics_client"] and "also draws" in scene.cautions[0]
    assert Scene([GpuProcess(THEIRS, graphics=True)], borrower_uid=ANOTHER_UID).stop()[0] == RunnerOutcome.BUSY


def test_a_gpu_is_not_changed_blind():
    outcome, reason = Scene(None).stop()
    assert outcome == RunnerOutcome.REFUSED and "sudo sweepctl run" in reason
    scene = Scene([])
    scene.run()
    scene.clients = None
    assert scene.stop()[0] == RunnerOutcome.BUSY


@pytest.mark.parametrize("rules", [SharingRules(waits=True), SharingRules(told_to_measure=True, changes_settings=True)])
def test_an_unreadable_list_otherwise_flags_the_run(rules):
    assert Scene(None, rules).run().flags == ["processes_unknown"]


def test_a_stranger_that_comes_and_goes_with_the_first_run_stops_the_sweep(called):
    called("train[0]")
    scene = Scene([])
    assert scene.run(arriving=[GpuProcess(THEIRS)]).flags == ["foreign_process"]
    with pytest.raises(Interrupted, match="came and went") as caught:
        scene.sharing.end_run(scene.end_job)
    assert str(caught.value).endswith('attach = ["train[[]0]"]')
    assert Scene([GpuProcess(THEIRS)], attach=["train[[]0]"]).run().flags == []


@pytest.mark.parametrize(
    ("scene", "flag"),
    [(Scene([], is_first_run=False), "foreign_process"), (Scene([], SharingRules(told_to_measure=True)), "shared_gpu")],
)
def test_it_does_not_stop_a_sweep_that_has_worked_or_was_told_to_measure(scene, flag):
    assert scene.run(arriving=[GpuProcess(THEIRS)]).flags == [flag]
    scene.sharing.end_run(scene.end_job)
    assert scene.clients == [GpuProcess(THEIRS)]


def test_an_attach_that_matches_nothing_draws_a_warning():
    scene = Scene([], attach=["vlm*"])
    scene.run()
    scene.sharing.end_run(scene.end_job)
    assert scene.cautions == ["workload.attach ['vlm*'] matched no process on the GPU."]


def test_the_line_to_add_names_the_script_and_not_its_interpreter():
    assert attach_line([Resident(1, "python3", script="train.py"), Resident(2)]) == 'attach = ["*", "train.py"]'


def test_a_servers_worker_that_ends_while_it_is_looked_at_is_no_stranger(monkeypatch):
    """Its name and its parent can be read until the driver has been asked a second time."""
    lists_read = []
    gpu = SimpleNamespace(clients=lambda: lists_read.append(1) or [GpuProcess(THEIRS)])
    monkeypatch.setattr(neighbours, "_names", lambda _: (["server" if len(lists_read) < 2 else "gone"], None))
    company = Neighbours([gpu], Claims(["server"])).look()
    assert [one.pid for one in company.attached] == [THEIRS] and not company.strangers
