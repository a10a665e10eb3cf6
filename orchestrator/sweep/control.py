"""What the commands do to sweeps: submit, pause, resume, cancel, extend, tag, rename and delete.

Each is a request to the sweeps service or to housekeeping, wherever the study was found.
"""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.errors import SweepctlWarning, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, Json, State
from orchestrator.results.sources import FoundStudy, find_study
from orchestrator.status import Status
from orchestrator.sweep.caller import Observer, StudyOutcome, context
from orchestrator.transport import Client, InProcess, Transport
from orchestrator.users import caller_name

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec

STOP_TIMEOUT_S = 20.0
MOST_NAMED = 8
QUIET_S = 1.0
"""A stop that takes longer than this says what it is waiting for."""
FINAL = (State.DONE, State.CANCELLED)


class Submitted(NamedTuple):
    statuses: list[Status]
    warnings: list[str]


def _statuses(answer: Json) -> list[Status]:
    return list(map(Status.from_json, answer["sweeps"]))


def submit(spec: "Spec", **more: Any) -> Submitted:
    """Only the daemon has a queue."""
    from orchestrator.gpu import probe
    from orchestrator.spec.building import check_programs, with_usable_gpus

    client = Client.require(Home.find())
    if not client.ping().simulate:
        check_programs(spec)
        spec = with_usable_gpus(spec, probe.survey)
    answer = client.call("sweeps", body=context(spec=spec.to_json(), **more))
    return Submitted(_statuses(answer), answer["warnings"])


def _steer(found: FoundStudy, reference: str, action: str, body: Json, observer: Observer) -> StudyOutcome:
    """Ask the sweeps service. What it starts goes on in the daemon, or where there is none runs here to its end."""
    if daemon := found.source.daemon:
        answer, carry_out = daemon.call("sweeps", reference, action, body=body, user=caller_name()), None
    else:
        from orchestrator.sweep.running import InTerminal

        here = InTerminal(Home.find())
        answer = InProcess(here.routes()).call("sweeps", reference, action, body=body, user=caller_name())
        carry_out = here.carry_out if here.started else None
    for warning in answer.get("warnings", ()):
        observer.warn(warning)
    return carry_out(_statuses(answer), observer) if carry_out else StudyOutcome(_statuses(answer), found.source)


def _await_stop(found: FoundStudy, on_delay: Callable[[list[Status]], None]) -> list[Status]:
    """Wait for the GPUs to be back, unless it is known that the driver will keep them."""
    began_s, told = time.monotonic(), False
    while True:
        statuses = [found.source.study(status.id)[0] for status in found.statuses]
        waited_s = time.monotonic() - began_s
        pending = [one for one in statuses if one.state in ACTIVE and not one.unresponsive and not one.elsewhere]
        if not pending or waited_s > STOP_TIMEOUT_S:
            return statuses
        if waited_s > QUIET_S and not told:
            on_delay(pending)
            told = True
        time.sleep(0.05)


def _warn_of_namesakes(reference: str, found: FoundStudy) -> None:
    """A name means one study, and someone who submitted it twice may think that both have been stopped."""
    newest, meant = found.statuses[-1], {status.id for status in found.statuses}
    if newest.name != reference:
        return
    try:
        listed = found.source.statuses(limit=1)
    except UnavailableError:
        return
    namesakes = [one for one in listed if (one.name, one.owner) == (reference, newest.owner) and one.id not in meant]
    if going_on := [one.id for one in namesakes if one.state in ACTIVE or one.recurs_at]:
        named = ", ".join(going_on[:MOST_NAMED]) + (" and more" if len(going_on) > MOST_NAMED else "")
        message = f"Earlier sweeps named {reference!r} go on: {named}. Stop them by id."
        warnings.warn(message, SweepctlWarning, stacklevel=2)


def stop(
    reference: str, found: FoundStudy, state: State, on_delay: Callable[[list[Status]], None] = lambda _: None
) -> list[Status]:
    """Pause or cancel the sweep with this id, or the whole study of this name."""
    _steer(found, reference, "pause" if state == State.PAUSED else "cancel", {}, Observer())
    _warn_of_namesakes(reference, found)
    statuses = _await_stop(found, on_delay)
    if found.source.daemon is None:
        from orchestrator.gpu.journal import still_changed
        from orchestrator.sweep.running import restore_abandoned

        # The supervisor that was asked to stop a sweep may have died before it did.
        asked = {one.id for one in found.statuses if one.state in ACTIVE and not (one.simulated or one.elsewhere)}
        stopped = [one for one in statuses if one.id in asked and one.state not in ACTIVE]
        restore_abandoned(still_changed(uuid for one in stopped for uuid in one.uuids))
    return statuses


def resume(reference: str, accept_changes: bool, observer: Observer) -> StudyOutcome:
    from orchestrator.sweep import running

    found = find_study(reference)
    if all(status.state == State.DONE for status in found.statuses):
        return StudyOutcome(found.statuses, found.source)
    borrowed = running.resume_borrowed(found.source, reference, accept_changes, observer)
    return borrowed or _steer(found, reference, "resume", context(cwd="/", accept_changes=accept_changes), observer)


def extend(
    reference: str, additions: Json, env: Mapping[str, str], accept_changes: bool, observer: Observer
) -> StudyOutcome:
    """`additions` has the keys of `Additions`, and `env` the values of the spec's `workload.env`."""
    from orchestrator.spec.extension import Additions
    from orchestrator.validation import validate

    validate(Additions, additions, "The extension")
    found = find_study(reference)
    body = context(cwd="/", add=additions, workload_env=dict(env), accept_changes=accept_changes)
    finished = _steer(found, reference, "extend", body, observer)
    for status in found.statuses:
        if status.id not in {here.id for here in finished.statuses}:
            observer.warn(f"{status.label} was measured on {status.host}. Extend it there.")
    return finished


def _housekeeping(found: FoundStudy) -> Transport:
    from orchestrator.results.housekeeping import Housekeeping
    from orchestrator.results.service import ResultsService
    from orchestrator.store.archive import Archive

    return found.source.daemon or InProcess(Housekeeping(ResultsService(Archive(Home.find()))).routes())


def label(reference: str, name: str | None = None, add: Sequence[str] = (), remove: Sequence[str] = ()) -> list[Status]:
    """Rename or tag every sweep that the reference means. Returns them as they are now."""
    from orchestrator.results.housekeeping import Labels
    from orchestrator.validation import validate

    typed_as = {f"{key}.{at}": "tag" for key in ("add", "remove") for at in range(len(add) + len(remove))}
    body = validate(
        Labels, {"name": name, "add": list(add), "remove": list(remove)}, "The change", typed_as
    ).model_dump()
    return _statuses(
        _housekeeping(find_study(reference)).call("sweeps", reference, "labels", body=body, user=caller_name())
    )


def delete(found: FoundStudy, confirm: Callable[[list[Status]], bool]) -> list[Status]:
    """Delete a study's sweeps, if `confirm` agrees to them. Returns those that are gone."""
    from orchestrator.results.housekeeping import check_recorded_owner

    for status in found.statuses:
        check_recorded_owner(status, os.geteuid())
        status.check_deletable()
    if not confirm(found.statuses):
        return []
    housekeeping = _housekeeping(found)
    for status in found.statuses:  # by id: while the question stood, the name may have come to mean a newer study
        housekeeping.call("sweeps", status.id, "delete", body={})
    return found.statuses
