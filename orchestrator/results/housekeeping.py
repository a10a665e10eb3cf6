"""Tagging, renaming and deleting sweeps: who may, and what becomes of the spool and the files."""

import contextlib
import os
import shutil
from typing import Annotated

from pydantic import AfterValidator, Field

from orchestrator.errors import DeniedError, InputError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ENDED, Json
from orchestrator.results.service import ResultsService
from orchestrator.spec.fields import Section, SweepName
from orchestrator.status import Status
from orchestrator.store import lookup
from orchestrator.store.spool import DamagedError
from orchestrator.store.tickets import Ticket
from orchestrator.transport import Request, Route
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


def remove_files(home: Home, sweep_id: str) -> None:
    """Its log, its runs' output, its ticket, and whatever a runner left. The database may hold any text as an id."""
    if not lookup.ID.fullmatch(sweep_id):
        return
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(home.log(sweep_id).with_suffix(""))
    for folder in ("logs", "live", "spool"):
        for path in (home.root / folder).glob(f"{sweep_id}.*"):
            path.unlink(missing_ok=True)


class Housekeeping:
    """The part of the results service that changes them."""

    def __init__(self, results: ResultsService) -> None:
        self._results, self._archive = results, results.archive

    def routes(self) -> list[Route]:
        return [Route("POST", "sweeps/{ref}/labels", self.label), Route("POST", "sweeps/{ref}/delete", self.delete)]

    def _ticket(self, sweep_id: str) -> Ticket | None:
        """A sweep whose spool file is damaged is like one that never had any: its results are all there is."""
        with contextlib.suppress(DamagedError):
            return self._archive.find(sweep_id)
        return None

    async def _editable(self, request: Request) -> list[Status]:
        statuses = await self._results.statuses(request)
        for status in statuses:
            check_editable(status, ticket := self._ticket(status.id), request.caller.uid)
            if self._archive.spool.claimed(status.id):
                raise InputError(
                    f"{status.label} is running in the foreground of another terminal. Do this once it has ended."
                )
            if ticket:
                self._archive.check_may_change(ticket)
        return statuses

    async def label(self, request: Request) -> Json:
        archive = self._archive
        async with archive.user_locks[request.caller.uid]:
            labels = await request.body(Labels)
            statuses = await self._editable(request)
            for status in statuses:
                labels.retag(status.tags)  # so that a refusal comes before any change
            for status in statuses:
                now = await archive.write(archive.store.relabel, status.id, labels.name, labels.retag)
                status.name, status.tags = now.name, now.provenance["tags"]
                if ticket := self._ticket(status.id):
                    ticket.take_labels(now)
                    archive.save(ticket)
        return {"sweeps": [status.to_json() for status in statuses]}

    def _let_go(self, statuses: list[Status]) -> None:
        """With no await in it, so that nothing is resumed or extended between the checks and the ticket's removal."""
        archive = self._archive
        for status in statuses:
            ticket = self._ticket(status.id)
            (archive.status(ticket) if ticket else status).check_deletable()
            if in_care := archive.tickets.get(status.id):
                if in_care.hook_due:
                    raise InputError(f"The on_end command of {status.label} has yet to end. Try again then.")
                if not in_care.mirrored:
                    raise UnavailableError(archive.database_problem or f"{status.label} has just changed. Try again.")
        for status in statuses:
            archive.tickets.pop(status.id, None)
            archive.spool.remove(status.id)

    async def delete(self, request: Request) -> Json:
        """The rows go last, so that what a crash leaves is still listed and can be deleted again."""
        archive = self._archive
        async with archive.user_locks[request.caller.uid]:
            statuses = await self._editable(request)
            await archive.flush()
            self._let_go(statuses)
            for status in statuses:
                await archive.write(remove_files, archive.home, status.id)
                await archive.write(archive.store.delete, status.id)
        return {"deleted": [status.id for status in statuses]}
