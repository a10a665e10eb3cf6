"""Sweeps that were recorded elsewhere."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.flags import Flag, Verdict
from orchestrator.importing.columns import Column
from orchestrator.knobs import every_knob
from orchestrator.records import Run, Scalar, Setting, params_key
from orchestrator.units import finite


@dataclass
class Recorded:
    gpu: str
    workload: str
    runs: list[Run] = field(default_factory=list)
    simulated: bool = False
    gpu_uuid: str = ""


@dataclass
class Imported:
    """What was read from a table or a folder, and how."""

    format: str
    columns: list[Column]
    sweeps: list[Recorded]
    warnings: list[str]

    def samples_of(self, run: Run) -> Iterable[tuple[int, ...]]:
        """Each as the first fields of a Sample."""
        return ()


def scalar(text: str) -> Scalar:
    """A parameter's value from its text, without the apostrophe by which an export keeps it from being a formula."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    number = None if "_" in text else finite(text)
    return re.sub(r"^'(?=[=+\-@])", "", text) if number is None else number


def _height(setting: Setting) -> tuple[float, ...]:
    """Orders settings by how little they hold a GPU back. The graphics clock, which is listed first, counts last."""
    first, *others = (float("inf") if (value := setting.value(knob)) is None else value for knob in every_knob())
    return (*others, first)


def complete(recorded: Recorded, gemm_size: int | None = None) -> None:
    """Number the repeats, derive what follows from the rest, and name a baseline: the top setting, or a marked one."""
    counts: Counter[str] = Counter()
    by_params: dict[str, list[Run]] = defaultdict(list)
    for run in recorded.runs:
        key = run.point.key
        run.repeat = counts[key]
        counts[key] += 1
        if run.energy_j is None and run.time_s and run.power_w:
            run.energy_j = run.time_s * run.power_w
        if run.power_w is None and run.time_s and run.energy_j:
            run.power_w = run.energy_j / run.time_s
        if run.energy_j is None:
            run.verdict, run.flags = Verdict.INVALID, sorted({*run.flags, Flag.ENERGY_MISSING})
        size = gemm_size or finite(run.params.get("gemm_size"))
        if size and size < 1e9 and run.time_s:
            run.metrics["gflops"] = 2 * size**3 / run.time_s / 1e9
        by_params[params_key(run.params)].append(run)
    for runs in by_params.values():
        marked, known = (
            [run for run in runs if wanted(run)] for wanted in (lambda r: r.baseline, lambda r: r.energy_j)
        )
        top = max({run.setting for run in marked or known or runs}, key=_height)
        for run in runs:
            run.baseline = run.setting == top
