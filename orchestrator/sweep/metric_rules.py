"""Judging a run by its metrics."""

from orchestrator.records import Run
from orchestrator.spec.model import RUN_FIGURES
from orchestrator.spec.rules import Rule
from orchestrator.spec.workload import Workload


def add_work_metrics(run: Run, units: float | None) -> None:
    """Energy and time per unit of work, from the units in one execution."""
    known = units is not None and units > 0
    run.metrics["energy_per_unit_j"] = run.energy_j / units if known and units and run.energy_j else None
    run.metrics["units_per_s"] = units / run.time_s if known and units and run.time_s else None


def judge_metrics(run: Run, workload: Workload) -> None:
    """Derive the work metrics, and flag what is missing or breaks a rule."""
    if workload.work or workload.progress:
        add_work_metrics(run, run.metrics.get(workload.work) if workload.work else 1)
    values = {name: getattr(run, name) for name in RUN_FIGURES} | run.params | run.metrics
    problems = {}
    for name, metric in workload.metrics.items():
        if run.metrics.get(name) is None:
            problems[f"metric {name} was not found in the output"] = "metric_missing"
        elif run.metrics[name] == 0 and not metric.allow_zero and not _expects_zero(workload, name, values):
            problems[f"metric {name} is 0 (set allow_zero if that is right)"] = "metric_missing"
    problems |= {f"{rule} does not hold": "rule_failed" for rule in workload.valid_if if not Rule(rule).holds(values)}
    run.flags += problems.values()
    run.error = "; ".join(problems) or None


def _expects_zero(workload: Workload, name: str, values: dict[str, object]) -> bool:
    """A rule such as "errors == 0" says by itself that zero is a good value. No work is never good."""
    rules = [rule for rule in map(Rule, workload.valid_if) if name in rule.names]
    return name != workload.work and bool(rules) and all(rule.holds(values) for rule in rules)
