"""How NVML and nvidia-smi spell each control. It needs neither of them."""

import shlex
from typing import NamedTuple

from orchestrator.gpu.device import UnsupportedError
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import APPLICATION_CLOCKS, GRAPHICS_LOCK, LIMIT, MEMORY_LOCK, UNKNOWN, Value
from orchestrator.records import Origin


class Spelling(NamedTuple):
    setter: str
    option: str
    placeholders: tuple[str, ...]
    """What a line shows for an argument that is not known."""
    resetter: str | None = None
    reset_option: str | None = None
    per_option_unit: int = 1
    """How many of the setter's units make one of nvidia-smi's."""


SPELLINGS = {
    # The limit's _v2 setter discards errors in many releases of the bindings.
    LIMIT.name: Spelling("nvmlDeviceSetPowerManagementLimit", "-pl", ("PREVIOUS_LIMIT_W",), per_option_unit=1000),
    APPLICATION_CLOCKS.name: Spelling(
        "nvmlDeviceSetApplicationsClocks",
        "-ac",
        ("MEMORY_MHZ", "GRAPHICS_MHZ"),
        "nvmlDeviceResetApplicationsClocks",
        "-rac",
    ),
    MEMORY_LOCK.name: Spelling(
        "nvmlDeviceSetMemoryLockedClocks", "-lmc", ("LOW_MHZ", "HIGH_MHZ"), "nvmlDeviceResetMemoryLockedClocks", "-rmc"
    ),
    GRAPHICS_LOCK.name: Spelling(
        "nvmlDeviceSetGpuLockedClocks", "-lgc", ("LOW_MHZ", "HIGH_MHZ"), "nvmlDeviceResetGpuLockedClocks", "-rgc"
    ),
}


def _spelling_of(control: str) -> Spelling:
    if control not in SPELLINGS:
        raise UnsupportedError(f"The NVIDIA back end has no call for the control {control!r}. Try it with --simulate.")
    return SPELLINGS[control]


def _arguments(spelling: Spelling, value: Value, per_unit: int) -> list[str]:
    return [
        placeholder if number == UNKNOWN else f"{number / per_unit:.10g}"
        for number, placeholder in zip(value, spelling.placeholders, strict=True)
    ]


def call_text(control: str, value: Value | None) -> str:
    spelling = _spelling_of(control)
    if value is None:
        return f"{spelling.resetter}()"
    return f"{spelling.setter}({', '.join(_arguments(spelling, value, 1))})"


def smi_line(gpu: GpuInfo, options: str) -> str:
    """A card that was not measured here has no UUID that nvidia-smi would know, so it goes by its index."""
    return f"sudo nvidia-smi -i {shlex.quote(gpu.uuid) if gpu.origin == Origin.MEASURED else gpu.index} {options}"


def command_text(gpu: GpuInfo, control: str, value: Value | None) -> str:
    spelling = _spelling_of(control)
    if value is None:
        return smi_line(gpu, str(spelling.reset_option))
    return smi_line(gpu, f"{spelling.option} {','.join(_arguments(spelling, value, spelling.per_option_unit))}")
