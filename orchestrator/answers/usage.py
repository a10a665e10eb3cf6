"""The lines that put a setting to use: sweepctl's commands, a Slurm comment, and nvidia-smi with its undo."""

import re
import shlex
from dataclasses import dataclass, field, replace

from orchestrator.answers.goal import goal_of
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.layers import AsFound, effective
from orchestrator.gpu.writes import undo_for, writes_for
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, GRAPHICS_LOCK, MEMORY_CLOCK, MEMORY_LOCK, POWER_LIMIT, UNKNOWN
from orchestrator.records import Json, Origin, Setting, Sweep
from orchestrator.spec.model import Goal

FLAGS = {GRAPHICS_CLOCK: "--clock", MEMORY_CLOCK: "--memory", POWER_LIMIT: "--cap"}
COMMENT_PREFIX = "sweepctl:"
AUTO_WORD = re.compile(rf"{COMMENT_PREFIX}(off|tune)\b", re.IGNORECASE)
COMMENT_KEYS = {"clock": GRAPHICS_CLOCK, "memory": MEMORY_CLOCK, "cap": POWER_LIMIT}


@dataclass
class Instructions:
    apply: list[str] = field(default_factory=list)
    undo: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def _recorded_gpu(sweep: Sweep, recorded: Json, used: set[str]) -> GpuInfo:
    """The card as its sweep recorded it. An imported sweep records little, and the lines then hold placeholders."""
    unnamed = {"index": 0, "uuid": "0", "name": sweep.gpu_name or "unnamed", "driver": sweep.driver or ""}
    gpu = GpuInfo.from_json(unnamed | recorded | {"origin": sweep.origin})
    if gpu.application_clocks_mhz is None:
        unknown = [UNKNOWN, UNKNOWN]
        gpu = replace(gpu, application_clocks_mhz=unknown, default_application_clocks_mhz=unknown)
    return replace(gpu, has_graphics_lock=GRAPHICS_LOCK.name in used, has_memory_lock=MEMORY_LOCK.name in used)


def instructions_for(sweep: Sweep, setting: Setting, mechanism: str | None) -> Instructions:
    """`mechanism` is that of a run at this setting: the names of the controls that were written, joined by +."""
    used = set(mechanism.split("+")) if mechanism else {GRAPHICS_LOCK.name}
    backend = backend_for(sweep.provenance.get("simulate") if sweep.origin == Origin.SIMULATED else None)
    lines = Instructions()
    for recorded in sweep.provenance.get("gpus") or [{}]:
        gpu = _recorded_gpu(sweep, recorded, used)
        writes = writes_for(gpu, setting, ranged=True)
        undo = undo_for(gpu, writes, sweep.provenance.get("return_lock_mhz"))
        targets = effective(gpu, AsFound({}), {}, writes)
        lines.apply += [backend.command_text(gpu, control, value) for control, value in targets.items()]
        lines.undo += [backend.command_text(gpu, control, value) for control, value in undo.items()]
        lines.caveats += [text for text in backend.command_caveats(gpu, writes) if text not in lines.caveats]
    return lines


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


def comment_for(setting: Setting) -> str:
    """The comment with which a job asks the site's prolog for this setting."""
    values = {key: setting.value(knob) for key, knob in COMMENT_KEYS.items()}
    return COMMENT_PREFIX + ",".join(f"{key}={value:g}" for key, value in values.items() if value is not None)


def auto_word_in(comment: str) -> str | None:
    """Whether a Slurm comment opts its job out of the site's tuning, or in: "off" or "tune"."""
    return min(map(str.lower, AUTO_WORD.findall(comment)), default=None)
