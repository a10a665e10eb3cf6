"""What an id or a name means, whether that is a study, a lease or a tuning."""

from orchestrator.errors import InputError, NotFoundError
from orchestrator.leases.leasing import own_in_force, recorded_leases
from orchestrator.leases.records import TUNINGS, LeaseRecord, Selection
from orchestrator.records import State
from orchestrator.results.sources import FoundStudy, check_is_meant, look_up, warn_if_anothers
from orchestrator.users import caller_name

SHORTEST_ID = 4


def _lease(reference: str, kind: str | None) -> LeaseRecord | None:
    """By name the caller's own that is in force, or their newest, or anyone's. Else by an id or its start."""
    if kind is None and (in_force := own_in_force(reference)):
        return in_force[0]
    for owner in (caller_name(), None):
        if named := recorded_leases(Selection(name=reference, kind=kind, owner=owner, limit=1)):
            return named[0]
    found = recorded_leases(Selection(id=reference, kind=kind, limit=2)) if len(reference) >= SHORTEST_ID else []
    if len(found) > 1:
        what = "tuning" if kind == TUNINGS else "lease"
        raise InputError(f"More than one {what}'s id starts with {reference!r}. Give more of it.")
    return found[0].without_details() if found else None


def find(reference: str, kind: str | None = None, to_apply: bool = False) -> FoundStudy | LeaseRecord:
    """A study, or else a lease of this `kind` or of any. Someone else's name is refused if its answer is `to_apply`."""
    study = look_up(reference)
    if isinstance(study, FoundStudy):
        if to_apply:
            check_is_meant(reference, study.statuses[-1])
        warn_if_anothers(reference, study)
        return study
    if (lease := _lease(reference, kind)) is None:
        raise study
    if to_apply:
        check_is_meant(reference, lease)
    return lease


def find_to_cancel(reference: str) -> FoundStudy | LeaseRecord:
    """The caller's job of this name that runs now comes before any sweep but an unfinished one of their own."""
    if in_force := own_in_force(reference):
        study = look_up(reference)
        own = [one for one in study.statuses if one.owner == caller_name()] if isinstance(study, FoundStudy) else []
        if all(status.state in (State.DONE, State.CANCELLED) for status in own):
            if len(in_force) > 1:
                ids = ", ".join(lease.id for lease in in_force)
                raise InputError(f"You have {len(in_force)} leases named {reference!r}. Give the id of one: {ids}.")
            return in_force[0]
    return find(reference)


def check_is_no_lease(reference: str) -> None:
    """For a command that takes only sweeps. `status` lists leases beside them, so "no such sweep" would puzzle."""
    if not isinstance(look_up(reference), NotFoundError) or (lease := _lease(reference, None)) is None:
        return
    if lease.kind.is_tuning:
        raise InputError(
            f"{lease.name} is a tuning. `sweepctl show {lease.id}` has its answer, `report` its charts, and "
            "`exec --best` applies it. This command takes only sweeps."
        )
    raise InputError(
        f"{lease.name} ({lease.id}) is a lease, not a sweep. Its job and output are its owner's own; "
        "`status`, `watch` and `cancel` take it."
    )
