"""How a runner changes its GPUs: with custody of its own, or through the lease of `borrowing_runner.py`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Controls, Gpu, RefusedError
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.undoing import RestoreError
from orchestrator.gpu.writes import Writes
from orchestrator.records import Setting
from orchestrator.spec.model import Spec
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.messages import RunnerOrder


class AppliedToGpu(NamedTuple):
    """One GPU just after a run's setting was written."""

    gpu: Gpu
    writes: Writes
    controls: Controls
    found: Controls
    """As it was before the sweep."""
    baseline_has_moved: Callable[[], bool]
    """Whether someone else has set a limit or a lock since then."""


class Setter(Protocol):
    """All the GPUs of one sweep."""

    def apply(self, setting: Setting) -> list[AppliedToGpu]: ...

    def restore(self) -> None: ...

    def confirm(self) -> None:
        """Raise Interrupted if the GPUs may have been taken back during the run that has just ended."""


TakeGpus = Callable[[RunnerOrder, Channel, Sequence[Gpu], Spec, contextlib.ExitStack], Setter]
"""Gives the right to change these GPUs, until the stack unwinds."""


class OwnSetter:
    """The runner calls the setters itself."""

    def __init__(self, custodies: Sequence[Custody]) -> None:
        self._custodies = custodies

    def apply(self, setting: Setting) -> list[AppliedToGpu]:
        return [
            AppliedToGpu(one.gpu, one.apply(setting), one.gpu.controls(), one.found, one.baseline_has_moved)
            for one in self._custodies
        ]

    def restore(self) -> None:
        """Try each GPU once, then retry those that failed, so that one that is stuck does not hold up the others."""
        stuck = []
        for custody in self._custodies:
            with contextlib.suppress(RestoreError):
                custody.restore(retry_s=0)
        for custody in self._custodies:
            try:
                custody.restore()
            except RestoreError as error:
                stuck.append(str(error))
        if stuck:
            raise RestoreError(" ".join(stuck))

    def confirm(self) -> None:
        """Nobody can take custody away."""


def take_custody(
    order: RunnerOrder, channel: Channel, gpus: Sequence[Gpu], spec: Spec, stack: contextlib.ExitStack
) -> Setter:
    for gpu in gpus:
        if spec.changes_settings and gpu.info.refusal:
            raise RefusedError(f"{gpu.info}: {gpu.info.refusal}.")
    custodies = []
    for gpu in gpus:
        journal, return_lock_mhz = Journal(gpu.info.uuid), order.config.policy.return_lock_mhz
        custody = Custody(
            gpu, journal, order.token, spec.sweep.mechanism, return_lock_mhz, channel.beat, channel.caution
        )
        stack.callback(custody.release)
        custodies.append(custody)
    return OwnSetter(custodies)
