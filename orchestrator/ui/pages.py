"""What each address shows. These functions block, so the server calls them on threads."""

import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from orchestrator import units
from orchestrator.answers.caveats import ORIGINS
from orchestrator.errors import InputError, NotFoundError
from orchestrator.meter.monitor import Monitor
from orchestrator.records import ENDED, State
from orchestrator.results import listing
from orchestrator.results.sources import find_study, look_up
from orchestrator.status import Status
from orchestrator.ui import previews
from orchestrator.ui.cache import Cache, Cached
from orchestrator.ui.overview import KINDS, Daemon, Search, Work, kind_of, overview, search
from orchestrator.ui.previews import Preview
from orchestrator.ui.rendering import EnergyUnit, Renderer
from orchestrator.usage import savings
from orchestrator.usage.totals import Total

PAGE_ROWS = 50
MOST_PANELS = 8
CHARTS_IN_A_PANEL = 2
MOST_COMPARED = 12
MOST_QUEUE_ROWS = 20
GROUPS_SHOWN = 50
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
    daemon: Daemon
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
        return work.name, work.state, work.runs_done, work.runs_planned, work.point, work.ended_at
    return work.state, work.account.final, (work.account.time_s or 0) // TUNING_FRESH_S


class Pages:
    def __init__(self, renderer: Renderer, monitor: Monitor) -> None:
        self._renderer, self._monitor, self._cache = renderer, monitor, Cache()

    def _render(self, template: str, asked: PageRequest, **values: object) -> str:
        return self._renderer.render(template, daemon=asked.daemon, query=asked.query, **values)

    def _gpu_numbers(self) -> dict[str, int]:
        return {gpu.info.uuid: gpu.info.index for gpu in self._monitor.look().gpus}

    def _preview(self, work: Work, most_charts: int | None, timeout_s: float) -> Cached[Preview] | None:
        """None for what has no results beyond its record."""
        if not isinstance(work, Status) and (kind_of(work) == "lease" or most_charts == 0):
            return None
        read = partial(previews.of_sweep if isinstance(work, Status) else previews.of_tuning, work.id, most_charts)
        return self._cache.get((work.id, most_charts), _version(work), read, timeout_s)

    def now(self, asked: PageRequest) -> str:
        found = overview(self._monitor.look(), asked.daemon)
        deadline_s = time.monotonic() + asked.timeout_s
        panels = [work for work in found.running if _has_curves(work)][:MOST_PANELS]
        latest = [] if panels else [work for work in found.ended if work.state == State.DONE and _has_curves(work)][:1]
        recent = None
        if found.complete:
            read = partial(savings.savings, SAVINGS_PERIOD, groupings=["host"])
            version = time.time() // SAVINGS_FRESH_S, asked.daemon.version, [work.id for work in found.ended]
            recent = self._cache.get("savings", str(version), read, deadline_s - time.monotonic())
        shown = {}
        for work in (*panels, *latest, *found.ended):
            if work.id not in shown:
                most_charts = CHARTS_IN_A_PANEL if work in panels + latest else 0
                shown[work.id] = self._preview(work, most_charts, deadline_s - time.monotonic())
        used_kwh = recent.value.totals.overall.energy_kwh if recent and recent.value else 0.0
        return self._render(
            "now.html",
            asked,
            found=found,
            numbers={card.gpu.info.uuid: card.gpu.info.index for card in found.cards},
            unit=EnergyUnit.for_largest(found.running + found.ended, used_kwh),
            panels=panels,
            latest=latest,
            other_running=[work for work in found.running if work not in panels],
            most_queue_rows=MOST_QUEUE_ROWS,
            previews=shown,
            savings=recent,
        )

    def sweep(self, asked: PageRequest) -> str:
        status = find_study(asked.id).statuses[-1]
        return self._work(status, asked, previews.study_of(status.id).statuses)

    def lease(self, asked: PageRequest) -> str:
        return self._work(previews.lease_with_id(asked.id), asked, [])

    def _work(self, work: Work, asked: PageRequest, study: list[Status]) -> str:
        return self._render(
            "work.html",
            asked,
            work=work,
            study=study,
            numbers={} if isinstance(work, Status) else self._gpu_numbers(),
            unit=EnergyUnit.for_largest([work]),
            outcome=self._preview(work, None, asked.timeout_s),
            origin_note=ORIGINS.get(work.origin),
        )

    def history(self, asked: PageRequest) -> str:
        try:
            since = listing.start_of(text) if (text := asked.text("since")) else 0.0
        except ValueError as error:
            raise InputError(f"since: {error}.") from None
        numbers = self._gpu_numbers()
        found = search(Search(asked.text("q") or "", asked.text("kind"), asked.text("state"), since), numbers)
        pages = max(1, math.ceil(len(found) / PAGE_ROWS))
        page = min(pages, max(1, int(asked.number("page") or 1)))
        rows = found[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
        return self._render(
            "history.html",
            asked,
            rows=rows,
            numbers=numbers,
            unit=EnergyUnit.for_largest(rows),
            count=len(found),
            page=page,
            pages=pages,
            ticked={sweep_id: _name_of(sweep_id) for sweep_id in asked.sweeps[: 2 * MOST_COMPARED]},
            kinds={"": "any kind"} | {kind: f"{kind}s" for kind in KINDS},
            states={"": "any state"} | {str(state): str(state) for state in State},
            periods=PERIODS,
        )

    def savings(self, asked: PageRequest) -> str:
        found = savings.savings(asked.text("since"), asked.number("price"), asked.number("co2"), groupings=GROUPINGS)
        groups = {by: found.totals.largest_first(by, GROUPS_SHOWN) for by in GROUPINGS}
        days = [date.today() - timedelta(days=ago) for ago in reversed(range(CHART_DAYS))]
        daily = savings.savings(days[0].isoformat(), groupings=["day"]).totals.largest_first("day")
        by_day = {group.key[0]: group.total for group in daily}
        month = [(day, by_day.get(day.isoformat(), Total())) for day in days] if by_day else []
        unit = EnergyUnit.for_largest((), found.totals.overall.energy_kwh)
        return self._render("savings.html", asked, found=found, groups=groups, month=month, periods=PERIODS, unit=unit)

    def compare(self, asked: PageRequest) -> str:
        """The reference is the oldest unless one is chosen, so the order of the ticks plays no part."""
        if not 2 <= len(asked.sweeps) <= MOST_COMPARED:
            raise InputError(f"Tick from 2 to {MOST_COMPARED} sweeps in the history to compare them.")
        found = {sweep_id: look_up(sweep_id) for sweep_id in asked.sweeps}
        gone = {sweep_id: one for sweep_id, one in found.items() if isinstance(one, NotFoundError)}
        studies = {sweep_id: one.statuses for sweep_id, one in found.items() if not isinstance(one, NotFoundError)}
        if len(studies) < 2 and gone:
            raise next(iter(gone.values()))

        def rank(sweep_id: str) -> tuple[bool, float, list[int]]:
            first = studies[sweep_id][0]
            return sweep_id != asked.text("reference"), first.created_at, first.gpu_indices

        ids = sorted(studies, key=rank)
        statuses = [status for sweep_id in ids for status in studies[sweep_id]]
        read = partial(previews.of_comparison, ids)
        outcome = self._cache.get(tuple(ids), tuple(map(_version, statuses)), read, asked.timeout_s)
        unfinished = [status for status in statuses if status.state not in ENDED]
        return self._render("compare.html", asked, ids=ids, outcome=outcome, unfinished=unfinished, gone=gone)

    def sweep_report(self, asked: PageRequest) -> str:
        return self._cache.once(partial(previews.sweep_report, asked.id, whole_study=False))

    def study_report(self, asked: PageRequest) -> str:
        return self._cache.once(partial(previews.sweep_report, asked.id, whole_study=True))

    def tuning_report(self, asked: PageRequest) -> str:
        return self._cache.once(partial(previews.tuning_report, asked.id))


def _has_curves(work: Work) -> bool:
    return kind_of(work) != "lease"


def _name_of(sweep_id: str) -> str:
    found = look_up(sweep_id)
    return sweep_id if isinstance(found, NotFoundError) else f"{found.statuses[-1].name}, {found.statuses[-1].card}"
