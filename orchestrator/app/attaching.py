"""A job that was already running when we came. It is only looked at, and never gets a signal from us."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Sequence
from typing import Self

import psutil

from orchestrator.clock import Clock
from orchestrator.errors import InputError
from orchestrator.gpu.device import Gpu
from orchestrator.processes import alive
from orchestrator.users import caller_uid

LARGEST_PID = 1 << 22
LEAVING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class RunningJob:
    def __init__(self, pid: int) -> None:
        missing = InputError(f"--pid: there is no process {pid}. `nvidia-smi` lists those that use a GPU.")
        if not 0 < pid <= LARGEST_PID:
            raise missing
        try:
            self._process = psutil.Process(pid)
            self.command = self._process.cmdline() or [self._process.name()]
            self._is_callers = self._process.uids().real == caller_uid()
        except psutil.Error:
            raise missing from None
        if not alive(self._process):
            raise missing
        self._leave_at_s = math.inf

    def _family(self) -> set[int]:
        """A launcher such as torchrun leaves the GPUs to its children."""
        with contextlib.suppress(psutil.Error):
            return {self._process.pid, *(child.pid for child in self._process.children(recursive=True))}
        return {self._process.pid}

    @property
    def foreign_pids(self) -> list[int]:
        """What a lease must be told, lest it take the job for another user's."""
        return [] if self._is_callers else [self._process.pid]

    def gpus_among(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        family = self._family()
        used = [gpu for gpu in gpus if any(client.pid in family for client in gpu.clients() or ())]
        if not used:
            raise InputError(
                f"--pid: no GPU lists process {self._process.pid} or a child of it. If it has yet to start its work, "
                "or runs in a container, name its GPUs with --gpus."
            )
        return used

    def follow(self, duration_s: float | None) -> Self:
        """From now on Ctrl-C ends the waiting, as does the passing of this time."""
        if duration_s is not None:
            self._leave_at_s = time.monotonic() + duration_s
        self._signals_fd, waking_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waking_fd, warn_on_full_buffer=False)
        for number in LEAVING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        return self

    def wait(self, timeout_s: float) -> bool:
        """True once the job has ended, or we are to leave it."""
        signalled = Clock().wait(min(timeout_s, self._leave_at_s - time.monotonic()), [self._signals_fd])
        return bool(signalled) or time.monotonic() >= self._leave_at_s or not alive(self._process)
