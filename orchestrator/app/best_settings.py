"""Whether a study's answer may be applied to the cards at hand."""

import re
from collections.abc import Callable, Sequence

from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.app.recommending import Recommended, recommended_for, recommended_together
from orchestrator.errors import InputError
from orchestrator.gpu.device import GpuInfo
from orchestrator.lease.records import LeaseRecord
from orchestrator.records import Sweep
from orchestrator.results.sources import Found, study_to_apply

GROUP_SEPARATOR = " + "
"""Between the names of the cards that one sweep measured together."""


def _model(name: str) -> str:
    """Drivers differ in whether a name starts with the maker's."""
    return re.sub(r"[^a-z0-9]", "", name.lower().removeprefix("nvidia"))


def check_applies(sweep: Sweep | LeaseRecord, gpu: GpuInfo, warn: Callable[[str], None]) -> None:
    again = "Tune the job on this card" if isinstance(sweep, LeaseRecord) else "Run the sweep on this card"
    if sweep.simulated:
        raise InputError(f"--best: {sweep.name} was simulated, so its answer says nothing of {gpu}. {again}.")
    if sweep.gpu_name is None:
        warn(f"{sweep.name} does not say which card it was measured on, so its answer may not suit {gpu}.")
    elif _model(gpu.name) not in map(_model, sweep.gpu_name.split(GROUP_SEPARATOR)):
        raise InputError(
            f"--best: {sweep.name} was measured on {sweep.gpu_name}, and its answer does not carry over to {gpu}. "
            f"{again}, or give the setting with --clock, --memory or --cap."
        )
    if sweep.driver and sweep.driver != gpu.driver:
        warn(
            f"{sweep.name} was measured with driver {sweep.driver}, and this is {gpu.driver}; the best may have moved."
        )


def _check_each(gpus: Sequence[GpuInfo], answers: Sequence[Recommended], warn: Callable[[str], None]) -> None:
    warnings: list[str] = []
    for gpu, answer in zip(gpus, answers, strict=True):
        check_applies(answer.sweep, gpu, warnings.append)
        warnings += [f"{answer.sweep.name}: {warning}" for warning in answer.warnings]
    for warning in dict.fromkeys(warnings):
        warn(warning)


def best_for(
    reference: str, changes: GoalChanges, gpus: Sequence[GpuInfo], warn: Callable[[str], None]
) -> list[Recommended]:
    """The answer for each GPU, unless it is simulated or from another model of card."""
    answers = recommended_for(study_to_apply(reference), changes, [gpu.uuid for gpu in gpus])
    _check_each(gpus, answers, warn)
    return answers


def best_for_job(
    study: Found, changes: GoalChanges, gpus: Sequence[GpuInfo], warn: Callable[[str], None]
) -> Recommended:
    """The same for a job. It goes at the pace of its slowest GPU, so they all get one setting."""
    answer = recommended_together(study, changes, [gpu.uuid for gpu in gpus])
    _check_each(gpus, [answer] * len(gpus), warn)
    return answer
