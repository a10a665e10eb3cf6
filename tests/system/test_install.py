"""The install and upgrade blocks of docs/operating.md as they stand, in a mount namespace that keeps their changes.

pip stays offline and finds the dependencies in this interpreter. test_systemd.py has the unit under a real manager.
"""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY, needs_root
from tests.support.manual import blocks
from tests.support.node import BOTH, GATED

PRIVATE_SYSTEM = """
mount -t tmpfs none layers
for folder in /etc /opt /usr/local/bin; do
    mkdir -p layers/upper$folder layers/work$folder
    mount -t overlay none -o lowerdir=$folder,upperdir=$PWD/layers/upper$folder,workdir=$PWD/layers/work$folder $folder
done
mount -t tmpfs none /run
mount -t tmpfs none /var/lib
mkdir -p /etc/systemd/system
"""
SYSTEMCTL = """#!/bin/sh -e
case "$*" in
"enable --now sweepctl" | "start sweepctl")
    $(sed -n 's/^ExecStart=//p' /etc/systemd/system/sweepctl.service) >> /run/daemon.log 2>&1 &
    echo $! > /run/daemon.pid
    until test -S /run/sweepctl/sweepctl.sock; do kill -0 $! || { cat /run/daemon.log; exit 1; }; sleep 0.1; done ;;
"stop sweepctl")
    kill $(cat /run/daemon.pid)
    flock /var/lib/sweepctl/live/daemon.lock true ;;
*) test "$*" = daemon-reload ;;
esac
"""
OFFLINE = {
    "PIP_NO_INDEX": "1",
    "PIP_NO_DEPS": "1",
    "PIP_IGNORE_INSTALLED": "1",
    "PIP_NO_COMPILE": "0",  # pip reads these two as the value of what they negate
    "PIP_NO_BUILD_ISOLATION": "0",
    "PYTHONPATH": sysconfig.get_path("purelib"),
}


@needs_root
def test_a_node_is_installed_and_then_upgraded_in_the_middle_of_a_sweep(machine):
    if any(Path(path).exists() for path in ("/opt/sweepctl", "/etc/sweepctl", "/usr/local/bin/sweepctl")):
        pytest.skip("this machine has an installation of its own")
    root, private = machine.root, ["unshare", "--mount", "sh", "-ec"]
    for folder in ("layers", "bin"):
        (root / folder).mkdir()
    if subprocess.run([*private, PRIVATE_SYSTEM], cwd=root, capture_output=True).returncode:
        pytest.skip("cannot mount an overlay")
    (root / "bin/python3").symlink_to(Path(sys.executable).resolve())
    (root / "bin/systemctl").write_text(SYSTEMCTL)
    (root / "bin/systemctl").chmod(0o755)
    install, upgrade = blocks(REPOSITORY / "docs/operating.md", "sh")[:2]
    script = f"""{PRIVATE_SYSTEM}
cd {REPOSITORY}
{install}
stat -c '%G %a' /run/sweepctl/sweepctl.sock > {root}/socket
(cd {root}; sweepctl submit {machine.spec(GATED, sweep=BOTH)})
until standin show 0 | grep -q '"lock_mhz": *900'; do sleep 0.1; done
{upgrade}
touch {root}/go
sweepctl wait test --json > {root}/status
"""
    env = machine.env | OFFLINE | {"PATH": f"{root}/bin:{machine.library}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    del env["SWEEPCTL_HOME"]
    done = subprocess.run([*private, script], cwd=root, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (root / "socket").read_text() == "sweepctl 660\n"
    assert json.loads((root / "status").read_text())["runs_done"] == 2 and machine.restored()
