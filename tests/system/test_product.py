"""The product as a newcomer meets it: the manual's commands, the wheel, and rough conditions."""

import os
import re
import shlex
import sqlite3
import subprocess
import sys
import sysconfig
import tarfile
import termios

import pytest

from tests.conftest import REPOSITORY
from tests.support.manual import REFERENCE, blocks
from tests.support.standin import until


@pytest.mark.parametrize("page", [page for page in REFERENCE if blocks(page, "console")], ids=lambda page: page.name)
def test_the_manual_s_commands_run(machine, page):
    """Blocks marked `console` run as they stand, and `sql` blocks against what they stored."""
    (machine.root / "examples").symlink_to(REPOSITORY / "examples")
    for line in (line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")):
        machine.cli(*shlex.split(line, comments=True)[1:])
    for query in blocks(page, "sql"):
        assert sqlite3.connect(machine.home / "sweepctl.db").execute(query).fetchall()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_outside_the_checkout_it_runs_a_sweep_and_a_tuning(machine, tmp_path, source):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-d", tmp_path], cwd=REPOSITORY, check=True, capture_output=True
    )
    (target,) = tmp_path.glob("*.whl" if source == "wheel" else "*.tar.gz")
    if source == "git":
        subprocess.run(["tar", "xf", target, "--one-top-level=clone", "--strip-components=1"], cwd=tmp_path, check=True)
        subprocess.run(
            "git init -q && git add . && git -c user.name=t -c user.email=t@t commit -qm t",
            shell=True,
            cwd=tmp_path / "clone",
            check=True,
        )
        target = f"git+file://{tmp_path}/clone"
    elif source == "sdist":
        with tarfile.open(target) as archive:
            assert any(name.endswith("tests/support/standin/nvml.c") for name in archive.getnames())
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", target], check=True, capture_output=True)
    (machine.root / "workloads").mkdir()
    # -S keeps the checkout's own installation out of sight.
    env = machine.env | {"PYTHONPATH": f"{tmp_path}/site:{sysconfig.get_path('purelib')}"}
    for words, wanted in (
        (["run", machine.spec(sweep={"graphics_mhz": [900]})], "900 MHz"),
        (
            ["tune", "--gpus", "0", "--report", "tuning.html", "--", "standin", "job", "0", "1", "3000"],
            "Tuning standin",
        ),
    ):
        argv = [sys.executable, "-S", tmp_path / "site/bin/sweepctl", *words]
        done = subprocess.run(argv, env=env, cwd=machine.root, check=True, capture_output=True, text=True)
        assert wanted in done.stdout + done.stderr
    assert "<svg" in (machine.root / "tuning.html").read_text() and machine.restored()
    shipped = (
        "migrations/env.py",
        "deploy/sweepctl.service",
        "include/sweepctl.h",
        "py.typed",
        "report/templates/style.css",
        "../workloads/common.cuh",
    )
    assert (
        all((tmp_path / "site/orchestrator" / name).exists() for name in shipped)
        and not (tmp_path / "site/migrations").exists()
    )


def test_with_no_gpu_nothing_falls_back_to_the_simulator(machine):
    machine.tool("create", 0)
    for words in (["gpus"], ["run", machine.spec()], ["measure", "true"]):
        assert "--simulate" in machine.cli(*words, status=2).stderr
    assert machine.json("doctor", status=1)["checks"][0]["topic"] == "driver"
    assert machine.json("status") == [] and "no sweep" in machine.json("best", "missing", status=2)["error"]


def test_doctor_explains_persistence_and_mig(machine):
    machine.set(persistence=0, mig=1)
    warned = {
        check["topic"] for check in machine.json("doctor")["checks"] if check["level"] == "warn" and check["remedy"]
    }
    assert {"persistence mode", "MIG", "daemon"} <= warned


def test_plan_shows_snapped_values_and_calls(machine):
    plan = machine.json("plan", machine.spec(sweep={"graphics_mhz": [905], "power_limit_w": [400]}))
    assert plan["snapped"] == {"graphics_mhz": [{"asked": 905, "set": 900}]} and plan["runs"] == 2
    assert plan["points"][1]["calls"] == [
        "nvmlDeviceSetPowerManagementLimit(400000)",
        "nvmlDeviceSetGpuLockedClocks(900, 900)",
    ]
    assert plan["restore_calls"] == ["nvmlDeviceSetPowerManagementLimit(650000)", "nvmlDeviceResetGpuLockedClocks()"]


def test_plan_warns_of_whatever_run_would_refuse(machine):
    spec = machine.spec(["no-such-program"], sweep={"graphics_mhz": [900]})
    rights, program = machine.json("plan", spec, env={"SWEEPCTL_READ_ONLY": "1"})["warnings"]
    assert "SWEEPCTL_READ_ONLY" in rights and "no-such-program" in program
    assert "sensors.node" in machine.json("plan", machine.spec(sensors={"node": {}}))["warnings"][0]


def test_a_timeout_of_zero_gives_up_at_once(machine):
    machine.start("run", machine.spec(["sleep", "60"]))
    until(machine.workloads)
    assert "Gave up" in machine.cli("wait", "test", "--timeout", "0", status=1).stderr


def test_the_answer_warns_where_nvidia_smi_has_lost_application_clocks(machine):
    machine.set(driver=595)
    machine.cli("run", machine.spec(sweep={"graphics_mhz": [900], "mechanism": "application"}))
    assert any("may refuse -ac" in note for note in machine.json("best", "test")["notes"])


def test_a_narrow_terminal_gets_whole_words_and_whole_commands_and_no_colour(machine):
    def on_screen(*words):
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 40))
        machine.cli(*words, status=None, stdout=theirs, stderr=theirs, env={"NO_COLOR": "1", "COLUMNS": "40"})
        os.close(theirs)
        with open(ours, "rb", 0) as screen:
            return screen.read(1 << 16).decode().splitlines()

    machine.cli("run", "--simulate", "h100", "--builtin", "stream", "--clocks", "1200", "--repeats", "2")
    lines = [*on_screen("show", "stream"), *on_screen("ping")]
    assert not re.search(r"\x1b\[(3|9)\d", "".join(lines)) and any("`systemctl start sweepctl`" in x for x in lines)
    unstyled = [re.sub(r"\x1b\[[01]m", "", line) for line in lines]
    assert [line.split()[0] for line in unstyled if len(line) > 40 and " " in line.strip()] == ["run:", "apply:"]


def test_no_winner_is_named_among_different_workloads(machine):
    spec = machine.spec(None, workload={"builtin": ["stream", "cg"]}, protocol={"min_measure": 1})
    said = machine.cli("run", spec, "--simulate", "h100").stdout
    assert "workload=cg " in said and "none overall" in said and "leave the GPU" not in said
    machine.cli("report", "test")
    page = (machine.root / "report.html").read_text()
    assert "One answer for each" in page and '"winner":true' not in page
    assert machine.json("best", "test")["one_workload"] is False
    assert "no point meets the limits" in machine.cli("best", "test", "--max-power", "1", status=1).stdout


def test_after_a_run_the_database_is_one_file_that_can_be_copied(machine):
    machine.cli("run", machine.spec())
    assert [path.name for path in machine.home.glob("*.db*")] == ["sweepctl.db"]


def test_workloads_are_listed_with_their_typed_parameters(machine):
    (line,) = [line for line in machine.cli("workloads").stdout.splitlines() if line.startswith("cg ")]
    assert {"iterations:int", "policy:str", "prefetch:bool"} <= set(line.split())


def test_a_closed_pipe_and_shell_completion(machine):
    reader = machine.start("workloads", "--json")
    reader.stdout.close()
    assert reader.stderr.read() == ""
    completing = {"_SWEEPCTL_COMPLETE": "complete_bash", "COMP_WORDS": "sweepctl res", "COMP_CWORD": "1"}
    assert machine.cli(env=completing).stdout.split() == ["resume", "restore"]
