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

    @property
    def accesses(self) -> list[Access]:
        return [argument for argument in self.arguments if isinstance(argument, Access)]


def zero(buffer: str) -> Step:
    return Step(ZERO, (write(buffer),))


class Placement(NamedTuple):
    stream: int
    waits_for: tuple[int, ...]
    """Earlier steps on other streams."""


def dependencies(steps: list[Step], reads_conflict: bool) -> list[set[int]]:
    """Each step's direct parents: those that conflict with it and are not already implied by another parent."""
    parents: list[set[int]] = []
    ancestors: list[int] = []
    accesses = [step.accesses for step in steps]
    for index, mine in enumerate(accesses):
        direct, implied = set(), 0
        for earlier in reversed(range(index)):
            if not implied >> earlier & 1 and any(
                a.overlaps(b) and (a.writes or b.writes or reads_conflict) for a in mine for b in accesses[earlier]
            ):
                direct.add(earlier)
                implied |= ancestors[earlier] | 1 << earlier
        parents.append(direct)
        ancestors.append(implied)
    return parents


def place(steps: list[Step], reuse: bool, inherit: bool, reads_conflict: bool) -> list[Placement]:
    """With `inherit` a step continues a parent's stream; with `reuse` it takes one whose work it already follows."""
    placements: list[Placement] = []
    ancestors: list[int] = []
    last_on: list[int] = []
    for index, parents in enumerate(dependencies(steps, reads_conflict)):
        before = 0
        for parent in parents:
            before |= ancestors[parent] | 1 << parent
        continued = [stream for stream, last in enumerate(last_on) if last in parents] if inherit else []
        finished = [s for s, last in enumerate(last_on) if before >> last & 1 and last not in parents] if reuse else []
        stream = [*continued, *finished, len(last_on)][0]
        last_on[stream : stream + 1] = [index]
        ancestors.append(before)
        placements.append(Placement(stream, tuple(p for p in sorted(parents) if placements[p].stream != stream)))
    return placements
