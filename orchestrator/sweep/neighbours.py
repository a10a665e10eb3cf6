"""Telling our own processes on a GPU from other people's."""

import os
from collections.abc import Callable, Sequence

import psutil

from orchestrator import processes
from orchestrator.gpu.device import Gpu

_FIRST_PID_NAMESPACE = 4026531836


class Neighbours:
    def __init__(self, gpus: Sequence[Gpu], ours_running: Callable[[], bool]) -> None:
        self._gpus, self._ours_running = gpus, ours_running
        self._ours: set[int] = set()
        self._theirs: set[int] = set()
        self._in_container = os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE

    def present(self) -> set[int]:
        """The foreign processes on the GPUs now."""
        listed = {pid for gpu in self._gpus for pid in gpu.processes()}
        self._ours &= listed
        self._theirs &= listed
        if unknown := listed - self._ours - self._theirs:
            family = {process.pid for process in processes.descendants()} | {os.getpid()}
            for pid in sorted(unknown):
                # In a container the driver may list our own workload under its number outside, which we cannot see.
                unseen = not psutil.pid_exists(pid) and self._in_container and self._ours_running()
                if pid in family or (unseen and len(self._ours) < len(family) - 1):
                    self._ours.add(pid)
                elif any(pid in gpu.processes() for gpu in self._gpus):  # or it was ours, and has just ended
                    self._theirs.add(pid)
        return set(self._theirs)
