"""From --clock, --memory and --cap to the one setting that they name on a card."""

import re
from collections.abc import Callable, Mapping

from orchestrator.errors import InputError
from orchestrator.gpu.device import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT, knob_named
from orchestrator.records import Setting
from orchestrator.spec.axes import Axes
from orchestrator.spec.load import validate
from orchestrator.spec.settings import resolve

FLAGS = {GRAPHICS_CLOCK.name: "--clock", MEMORY_CLOCK.name: "--memory", POWER_LIMIT.name: "--cap"}


def _in_flags(message: str) -> str:
    """A message about a spec's keys, for someone who typed flags."""
    message = re.sub(r"\bSweep (?=\w+_)", "Use ", message)
    return re.sub(rf"(?:sweep\.)?\b({'|'.join(FLAGS)})\b", lambda key: FLAGS[key[1]], message)


def one_setting(written: Mapping[str, object], gpu: GpuInfo, warn: Callable[[str], None] = lambda _: None) -> Setting:
    """`written` has, by the names of the knobs, one value each as a spec takes it: 1200, "1.2GHz", "70%" or "max"."""
    given = {name: value for name, value in written.items() if value is not None}
    try:
        section = validate(Axes, given, "The setting")
        for knob, axis in section.axes().items():
            if len(axis) != 1 or isinstance(axis[0], dict):
                raise InputError(f"{knob.name}: give one value. To try several, use `sweepctl run`.")
        resolved = resolve(section, [gpu], combinations=1)
    except InputError as error:
        raise InputError(_in_flags(str(error))) from None
    for name, moved in resolved.snapped.items():
        knob = knob_named(name)
        for asked, nearest in moved.items():
            warn(f"{gpu} has no {knob.label} of {asked:g} {knob.unit}; its nearest is {nearest} {knob.unit}.")
    return resolved.settings[0] if resolved.settings else Setting()
