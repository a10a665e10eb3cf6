"""What the caller of a sweep gives and gets: their context, news while it runs, and how it stands at the end."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import SweepctlWarning
from orchestrator.records import Json, State
from orchestrator.results.sources import Source
from orchestrator.status import Status


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def context(**more: Any) -> Json:
    """Where and how workloads are to run for us, as `service.Context` takes it. The socket tells who we are."""
    from orchestrator.processes import Identity

    caller = Identity.of_caller()
    env = {name: value for name, value in caller.env.items() if name and _is_unicode(name + value)}
    run_as = {"uid": caller.uid, "gid": caller.gid, "groups": caller.groups} if caller.uid != os.geteuid() else None
    return {"cwd": caller.cwd, "env": env, "umask": caller.umask, "run_as": run_as, **more}


class Observer:
    """Follows a run. This one is silent, and issues warnings as Python's own."""

    def warn(self, text: str) -> None:
        warnings.warn(text, SweepctlWarning, stacklevel=2)

    def show(self, statuses: list[Status]) -> None:
        """Called ten times a second, from another thread."""


@dataclass
class StudyOutcome:
    """How a study stands once the caller has nothing more to wait for."""

    statuses: list[Status]
    source: Source
    """Where its results are."""
    ran_here: bool = False
    """False if it was complete already, or goes on in the daemon."""
    refused: bool = False
    signal: int | None = None
    """The signal that interrupted it, if one did."""

    @property
    def done(self) -> bool:
        return all(status.state == State.DONE for status in self.statuses)
