"""Two unprivileged users against a root daemon."""

import subprocess
import sys

import pytest

from orchestrator.errors import DeniedError
from tests.conftest import REPOSITORY, needs_root
from tests.support.borrower import borrower
from tests.support.node import FIRST, GROUP, SECOND, User, as_user
from tests.support.standin import until

pytestmark = needs_root


@pytest.fixture
def node(machine):
    probe = [sys.executable, "-c", f"import typer; open({str(REPOSITORY / 'README.md')!r})"]
    try:
        subprocess.run(probe, check=True, capture_output=True, **as_user(machine, FIRST))
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("other users cannot read this interpreter or checkout")
    machine.configure(
        f'socket_group = "{GROUP}"\n[sensors.node]\ncommand = ["sh", "-c", "echo 1$(id -u)"]\nperiod = "50ms"'
    )
    machine.daemon()
    return machine


def test_work_runs_as_its_submitter_and_only_they_control_it(node):
    first, second = as_user(node, FIRST, (GROUP, 61005)), as_user(node, SECOND)
    script = "(id -u; id -g; id -G; pwd; echo $MINE) > who; touch {run_dir}/x; until test -e go; do sleep 0.05; done; sleep 0.5"
    spec = node.spec(
        ["sh", "-c", script],
        sweep={"graphics_mhz": [900]},
        sensors={"node": {}},
        schedule={"on_end": ["touch", "ended"]},
    )
    node.cli("submit", spec, env={"MINE": "mine"}, **first)
    who = first["cwd"] / "who"
    until(lambda: who.exists() and "mine" in who.read_text())
    assert who.read_text().split() == [str(FIRST)] * 3 + [str(GROUP), "61005", str(first["cwd"]), "mine"]
    for command in ("cancel", "pause", "resume", "logs"):
        assert "belongs to" in node.cli(command, "test", status=2, **second).stderr
    assert node.json("status", "test", **second)["state"] == "running"
    checkup = node.cli("doctor", status=None, **borrower(node, SECOND)).stdout
    assert "the daemon sets GPU 1" in checkup and "will be created" not in checkup
    assert "may not use" in node.cli("ping", status=2, **as_user(node, SECOND, ())).stderr
    (first["cwd"] / "go").touch()
    node.cli("wait", "test", **first)
    assert {row["node_power_w"] for row in node.json("export", "test", **second)} == {
        10
    }  # the site's sensor ran as root
    assert "900 MHz" in node.cli("logs", "test", **first).stdout and node.restored()
    until((first["cwd"] / "ended").exists)
    assert (first["cwd"] / "ended").stat().st_uid == FIRST


def test_root_opens_no_path_that_a_user_names(node):
    first, secret = as_user(node, FIRST), node.root / "secret"
    secret.mkdir(mode=0o700)
    (secret / "inner").mkdir()
    (secret / "inner/number").write_text("42")
    touching = subprocess.Popen(
        ["sh", "-c", f"while :; do touch {secret}/inner/number; sleep 0.02; done"], env=node.env
    )
    workloads = (
        {"metrics": {"x": {"file": f"{secret}/inner/number", "regex": r"(\d+)"}}},
        {"cwd": f"{secret}/inner", "setup": ["true"]},
    )
    for workload in workloads:
        node.cli("submit", node.spec(workload=workload), **first)
        node.cli("wait", "test", status=1, **first)
        assert all(row.get("x") is None and row["verdict"] == "invalid" for row in node.json("export", "test", "--all"))
    touching.kill()
    assert "cannot enter" in node.json("status", "test", **first)["reason"]
    assert "cannot enter" not in node.json("status", "test", **as_user(node, SECOND))["reason"]
    claim = f"""
from pathlib import Path
from orchestrator.transport import Client
Client(Path("{node.home}/sweepctl.sock")).call("sweeps", body={{"spec": {{}}, "run_as": {{"uid": 0, "gid": 0, "groups": []}}}})
"""
    assert "Only root" in subprocess.run([sys.executable, "-c", claim], capture_output=True, text=True, **first).stderr


@pytest.mark.parametrize("command", ["run", "submit"])
def test_under_sudo_work_runs_as_the_caller(node, command):
    folder = as_user(node, FIRST)["cwd"]
    node.cli(
        command,
        node.spec(["sh", "-c", "id -u > who; sleep 0.1"]),
        cwd=folder,
        env={"SUDO_UID": str(FIRST), "SUDO_GID": str(FIRST)},
    )
    node.reach("done")
    assert (folder / "who").read_text() == f"{FIRST}\n"


def test_marks_arrive_although_the_home_is_closed_to_the_user(node):
    closed, folder = node.root / "closed", as_user(node, FIRST)["cwd"]
    closed.mkdir(mode=0o700)
    spec = node.spec(
        ["sh", "-c", 'sleep 0.1; echo metric 7 steps > "$SWEEPCTL_MARKS"'],
        workload={"metrics": {"steps": {"reported": True}}},
    )
    env = {"SUDO_UID": str(FIRST), "SUDO_GID": str(FIRST), "SWEEPCTL_HOME": str(closed)}
    node.cli("run", spec, cwd=folder, env=env)
    assert node.json("export", "test", env=env)[0]["steps"] == 7


def test_two_users_hold_leases_and_neither_touches_the_other_or_passes_policy(node):
    node.configure(f'socket_group = "{GROUP}"\n[policy]\nmin_graphics_mhz = 600')
    first, second = borrower(node, FIRST), borrower(node, SECOND)
    job = ("sh", "-c", "id -u > who; until test -e go; do sleep 0.05; done")
    jobs = [
        node.start("exec", "--gpus", gpu, "--clock", 900 + 300 * gpu, "--summary", "s.json", "--", *job, **user)
        for gpu, user in enumerate((first, second))
    ]
    until(lambda: all((user["cwd"] / "who").exists() for user in (first, second)))
    assert [node.controls(gpu)["lock_mhz"] for gpu in (0, 1)] == [900, 1200]
    leases = {lease["owner"]: lease["id"] for lease in node.json("status", "--leases", **second)}
    assert "Only they or root" in node.cli("cancel", leases[str(FIRST)], status=2, **second).stderr
    with pytest.raises(DeniedError, match="Only they or root"):
        User(node, SECOND).call("leases", leases[str(FIRST)], "setting", body={"setting": {"graphics_mhz": 600}})
    with pytest.raises(DeniedError, match="policy"):
        User(node, FIRST).call("leases", leases[str(FIRST)], "setting", body={"setting": {"graphics_mhz": 450}})

    intruder = subprocess.Popen(["sleep", "600"], **second | {"env": node.env})
    node.add_client(intruder.pid, gpu=0)
    until(node.restored)
    calls = node.calls()
    assert "in use by" in node.cli("exec", "--gpus", 0, "--cap", 300, "--", "true", status=2, **first).stderr
    assert "policy" in node.cli("exec", "--gpus", 0, "--clock", 450, "--", "true", status=2, **second).stderr
    assert node.calls() == calls
    node.cli("exec", "--gpus", 0, "--cap", 300, "--", "true", **second)  # the process there is their own
    intruder.kill()
    intruder.wait()

    for user in (first, second):
        (user["cwd"] / "go").touch()
    assert ["the job runs on" in node.finish(process).stderr for process in jobs] == [True, False]
    assert (first["cwd"] / "who").read_text() == f"{FIRST}\n" and node.controls(1)["lock_mhz"] == 0
    assert {total["user"] for total in node.json("savings", **first)["by_user"]} == {str(FIRST), str(SECOND)}
