"""A recorded sweep standing in for a GPU and its workload."""

from collections import defaultdict
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.importing.table import one_sweep, read_table
from orchestrator.records import Run, Setting
from orchestrator.search.history import Step
from orchestrator.sweep import verdict
from orchestrator.sweep.measurer import Result, blank_run

COPIED = ("time_s", "energy_j", "power_w", "achieved_mhz")


def locate(simulate: str) -> tuple[Path, str | None]:
    """The file and the workload in TABLE.csv[:WORKLOAD]. Either may hold colons itself."""
    parts = simulate.split(":")
    for count in range(len(parts), 0, -1):
        if (path := Path(":".join(parts[:count]))).is_file():
            return path.absolute(), ":".join(parts[count:]) or None
    raise InputError(f"--simulate: {simulate!r} is neither a model ({', '.join(CARDS)}) nor a file.")


class Replay:
    def __init__(self, gpu_name: str, runs: list[Run]) -> None:
        self._runs: dict[Setting, list[Run]] = defaultdict(list)
        for run in runs:
            if run.usable:
                for setting in {run.setting, Setting()} if run.baseline else {run.setting}:
                    self._runs[setting].append(run)
        self.settings = sorted((s for s in self._runs if not s.untouched), key=lambda s: [v or 0 for v in s])
        if not self.settings or not all(run.time_s and run.energy_j for some in self._runs.values() for run in some):
            raise InputError("--simulate: the table needs rows with a clock or a power limit, a time and an energy.")
        if Setting() not in self._runs:
            raise InputError("--simulate: the table has no usable baseline run.")
        ladders = defaultdict(set)
        for graphics, memory, _ in self.settings:
            if graphics or memory:
                ladders[memory or 0].add(graphics or 1)
        limits_w = [setting.power_limit_w for setting in self.settings if setting.power_limit_w]
        self.info = GpuInfo(
            0, "SIM-replay-0", gpu_name, "replay", {memory: sorted(ladder) for memory, ladder in ladders.items()},
            memory_mhz=max(ladders, default=None), min_limit_w=min(limits_w, default=None),
            max_limit_w=max(limits_w, default=None), power_limit_w=max(limits_w, default=None),
            has_memory_lock=True, origin="replayed",
        )  # fmt: skip

    @classmethod
    def open(cls, simulate: str) -> "Replay":
        path, workload = locate(simulate)
        recorded = one_sweep(read_table(path), workload, path)
        return cls(recorded.gpu, recorded.runs)

    def measure(self, step: Step) -> Result:
        recorded = self._runs[step.point.setting]
        source, run = recorded[step.repeat % len(recorded)], blank_run(step)
        vars(run).update({name: getattr(source, name) for name in COPIED}, metrics=dict(source.metrics))
        run.energy_source, run.executions, run.window_s, run.wall_s = "replay", 1, run.time_s, run.time_s
        run.details = {"recorded_row": source.id}
        verdict.conclude(run)
        return Result(run)

    def tidy(self) -> None:
        """A table has nothing to clean up."""

    def rest(self) -> None:
        """Nor anything to put back."""
