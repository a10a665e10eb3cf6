"""What each address shows. These functions block, so the server calls them on threads."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from orchestrator import units
from orchestrator.answers.caveats import ORIGINS
from orchestrator.errors import InputError, suggest
from orchestrator.meter.monitor import Monitor
from orchestrator.records import ENDED, State
from orchestrator.results import listing
from orchestrator.results.sources import find_study
from orchestrator.status import Status
from orchestrator.ui import previews
from orchestrator.ui.cache import Cache, Cached
from orchestrator.ui.overview import KINDS, Work, daemon_now, kind_of, overview, search
from orchestrator.ui.previews import Preview
from orchestrator.ui.rendering import Renderer
from orchestrator.usage import savings

PAGE_ROWS = 50
MOST_PANELS = 8
MOST_QUEUE_ROWS = 20
SAVINGS_PERIOD = "30d"
GROUPINGS = ("user", "job", "name", "host", "gpu")
CHART_DAYS = 31
SAVINGS_FRESH_S = 15
TUNING_FRESH_S = 5
FIRST_TIMEOUT_S = 3.0
"""How long a page that is opened waits for its results. One that is only being refreshed does not wait."""
PERIODS = {"": "any time", "24h": "the last 24 hours", "7d": "the last 7 days", "30d": "the last 30 days"}


@dataclass(frozen=True)
class PageRequest:
    query: Mapping[str, str]
    sweeps: Sequence[str] = ()
    """The ids that are ticked."""
    id: str = ""
    refreshing: bool = False

    def text(self, name: str) -> str | None:
        return self.query.get(name, "").strip() or None

    def number(self, name: str) -> float | None:
        text = self.text(name)
        if text is not None and units.finite(text) is None:
            raise InputError(f"{name}: {text[:60]!r} is no number.")
        return units.finite(text)

    @property
    def timeout_s(self) -> float:
        return 0.0 if self.refreshing else FIRST_TIMEOUT_S


def _version(work: Work) -> Hashable:
    """It changes whenever the results may have."""
    if isinstance(work, Status):
        return work.name, work.state, work.runs_done, work.point
    return work.state, work.account.final, (work.account.time_s or 0) // TUNING_FRESH_S


class Pages:
    def __init__(self, renderer: Renderer, monitor: Monitor) -> None:
        self._render, self._monitor, self._cache = renderer.render, monitor, Cache()

    def _preview(self, work: Work, with_charts: bool, timeout_s: float) -> Cached[Preview] | None:
        """None for what has no results beyond its record."""
        read: Callable[[], Preview]
        if isinstance(work, Status):
            read = partial(previews.of_sweep, work.id, with_charts)
        elif kind_of(work) == "tuning" and with_charts:
            read = partial(previews.of_tuning, work.id)
        else:
            return None
        return self._cache.get((work.id, with_charts), _version(work), read, timeout_s)

    def now(self, asked: PageRequest) -> str:
        found = overview(self._monitor.look())
        deadline_s = time.monotonic() + asked.timeout_s
        panels = [work for work in found.running if _has_curves(work)][:MOST_PANELS]
        latest = [] if panels else [work for work in found.ended if work.state == State.DONE and _has_curves(work)][:1]
        recent = None
        if found.complete:
            read = partial(savings.savings, SAVINGS_PERIOD, groupings=["host"])
            recent = self._cache.get("savings", time.time() // SAVINGS_FRESH_S, read, deadline_s - time.monotonic())
        shown = {work.id: self._preview(work, True, deadline_s - time.monotonic()) for work in panels + latest}
        for work in found.ended:
            if work.id not in shown:
                shown[work.id] = self._preview(work, False, deadline_s - time.monotonic())
        return self._render(
            "now.html",
            found=found,
            numbers={card.gpu.info.uuid: card.gpu.info.index for card in found.cards},
            panels=panels,
            latest=latest,
            other_running=[work for work in found.running if work not in panels],
            most_queue_rows=MOST_QUEUE_ROWS,
            previews=shown,
            savings=recent,
            why_no_charts=previews.why_no_charts(),
        )

    def sweep(self, asked: PageRequest) -> str:
        status = find_study(asked.id).statuses[-1]
        study = self._cache.get(
            ("study", status.id), status.state, partial(previews.study_of, status.id), asked.timeout_s
        )
        return self._work(status, asked, study.value.statuses if study.value else [])

    def lease(self, asked: PageRequest) -> str:
        return self._work(previews.lease_with_id(asked.id), asked, [])

    def _work(self, work: Work, asked: PageRequest, study: list[Status]) -> str:
        outcome = self._preview(work, True, asked.timeout_s)
        return self._render(
            "work.html",
            work=work,
            study=study,
            outcome=outcome,
            origin_note=ORIGINS.get(work.origin),
            live=work.state not in ENDED or (outcome is not None and not outcome.current),
            reports=previews.why_no_reports() is None,
        )

    def history(self, asked: PageRequest) -> str:
        state, since = asked.text("state"), asked.text("since")
        if state is not None and state not in set(State):
            raise InputError(f"state: {state[:60]!r} is not known. {suggest(state, map(str, State))}")
        try:
            wanted = listing.Filter(states=[state] if state else (), since=listing.start_of(since) if since else None)
        except ValueError as error:
            raise InputError(f"since: {error}.") from None
        found = search(asked.text("q") or "", asked.text("kind"), wanted)
        pages = max(1, math.ceil(len(found) / PAGE_ROWS))
        page = min(pages, max(1, int(asked.number("page") or 1)))
        rows = found[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
        return self._render(
            "history.html",
            daemon=daemon_now(),
            query=asked.query,
            rows=rows,
            count=len(found),
            page=page,
            pages=pages,
            ticked=asked.sweeps,
            kinds={"": "any kind"} | {kind: f"{kind}s" for kind in KINDS},
            states={"": "any state"} | {str(state): str(state) for state in State},
            periods=PERIODS,
            reports=previews.why_no_reports() is None,
        )

    def savings(self, asked: PageRequest) -> str:
        found = savings.savings(asked.text("since"), asked.number("price"), asked.number("co2"), groupings=GROUPINGS)
        groups = {by: found.totals.largest_first(by) for by in GROUPINGS}
        days = [date.today() - timedelta(days=ago) for ago in reversed(range(CHART_DAYS))]
        by_day = savings.savings(days[0].isoformat(), groupings=["day"]).totals.groups["day"]
        month = [(day, by_day[day.isoformat(),]) for day in days] if by_day else []
        values = {"found": found, "groups": groups, "month": month, "periods": PERIODS}
        return self._render("savings.html", daemon=daemon_now(), query=asked.query, **values)

    def compare(self, asked: PageRequest) -> str:
        ids = asked.sweeps
        return self._render("compare.html", ids=ids, preview=self._cache.once(partial(previews.of_comparison, ids)))

    def sweep_report(self, asked: PageRequest) -> str:
        return self._report(partial(previews.sweep_report, asked.id, whole_study=False))

    def study_report(self, asked: PageRequest) -> str:
        return self._report(partial(previews.sweep_report, asked.id, whole_study=True))

    def tuning_report(self, asked: PageRequest) -> str:
        return self._report(partial(previews.tuning_report, asked.id))

    def _report(self, write: Callable[[], str]) -> str:
        if why := previews.why_no_reports():
            raise InputError(f"A report cannot be written here. {why}")
        return self._cache.once(write)


def _has_curves(work: Work) -> bool:
    return kind_of(work) != "lease"
