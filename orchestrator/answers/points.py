"""From runs to points, and from points to the evidence on which they are compared."""

from collections.abc import Iterable, Sequence

from orchestrator.answers.curve import along_curves
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import ENERGY, is_often_idle, window_quantities
from orchestrator.answers.sittings import levelled
from orchestrator.answers.summary import Places, Summary, baselines, gather, without_outliers
from orchestrator.records import Run, Stage


def points_of(
    runs: Iterable[Run], objective: str = ENERGY, places: Places | None = None, by_rate: bool = False
) -> list[Summary]:
    """Each point with its means. `by_rate` says that the job reports its own work per second."""
    summaries = gather((run for run in runs if run.stage != Stage.PROFILE), places)
    is_extended = any(summary.runs[-1].sitting for summary in summaries)
    if is_extended or any(is_often_idle(summary.runs) for summary in summaries):
        for summary in summaries:
            for run, quantities in zip(summary.runs, summary.each, strict=True):
                quantities |= window_quantities(run, by_rate)
    return without_outliers(levelled(summaries, objective) if is_extended else summaries, objective)


def is_confirmed(summary: Summary) -> bool:
    return summary.source is not None and all(run.stage == Stage.CONFIRM for run in summary.runs)


def _fresh_runs(summaries: Sequence[Summary]) -> dict[Summary, Summary]:
    """For the points that a search confirmed, and their baselines, the runs that it made after it had chosen."""
    confirmed = [one for one in summaries if any(run.stage == Stage.CONFIRM for run in one.runs)]
    paired = {one.place.params_key for one in confirmed if not one.baseline} & baselines(confirmed).keys()
    fresh = {}
    for summary in (one for one in confirmed if one.place.params_key in paired):
        fresh[summary] = summary.only(lambda run: run.stage == Stage.CONFIRM)
        fresh[summary].source = summary
    return fresh


def evidence_of(summaries: list[Summary]) -> list[Summary]:
    """The same points as they are compared: by their fresh runs if they have some, or with their curve's say.

    The run for which a search picked a point flatters it, and one point's mean is noisier than its curve.
    """
    if not summaries or isinstance(summaries[0], Pooled):
        return summaries
    fresh = _fresh_runs(summaries)
    return along_curves([fresh.get(summary, summary) for summary in summaries])


def comparisons(summaries: list[Summary]) -> dict[Summary, tuple[Summary, Summary | None]]:
    """For each point, the two that give its saving and slowdown: its own evidence, and its baseline's."""
    evidence = evidence_of(summaries)
    references = baselines(evidence)
    return {one.own: (one, references.get(one.place.params_key)) for one in evidence}
