"""Showing a plan."""

from typing import Any

from orchestrator.cli import output
from orchestrator.cli.launch import check_programs
from orchestrator.errors import InputError
from orchestrator.gpu import probe
from orchestrator.gpu.custody import locks_to_avoid, writes_for
from orchestrator.gpu.nvidia.nvml import CALLS
from orchestrator.paths import Home
from orchestrator.records import Setting, params_text
from orchestrator.scheduler import admission
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan
from orchestrator.spec.policy import Config, load_config
from orchestrator.units import duration_text

LISTED = 40
LOCK_NOTE = "NVML cannot read a clock lock back, so a lock that someone else had set would be cleared, not put back."


def _refusals(plan: Plan, config: Config) -> list[str]:
    """Only warnings, because a plan is often made on another machine, or with fewer rights, than the run."""
    checks = [lambda: admission.check(plan, config, for_daemon=False)]
    checks += [lambda: check_programs(plan.spec)] * (plan.gpus[0].origin == "measured")
    found = []
    for check in checks:
        try:
            check()
        except InputError as error:
            found.append(f"`run` would be refused here: {error}")
    return found


def _describe(plan: Plan, config: Config) -> dict[str, Any]:
    gpu, without = plan.gpus[0], locks_to_avoid(plan.spec.sweep.mechanism)
    writes = {setting: writes_for(gpu, setting, without) for setting in (Setting(), *plan.settings)}
    calls = {s: [f"{CALLS[knob][0]}({', '.join(map(str, v))})" for knob, v in w.items()] for s, w in writes.items()}
    knobs = dict.fromkeys(knob for some in writes.values() for knob in some)
    undo = {knob: f"{CALLS[knob][1]}()" for knob in knobs}
    if "power_limit" in knobs:
        undo["power_limit"] = f"{CALLS['power_limit'][0]}({round((gpu.power_limit_w or 0) * 1000)})"
    if "application_clocks" in knobs and gpu.application_clocks_mhz != gpu.default_application_clocks_mhz:
        undo["application_clocks"] = f"{CALLS['application_clocks'][0]}{tuple(gpu.application_clocks_mhz or ())}"
    return {
        "gpus": [{"index": one.index, "uuid": one.uuid, "name": one.name} for one in plan.gpus],
        "simulated": gpu.origin != "measured",
        "strategy": "adaptive" if plan.adaptive else "grid",
        "points": [
            setting._asdict() | {"params": params, "baseline": setting.untouched, "calls": calls[setting]}
            for params in plan.combinations
            for setting in calls
        ],
        "snapped": {key: [{"asked": a, "set": b} for a, b in moved.items()] for key, moved in plan.snapped.items()},
        "restore_calls": list(undo.values()),
        "runs": plan.runs,
        "estimated_s": plan.least_time_s,
        "warnings": plan.warnings + _refusals(plan, config),
        "notes": [LOCK_NOTE] * bool({"graphics_lock", "memory_lock"} & set(knobs)),
    }


def _print(plan: Plan, described: dict[str, Any]) -> None:
    points = described["points"]
    output.say(f"{plan.spec.name} on {' + '.join(map(str, plan.gpus))}{' [simulated]' * described['simulated']}")
    rows = [
        [str(Setting(*map(p.get, Setting._fields))), params_text(p["params"]), " ".join(p["calls"]) or "none"]
        for p in points[:LISTED]
    ]
    rows += [[f"… and {len(points) - LISTED:,} more; --json lists all", "", ""]] * (len(points) > LISTED)
    output.table("", ["setting", "parameters", "calls"], rows)
    for key, moved in described["snapped"].items():
        if moved:
            output.say(
                f"Snapped {key}: "
                + ", ".join(f"{m['asked']:g} → {m['set']}" for m in moved[:LISTED])
                + " …" * (len(moved) > LISTED)
            )
    output.say(f"Put back with: {', '.join(described['restore_calls']) or 'nothing; no setter is called'}")
    search = f", of which the search tries at most {plan.budget} settings" if plan.adaptive else ""
    output.say(
        f"{len(points):,} points{search}: {plan.runs:,} runs, taking at least {duration_text(plan.least_time_s)}."
    )
    output.say("The estimate counts settling and the shortest window; a longer job adds its own time to each run.")
    for note in described["notes"]:
        output.say(note)


def show(spec: Spec, simulate: str | None, as_json: bool) -> None:
    plans = admission.plans_for(spec, admission.canonical(simulate), probe.survey)
    config = load_config(Home.find().config)
    described = [_describe(plan, config) for plan in plans]
    for plan, one in zip(plans, described, strict=True):
        if not simulate:
            config.policy.check(plan.gpus, plan.settings)
        for warning in one["warnings"]:
            output.warn(warning)
        if not as_json:
            _print(plan, one)
    if as_json:
        output.emit({"name": spec.name, **described[0], "other_sweeps": described[1:]})
