"""A GPU's setting as layers: the card as found, the site's holds, then one lease. Nothing here touches a card."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.gpu.device import Writes
from orchestrator.gpu.writes import Undo
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import LIMIT, MEMORY_LOCK, POWER_LIMIT
from orchestrator.records import Setting


@dataclass(frozen=True)
class AsFound:
    """The card beneath every layer of ours."""

    ways_back: Undo
    outside: Writes = field(default_factory=dict)
    """A limit that someone else has set since, and someone else's lock. Each is a ceiling, and the way back."""


def stacked(holds: Iterable[Setting]) -> Setting:
    """Several holds as one, from the lowest layer up. The lowest cap wins, and the uppermost of anything else."""
    values: dict[str, float] = {}
    for hold in holds:
        for knob, value in hold.items():
            values[knob.name] = min(value, values.get(knob.name, value)) if knob is POWER_LIMIT else value
    return Setting.of(values)


def effective(gpu: GpuInfo, found: AsFound, held: Writes, leased: Writes) -> Undo:
    """What each control is to be, or None for its reset. A lease may pass a held clock, and never a held cap."""
    ours = held | leased
    if LIMIT.name in held:
        ours[LIMIT.name] = min(held[LIMIT.name], ours[LIMIT.name])
    for name in ours.keys() & found.outside.keys():
        ours[name] = tuple(min(number, found.outside[name][-1]) for number in ours[name])
    targets = found.ways_back | found.outside | ours
    # Any memory lock also slows a Blackwell card's crossbar, and one at the top clock has nothing to give for that.
    if (lock := targets.get(MEMORY_LOCK.name)) and lock[1] == max(gpu.clocks_mhz, default=None):
        targets[MEMORY_LOCK.name] = None
    # An update of the driver or the firmware can move the range under a limit that was noted before it.
    if (limit := targets.get(LIMIT.name)) and gpu.min_limit_w is not None and gpu.max_limit_w is not None:
        targets[LIMIT.name] = (min(max(limit[0], round(1000 * gpu.min_limit_w)), round(1000 * gpu.max_limit_w)),)
    return targets
