"""Custody and its journal, on a simulated card."""

import contextlib
import json
import os
import shutil
from dataclasses import replace

import pytest

from orchestrator.clock import VirtualClock
from orchestrator.gpu import journal as journals
from orchestrator.gpu import undoing
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import GpuError, RefusedError
from orchestrator.gpu.journal import BusyError, DamagedJournalError, Entry, Journal, boot_id
from orchestrator.gpu.recovery import RestoreState, exclusive, restore_here
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.gpu.undoing import RestoreError, recover
from orchestrator.records import Setting

TOKEN = "0123456789abcdef"
CLOCK = Setting(graphics_mhz=900)
NO_SUCH_PID = 2**22 + 1


class RecordingGpu(SimulatedGpu):
    def __init__(self):
        super().__init__("h100", 0, VirtualClock(), seed=0)
        self.calls, self.error = [], None

    def write(self, control, value):
        self.calls.append((control, value))
        if self.error:
            raise self.error
        super().write(control, value)

    def meddle(self, control, value):
        super().write(control, value)


@pytest.fixture
def gpu():
    gpu = RecordingGpu()
    gpu.meddle("power_limit", (650_000,))
    return gpu


@pytest.fixture
def journal(gpu):
    journal = Journal(gpu.info.uuid)
    yield journal
    journal.unlock()


@pytest.fixture(autouse=True)
def ended(monkeypatch):
    """The tokens whose processes would have been killed."""
    tokens = []
    monkeypatch.setattr(undoing, "end_marked", tokens.append)
    return tokens


@pytest.mark.parametrize(
    "spoil", [lambda path: shutil.rmtree(path.parent), lambda path: path.write_text("{")], ids=["deleted", "cut"]
)
def test_a_journal_that_is_spoilt_under_its_holder_is_written_again_before_the_next_setting(gpu, journal, spoil):
    found = gpu.controls()
    custody = Custody(gpu, journal, TOKEN)
    custody.apply(Setting(power_limit_w=400))
    spoil(journal.path)
    custody.apply(Setting(power_limit_w=300))
    assert recover(gpu, journal, 0) and gpu.controls() == found


def test_what_the_job_changed_is_put_back_between_runs_and_after_its_teardown(gpu, journal):
    told = []
    custody = Custody(gpu, journal, TOKEN, report=told.append)
    custody.apply(CLOCK)
    gpu.meddle("power_limit", (680_000,))
    custody.apply(CLOCK)
    assert gpu.controls() == custody.found
    custody.restore()
    gpu.meddle("application_clocks", (1593, 600))
    custody.release()
    assert gpu.controls() == custody.found and not journal.path.exists()
    assert gpu.calls[-1] == ("application_clocks", None)
    assert [text.partition("changed the ")[2] for text in told] == [
        "power limit from 650 W to 680 W. It was put back.",
        "application clocks from 2619, 1980 MHz to 1593, 600 MHz. It was put back.",
    ]


def test_nothing_is_written_just_in_case(gpu, journal):
    custody = Custody(gpu, journal, TOKEN)
    custody.apply(Setting())
    custody.restore()
    custody.release()
    assert gpu.calls == []


@pytest.mark.parametrize("known_beforehand", [True, False])
def test_without_the_right_a_change_is_reported_and_left(gpu, journal, known_beforehand):
    if known_beforehand:
        gpu.info.refusal = "SWEEPCTL_READ_ONLY is set"
    gpu.error, told = RefusedError("needs root"), []
    custody = Custody(gpu, journal, TOKEN, report=told.append)
    gpu.meddle("power_limit", (680_000,))
    custody.apply(Setting())
    custody.restore()
    custody.release()
    assert len(told) == 1 and "left so" in told[0] and not journal.path.exists()
    assert len(gpu.calls) == (0 if known_beforehand else 1)


def test_a_put_back_that_fails_keeps_the_journal(gpu, journal):
    custody = Custody(gpu, journal, TOKEN)
    gpu.meddle("power_limit", (680_000,))
    gpu.error = GpuError("unknown error")
    with pytest.raises(RestoreError, match="NOT restored"):
        custody.restore(retry_s=0)
    custody.release()
    assert journal.read().undo == {"power_limit": (650_000,)}


@pytest.mark.parametrize(("setting", "is_known"), [(Setting(power_limit_w=400), True), (CLOCK, False)])
def test_a_card_that_fails_every_write_is_restored_only_if_it_can_be_seen_not_to_have_changed(
    gpu, journal, setting, is_known
):
    custody, gpu.error = Custody(gpu, journal, TOKEN), GpuError("unknown error")
    with pytest.raises(GpuError, match="unknown error"):
        custody.apply(setting)
    with contextlib.nullcontext() if is_known else pytest.raises(RestoreError, match="NOT restored"):
        custody.restore(retry_s=0)
    custody.release()
    assert gpu.controls() == custody.found and journal.path.exists() != is_known


@pytest.mark.parametrize(("setting", "limit_mw"), [(CLOCK, 650_000), (Setting(), 680_000)])
def test_after_a_kill_only_a_holder_that_changed_something_has_other_knobs_put_back(gpu, journal, setting, limit_mw):
    Custody(gpu, journal, TOKEN).apply(setting)
    gpu.meddle("power_limit", (680_000,))
    assert recover(gpu, journal, retry_s=0) == (not setting.untouched)
    assert gpu.controls().values["power_limit"] == (limit_mw,) and not journal.path.exists()


def test_a_holder_without_a_token_has_no_process_ended(gpu, journal, ended):
    Custody(gpu, journal, None).apply(CLOCK)
    assert recover(gpu, journal, retry_s=0)
    assert ended == [] and gpu.calls[-1] == ("graphics_lock", None)


@pytest.mark.parametrize("token", ["", "a", " " * 20, 7, [], TOKEN])
def test_only_a_real_token_ends_processes_and_the_settings_return_either_way(gpu, journal, ended, token):
    journal.path.write_text(json.dumps({"boot_id": boot_id(), "token": token, "undo": {"power_limit": [650_000]}}))
    assert recover(gpu, journal, retry_s=0)
    assert gpu.calls == [("power_limit", (650_000,))]
    assert ended == ([TOKEN] if token == TOKEN else [])


def test_custody_refuses_a_token_that_could_match_anyone(gpu, journal):
    with pytest.raises(ValueError, match="no token"):
        Custody(gpu, journal, "")


def test_every_truncation_of_a_journal_is_a_clear_error_that_frees_the_lock(gpu, journal):
    journal.write(Entry(boot_id(), TOKEN, {"power_limit": (650_000,), "graphics_lock": None}))
    whole = journal.path.read_bytes()
    wrong = [
        b"[]",
        b"null",
        b"\xff\xfe",
        *(whole.replace(b"[650000]", bad) for bad in (b"[]", b'["1"]', b"5", b"null")),
    ]
    for content in [whole[:length] for length in range(len(whole))] + wrong + [whole.replace(b"_lock", b"_flock")]:
        journal.path.write_bytes(content)
        with pytest.raises(DamagedJournalError, match="delete the file"):
            Custody(gpu, journal, TOKEN)
    report = restore_here(gpu.info.uuid, retry_s=0)
    assert report.state == RestoreState.FAILED and str(journal.path) in report.message
    assert gpu.calls == [] and journal.path.exists()


def test_a_card_under_a_temporary_setting_is_described_by_its_own_values(gpu, journal):
    Custody(gpu, journal, TOKEN, "application").apply(Setting(900, 1593, 250))
    now = replace(gpu.info, power_limit_w=250, application_clocks_mhz=[1593, 900], memory_mhz=1593)
    described = journals.without_temporary_changes(now, journals.own_values(now))
    assert described == replace(gpu.info, power_limit_w=650, temporarily_changed=True)


@pytest.mark.parametrize(
    ("writer_pid", "dead_token", "state", "abandoned"),
    [
        (os.getpid(), None, RestoreState.BUSY, False),
        (NO_SUCH_PID, None, RestoreState.BUSY, True),
        (None, TOKEN, RestoreState.BUSY, True),
        (os.getpid(), "another-token", RestoreState.CLEAN, False),
        (NO_SUCH_PID, "another-token", RestoreState.BUSY, True),
    ],
    ids=["live holder", "dead holder", "dead holder by token", "next holder", "next holder died too"],
)
def test_a_locked_gpu_is_told_apart_by_whose_journal_it_has(
    journal, monkeypatch, writer_pid, dead_token, state, abandoned
):
    monkeypatch.setattr("orchestrator.gpu.recovery.LOCK_TIMEOUT_S", 0)
    journal.lock()
    journal.write(Entry(boot_id(), TOKEN, {"graphics_lock": None}, pid=writer_pid))
    report = restore_here(journal.uuid, 0, dead_token)
    assert (report.state, report.abandoned, report.holder_pid) == (state, abandoned, os.getpid())
    assert f"process {os.getpid()}" in report.message and journal.path.exists()


def test_exclusive_use_names_who_is_in_the_way(journal):
    with exclusive(journal.uuid), pytest.raises(BusyError, match=f"process {os.getpid()}"):
        journal.lock()
    journal.lock()
