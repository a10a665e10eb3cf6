"""The [sweep] section: the knobs and parameters to vary."""

from typing import Literal

from orchestrator.spec.fields import (
    ClockAxis,
    Name,
    ParamValues,
    PowerAxis,
    Section,
)


class Axes(Section):
    graphics_mhz: ClockAxis | None = None
    memory_mhz: ClockAxis | None = None
    power_limit_w: PowerAxis | None = None
    mechanism: Literal["auto", "lock", "application"] = "auto"
    """How clocks are set: locks where the card has them, or application clocks."""
    params: dict[Name, ParamValues] = {}
