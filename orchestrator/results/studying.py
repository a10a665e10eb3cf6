"""What `fleet` and `advise` do."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.answers.advice import Application, Mix
from orchestrator.answers.answer import doubts_among
from orchestrator.answers.best import NothingValidError
from orchestrator.answers.fleet import Fleet, fleet_of
from orchestrator.answers.pooled import Pooled, on_most_cards
from orchestrator.answers.work import split, varied_params
from orchestrator.errors import InputError, NotFoundError, suggest
from orchestrator.records import params_text
from orchestrator.results import listing
from orchestrator.results.listing import Filter
from orchestrator.results.loaded import Results, load
from orchestrator.spec.builtins import WHICH


def _meant_by(reference: str) -> Iterator[Results]:
    """A reference that names nothing may be a pattern of names."""
    try:
        yield load(reference)
    except NotFoundError:
        if set(reference).isdisjoint("*?["):
            raise
        matching = listing.listing(everything=True, wanted=Filter(name=reference)).statuses
        if not matching:
            raise
        yield from map(load, sorted({status.name for status in matching}))


def _each_once(references: Sequence[str]) -> Iterator[Results]:
    seen = set()
    for results in itertools.chain.from_iterable(map(_meant_by, references)):
        if (ids := frozenset(sweep.id for sweep in results.sweeps)) not in seen:
            seen.add(ids)
            yield results


def fleet(references: Sequence[str]) -> Fleet:
    return fleet_of(itertools.chain.from_iterable(results.cards() for results in _each_once(references)))


def _applications(results: Results) -> list[Application]:
    """One for each combination of parameters. They share their sweep's weight."""
    sweep, summaries = results.sweep, results.summaries
    if not summaries:
        raise NothingValidError(sweep)
    if len({one.gpu_name for one in results.sweeps}) > 1:
        raise InputError(f"{sweep.name} has cards of several models. Name the sweeps of one model by their ids.")
    if pooled := [summary for summary in summaries if isinstance(summary, Pooled)]:
        summaries = on_most_cards(pooled)
        if len(summaries) < len(pooled) and all(summary.baseline for summary in summaries):
            raise InputError(f"No setting of {sweep.name} is on over half of its cards. Name one sweep by its id.")
    parts = split(summaries, varied_params(summaries))
    workloads = Counter(params.get(WHICH) for params, _ in parts)
    found, failed_at, warnings = [], results.tally.failures, doubts_among(results.notes_on_runs)
    for params, some in parts:
        others = params_text({name: value for name, value in params.items() if name != WHICH})
        name = f"{params.get(WHICH, sweep.name)} {others}".strip()
        found.append(Application(name, 1 / workloads[params.get(WHICH)], sweep, some, failed_at, warnings))
    return found


def _names_of(application: Application) -> list[str]:
    """What `--weight` may call it, the most exact first."""
    workload = str(application.summaries[0].point.params.get(WHICH, application.sweep.name))
    return [application.name, workload, application.sweep.id, application.sweep.name]


def _weighted(application: Application, weights: Mapping[str, float]) -> Application:
    name, *wider = _names_of(application)
    if name in weights:
        return application._replace(weight=weights[name])
    return application._replace(weight=application.weight * next((weights[one] for one in wider if one in weights), 1))


def mix_of(references: Sequence[str], weights: Mapping[str, float], shares: bool = False) -> Mix:
    """With `shares` the weights are percentages, beside which the usual weight of 1 would mean nothing."""
    applications = [one for results in _each_once(references) for one in _applications(results)]
    known = {name for application in applications for name in _names_of(application)}
    if unknown := set(weights) - known:
        raise InputError(f"--weight: there is no application {min(unknown)!r}. {suggest(min(unknown), known)}")
    if shares and (left := [one.name for one in applications if weights.keys().isdisjoint(_names_of(one))]):
        raise InputError(f"--weight: {left[0]} has no percentage. Give each application one, or use plain numbers.")
    weighted = [one for application in applications if (one := _weighted(application, weights)).weight]
    if not weighted:
        raise InputError("--weight: every application has a weight of 0. Give one more than that.")
    names = Counter(one.name for one in weighted)
    return Mix([one._replace(name=f"{one.name} ({one.sweep.id})") if names[one.name] > 1 else one for one in weighted])
