"""What can be noted about a run, and the verdict that follows. docs/measurement.md explains each flag."""

from collections.abc import Iterable
from enum import StrEnum, auto


class Verdict(StrEnum):
    VALID = auto()
    SUSPECT = auto()
    INVALID = auto()


class Flag(StrEnum):
    POWER_THROTTLED = auto()
    CAP_NOT_BINDING = auto()
    CLOCK_BELOW_REQUEST = auto()
    GRAPHICS_CLIENT = auto()

    THERMAL_THROTTLED = auto()
    GPU_IDLE = auto()
    SENSOR_DISAGREEMENT = auto()
    SHORT_WINDOW = auto()
    NOT_COOLED = auto()
    CAP_OVERRIDDEN = auto()
    SAMPLING_GAP = auto()
    SHARED_GPU = auto()
    PROCESSES_UNKNOWN = auto()
    OTHER_GPU_LOADED = auto()

    CLOCK_NOT_APPLIED = auto()
    CAP_NOT_APPLIED = auto()
    SETTINGS_CHANGED = auto()
    FOREIGN_PROCESS = auto()
    METRIC_MISSING = auto()
    METRIC_UNREADABLE = auto()
    RULE_FAILED = auto()
    WRONG_RESULT = auto()
    ENERGY_MISSING = auto()

    UNSUPPORTED = auto()


SUSPECT = frozenset(
    {
        Flag.THERMAL_THROTTLED,
        Flag.GPU_IDLE,
        Flag.SENSOR_DISAGREEMENT,
        Flag.SHORT_WINDOW,
        Flag.NOT_COOLED,
        Flag.CAP_OVERRIDDEN,
        Flag.SAMPLING_GAP,
        Flag.SHARED_GPU,
        Flag.PROCESSES_UNKNOWN,
        Flag.OTHER_GPU_LOADED,
    }
)
INVALID = frozenset(
    {
        Flag.CLOCK_NOT_APPLIED,
        Flag.CAP_NOT_APPLIED,
        Flag.SETTINGS_CHANGED,
        Flag.FOREIGN_PROCESS,
        Flag.METRIC_MISSING,
        Flag.METRIC_UNREADABLE,
        Flag.RULE_FAILED,
        Flag.WRONG_RESULT,
        Flag.ENERGY_MISSING,
    }
)

BROKEN_JOB = frozenset({Flag.METRIC_MISSING, Flag.METRIC_UNREADABLE, Flag.RULE_FAILED, Flag.WRONG_RESULT})
"""The job came to its end, and its output shows that it went wrong."""


def verdict_of(flags: Iterable[str]) -> Verdict:
    raised = set(flags)
    if raised & INVALID:
        return Verdict.INVALID
    if raised & SUSPECT:
        return Verdict.SUSPECT
    return Verdict.VALID
