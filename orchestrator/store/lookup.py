"""Finding the sweeps that an id or a name means. A study is all the sweeps of one submission."""

import re
from collections.abc import Iterable

from orchestrator.errors import InputError
from orchestrator.records import Sweep

ONE_SUBMISSION_S = 5.0
"""Sweeps that carry no study id were submitted together if they were made within this time."""
ID = re.compile(r"s[0-9a-f]{10}")
ID_PREFIX = re.compile(r"s[0-9a-f]{1,9}")


def _together(sweep: Sweep, newest: Sweep) -> bool:
    study = newest.provenance.get("study")
    if (sweep.owner, sweep.provenance.get("study")) != (newest.owner, study):
        return False
    if study is not None:
        return True
    near = newest.created_at - sweep.created_at < ONE_SUBMISSION_S
    return near and (sweep.host, sweep.origin) == (newest.host, newest.origin)


def _newest_study(named: list[Sweep]) -> list[Sweep]:
    """One sweep for each card. `extract` makes a second for a card, which then stands for it."""
    by_age = sorted(named, key=lambda sweep: sweep.created_at)
    by_card = {(sweep.host, sweep.gpu_uuid): sweep for sweep in by_age if _together(sweep, by_age[-1])}
    return sorted(by_card.values(), key=lambda sweep: sweep.created_at)


def resolve(candidates: Iterable[Sweep], reference: str, caller: str) -> list[Sweep]:
    """The sweep with this id; or the caller's newest study of this name, or anyone's; or the one id that begins so."""
    sweeps = list(candidates)
    if exact := [sweep for sweep in sweeps if sweep.id == reference]:
        return exact[:1]
    if named := [sweep for sweep in sweeps if sweep.name == reference]:
        return _newest_study([sweep for sweep in named if sweep.owner == caller] or named)
    if not ID_PREFIX.fullmatch(reference):
        return []
    begun = [sweep for sweep in sweeps if sweep.id.startswith(reference)]
    if len(begun) > 1:
        raise InputError(f"{reference} begins several ids, such as {begun[0].id} and {begun[1].id}. Type more of it.")
    return begun
