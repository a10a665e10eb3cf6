"""The one interface to a kind of GPU. NVIDIA's driver and the simulator implement it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from orchestrator.clock import Clock
from orchestrator.gpu.device import ActivityCounters, Gpu
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value


class Backend(Protocol):
    def survey(self, timeout_s: float = ..., wanted: Sequence[int | str] | None = None) -> list[GpuInfo]:
        """Describe every GPU that answers, or only the wanted ones. A hung driver cannot hang the caller."""

    def start(self, wanted: Sequence[int | str] | None = None) -> tuple[list[str], bool]:
        """Start the driver here. Gives what to `open` to find the wanted GPUs, and whether that is only those."""

    def open(self, wanted: Sequence[int | str] | None = None, with_clocks: bool = True) -> Sequence[Gpu]:
        """Open the wanted GPUs in this process, each once, without a call into the others. None opens all."""

    def counters(self, gpu: Gpu) -> ActivityCounters | None:
        """The card's own, or else those of a service that the site runs. Asking the service can take seconds."""

    def visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> list[GpuInfo] | None:
        """The GPUs that a program with this environment sees, in its order. None if the environment does not say.

        It raises `UnknownOrderError` where nobody can tell which cards the environment's numbers mean.
        """

    def doubt_about_visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> str | None:
        """Why such a program may number the GPUs otherwise than the driver does."""

    def job_environment(self, gpus: Sequence[GpuInfo], form: str, inherited_env: Mapping[str, str]) -> dict[str, str]:
        """The variables to add so that a job uses these GPUs. `form` is "uuid", "index" or "inherit"."""

    def unchecked_environment(self, wanted: Sequence[str]) -> dict[str, str]:
        """The same from the user's own words, for a job that must start although the driver does not answer."""

    def load_command(self, duration_s: float) -> list[str] | None:
        """A program that keeps the job's first GPU busy for this long, and needs nothing installed."""

    def lacking_rights(self, gpu: GpuInfo) -> str | None:
        """Why this process is unlikely to be allowed to change the GPU. No setter is called to find out."""

    def call_text(self, control: str, value: Value | None) -> str:
        """A write, or with None a reset, as the call that is made."""

    def command_text(self, gpu: GpuInfo, control: str, value: Value | None) -> str:
        """The same as a line for the user's shell. sweepctl never runs it."""

    def command_caveats(self, gpu: GpuInfo, controls: Collection[str]) -> list[str]:
        """Why the lines for these controls may not work, or not last."""


def backend_for(simulate: str | None = None, clock: Clock | None = None, seed: int | str = 0) -> Backend:
    """The real GPUs, or a model's. Only the simulator has use for the clock and the seed."""
    if simulate is None:
        from orchestrator.gpu.nvidia.backend import NvidiaBackend

        return NvidiaBackend()
    from orchestrator.gpu.simulated.backend import SimulatedBackend

    return SimulatedBackend(simulate, clock, seed)
