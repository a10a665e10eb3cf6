"""Tagging, renaming and deleting: who may, and what becomes of the spool and the files."""

import contextlib
import os
import shutil
from typing import Annotated

from pydantic import AfterValidator, Field

from orchestrator import studies
from orchestrator.errors import DeniedError, InputError
from orchestrator.lease.records import LeaseKind, LeaseRecord
from orchestrator.paths import Home
from orchestrator.records import ENDED
from orchestrator.scheduler.spool import DamagedError, Spool
from orchestrator.scheduler.tickets import Ticket
from orchestrator.spec.fields import Section, SweepName
from orchestrator.status import Status
from orchestrator.users import user_name

MOST_TAGS = 32
LONGEST_TAG = 64


def _tag(text: str) -> str:
    if not (0 < len(text) <= LONGEST_TAG and text.isprintable()) or " " in text or "," in text:
        raise ValueError(f"{text[:70]!r} is no tag; use 1 to {LONGEST_TAG} characters, without spaces or commas")
    return text


Tags = Annotated[list[Annotated[str, AfterValidator(_tag)]], Field(max_length=MOST_TAGS)]


class Labels(Section):
    """A change of name or of tags."""

    name: SweepName | None = None
    add: Tags = []
    remove: Tags = []

    def retag(self, tags: list[str]) -> list[str]:
        changed = sorted({*tags, *self.add} - set(self.remove))
        if len(changed) > MOST_TAGS:
            raise InputError(f"A sweep can have {MOST_TAGS} tags at most. Take some off with --remove.")
        return changed


def ticket_of(spool: Spool, sweep_id: str) -> Ticket | None:
    """A sweep whose spool file is damaged is like one that never had any: its results are all there is."""
    with contextlib.suppress(DamagedError):
        return spool.load(sweep_id)
    return None


def _not_theirs(status: Status) -> DeniedError:
    return DeniedError(f"{status.label} belongs to {status.owner or 'the site'}. Only they or root may do that.")


def check_recorded_owner(status: Status, uid: int) -> None:
    owns = status.owner == user_name(uid) if status.owner else uid == os.geteuid()
    if uid != 0 and not owns:
        raise _not_theirs(status)


def check_editable(status: Status, ticket: Ticket | None, uid: int) -> None:
    """The ticket says whose a sweep is. With none, only its record is at stake, so the owner recorded there will do."""
    if ticket is not None:
        if uid not in (0, ticket.identity.uid):
            raise _not_theirs(status)
        return
    check_recorded_owner(status, uid)
    if status.state not in ENDED:
        raise InputError(f"{status.label} is {status.state} on {status.host}. Do this there, or once it has ended.")


def check_tuning_deletable(lease: LeaseRecord, uid: int) -> None:
    """Only its record is at stake, so the owner recorded there will do."""
    label = f"{lease.name} ({lease.id})"
    if lease.kind != LeaseKind.TUNE:
        raise InputError(f"{label} is no tuning. The records of other leases are kept.")
    if uid != 0 and lease.owner != user_name(uid):
        raise DeniedError(f"{label} belongs to {lease.owner}. Only they or root may do that.")
    if lease.ended_at is None:
        raise InputError(f"{label} is {lease.state} on {lease.host}. Delete it once its job has ended.")


def still_open(lease: LeaseRecord) -> InputError:
    return InputError(f"The record of {lease.name} ({lease.id}) is still being written. Try again once its job ends.")


def check_unclaimed(status: Status, spool: Spool) -> None:
    if spool.claimed(status.id):
        raise InputError(f"{status.label} is running in the foreground of another terminal. Do this once it has ended.")


def check_hook_ended(ticket: Ticket | None) -> None:
    if ticket is not None and ticket.hook_due:
        raise InputError(f"The on_end command of {ticket.label} has yet to end. Try again then.")


def remove_files(home: Home, sweep_id: str) -> None:
    """Its log, its runs' output, its ticket, and whatever a runner left. The database may hold any text as an id."""
    if not studies.ID.fullmatch(sweep_id):
        return
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(home.log(sweep_id).with_suffix(""))
    for folder in ("logs", "live", "spool"):
        for path in (home.root / folder).glob(f"{sweep_id}.*"):
            path.unlink(missing_ok=True)
