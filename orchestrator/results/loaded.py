"""A sweep's or a study's results, and the rows that exports and notebooks get of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from orchestrator.answers.answer import Recommendation, title_of
from orchestrator.answers.best import Question, notes_on_runs, recommend
from orchestrator.answers.compare import MeasuredPoints
from orchestrator.answers.finite import finite_run
from orchestrator.answers.goal import goal_of, objective_key
from orchestrator.answers.points import comparisons, points_of
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import (
    ACTIVE,
    ENERGY,
    IDLE,
    POWER,
    TIME,
    counted_by_rate,
    mean_of,
    window_quantities,
)
from orchestrator.answers.study import Digest
from orchestrator.answers.summary import Summary, change_pct, metric_names, saving_pct
from orchestrator.answers.tally import Tally
from orchestrator.errors import InputError, no_such_sweep
from orchestrator.knobs import every_knob
from orchestrator.meter.trace import sample_row
from orchestrator.records import RUN_COLUMNS, Json, Run, RunStatus, Sweep
from orchestrator.results.sources import Source, find_study
from orchestrator.spec.model import Goal
from orchestrator.status import Status
from orchestrator.store.packed import MOST_SWEEPS
from orchestrator.validation import validate

ACTIVE_COLUMNS = ("active_time_s", "active_energy_j")
"""These names are not reserved: a parameter or metric that has one keeps its column."""
RUNS_AT_ONCE = 2000
"""A study is read in batches of about this many runs, so that its memory does not grow with them."""


def _param_names(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    return [*sweep.spec.get("sweep", {}).get("params", ()), *(name for run in runs for name in run.params)]


def _metric_names(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    return [*sweep.spec.get("workload", {}).get("metrics", ()), *(name for run in runs for name in run.metrics)]


def our_active_columns(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    taken = {*_param_names(sweep, runs), *_metric_names(sweep, runs)}
    return [name for name in ACTIVE_COLUMNS if name not in taken]


def run_columns(sweep: Sweep, runs: Sequence[Run]) -> list[str]:
    knobs = [name for run in runs for name in run.setting.to_json()] or [knob.name for knob in every_knob()]
    names = ["sweep", "gpu_uuid", *knobs, *_param_names(sweep, runs), *RUN_COLUMNS, *_metric_names(sweep, runs)]
    return list(dict.fromkeys([*names, *ACTIVE_COLUMNS]))


def _timestamp(epoch_s: float | None) -> str | None:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds") if epoch_s else None


def run_rows(sweep: Sweep, runs: Sequence[Run], columns: Sequence[str]) -> list[Json]:
    from_the_run = [*RUN_COLUMNS, *our_active_columns(sweep, runs)]
    rows = []
    for run in runs:
        values = {
            **run.metrics,
            **run.params,
            **run.setting.to_json(),
            **{name: getattr(run, name, None) for name in from_the_run},
            "sweep": sweep.id,
            "gpu_uuid": sweep.gpu_uuid,
            "simulated": sweep.simulated,
            "run_id": run.id,
            "flags": ";".join(run.flags),
            "started_at": _timestamp(run.started_at),
        }
        rows.append({name: values.get(name) for name in columns})
    return rows


def point_rows(sweep: Sweep, summaries: list[Summary]) -> list[Json]:
    """One row for each point. Energy and time are per unit of work where work is counted."""
    compared, by_rate = comparisons(summaries), counted_by_rate(sweep)
    active_names = dict(zip(("active_energy_j", "active_time_s"), ACTIVE, strict=True))
    active_columns = our_active_columns(sweep, [run for summary in summaries for run in summary.runs])
    rows = []
    for summary in summaries:
        row = {
            "sweep": sweep.id,
            "simulated": sweep.simulated,
            **summary.point.setting.to_json(),
            **summary.point.params,
            "baseline": summary.baseline,
            "runs": summary.run_count,
            "outliers": summary.outlier_count,
            "time_s": summary.mean_of(TIME),
            "time_ci_s": summary.half_width(TIME),
            "energy_j": summary.mean_of(ENERGY),
            "energy_ci_j": summary.half_width(ENERGY),
            "power_w": summary.mean_of(POWER),
            "power_ci_w": summary.half_width(POWER),
            "energy_saving_pct": saving_pct(*compared[summary]),
            "slowdown_pct": change_pct(*compared[summary], TIME),
            "achieved_mhz": summary.mean_of("achieved_mhz"),
            "flags": ";".join(summary.flags()),
        }
        row |= {name: summary.mean_of(name) for name in metric_names([summary]) if name not in row}
        if isinstance(summary, Pooled):
            row["cards"] = summary.count
        else:
            windows = (
                summary.each if IDLE in summary.each[0] else [window_quantities(run, by_rate) for run in summary.runs]
            )
            row |= {name: mean_of(windows, active_names[name]) for name in active_columns}
        rows.append(row)
    return rows


class Results:
    """`runs`, `points` and `samples()` are lists of dicts, ready for `pandas.DataFrame`."""

    def __init__(self, source: Source, sweep_id: str) -> None:
        self.source = source
        self.sweep: Sweep = source.sweep(sweep_id)
        self.sweeps = [self.sweep]
        self._runs = [finite_run(run) for run in source.runs(sweep_id)]

    def cards(self) -> Iterator[tuple[Sweep, list[Run]]]:
        """Each sweep with its runs."""
        yield self.sweep, self._runs

    def baseline_cards(self) -> Iterable[tuple[Sweep, list[Run]]]:
        """Each sweep with at least its runs at the baseline, which are kept from any earlier reading."""
        return self.cards()

    @cached_property
    def attempts(self) -> list[Run]:
        return [run for _, runs in self.cards() for run in runs]

    @cached_property
    def summaries(self) -> list[Summary]:
        return points_of(self.attempts, by_rate=counted_by_rate(self.sweep))

    @property
    def tally(self) -> Tally:
        return Tally.of(self.attempts, self.summaries)

    @property
    def notes_on_runs(self) -> list[str]:
        return notes_on_runs(self.sweep, self.attempts, self.summaries, self.tally)

    @property
    def measured(self) -> MeasuredPoints:
        return MeasuredPoints(self.summaries, self.tally)

    def baseline_runs(self) -> list[Run]:
        """The last run of each baseline."""
        return [summary.runs[-1] for summary in self.summaries if summary.baseline]

    def run_rows(self, failed_too: bool = False) -> list[Json]:
        cards = list(self.cards())
        columns = run_columns(self.sweep, [run for _, runs in cards for run in runs])
        every = (row for sweep, runs in cards for row in run_rows(sweep, runs, columns))
        return [row for row in every if failed_too or row["status"] == RunStatus.FINISHED]

    @property
    def runs(self) -> list[Json]:
        return self.run_rows()

    @property
    def points(self) -> list[Json]:
        return point_rows(self.sweep, self.summaries)

    def sample_rows(self, run_id: int | None = None) -> Iterator[Json]:
        for sweep, runs in self.cards():
            for run in runs:
                if run.id is not None and run_id in (None, run.id):
                    label = {"run_id": run.id, "simulated": sweep.simulated}
                    yield from (label | sample_row(sample) for sample in self.source.samples(run.id))

    def samples(self, run_id: int | None = None) -> list[Json]:
        return list(self.sample_rows(run_id))

    def goal(self, **changes: Any) -> Goal:
        """The sweep's goal with some of its keys replaced. "none" lifts a limit."""
        data = goal_of(self.sweep).model_dump(by_alias=True, exclude_none=True)
        changes = {key: value for key, value in changes.items() if value not in (None, [])}
        if changes.keys() & {"minimize", "maximize"}:
            data = {key: value for key, value in data.items() if key not in ("minimize", "maximize")}
        return validate(Goal, {key: value for key, value in (data | changes).items() if value != "none"}, "The goal")

    def recommend(self, per: str | list[str] | None = None, same_work: bool = False, **goal: Any) -> Recommendation:
        return self._answer(Question(self.goal(**goal), [per] if isinstance(per, str) else per or [], same_work))

    def _answer(self, question: Question) -> Recommendation:
        at_hand = self.summaries if objective_key(question.goal) == ENERGY else None
        return recommend(self.sweep, self.attempts, question.goal, question.per, question.same_work, at_hand)

    def best(self, per: str | list[str] | None = None, **goal: Any) -> Json:
        """As `sweepctl best --json`, for example `best(minimize="edp", max_slowdown="5%")`."""
        return self.recommend(per, **goal).to_json()

    def to_pandas(self) -> Any:
        try:
            import pandas
        except ImportError:
            raise InputError("to_pandas() needs pandas: pip install pandas. `runs` is a plain list.") from None
        return pandas.DataFrame(self.runs)

    def __repr__(self) -> str:
        return f"<Results of {self.sweep.title}: {self.sweep.state}, {self.sweep.runs_done} runs>"


class Study(Results):
    """The sweeps of one submission. `sweep` is the last, and `summaries` are over all the cards."""

    def __init__(self, source: Source, statuses: Sequence[Status]) -> None:
        self.source = source
        ids = [status.id for status in statuses]
        stored = {sweep.id: sweep for sweep in source.records(ids)}
        # The spool knows a state before the database does.
        self.sweeps = [replace(stored[s.id], state=s.state, reason=s.reason) for s in statuses if s.id in stored]
        if not self.sweeps:
            raise no_such_sweep(ids[-1])
        self.sweep = self.sweeps[-1]
        self._digest: Digest | None = None
        self._baselines: list[tuple[Sweep, list[Run]]] = []

    def _batches(self) -> Iterator[list[Sweep]]:
        batch: list[Sweep] = []
        for sweep in self.sweeps:
            batch.append(sweep)
            if len(batch) == MOST_SWEEPS or sum(one.runs_done for one in batch) >= RUNS_AT_ONCE:
                yield batch
                batch = []
        if batch:
            yield batch

    def _runs_of(self, batch: list[Sweep]) -> list[tuple[Sweep, list[Run]]]:
        runs: dict[str, list[Run]] = {sweep.id: [] for sweep in batch}
        for sweep_id, run in self.source.runs_of(list(runs)):
            runs[sweep_id].append(finite_run(run))
        return [(sweep, runs[sweep.id]) for sweep in batch]

    def cards(self) -> Iterator[tuple[Sweep, list[Run]]]:
        baselines = []
        for batch in self.source.read_ahead(self._runs_of, self._batches()):
            baselines += [(sweep, [run for run in runs if run.baseline]) for sweep, runs in batch]
            yield from batch
        self._baselines = baselines

    def baseline_cards(self) -> Iterable[tuple[Sweep, list[Run]]]:
        return self._baselines or self.cards()

    def _digested(self) -> Digest:
        self._digest = self._digest or Digest(self.cards())
        return self._digest

    @cached_property
    def summaries(self) -> list[Summary]:
        return list(self._digested().points)

    @property
    def tally(self) -> Tally:
        return self._digested().tally

    @property
    def notes_on_runs(self) -> list[str]:
        return self._digested().notes_on_runs()

    @property
    def points(self) -> list[Json]:
        """One row for each point of each card."""
        return [
            row | {"gpu_uuid": sweep.gpu_uuid}
            for sweep, runs in self.cards()
            for row in point_rows(sweep, points_of(runs, by_rate=counted_by_rate(sweep)))
        ]

    def _answer(self, question: Question) -> Recommendation:
        digest = Digest(self.cards(), question)
        self._digest = self._digest or digest
        return digest.recommendation()

    def __repr__(self) -> str:
        runs = sum(sweep.runs_done for sweep in self.sweeps)
        return f"<Results of {title_of(self.sweeps)}: {runs} runs>"


def results_of(source: Source, statuses: Sequence[Status]) -> Results:
    return Study(source, statuses) if len(statuses) > 1 else Results(source, statuses[0].id)


def load(sweep: str) -> Results:
    """The results of a sweep by its id, or of the newest study of a name."""
    return results_of(*find_study(sweep))
