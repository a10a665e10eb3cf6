"""One attempt at a run, with what is stored beside it."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from orchestrator.records import Run, Sample
from orchestrator.sweep.metrics import Output
from orchestrator.sweep.search.history import Step


@dataclass
class Result:
    run: Run
    samples: Callable[[], Iterable[Sample]] = tuple
    """Valid until the next run begins."""
    outputs: list[Output] = field(default_factory=list)


def blank_run(step: Step) -> Run:
    run = Run(step.repeat, step.attempt, step.stage, baseline=step.point.setting.untouched, params=step.point.params)
    run.setting = step.point.setting
    return run


def run_name(run: Run) -> str:
    """A file name for one attempt."""
    key = run.point.key.encode(errors="replace")
    return f"{zlib.crc32(key):08x}{zlib.adler32(key):08x}-{run.repeat}-{run.attempt}"
