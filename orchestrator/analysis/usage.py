"""The sweepctl commands that put a setting to use."""

import shlex

from orchestrator.analysis.goal import goal_of
from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.records import Origin, Setting, Sweep
from orchestrator.spec.model import Goal

FLAGS = {GRAPHICS_CLOCK: "--clock", MEMORY_CLOCK: "--memory", POWER_LIMIT: "--cap"}


def _setting_words(setting: Setting) -> list[str] | None:
    """None if there is nothing to set, or a knob that has no flag."""
    if setting.untouched or any(knob not in FLAGS for knob, _ in setting.items()):
        return None
    return [word for knob, value in setting.items() for word in (FLAGS[knob], f"{value:g}")]


def hold_line(setting: Setting) -> str | None:
    words = _setting_words(setting)
    return shlex.join(["sweepctl", "hold", *words]) if words else None


def exec_line(setting: Setting) -> str | None:
    words = _setting_words(setting)
    return shlex.join(["sweepctl", "exec", *words, "--", "COMMAND"]) if words else None


def exec_best_line(setting: Setting, sweep: Sweep, reference: str, goal: Goal) -> str | None:
    """With `--best` where that takes the answer, since it then checks the card and estimates the saving."""
    if setting.untouched or sweep.origin != Origin.MEASURED:
        return exec_line(setting)
    named = [f"--best={reference}"] if reference.startswith("-") else ["--best", reference]
    return shlex.join(["sweepctl", "exec", *named, *GoalChanges.between(goal_of(sweep), goal).flags(), "--", "COMMAND"])
