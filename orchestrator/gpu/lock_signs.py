"""Inferring a graphics clock lock, which no driver reports, from the clock at which a card sits."""

import re
import time
from collections.abc import Callable, Collection

from orchestrator.gpu.device import Gpu, Throttle
from orchestrator.knobs import APPLICATION_CLOCKS, Value

TOLERANCE = 0.04
"""Some cards run up to 30 MHz under a graphics lock, or 2.5% under a memory lock."""
SLOWING = Throttle.POWER_CAP | Throttle.POWER_SUPPLY | Throttle.THERMAL | Throttle.HARDWARE
HIGHEST_IDLE_MHZ = 420
LOWEST_REACH = 0.7
"""A desktop or workstation card may level off this far down its list by itself."""
_BOOSTS_FREELY = re.compile("GeForce|RTX|GTX|Quadro|TITAN", re.IGNORECASE)
FULL_LOAD_PCT = 90
BUSY_SIGN_S = 1.0
"""Twice as long as the slowest change of clock."""
EMPTY_SIGN_S = 3.0
"""An H200 keeps its clock for 2 s after its last context closes, and sits at 870 MHz for as long after some queries."""
READING_PERIOD_S = 0.1


def _sign(gpu: Gpu) -> Value | None:
    info, state = gpu.info, gpu.state()
    listed_mhz, clock_mhz = info.graphics_clocks(), state.graphics_mhz
    if not listed_mhz or clock_mhz is None or state.utilization_pct is None or state.throttle & SLOWING:
        return None
    reaches_top = info.application_clocks_mhz and not _BOOSTS_FREELY.search(info.name)
    reach_mhz = info.reachable_mhz or listed_mhz[-1] * (1 if reaches_top else LOWEST_REACH)
    if clock_mhz >= (1 - TOLERANCE) * reach_mhz:
        return None
    lock_mhz = next(one for one in listed_mhz if one >= clock_mhz)
    if state.utilization_pct >= FULL_LOAD_PCT:
        return listed_mhz[0], lock_mhz
    # Without persistence mode, it is our own visit that has woken the card.
    awake = clock_mhz > max(HIGHEST_IDLE_MHZ, listed_mhz[0]) and info.persistence
    return (lock_mhz, lock_mhz) if awake and state.utilization_pct == 0 and gpu.clients() == [] else None


def lock_seen(gpu: Gpu, explained_mhz: Collection[int] = (), tick: Callable[[], None] = lambda: None) -> Value | None:
    """The lock that an empty card above its idle clock, or a busy one below its reach with no reason, must have.

    Clocks that we have set ourselves are no sign, nor are the application clocks. A sign must last for some
    seconds, during which `tick` is called.
    """
    if not gpu.info.has_graphics_lock or (lock := _sign(gpu)) is None:
        return None
    application_mhz = gpu.controls().values.get(APPLICATION_CLOCKS.name, ())[1:]
    if any(abs(lock[1] - clock_mhz) <= TOLERANCE * clock_mhz for clock_mhz in (*explained_mhz, *application_mhz)):
        return None
    first_mhz = gpu.state().graphics_mhz
    if first_mhz is None or not (1 - TOLERANCE) * lock[1] <= first_mhz <= lock[1]:
        return None
    for _ in range(round((EMPTY_SIGN_S if is_fixed(lock) else BUSY_SIGN_S) / READING_PERIOD_S)):
        time.sleep(READING_PERIOD_S)
        tick()
        if (state := gpu.state()).graphics_mhz != first_mhz or state.throttle & SLOWING:
            return None
    return lock


def is_fixed(lock: Value) -> bool:
    return lock[0] == lock[1]


def is_off_lock(clock_mhz: int | None, lock: Value, slowed: bool) -> bool:
    """Whether a card is outside a lock's range. A lock holds at idle too."""
    if clock_mhz is None:
        return False
    low_mhz, high_mhz = lock
    return clock_mhz > high_mhz or (not slowed and clock_mhz < low_mhz * (1 - TOLERANCE))


def fixed_lock_seen(gpu: Gpu, tick: Callable[[], None]) -> Value | None:
    """The same where the card may be under a ceiling of ours, which only an empty card can tell apart."""
    lock = lock_seen(gpu, tick=tick) if gpu.state().utilization_pct == 0 else None
    return lock if lock and is_fixed(lock) else None
