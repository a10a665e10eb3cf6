"""The back end for modelled GPUs."""

from collections.abc import Collection, Mapping, Sequence

from orchestrator.clock import Clock, VirtualClock
from orchestrator.errors import InputError, suggest
from orchestrator.gpu.device import ActivityCounters, Gpu, counters_of, select_each
from orchestrator.gpu.nvidia import spelling
from orchestrator.gpu.simulated import cards
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value


class SimulatedBackend:
    def __init__(self, model: str, clock: Clock | None = None, seed: int | str = 0) -> None:
        self._model = model.lower()
        self._clock = clock or VirtualClock()
        self._seed = seed

    def survey(self, timeout_s: float = 0.0, wanted: Sequence[int | str] | None = None) -> list[GpuInfo]:
        if self._model not in cards.CARDS:
            raise InputError(f"--simulate: {self._model!r} is not known. {suggest(self._model, cards.CARDS)}")
        present = cards.survey(self._model)
        return present if wanted is None else select_each(present, wanted)

    def start(self, wanted: Sequence[int | str] | None = None) -> tuple[list[str], bool]:
        return [gpu.uuid for gpu in self.survey(wanted=wanted)], True

    def open(self, wanted: Sequence[int | str] | None = None, with_clocks: bool = True) -> list[SimulatedGpu]:
        return [SimulatedGpu(self._model, gpu.index, self._clock, self._seed) for gpu in self.survey(wanted=wanted)]

    def counters(self, gpu: Gpu) -> ActivityCounters | None:
        return counters_of(gpu)

    def visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> list[GpuInfo] | None:
        """No environment hides a model."""
        return None

    def doubt_about_visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> str | None:
        return None

    def job_environment(self, gpus: Sequence[GpuInfo], form: str, inherited_env: Mapping[str, str]) -> dict[str, str]:
        """No process runs on a model."""
        return {}

    def unchecked_environment(self, wanted: Sequence[str]) -> dict[str, str]:
        return {}

    def load_command(self, duration_s: float) -> list[str] | None:
        return None

    def lacking_rights(self, gpu: GpuInfo) -> str | None:
        return None

    def call_text(self, control: str, value: Value | None) -> str:
        # The models are of NVIDIA's cards, so a write is shown as it would be on the real one.
        if control in spelling.SPELLINGS:
            return spelling.call_text(control, value)
        return f"reset_{control}()" if value is None else f"set_{control}({', '.join(map(str, value))})"

    def command_text(self, gpu: GpuInfo, control: str, value: Value | None) -> str:
        if control in spelling.SPELLINGS:
            return spelling.command_text(gpu, control, value)
        return f"# only on the simulator: {self.call_text(control, value)}"

    def command_caveats(self, gpu: GpuInfo, controls: Collection[str]) -> list[str]:
        return []
