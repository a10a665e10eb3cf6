"""One sweep's results in memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from orchestrator.analysis.answer import Recommendation
from orchestrator.analysis.best import recommend
from orchestrator.analysis.finite import finite_run
from orchestrator.analysis.goal import goal_of
from orchestrator.analysis.summary import Summary, summarise
from orchestrator.errors import InputError
from orchestrator.meter.tracefile import sample_row
from orchestrator.records import Json, Run, RunStatus, Sweep
from orchestrator.results import rows
from orchestrator.results.sources import Source, find_sweep
from orchestrator.spec.load import validate
from orchestrator.spec.model import Goal


class Results:
    """`runs`, `points` and `samples()` are lists of dicts, ready for `pandas.DataFrame`."""

    def __init__(self, source: Source, sweep_id: str) -> None:
        self.source = source
        self.sweep: Sweep = source.sweep(sweep_id)
        self.attempts: list[Run] = [finite_run(run) for run in source.runs(sweep_id)]

    @cached_property
    def summaries(self) -> list[Summary]:
        return summarise(self.attempts)

    def baseline_runs(self) -> list[Run]:
        """The last run of each baseline."""
        return [summary.runs[-1] for summary in self.summaries if summary.baseline]

    def run_rows(self, failed_too: bool = False) -> list[Json]:
        every = rows.run_rows(self.sweep, self.attempts)
        return [row for row in every if failed_too or row["status"] == RunStatus.FINISHED]

    @property
    def runs(self) -> list[Json]:
        return self.run_rows()

    @property
    def points(self) -> list[Json]:
        return rows.point_rows(self.sweep, self.summaries)

    def sample_rows(self, run_id: int | None = None) -> Iterator[Json]:
        for run in self.attempts:
            if run.id is not None and run_id in (None, run.id):
                label = {"run_id": run.id, "simulated": self.sweep.simulated}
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

    def recommend(self, per: str | list[str] | None = None, **goal: Any) -> Recommendation:
        return recommend(self.sweep, self.attempts, self.goal(**goal), [per] if isinstance(per, str) else per or [])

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


def load(sweep: str) -> Results:
    """The results of a sweep, by its id or as the newest of a name."""
    source, status = find_sweep(sweep)
    return Results(source, status.id)
