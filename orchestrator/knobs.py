"""The knobs that a setting can turn. Each is defined once, here, and every other layer asks this table."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator import units


@dataclass(frozen=True)
class Knob:
    name: str
    """Its key in specs, JSON and exports. It ends in the unit."""
    label: str
    """What people call it, as on a chart's axis."""
    unit: str
    template: str
    """How a value is printed within a setting."""
    parse: Callable[[object], float]

    def text(self, value: float) -> str:
        return self.template.format(value)


_registered: dict[str, Knob] = {}


def register(knob: Knob) -> Knob:
    _registered[knob.name] = knob
    return knob


def every_knob() -> list[Knob]:
    return list(_registered.values())


def knob_named(name: str) -> Knob:
    return _registered[name]


GRAPHICS_CLOCK = register(Knob("graphics_mhz", "graphics clock", "MHz", "{:g} MHz", units.megahertz))
MEMORY_CLOCK = register(Knob("memory_mhz", "memory clock", "MHz", "memory {:g} MHz", units.megahertz))
POWER_LIMIT = register(Knob("power_limit_w", "power limit", "W", "{:g} W", units.watts))
