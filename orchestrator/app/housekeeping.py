"""Tagging, renaming and deleting a study: through the daemon, or directly."""

import os
from collections.abc import Callable, Sequence

from orchestrator.errors import InputError
from orchestrator.paths import Home
from orchestrator.results.sources import Local, Remote, find_study
from orchestrator.scheduler import housekeeping
from orchestrator.scheduler.housekeeping import Labels
from orchestrator.scheduler.spool import DAEMON
from orchestrator.scheduler.tickets import Ticket
from orchestrator.spec.load import validate
from orchestrator.status import Status
from orchestrator.store import editing
from orchestrator.users import caller_name


def _editable(local: Local, statuses: list[Status]) -> list[Ticket | None]:
    tickets = [housekeeping.ticket_of(local.spool, status.id) for status in statuses]
    for status, ticket in zip(statuses, tickets, strict=True):
        housekeeping.check_editable(status, ticket, os.geteuid())
        housekeeping.check_unclaimed(status, local.spool)
        if ticket and local.spool.claimed(DAEMON):
            raise InputError("The daemon is starting or stopping. Try again in a moment.")
    return tickets


def label(reference: str, name: str | None = None, add: Sequence[str] = (), remove: Sequence[str] = ()) -> list[Status]:
    """Rename or tag every sweep that the reference means. Returns them as they are now."""
    labels = validate(Labels, {"name": name, "add": list(add), "remove": list(remove)}, "The change")
    home = Home.find()
    source, statuses = find_study(reference, home)
    if isinstance(source, Remote):
        answer = source.client.call("sweeps", reference, "labels", body=labels.model_dump(), user=caller_name())
        return [Status.from_json(status) for status in answer["sweeps"]]
    local = Local(home)
    tickets = _editable(local, statuses)
    for status in statuses:
        labels.retag(status.tags)  # so that a refusal comes before any change
    for status, ticket in zip(statuses, tickets, strict=True):
        status.tags = editing.relabel(local.store, status.id, labels.name, labels.retag)
        status.name = labels.name or status.name
        if ticket:
            housekeeping.put_labels(ticket, labels.name, status.tags)
            local.spool.save(ticket)
    return statuses


def delete(reference: str, confirm: Callable[[list[Status]], bool]) -> list[Status]:
    """Delete the sweeps that the reference means, if `confirm` agrees to them. Returns those that are gone."""
    home = Home.find()
    source, statuses = find_study(reference, home)
    for status in statuses:
        housekeeping.check_recorded_owner(status, os.geteuid())
        status.check_deletable()
    if not confirm(statuses):
        return []
    # By id from here on: while the question stood, the name may have come to mean a newer study.
    if isinstance(source, Remote):
        for status in statuses:
            source.client.call("sweeps", status.id, "delete", body={})
        return statuses
    local = Local(home)
    statuses = [local.study(status.id)[0] for status in statuses]
    _editable(local, statuses)
    for status in statuses:
        status.check_deletable()
    for status in statuses:
        housekeeping.remove_files(home, status.id)
        editing.delete(local.store, status.id)
    return statuses
