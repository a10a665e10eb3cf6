"""From --clock, --memory and --cap to the one setting that they name on some cards."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from orchestrator.errors import InputError, suggest
from orchestrator.gpu.device import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT, every_knob, knob_named
from orchestrator.records import Setting
from orchestrator.spec.axes import Axes
from orchestrator.spec.load import validate
from orchestrator.spec.settings import resolve

FLAGS = {GRAPHICS_CLOCK.name: "--clock", MEMORY_CLOCK.name: "--memory", POWER_LIMIT.name: "--cap"}


@contextmanager
def in_flags() -> Iterator[None]:
    """The checks are a sweep's and name the keys of its spec, which someone who typed flags has never seen."""
    try:
        yield
    except InputError as error:
        text = re.sub(r"\bSweep (?=\w+_)", "Use ", str(error))
        text = re.sub(rf"(?:sweep\.)?\b({'|'.join(FLAGS)})\b", lambda key: FLAGS[key[1]], text)
        raise type(error)(text.replace("Narrow the range.", "Choose a value that it allows.")) from None


def one_setting(
    written: Mapping[str, object],
    gpus: Sequence[GpuInfo],
    warn: Callable[[str], None] = lambda _: None,
    mechanism: str = "auto",
) -> Setting:
    """`written` has, by the names of the knobs, one value each as a spec takes it: 1200, "1.2GHz", "70%" or "max"."""
    given = {name: value for name, value in written.items() if value is not None}
    known = [knob.name for knob in every_knob()]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"setting: {unknown[0][:60]!r} is not a knob. {suggest(unknown[0], known)}")
    with in_flags():
        section = validate(Axes, given | {"mechanism": mechanism}, "The setting")
        for knob, axis in section.axes().items():
            if len(axis) != 1 or isinstance(axis[0], dict):
                raise InputError(f"{knob.name}: give one value. To try several, use `sweepctl run`.")
        resolved = resolve(section, gpus, combinations=1)
    for name, moved in resolved.snapped.items():
        knob = knob_named(name)
        for asked, nearest in moved.items():
            warn(f"{gpus[0]} has no {knob.label} of {asked:g} {knob.unit}; its nearest is {nearest} {knob.unit}.")
    return resolved.settings[0] if resolved.settings else Setting()
