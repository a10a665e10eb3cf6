"""Which stream runs each step, and what it waits for, worked out from the steps' reads and writes."""

from dataclasses import dataclass
from typing import NamedTuple


class Access(NamedTuple):
    """A buffer as an argument. A slot is one index of its first axis, and conflicts only with the same slot."""

    buffer: str
    slot: int | None
    writes: bool

    def overlaps(self, other: "Access") -> bool:
        return self.buffer == other.buffer and (None in (self.slot, other.slot) or self.slot == other.slot)


def read(buffer: str, slot: int | None = None) -> Access:
    return Access(buffer, slot, False)


def write(buffer: str, slot: int | None = None) -> Access:
    return Access(buffer, slot, True)


ZERO = "memset"


@dataclass(frozen=True)
class Step:
    """A kernel launch. Whole numbers reach it as `long long` and other numbers as `float`."""

    kernel: str
    arguments: tuple[Access | int | float, ...]
    threads: int | tuple[int, int] = 1
    """How many threads have work, in one dimension or as (x, y). 1 is a single block of the largest size."""
    flops: float = 0
    """For the kernel's own roofline, where arithmetic may be what binds it."""
    updates: tuple[str, ...] = ()
    """The buffers that it reads as well as writes."""

    @property
    def accesses(self) -> list[Access]:
        return [argument for argument in self.arguments if isinstance(argument, Access)]


def zero(buffer: str) -> Step:
    return Step(ZERO, (write(buffer),))


class Placement(NamedTuple):
    stream: int
    waits_for: tuple[int, ...]
    """Earlier steps on other streams."""


_StepSet = int
"""A bit for each step. A solver has thousands of steps, each following nearly all before it: too many for sets."""
_NO_STEPS = 0


def _only(step: int) -> _StepSet:
    return 1 << step


def _conflict(one: list[Access], other: list[Access], reads_conflict: bool) -> bool:
    return any(a.overlaps(b) and (a.writes or b.writes or reads_conflict) for a in one for b in other)


def dependencies(steps: list[Step], reads_conflict: bool) -> list[set[int]]:
    """Each step's direct parents: those that conflict with it and are not already implied by another parent."""
    parents: list[set[int]] = []
    ancestors: list[_StepSet] = []
    accesses = [step.accesses for step in steps]
    for index, mine in enumerate(accesses):
        direct = set()
        implied = _NO_STEPS
        for earlier in reversed(range(index)):
            if not implied & _only(earlier) and _conflict(mine, accesses[earlier], reads_conflict):
                direct.add(earlier)
                implied |= ancestors[earlier] | _only(earlier)
        parents.append(direct)
        ancestors.append(implied)
    return parents


def place(steps: list[Step], reuse: bool, inherit: bool, reads_conflict: bool) -> list[Placement]:
    """With `inherit` a step continues a parent's stream; with `reuse` it takes one whose work it already follows."""
    placements: list[Placement] = []
    ancestors: list[_StepSet] = []
    last_on: dict[int, int] = {}
    for index, parents in enumerate(dependencies(steps, reads_conflict)):
        before = _NO_STEPS
        for parent in parents:
            before |= ancestors[parent] | _only(parent)
        continued = [stream for stream, last in last_on.items() if last in parents]
        finished = [stream for stream, last in last_on.items() if before & _only(last) and last not in parents]
        if inherit and continued:
            stream = continued[0]
        elif reuse and finished:
            stream = finished[0]
        else:
            stream = len(last_on)
        last_on[stream] = index
        ancestors.append(before)
        waits_for = tuple(parent for parent in sorted(parents) if placements[parent].stream != stream)
        placements.append(Placement(stream, waits_for))
    return placements
