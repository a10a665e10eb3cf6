"""What the owner's process tells the daemon of a borrowed sweep."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from orchestrator.records import State
from orchestrator.spec.fields import Section
from orchestrator.store.tickets import MOST_WARNINGS
from orchestrator.sweep.messages import LONGEST_TEXT

Prose = Annotated[str, Field(max_length=2 * LONGEST_TEXT)]
Word = Annotated[str, Field(max_length=200)]
Clock = Annotated[StrictInt, Field(ge=0, le=100_000)]
PIECE_CHARACTERS = 128 << 10
"""JSON takes up to 12 bytes for a letter, and a request may have 2 MiB."""


class LiveStatus(Section):
    """The parts of a status that are not stored."""

    point: Prose | None = None
    power_w: list[float] = Field([], max_length=100)
    time_left_s: Annotated[float, Field(ge=0, le=1e12)] | None = None
    waiting_for: Prose | None = None
    waiting_s: Annotated[float, Field(ge=-1e12, le=1e12)] | None = None
    last_line: Prose | None = None
    stopping: State | None = None
    unresponsive: StrictBool = False


class FoundCard(Section):
    """A GPU as the runner found it."""

    uuid: Word
    name: Word
    driver: Word
    power_limit_w: Annotated[float, Field(ge=0, le=1e6)] | None = None
    application_clocks_mhz: tuple[Clock, Clock] | None = None


class StoredStatus(Section):
    """The parts of a status that are stored, and what the runner has added to the provenance."""

    state: State
    reason: Prose | None = None
    runs_planned: Annotated[StrictInt, Field(ge=0, lt=2**31)]
    runs_done: Annotated[StrictInt, Field(ge=0, lt=2**31)] = 0
    overdue: StrictBool = False
    warnings: list[Prose] = Field([], max_length=MOST_WARNINGS)
    sensors: dict[Word, dict[Word, bool | float | Word | None]] = Field({}, max_length=64)
    gpus: list[FoundCard] = Field([], max_length=64)
    baseline_moved: StrictBool = False
    counted: dict[Literal["work", "rate"], Word] = {}


class Report(Section):
    standing: StoredStatus
    doing: LiveStatus
    log: str = ""
    """What the sweep's log has gained since the last report."""
