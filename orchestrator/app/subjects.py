"""The sweeps that `plot`, `export` and `compare` were given, each with a label and its chosen points."""

from collections.abc import Sequence

from orchestrator.analysis.answer import Recommendation, gpus_of, title_of
from orchestrator.errors import InputError
from orchestrator.report.selection import Selection
from orchestrator.report.subject import Subject
from orchestrator.results.loaded import Results


def _labels(opened: Sequence[Results], given: Sequence[str]) -> list[str]:
    """Those given, or else the first of the cards, the names, the titles and the ids that tell the sweeps apart."""
    if given:
        if not len(given) == len(set(given)) == len(opened):
            raise InputError(f"--label: give a different one for each sweep, {len(opened)} in all, in their order.")
        return list(given)
    for labels in (
        [gpus_of(one.sweeps) for one in opened],
        [one.sweep.name for one in opened],
        [title_of(one.sweeps) for one in opened],
        [f"{one.sweep.name} ({one.sweep.id})" for one in opened],
    ):
        if len(set(labels)) == len(labels):
            return labels
    return [f"{one.sweep.name} ({place})" for place, one in enumerate(opened, 1)]


def subjects_of(
    opened: Sequence[Results],
    recommendations: Sequence[Recommendation | None],
    where: Sequence[tuple[str, str]] = (),
    labels: Sequence[str] = (),
    each_group: bool = False,
) -> list[Subject]:
    selection = Selection()
    if where:
        selection = Selection.among([summary.point for results in opened for summary in results.summaries], where)
    named = zip(_labels(opened, labels), opened, recommendations, strict=True)
    subjects = [
        Subject(label, results, recommendation, selection, each_group) for label, results, recommendation in named
    ]
    for subject in subjects if where else ():
        if not any(selection.keeps(place, baseline=False) for place in subject.places.values()):
            raise InputError(f"--where leaves no point of {subject.title}. Choose values that it has.")
    return subjects
