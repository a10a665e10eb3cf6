"""What the tests of a shared node have in common: its users, their requests, and a job that waits to be let go."""

import json
import os
import time
from datetime import UTC, datetime

from orchestrator.transport import TIMEOUT_S, Client

BOTH = {"graphics_mhz": [900], "power_limit_w": [400]}
GATED = ["sh", "-c", "until test -e go; do sleep 0.05; done; sleep 0.1"]
LATER = {"start_at": "2100-01-01 00:00"}
RUNNER = "orchestrator.sweep.measuring.runner"
GROUP, FIRST, SECOND = 61000, 61001, 61002
OPEN_TO_USERS = f'socket_group = "{GROUP}"\n'
WE_MAY_HOLD = f"[policy]\nhold_users = [{os.geteuid()}]\n"
"""By default only root may, and anybody can run the tests."""


def go(machine):
    (machine.root / "go").touch()


def the_other_gpu_works(machine):
    machine.reach("done", machine.submit(machine.spec(name="other", gpus=[1], sweep=BOTH)))


def clock_time(in_s):
    return datetime.fromtimestamp(time.time() + in_s, UTC).strftime("%H:%M:%S")


def date_and_time(in_s):
    """A time of day that has passed before a slow machine submits it would mean tomorrow's."""
    return datetime.fromtimestamp(time.time() + in_s, UTC).isoformat(timespec="seconds")


def as_user(machine, uid, groups=(GROUP,)):
    """The options that start a process as this user, in a folder of their own."""
    folder = machine.root / str(uid)
    folder.mkdir(exist_ok=True)
    os.chown(folder, uid, uid)
    return {"user": uid, "group": uid, "extra_groups": list(groups), "cwd": folder}


class User(Client):
    """A member of the socket's group, without a process of their own. Only root can be one."""

    def __init__(self, machine, uid):
        super().__init__(machine.client().path)
        self.uid, self.folder, self._env = uid, as_user(machine, uid)["cwd"], machine.env

    def _connect(self, timeout_s):
        os.setegid(GROUP)
        os.seteuid(self.uid)  # the kernel tells the daemon who we were when we connected
        try:
            return super()._connect(timeout_s)
        finally:
            os.seteuid(0)
            os.setegid(0)

    def connect(self):
        return self._connect(TIMEOUT_S)

    def body(self, spec):
        return {"spec": json.loads(spec.read_text()), "cwd": str(self.folder), "env": self._env}

    def submit(self, spec):
        """Returns the first sweep's id."""
        return self.call("sweeps", body=self.body(spec))["sweeps"][0]["id"]
