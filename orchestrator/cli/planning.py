"""Showing a plan."""

import itertools

from orchestrator.cli import output
from orchestrator.records import params_text
from orchestrator.spec.model import Spec
from orchestrator.sweep.planning import PlannedSweep, preview
from orchestrator.units import duration_text

LISTED = 40


def _print_points(sweep: PlannedSweep, count: int) -> None:
    every_row = (
        [str(setting), params_text(params), " ".join(calls) or "none"]
        for params in sweep.plan.combinations
        for setting, calls in sweep.calls.items()
    )
    rows = list(itertools.islice(every_row, LISTED))
    if count > LISTED:
        rows.append([f"… and {count - LISTED:,} more; --json lists all", "", ""])
    output.table("", ["setting", "parameters", "calls"], rows)


def _print(sweep: PlannedSweep) -> None:
    plan = sweep.plan
    count = len(plan.combinations) * len(sweep.calls)
    mark = " [simulated]" if sweep.simulated else ""
    output.say(f"{plan.spec.name} on {' + '.join(map(str, plan.gpus))}{mark}")
    _print_points(sweep, count)
    for name, moved in plan.snapped.items():
        moves = [f"{asked:g} → {value}" for asked, value in moved.items()]
        if moves:
            output.say(f"Snapped {name}: {', '.join(moves[:LISTED])}{' …' if len(moves) > LISTED else ''}")
    output.say(f"Put back with: {', '.join(sweep.restore_calls) or 'nothing; no setter is called'}")
    search = f", of which the search tries at most {plan.budget} settings" if plan.adaptive else ""
    points = "1 point" if count == 1 else f"{count:,} points"
    runs = "1 run" if plan.runs == 1 else f"{plan.runs:,} runs"
    output.say(f"{points}{search}: {runs}, taking at least {duration_text(plan.least_time_s)}.")
    output.say("The estimate counts settling and the shortest window; a longer job adds its own time to each run.")
    for note in sweep.notes:
        output.say(note)


def show(spec: Spec, simulate: str | None, as_json: bool) -> None:
    sweeps = preview(spec, simulate)
    for sweep in sweeps:
        for warning in sweep.warnings:
            output.warn(warning)
        if not as_json:
            _print(sweep)
    if as_json:
        first, *others = (sweep.to_json() for sweep in sweeps)
        output.emit({"name": spec.name, **first, "other_sweeps": others})
