"""Following a task page of the manual in a shell, on stand-in GPUs and with stand-ins for the programs that it names."""

import datetime
import shlex
import socket
import subprocess
import sys

from orchestrator import boot
from tests.conftest import REPOSITORY
from tests.support.manual import TASKS, blocks
from tests.support.standin import HERE

JOBS = f"{sys.executable} {HERE / 'jobs.py'}"
PROGRAMS = {
    "sweepctl": f'exec {shlex.join(boot.command("orchestrator.cli"))} "$@"',
    "sudo": 'exec "$@"',
    "python": f'exec {JOBS} steps "$JOB_S"',
    "vllm": f'exec {JOBS} serve "$PORT" "$JOB_S" 8 25',
    "ollama": f'exec {JOBS} answer "$JOB_S"',
}
"""Nothing here has more rights than the test has, so the service lets the test's own user make holds."""


class Task:
    def __init__(self, machine, name, job_s, quickly=True):
        """Each job lasts `job_s` at the top clock. `quickly` takes the waits out of the page's sweeps and the service."""
        self._machine, self._page, self._quickly = machine, TASKS / f"{name}.md", quickly
        self.lines = [
            line[2:] for block in blocks(self._page, "console") for line in block.splitlines() if line.startswith("$ ")
        ]
        self.printed = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = str(listener.getsockname()[1])
        (programs := machine.root / "programs").mkdir()
        for program, script in PROGRAMS.items():
            (programs / program).write_text(f"#!/bin/sh\n{script}\n")
            (programs / program).chmod(0o755)
        (machine.root / "train.py").touch()
        machine.env |= {"PATH": f"{programs}:{machine.env['PATH']}", "JOB_S": str(job_s), "PORT": self._port}
        for spec in blocks(self._page, "toml"):
            protocol = '[protocol]\nsettle = "0s"\nmin_measure = "0s"\nwarmup_runs = 0\n' if quickly else ""
            (machine.root / "study.toml").write_text(spec + protocol)
        self._install()

    def _install(self):
        """What `deploy --install` leaves running. It has tests of its own."""
        config = (REPOSITORY / "deploy/config.toml").read_text().replace("\nsocket_group", "\n# socket_group")
        config = config.replace('# hold_users = ["operator"]', f"hold_users = [{self._machine.root.stat().st_uid}]")
        self._machine.configure(config.replace('# min_job_time = "2m"', 'min_job_time = "1s"' * self._quickly))
        self._machine.daemon()

    def _for_here(self, line):
        line = line.replace("/etc/sweepctl", str(self._machine.home)).replace("8000", self._port)
        line = line.replace("2027-01", f"{datetime.date.today():%Y-%m}")
        quick = "--set protocol.settle=0s --set protocol.min_measure=0s --within 25s"
        return line.replace("--within 10m", quick) if self._quickly else line

    def follow(self, through=None):
        """Runs the next commands, up to the first that has these words, or else all. Returns what they printed."""
        first = len(self.printed)
        for line in self.lines[first:]:
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
            done = subprocess.run(
                self._for_here(line), shell=True, env=self._machine.env, cwd=self._machine.root, **output
            )
            assert done.returncode == 0, f"{line}\n{done.stdout}"
            self.printed.append(done.stdout)
            if through and through in line:
                break
        return "".join(self.printed[first:])
