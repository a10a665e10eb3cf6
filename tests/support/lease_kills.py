"""Seeded kills of the processes behind a lease, and a count of what they cost the GPU and the job."""

import random
import subprocess
import time
from dataclasses import dataclass

import psutil

from tests.support.chaos import HOLDER, holds_soon
from tests.support.standin import until

JOB = "echo >>starts; until test -e go; do sleep 0.05; done; echo >>ends"
WITH_A_DAEMON = (
    *(["client"], ["daemon"], ["holder"]),
    *(["client", "daemon"], ["client", "holder"], ["daemon", "holder"]),
    ["client", "daemon", "holder"],
)
WITHOUT = (["client"], ["holder"], ["client", "holder"])
EARLY_SHARE = 0.3
"""Of the kills, this share comes while the lease is being granted."""


@dataclass
class Count:
    kills: int = 0
    under_a_setting: int = 0
    slowest_restore_s: float = 0.0
    """Where one of our processes survived."""
    left_changed: int = 0
    jobs_ended: int = 0
    jobs_restarted: int = 0


class LeaseKills:
    def __init__(self, machine, with_daemon, seed=0):
        self._machine, self._random, self.count = machine, random.Random(seed), Count()
        self._daemon = machine.daemon() if with_daemon else None
        self._kinds = list(WITH_A_DAEMON if with_daemon else WITHOUT)

    def run(self, kills):
        for number in range(kills):
            if number % len(self._kinds) == 0:
                self._random.shuffle(self._kinds)
            self._one(self._kinds[number % len(self._kinds)])
        return self.count

    def _lines(self, name):
        path = self._machine.root / name
        return len(path.read_text()) if path.exists() else 0

    def _start(self):
        machine = self._machine
        for name in ("starts", "go", "ends"):
            (machine.root / name).unlink(missing_ok=True)
        words = ("exec", "--gpus", 0, "--clock", 900, "--cap", 300, "--wait", "--", "sh", "-c", JOB)
        client = machine.start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        if self._random.random() < EARLY_SHARE:
            until(lambda: machine.processes(HOLDER), what="the holder's start")
            time.sleep(self._random.uniform(0, 0.2))
        else:
            until(lambda: self._lines("starts"), what="the job's start")
            time.sleep(self._random.uniform(0, 0.6))
        return client

    def _is_back(self):
        return self._machine.restored() and not self._machine.journals()

    def _one(self, victims):
        machine, count = self._machine, self.count
        client = self._start()
        ours = {"client": [psutil.Process(client.pid)], "holder": machine.processes(HOLDER)}
        if self._daemon:
            ours["daemon"] = [psutil.Process(self._daemon.pid)]
        count.kills += 1
        count.under_a_setting += not machine.restored()
        machine.kill([process for victim in victims for process in ours[victim]])
        killed_s = time.monotonic()
        if len(victims) == len(ours):
            machine.cli("restore")  # as the unit's ExecStopPost does
            count.left_changed += not self._is_back()
        else:
            until(lambda: not any(map(_lives, ours["holder"])), what="the holder's end")
            count.left_changed += not holds_soon(self._is_back)
            count.slowest_restore_s = max(count.slowest_restore_s, time.monotonic() - killed_s)
        if "daemon" in victims:
            self._daemon.wait()
            self._daemon = machine.daemon()
        (machine.root / "go").touch()
        client.wait(60)
        until(lambda: not machine.processes(JOB), what="the job's end")
        count.jobs_ended += self._lines("ends") < self._lines("starts")
        count.jobs_restarted += self._lines("starts") > 1
        count.left_changed += not holds_soon(self._is_back)


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
