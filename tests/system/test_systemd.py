"""The shipped unit, restrictions and all, under a real systemd manager in mount and cgroup namespaces of its own."""

import contextlib
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.conftest import needs_root
from tests.support.standin import UUID_PREFIX, until

MANAGER = Path("/lib/systemd/systemd")
pytestmark = [needs_root, pytest.mark.skipif(not MANAGER.exists(), reason="needs systemd")]
UNIT = "sweepctl.service"
ENTER = 'echo $$ > "$0/cgroup.procs" && exec unshare --mount --cgroup sh -ec "$1"'
# A user manager, run by root: unlike process 1, it starts nothing of the machine's and changes nothing on it.
START = f"""mount -t tmpfs none /run; mkdir -p /run/systemd/system
mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
exec {MANAGER} --user --unit=empty.target --log-target=console"""
MODPROBE = """#!/bin/sh
echo "$@" $(grep Seccomp_filters /proc/self/status) > {record}
exit 1
"""
USER = 61001
OPENAT2 = "import ctypes; assert ctypes.CDLL(None).syscall(437, -100, b'.', bytes(24), ctypes.c_size_t(24)) >= 0"
EVERYDAY = {
    "openat2": f"{sys.executable} -c {shlex.quote(OPENAT2)}",
    "tar": "mkdir -p shared && chmod g+s shared && tar cf shared.tar shared && rmdir shared && tar xpf shared.tar",
    "a rootless container": "unshare --map-root-user --pid --fork --mount-proc --uts hostname inside",
    "a setuid program": "grep -q 'NoNewPrivs:.0' /proc/self/status",
    "setarch": "setarch -R true",
}


@pytest.fixture
def cgroup(machine):
    roots = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    own = [line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::/")]
    try:
        folder = Path(tempfile.mkdtemp(prefix="sweepctl-test-", dir=Path(roots[0], own[0])))
    except (OSError, IndexError):
        pytest.skip("cannot make a control group")
    yield folder
    machine.kill(machine.processes())

    def removed():
        for inner, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(inner)
        return not folder.exists()

    until(removed)


@pytest.fixture
def systemctl(cgroup, machine):
    if subprocess.run(["unshare", "--mount", "--cgroup", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    units = machine.root / "units"
    units.mkdir()
    for target in ("empty", "basic"):
        (units / f"{target}.target").write_text("[Unit]\nDescription=Nothing\n")
    # Nothing listens for the journal here.
    more = f"[Service]\nStandardOutput=append:{machine.root}/daemon.log\n"
    more += f"ExecSearchPath={units}:/usr/bin:/bin\n"
    (units / "nvidia-modprobe").write_text(MODPROBE.format(record=machine.root / "modprobe"))
    (units / "nvidia-modprobe").chmod(0o755)
    more += f"Environment=SWEEPCTL_SETTER_UUID_PREFIX={UUID_PREFIX}\n"
    (units / UNIT).write_text(machine.cli("deploy", UNIT).stdout + more)
    folders = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(machine.root))
    env = machine.env | folders | {"XDG_RUNTIME_DIR": "/run", "SYSTEMD_UNIT_PATH": str(units)}
    with (machine.root / "daemon.log").open("a") as log:
        manager = subprocess.Popen(["sh", "-c", ENTER, cgroup, START], env=env, stdout=log, stderr=log)
    machine.started.append(manager)

    def call(*words):
        argv = ["nsenter", f"--mount=/proc/{manager.pid}/ns/mnt", "systemctl", "--user", *words]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + (machine.root / "daemon.log").read_text()
        return done.stdout.strip()

    until(lambda: manager.poll() is not None or Path(f"/proc/{manager.pid}/root/run/systemd/private").exists())
    if manager.poll() is not None:
        pytest.skip(f"systemd cannot run here: {(machine.root / 'daemon.log').read_text()[-200:]}")
    return call


def test_the_unit_restores_after_a_kill_and_after_a_stop_and_then_finishes(machine, systemctl):
    systemctl("start", UNIT)
    script = "until test -e go; do sleep 0.05; done; sleep 0.15"
    machine.submit(machine.spec(["sh", "-c", script], sweep={"graphics_mhz": [900], "power_limit_w": [400]}))
    machine.wait_until_changed()
    calls = len(machine.calls())
    machine.kill(machine.processes("sweepctl daemon") + machine.processes("orchestrator.sweep.measuring.runner"))
    until(lambda: systemctl("show", "--value", "-p", "SubState", UNIT) == "auto-restart")
    assert machine.calls()[calls : calls + 2] == ["ResetGpuLockedClocks 0 0", "SetPowerManagementLimit 650000 0"]
    machine.wait_until_changed()
    systemctl("stop", UNIT)
    assert machine.restored() and not machine.workloads() and not machine.journals()
    assert systemctl("show", "--value", "-p", "Result", UNIT) == "success"
    (machine.root / "go").touch()
    systemctl("start", UNIT)
    machine.reach("done")
    assert [row["verdict"] for row in machine.rows()] == ["valid"] * 2 and machine.restored()


def test_a_workload_can_do_in_the_unit_what_its_user_can_do_outside(machine, systemctl):
    folder = machine.root / "user"
    folder.mkdir()
    os.chown(folder, USER, USER)
    script = "".join(f"({command}) && echo {name}\n" for name, command in EVERYDAY.items())
    (folder / "try").write_text(script)
    outside = subprocess.run(["sh", "try"], cwd=folder, user=USER, group=USER, capture_output=True, text=True).stdout
    systemctl("start", UNIT)
    job = ["sh", "-c", "sh try > worked; ulimit -n > files; cat /proc/self/status > status; sleep 0.15"]
    body = {"spec": json.loads(machine.spec(job).read_text()), "cwd": str(folder), "env": machine.env}
    machine.client().call("sweeps", body=body | {"run_as": {"uid": USER, "gid": USER, "groups": []}})
    machine.reach("done")
    assert (folder / "worked").read_text() == outside and "tar" in outside

    limits = systemctl("show", "-p", "LimitMEMLOCKSoft,LimitNOFILESoft,TasksMax", UNIT).split()
    assert sorted(limits) == ["LimitMEMLOCKSoft=infinity", "LimitNOFILESoft=131072", "TasksMax=infinity"]
    assert int((folder / "files").read_text()) >= min(131072, resource.getrlimit(resource.RLIMIT_NOFILE)[1])

    *arguments, _, its_filters = (machine.root / "modprobe").read_text().split()
    jobs_filters = (folder / "status").read_text().split("Seccomp_filters:")[1].split()[0]
    assert arguments == ["-c0", "-u"] and int(its_filters) < int(jobs_filters)
