"""Why a clock is held down, and the code in which samples store that. The code is NVML's, on any back end."""

import enum
import functools


class Throttle(enum.Flag):
    """Why the clock is lower than it could be."""

    NONE = 0
    POWER_CAP = enum.auto()
    POWER_SUPPLY = enum.auto()
    """The board or its supply asked for less power."""
    THERMAL = enum.auto()
    HARDWARE = enum.auto()
    """The hardware protects itself, for another or an unstated reason."""


# 0x2 no longer shows a lock, and 0x400 shows on healthy cards, so neither has a meaning here.
_MEANINGS = {
    0x4: Throttle.POWER_CAP,
    0x40: Throttle.THERMAL,  # by the hardware
    0x20: Throttle.THERMAL,  # by the driver
    0x80: Throttle.POWER_SUPPLY,  # the external power brake
    0x200: Throttle.POWER_SUPPLY,  # the board's limit
    0x8: Throttle.HARDWARE,  # it can also show while the clock changes
}


@functools.cache
def throttle_of(bits: int) -> Throttle:
    throttle = Throttle.NONE
    for bit, meaning in _MEANINGS.items():
        if bits & bit:
            throttle |= meaning
    return throttle


@functools.cache
def bits_of(throttle: Throttle) -> int:
    return sum(bit for bit, meaning in _MEANINGS.items() if meaning in throttle)
