"""What a new user is told on asking for help, mistyping a command, or meeting a busy GPU."""

import re
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app, lease_board
from orchestrator.errors import InputError
from orchestrator.gpu.backend import backend_for
from orchestrator.job.launcher import check_command
from orchestrator.leases.leasing import numbered
from orchestrator.leases.records import Account, LeaseKind, LeaseRecord
from orchestrator.leases.spool import LeaseSpool, SpooledLease
from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.records import State


def lease_of_age(age_s):
    return LeaseRecord("l1", "job", LeaseKind.TUNE, State.RUNNING, "ada", "node", "GPU-1", time.time() - age_s)


@pytest.mark.parametrize("words", [["tune"], ["compare"], ["plot"], ["run"], ["db", "backup"]])
def test_help_names_no_python_type(words):
    shown = CliRunner().invoke(build_app(*words[:1]), [*words, "--help"]).stdout
    assert "Options:" in shown and not re.search(r"<(list|str|int|float|path|Path)|\{[A-Z]", shown)


@pytest.mark.parametrize(
    ("name", "mode", "remedy"),
    [("train.py", 0o644, "`python train.py`"), ("solver", 0o755, "./solver"), ("job.sh", 0o644, "interpreter")],
)
def test_a_file_that_is_no_program_gets_its_own_remedy(tmp_path, monkeypatch, name, mode, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch(mode)
    with pytest.raises(InputError, match=re.escape(remedy)):
        check_command([name])


def test_a_busy_gpu_is_named_by_its_number_and_the_others_are_offered():
    gpus = backend_for("h100").survey(wanted=[0, 1])
    refusal = InputError(f"{gpus[1].uuid} is taken.", gpu=gpus[1].uuid)
    assert str(numbered(refusal, gpus[1:])) == f"GPU 1 ({gpus[1].uuid}) is taken."
    assert str(numbered(refusal, gpus)).endswith("name its own with --gpus.")
    assert str(numbered(InputError("--for: too short."), gpus)) == "--for: too short."


@pytest.mark.parametrize(("age_s", "on_disk_j"), [(6, 5.0), (600, None)])
def test_a_young_lease_has_its_account_written_sooner(tmp_path, age_s, on_disk_j):
    book, page = LeaseSpool(Home.at(tmp_path)), SpooledLease(lease_of_age(age_s), 0, None, ProcessId.ours())
    book.enter(page)
    page.written_s -= 10
    page.record.account = Account(energy_j=5.0)
    book.enter(page, at_once=False)
    assert LeaseSpool(Home.at(tmp_path)).read_others()[0].record.account.energy_j == on_disk_j


def test_a_lease_that_has_ended_shows_its_mean_power():
    running = replace(lease_of_age(10), account=Account(time_s=10, energy_j=4000, power_w=70))
    assert lease_board.line(running).endswith("70 W")
    assert lease_board.line(replace(running, ended_at=time.time())).endswith("400 W")
