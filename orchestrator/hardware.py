"""What is known about one card: plain data that is stored with each sweep."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

ASSUMED_STEP_MHZ = 15
ASSUMED_LOWEST_MHZ = 300
"""The ladder that is offered on a card that can lock its clock but lists none. Most cards that list one have these."""
_OVERSHOOT = 2.0
"""A capped H100 overshoots its limit by 30%. A reading of twice the highest limit is the sensor's fault."""
_LARGEST_LIMIT_W = 1500.0
"""Stands in for the limit of a card that reports none."""


@dataclass
class GpuInfo:
    index: int
    uuid: str
    name: str
    driver: str
    clocks_mhz: dict[int, list[int]] = field(default_factory=dict)
    """Ascending graphics clocks at each memory clock."""
    memory_mhz: int | None = None
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    default_limit_w: float | None = None
    power_limit_w: float | None = None
    application_clocks_mhz: list[int] | None = None
    default_application_clocks_mhz: list[int] | None = None
    has_graphics_lock: bool = True
    has_memory_lock: bool = False
    power_is_averaged: bool = False
    persistence: bool | None = None
    mig: bool | None = None
    memory_bytes: int | None = None
    refusal: str | None = None
    """Why no setter can work for this process, when that is known without calling one."""
    origin: str = "measured"
    max_graphics_mhz: int | None = None
    """The top clock by the driver's word. Some cards that list no clocks still give it."""
    reachable_mhz: int | None = None
    """The highest clock seen under load, on a card that was found unable to reach the top of its list."""
    mig_uuids: list[str] = field(default_factory=list)
    temporarily_changed: bool = False
    """A journal records changes. The limit and clocks given here are the card's own, to which it will return."""
    held: dict[str, list[int]] = field(default_factory=dict)
    """What a hold keeps set, by the names of the controls. The card is described under it."""
    minor: int | None = None
    """The number of its device file."""
    power_profiles: list[int] = field(default_factory=list)
    """The workload power profiles in force, which change what a Blackwell card does when left alone."""
    found_lock_mhz: list[int] | None = None
    """The lowest and highest clock of someone else's lock, where the card shows signs of one."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        known = {one.name for one in fields(cls)}
        info = cls(**{name: value for name, value in data.items() if name in known})
        info.clocks_mhz = {int(memory): clocks for memory, clocks in info.clocks_mhz.items()}
        return info

    @property
    def ceiling_w(self) -> float | None:
        """A held cap is the highest that anyone may set."""
        return self.power_limit_w if "power_limit" in self.held else None

    @property
    def highest_plausible_w(self) -> float:
        return _OVERSHOOT * (self.max_limit_w or _LARGEST_LIMIT_W)

    def graphics_clocks(self, memory_mhz: int | None = None) -> list[int]:
        """The graphics clocks that may be asked for at a memory clock, by default the one in use."""
        if self.clocks_mhz:
            chosen_mhz = self.memory_mhz if memory_mhz is None else memory_mhz
            if chosen_mhz is None or chosen_mhz not in self.clocks_mhz:
                chosen_mhz = max(self.clocks_mhz)
            return self.clocks_mhz[chosen_mhz]
        if self.has_graphics_lock and self.max_graphics_mhz is not None:
            return sorted(range(self.max_graphics_mhz, ASSUMED_LOWEST_MHZ - 1, -ASSUMED_STEP_MHZ))
        return []

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"
