"""A recorded sweep standing in for a GPU and its workload."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.records import Origin, Run, Setting
from orchestrator.sweep.measuring import verdict
from orchestrator.sweep.measuring.result import Result, blank_run
from orchestrator.sweep.search.history import Step

UNRECORDED_MEMORY_MHZ = 0
"""The key of the graphics clocks in a table that has no memory clocks."""


def locate(simulate: str) -> tuple[Path, str | None]:
    """The file and the workload in TABLE.csv[:WORKLOAD]. Either may hold colons itself."""
    parts = simulate.split(":")
    for count in range(len(parts), 0, -1):
        if (path := Path(":".join(parts[:count]))).is_file():
            return path.absolute(), ":".join(parts[count:]) or None
    raise InputError(f"--simulate: {simulate!r} is neither a model ({', '.join(CARDS)}) nor a file.")


def _card_of(gpu_name: str, settings: list[Setting]) -> GpuInfo:
    """A card that allows what the table holds."""
    ladders: dict[int, set[int]] = {}
    limits_w = []
    for setting in settings:
        graphics_mhz, memory_mhz = setting.value(GRAPHICS_CLOCK), setting.value(MEMORY_CLOCK)
        if graphics_mhz is not None or memory_mhz is not None:
            ladder = ladders.setdefault(UNRECORDED_MEMORY_MHZ if memory_mhz is None else round(memory_mhz), set())
            if graphics_mhz is not None:
                ladder.add(round(graphics_mhz))
        if (limit_w := setting.value(POWER_LIMIT)) is not None:
            limits_w.append(limit_w)
    return GpuInfo(
        index=0,
        uuid="SIM-replay-0",
        name=gpu_name,
        driver="replay",
        clocks_mhz={memory: sorted(ladder) for memory, ladder in ladders.items()},
        memory_mhz=max(ladders.keys() - {UNRECORDED_MEMORY_MHZ}, default=None),
        min_limit_w=min(limits_w, default=None),
        max_limit_w=max(limits_w, default=None),
        power_limit_w=max(limits_w, default=None),
        has_memory_lock=True,
        origin=Origin.REPLAYED.value,
    )


def _ascending(setting: Setting) -> list[float]:
    return [-math.inf if value is None else value for value in setting.to_json().values()]


class Replay:
    def __init__(self, gpu_name: str, runs: list[Run]) -> None:
        usable = [run for run in runs if run.usable]
        self._runs: dict[Setting, list[Run]] = defaultdict(list)
        for run in usable:
            self._runs[run.setting].append(run)
            if run.baseline and not run.setting.untouched:  # an import takes the top setting for its baseline
                self._runs[Setting()].append(run)
        self.settings = sorted((setting for setting in self._runs if not setting.untouched), key=_ascending)
        if not self.settings or not all(run.time_s and run.energy_j for run in usable):
            raise InputError("--simulate: the table needs rows with a clock or a power limit, a time and an energy.")
        if Setting() not in self._runs:
            raise InputError("--simulate: the table has no usable baseline run.")
        self.info = _card_of(gpu_name, self.settings)

    @classmethod
    def open(cls, simulate: str) -> "Replay":
        # Loading the reader reserves a gigabyte, which would leave the daemon's planner nothing under its limit.
        from orchestrator.importing.table import one_sweep, read_table

        path, workload = locate(simulate)
        recorded = one_sweep(read_table(path), workload, path)
        return cls(recorded.gpu, recorded.runs)

    def measure(self, step: Step) -> Result:
        recorded = self._runs[step.point.setting]
        source = recorded[step.repeat % len(recorded)]
        run = replace(
            blank_run(step),
            time_s=source.time_s,
            energy_j=source.energy_j,
            power_w=source.power_w,
            achieved_mhz=source.achieved_mhz,
            metrics=dict(source.metrics),
            energy_source="replay",
            executions=1,
            window_s=source.time_s,
            wall_s=source.time_s,
        )
        run.details["recorded_row"] = source.id
        verdict.conclude(run)
        return Result(run)

    def tidy(self) -> None:
        """A table has nothing to clean up."""

    def rest(self) -> None:
        """Nor anything to put back."""
