"""An answer in words: its caveats, and the commands that would apply it."""

import shlex
from collections.abc import Sequence
from typing import Any

from orchestrator.analysis.summary import Summary
from orchestrator.records import KNOBS, Run, Setting, Sweep, params_text
from orchestrator.spec.model import Goal

ORIGINS = {
    "simulated": "These figures are simulated. They say nothing about a real GPU.",
    "replayed": "These figures are simulated: replayed from a table, not measured here.",
    "imported": "These figures were imported, with the top setting as the baseline unless the data had one.",
}


def goal_text(goal: Goal) -> str:
    limits = [f"at most {goal.max_slowdown_pct:g}% slower"] if goal.max_slowdown_pct is not None else []
    limits += [f"at most {goal.max_power_w:g} W"] if goal.max_power_w is not None else []
    return ", ".join([f"{'most' if goal.maximize else 'least'} {goal.objective}", *limits, *goal.require])


def commands(sweep: Sweep, winner: Summary) -> dict[str, list[str]]:
    """nvidia-smi lines for the user to run. sweepctl never runs them."""
    graphics, memory, limit_w = Setting() if winner.baseline else winner.point.setting
    mechanism = winner.runs[0].mechanism or "graphics_lock" + "+application_clocks" * bool(memory)
    apply, undo = [], []
    for gpu in sweep.provenance.get("gpus") or [{}]:
        smi = f"sudo nvidia-smi -i {shlex.quote(gpu.get('uuid', '0')) if sweep.origin == 'measured' else 0}"
        found, default = gpu.get("application_clocks_mhz"), gpu.get("default_application_clocks_mhz")
        pairs = []
        if limit_w:
            found_w = f"{gpu['power_limit_w']:g}" if gpu.get("power_limit_w") else "PREVIOUS_LIMIT_W"
            pairs.append((f"-pl {limit_w:g}", f"-pl {found_w}"))
        if (graphics or memory) and "application_clocks" in mechanism:
            found_memory, found_graphics = found or ("MEMORY_MHZ", "GRAPHICS_MHZ")
            back = "-rac" if found == default else f"-ac {found_memory},{found_graphics}"
            pairs.append((f"-ac {memory or found_memory},{graphics or found_graphics}", back))
        if memory and "memory_lock" in mechanism:
            pairs.append((f"-lmc {memory},{memory}", "-rmc"))
        if graphics and "graphics_lock" in mechanism:
            pairs.append((f"-lgc {graphics},{graphics}", "-rgc"))
        apply += [f"{smi} {there}" for there, _ in pairs]
        undo += [f"{smi} {back}" for _, back in pairs]
    return {"apply": apply, "undo": undo}


def _edges(winner: Summary, summaries: Sequence[Summary]) -> list[str]:
    notes = []
    for knob, value in zip(KNOBS, winner.point.setting, strict=True):
        tried = {getattr(summary.point.setting, knob) for summary in summaries} - {None}
        if knob == "power_limit_w" and value == max(tried, default=None) and "cap_not_binding" in winner.flags():
            continue  # a higher cap could change nothing
        # Many cards have two memory clocks, and then either is an edge.
        if len(tried) > 1 + (knob == "memory_mhz") and value in (min(tried), max(tried)) and not winner.baseline:
            side = "lowest" if value == min(tried) else "highest"
            notes.append(f"The optimum is at the edge of the range: {value:g} is the {side} {knob} measured.")
    return notes


def on_winner(
    answer: dict[str, Any], winner: Summary, baseline: Summary | None, summaries: Sequence[Summary], goal: Goal
) -> list[str]:
    notes = _edges(winner, summaries)
    if all(summary.baseline for summary in summaries):
        notes.append("No clock or power limit has a valid run, so there is only the baseline.")
    elif winner.baseline:
        notes.append("Nothing beats the baseline under this goal: leave the GPU as it is.")
    elif baseline is None:
        notes.append("There is no valid baseline run, so saving and slowdown are unknown.")
    elif answer["energy_saving_ci_pct"] is None:
        notes.append("Too few repeats for an interval: it takes two or more distinct runs of winner and baseline.")
    if not winner.baseline and not answer["confirmed"] and answer["ties"]:
        notes.append("The winner was picked and judged on the same runs, which flatters its saving a little.")
    capped = [run for summary in summaries for run in summary.runs if run.power_limit_w]
    if capped and all("cap_not_binding" in run.flags for run in capped):
        notes.append("The cap never bound: the job draws less than every limit tried. Try lower caps, or clocks.")
    elif "cap_not_binding" in winner.flags():
        notes.append("The winner's cap never bound, so that limit makes no difference.")
    if (
        (interval := answer["slowdown_ci_pct"])
        and goal.max_slowdown_pct is not None
        and interval[1] > goal.max_slowdown_pct
    ):
        notes.append(f"The slowdown's interval reaches past the {goal.max_slowdown_pct:g}% limit.")
    compared = [winner, *([baseline] if baseline and baseline is not winner else [])]
    if doubts := {
        flag for summary in compared for run in summary.runs if run.verdict == "suspect" for flag in run.flags
    }:
        notes.append(f"Some runs behind this answer are suspect: {', '.join(sorted(doubts))}.")
    if outliers := sum(len(summary.outliers) for summary in compared):
        notes.append(f"Outliers left out of the winner's and the baseline's means: {outliers}.")
    return notes


def on_sweep(sweep: Sweep, runs: Sequence[Run], drift: dict[str, Any] | None, several: bool) -> list[str]:
    notes = [ORIGINS[sweep.origin]] if sweep.origin in ORIGINS else []
    if sweep.state != "done":
        notes.append(f"The sweep is {sweep.state}, so this rests on part of it.")
    major = (sweep.driver or "").partition(".")[0]
    if major.isdigit() and int(major) >= 595 and any("application_clocks" in (run.mechanism or "") for run in runs):
        notes.append("This driver's nvidia-smi may refuse -ac, and still exit 0. Check the clocks after applying them.")
    if invalid := sum(run.status == "finished" and not run.usable for run in runs):
        notes.append(f"Invalid runs left out: {invalid}.")
    if drift and drift["significant"]:
        notes.append(f"The baseline's energy drifted by {drift['energy_pct']:+.1f}% during the sweep.")
    if several:
        notes.append("Parameters can change the amount of work. Each saving is against the baseline of the same ones.")
    return notes


def setting_text(answer: dict[str, Any]) -> str:
    return f"{Setting(**answer['setting'])} {params_text(answer['params'])}".strip()


def percent_text(answer: dict[str, Any], name: str) -> str:
    value, interval = answer[f"{name}_pct"], answer[f"{name}_ci_pct"]
    return (
        "unknown"
        if value is None
        else f"{value:z.1f}%" + (" ({:z.1f} to {:z.1f})".format(*interval) if interval else "")
    )


def headline(answer: dict[str, Any]) -> str:
    if not answer["found"]:
        return "no point meets the limits"
    if not answer["beats_baseline"]:
        return f"{setting_text(answer)} (leave the GPU untouched)"
    saving, slowdown = (percent_text(answer, name) for name in ("energy_saving", "slowdown"))
    return f"{setting_text(answer)}: energy saving {saving}, slowdown {slowdown}"


def ties_text(answer: dict[str, Any]) -> list[str]:
    ties = [
        setting_text(tie | {"params": {} if tie["params"] == answer["params"] else tie["params"]})
        for tie in answer.get("ties", ())
    ]
    more = f" and {len(ties) - 6} more" if len(ties) > 6 else ""
    return [f"Cannot be told apart from it: {'; '.join(ties[:6])}{more}."] if ties else []
