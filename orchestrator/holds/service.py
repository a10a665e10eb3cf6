"""The holds service: listing, placing and releasing a node's holds."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt

from orchestrator.errors import InputError
from orchestrator.holds.keeper import HoldKeeper
from orchestrator.holds.records import Holdings, HoldRequest, HoldState, HoldTerms
from orchestrator.records import Json
from orchestrator.spec.fields import Seconds, Section, Text, Watts
from orchestrator.spec.nights import Window
from orchestrator.transport import Request, Route

MOST_GPUS = 64
MOST_WINDOWS = 16
DAEMON_AWAY = "No daemon is running. Until one is, a hold does not expire, and is not set again if it is lost."

Word = Annotated[Text, Field(max_length=200)]
Change = Callable[[Callable[[], Holdings]], Awaitable[Holdings]]


def _window(text: str) -> str:
    Window.parse(text)
    return " ".join(text.lower().split())


class _OneHold(Section):
    gpu: StrictInt | Word
    setting: dict[Word, StrictInt | StrictFloat | Word | None]
    sweep: Word | None = None


Windows = Annotated[list[Annotated[Word, AfterValidator(_window)]], Field(max_length=MOST_WINDOWS)]


class _Placing(Section):
    holds: list[_OneHold] = Field(min_length=1, max_length=MOST_GPUS)
    duration_s: Annotated[Seconds, Field(gt=0)] | None = None
    windows: Windows = []
    total_w: Annotated[Watts, Field(gt=0)] | None = None


class _Releasing(Section):
    gpus: Annotated[list[StrictInt | Word], Field(max_length=MOST_GPUS)] | None = None
    windows: Windows = []
    only_totals: StrictBool = False


async def _at_once(change: Callable[[], Holdings]) -> Holdings:
    return change()


def _with_warning(found: Holdings, warning: str) -> Holdings:
    return replace(found, warnings=[*found.warnings, warning])


class HoldsService:
    def __init__(self, keeper: HoldKeeper, change: Change = _at_once, is_kept: bool = False) -> None:
        """`change` carries out what waits for the driver. `is_kept` says that a daemon goes on keeping the holds."""
        self._keeper, self._change, self._is_kept = keeper, change, is_kept

    def routes(self) -> list[Route]:
        return [
            Route("GET", "holds", self.listing),
            Route("POST", "holds", self.place),
            Route("POST", "holds/release", self.release),
        ]

    async def listing(self, _: Request) -> Json:
        found = self._keeper.holdings()
        return (found if self._is_kept else _with_warning(found, DAEMON_AWAY)).to_json()

    async def place(self, request: Request) -> Json:
        asked = await request.body(_Placing)
        if asked.duration_s is not None and not self._is_kept:
            raise InputError("--for needs the daemon, which ends the hold. Start it: systemctl start sweepctl")
        if asked.windows and not self._is_kept:
            raise InputError("--window needs the daemon, which opens and closes it. Start it: systemctl start sweepctl")
        terms = HoldTerms(asked.duration_s, asked.windows, asked.total_w)
        requests = [HoldRequest(one.gpu, one.setting, one.sweep) for one in asked.holds]
        placed = await self._change(lambda: self._keeper.place(requests, terms, request.caller))
        return (placed if self._is_kept else _with_warning(placed, DAEMON_AWAY)).to_json()

    async def release(self, request: Request) -> Json:
        asked = await request.body(_Releasing)
        which = asked.windows, asked.only_totals
        released = await self._change(lambda: self._keeper.release(asked.gpus, request.caller, *which))
        if not self._is_kept and any(status.state == HoldState.ENDING for status in released.holds):
            released = _with_warning(
                released, "No daemon is running to finish this. Run `sweepctl release` again later."
            )
        return released.to_json()
