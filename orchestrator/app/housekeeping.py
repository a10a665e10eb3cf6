"""Tagging, renaming and deleting a study, and deleting a tuning: through the daemon, or directly."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from orchestrator.daemon.client import Client
from orchestrator.errors import InputError, NotFoundError
from orchestrator.lease.records import LeaseRecord
from orchestrator.paths import Home
from orchestrator.results.sources import Local, Remote, find_study
from orchestrator.scheduler import housekeeping
from orchestrator.scheduler.housekeeping import Labels
from orchestrator.scheduler.lease_book import Book, Page
from orchestrator.scheduler.spool import DAEMON
from orchestrator.scheduler.tickets import Ticket
from orchestrator.spec.load import validate
from orchestrator.status import Status
from orchestrator.store import editing
from orchestrator.store.leases import delete_lease
from orchestrator.users import caller_name

COPY_PATIENCE_S = 5.0
"""A lease that no daemon lent is copied to the database by a process of its own, just after its end."""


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
        now = editing.relabel(local.store, status.id, labels.name, labels.retag)
        status.name, status.tags = now.name, now.provenance["tags"]
        if ticket:
            ticket.take_labels(now)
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


def _page_left(book: Book, lease: LeaseRecord) -> Page | None:
    """Its page, if nothing has moved that to the database in good time."""
    deadline_s = time.monotonic() + COPY_PATIENCE_S
    while page := next((page for page in book.read_all() if page.record.id == lease.id), None):
        if not page.closed:
            raise housekeeping.still_open(lease)
        if time.monotonic() > deadline_s:
            break
        time.sleep(0.1)
    return page


def delete_tuning(lease: LeaseRecord, confirm: Callable[[], bool]) -> bool:
    """False if `confirm` does not agree."""
    housekeeping.check_tuning_deletable(lease, os.geteuid())
    if not confirm():
        return False
    home = Home.find()
    if client := Client.find(home):
        with contextlib.suppress(NotFoundError):  # it is in the caller's own home
            client.call("leases", lease.id, "delete", body={})
            return True
    book, local = Book(home), Local(home)
    if page := _page_left(book, lease):
        book.discard(page.record.id)
    if local.exists:
        delete_lease(local.store.database, lease.id)
    return True
