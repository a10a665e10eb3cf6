"""Judging a run by its metrics."""

from collections.abc import Mapping

from orchestrator.flags import Flag
from orchestrator.records import Run
from orchestrator.spec.model import ENERGY_PER_TOKEN
from orchestrator.spec.rules import Rule
from orchestrator.spec.workload import RUN_READINGS, Workload
from orchestrator.sweep.numbers import LARGEST, is_usable

METRIC_FLAGS = (Flag.METRIC_MISSING, Flag.METRIC_UNREADABLE, Flag.RULE_FAILED)


def _can_be_work(value: float | None) -> bool:
    return value is not None and 1 / LARGEST <= value <= LARGEST


def _working_power_w(run: Run) -> float | None:
    """The power that goes with a rate which the job reports itself. That rate leaves the job's loading out."""
    if run.active_energy_j is not None and run.active_time_s:
        return run.active_energy_j / run.active_time_s
    return run.power_w


def _add_work_metrics(run: Run, workload: Workload) -> None:
    counted_by = workload.rate or workload.work
    amount = run.metrics.get(counted_by) if counted_by else 1.0  # a continuous job's execution is one unit
    run.metrics |= {"energy_per_unit_j": None, "units_per_s": None}
    if amount is None or not _can_be_work(amount):
        return
    if workload.rate:
        power_w = _working_power_w(run)
        run.metrics["energy_per_unit_j"] = power_w / amount if power_w else None
        run.metrics["units_per_s"] = amount
    else:
        run.metrics["energy_per_unit_j"] = run.energy_j / amount if run.energy_j else None
        run.metrics["units_per_s"] = amount / run.time_s if run.time_s else None


def judge_metrics(run: Run, workload: Workload, unreadable: Mapping[str, float]) -> None:
    """Derive the work metrics, and flag what is missing, is no usable number or breaks a rule."""
    unreadable = dict(unreadable)
    for name, value in run.metrics.items():
        if value is not None and not is_usable(value):
            unreadable[name] = value
            run.metrics[name] = None
    if workload.counts_work:
        _add_work_metrics(run, workload)
    elif workload.builtin and (tokens_per_s := run.metrics.get("tokens_per_s")):
        run.metrics[ENERGY_PER_TOKEN] = run.power_w / tokens_per_s if run.power_w else None
    values = {name: getattr(run, name) for name in RUN_READINGS} | run.params | run.metrics
    problems = {
        f"metric {name} is {value:g}, which is no usable number": Flag.METRIC_UNREADABLE
        for name, value in unreadable.items()
    }
    for name, metric in workload.metrics.items():
        value = run.metrics.get(name)
        if value is None and name not in unreadable:
            problems[f"metric {name} was not found in the output"] = Flag.METRIC_MISSING
        elif value == 0 and not metric.allow_zero and not _expects_zero(workload, name, values):
            problems[f"metric {name} is 0 (set allow_zero if that is right)"] = Flag.METRIC_MISSING
        elif value and name in (workload.work, workload.rate) and not _can_be_work(value):
            problems[f"metric {name} is {value:g}, which is no amount of work"] = Flag.METRIC_UNREADABLE
    for rule in workload.valid_if:
        if not Rule(rule).holds(values):
            problems[f"{rule} does not hold"] = Flag.RULE_FAILED
    run.flags += problems.values()
    run.error = "; ".join(problems) or None


def _expects_zero(workload: Workload, name: str, values: Mapping[str, object]) -> bool:
    """A rule such as "errors == 0" says by itself that zero is a good value. No work is never good."""
    rules = [rule for rule in map(Rule, workload.valid_if) if name in rule.names]
    return name not in (workload.work, workload.rate) and bool(rules) and all(rule.holds(values) for rule in rules)
