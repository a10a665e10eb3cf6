"""`run` without sudo: the sweep is supervised in the caller's shell, and the daemon lends its setters and store."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.errors import InputError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import ACTIVE, Json, State
from orchestrator.spec.building import check_programs, with_usable_gpus
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config, Site
from orchestrator.store.tickets import Ticket
from orchestrator.sweep.borrowed_reports import PIECE_CHARACTERS, FoundCard, LiveStatus, StoredStatus
from orchestrator.sweep.caller import context
from orchestrator.sweep.scheduling.foreground import Foreground
from orchestrator.sweep.scheduling.queue import Queue
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.transport import Client
from orchestrator.users import caller_name

RUNNER = "orchestrator.sweep.borrowing_runner"
REPORT_TIMEOUT_S = 4.0
"""Less than a supervisor waits for its last flush."""


def _needs_setters(spec: Spec) -> bool:
    return spec.changes_settings or spec.search.within_s is not None


class DaemonOffer(NamedTuple):
    client: Client
    allows_leases: bool

    def can_lend_all_for(self, spec: Spec) -> bool:
        """Whether all that the sweep needs can be borrowed."""
        needs_site_sensor = any(not sensor.command for sensor in spec.sensors.values())
        return not needs_site_sensor and (self.allows_leases or not _needs_setters(spec))

    def should_lend_for(self, spec: Spec) -> bool:
        """A sweep that changes no setting can do without, and keeps to its caller's own sensors and database."""
        return _needs_setters(spec) or (self.can_lend_all_for(spec) and not os.environ.get("SWEEPCTL_DATABASE_URL"))


def _daemon_with_more_rights(home: Home) -> Client | None:
    client = Client.find(home)
    return None if client is None or os.geteuid() in (0, client.path.stat().st_uid) else client


def find_lender(home: Home) -> DaemonOffer | None:
    """The daemon, if one answers that has real GPUs and rights that the caller lacks."""
    client = _daemon_with_more_rights(home)
    if client is None or client.ping().simulate:
        return None
    return DaemonOffer(client, client.call("borrowed")["allow_leases"])


def needs_daemons_queue(spec: Spec) -> bool:
    """Whether a sweep can run neither on the caller's own rights nor on those that they can borrow."""
    lender = find_lender(Home.find())
    return not lender.can_lend_all_for(spec) if lender else _daemon_with_more_rights(Home.find()) is not None


class _ReportingQueue(Queue):
    """The daemon keeps the tickets and the database, so flushing is telling it how the sweeps stand."""

    def __init__(self, client: Client, home: Home) -> None:
        super().__init__(home)
        self._client = client
        self._log_sent_bytes: dict[str, int] = {}
        self._told: dict[str, State] = {}

    async def count_runs(self, ticket: Ticket) -> None:
        with contextlib.suppress(UnavailableError):
            ticket.runs_done = (await self.write(self._client.call, "sweeps", ticket.id))["runs_done"]

    def adopt(self, ticket: Ticket) -> None:
        super().adopt(ticket)
        self.home.log(ticket.id).unlink(missing_ok=True)
        self.spool.withdraw(ticket.id, State.CANCELLED)  # the daemon, which has lent it, has the last word

    def _unsent_log(self, sweep_id: str) -> tuple[bytes, int]:
        sent_bytes = self._log_sent_bytes.get(sweep_id, 0)
        try:
            with self.home.log(sweep_id).open("rb") as file:
                file.seek(sent_bytes if sent_bytes <= file.seek(0, os.SEEK_END) else 0)  # it was rotated
                return file.read(PIECE_CHARACTERS), file.tell()
        except OSError:
            return b"", sent_bytes

    def _send(self, sweep_id: str, body: Json) -> str | None:
        """Until the log has caught up. Returns the state that someone wants the sweep to take."""
        while True:
            text, end = self._unsent_log(sweep_id)
            report = body | {"log": text.decode(errors="replace")}
            answer = self._client.call("borrowed", sweep_id, "report", body=report, timeout_s=REPORT_TIMEOUT_S)
            self._log_sent_bytes[sweep_id] = end
            if len(text) < PIECE_CHARACTERS:
                wanted: str | None = answer["wanted"]
                return wanted

    async def _report(self, ticket: Ticket) -> None:
        state, status = ticket.state, self.status(ticket).to_json()
        standing = {name: getattr(ticket, name) for name in StoredStatus.model_fields if hasattr(ticket, name)}
        learnt = {name: value for name, value in ticket.provenance.items() if name in StoredStatus.model_fields}
        learnt["gpus"] = [{name: gpu.get(name) for name in FoundCard.model_fields} for gpu in ticket.provenance["gpus"]]
        body = {
            "standing": standing | learnt,
            "doing": {name: status[name] for name in LiveStatus.model_fields},
        }
        try:
            wanted = await self.write(self._send, ticket.id, body)
        except InputError as refusal:  # someone has taken it over, or deleted it, while we were out of touch
            wanted = State.PAUSED
            if str(refusal) not in self.incidents:
                self.report(str(refusal))
        self._told[ticket.id] = state
        if wanted is not None and ticket.state in ACTIVE:
            self.spool.request(ticket.id, State.CANCELLED if wanted == State.CANCELLED else State.PAUSED)

    def _untold(self) -> list[Ticket]:
        return [t for t in self.tickets.values() if t.state in ACTIVE or self._told.get(t.id) != t.state]

    async def flush(self) -> None:
        async with self._flushing:
            with contextlib.suppress(UnavailableError, OSError):
                await asyncio.gather(*map(self._report, self._untold()))

    def close(self) -> None:
        """Only a run that waits for the daemon is worth keeping here."""
        for ticket in self._untold():
            self.report(
                f"The daemon could not be told that {ticket.label} is {ticket.state}. No finished run is lost: once it "
                f"is back, run `sweepctl resume {ticket.id}`."
            )
        for ticket in self.tickets.values():
            with contextlib.suppress(OSError):
                self.spool.remove(ticket.id)
                self.home.log(ticket.id).unlink(missing_ok=True)
                self.home.output(ticket.id, "any").parent.rmdir()


class Borrowed(NamedTuple):
    client: Client
    foreground: Foreground
    tickets: list[Ticket]


def _own_home() -> Home:
    """Where a finished run waits while the daemon is away."""
    home = Home.at(Home.of_user().root / "borrowed")
    try:
        home.private("spool")
    except OSError as error:
        raise InputError(
            f"Cannot write {home.root}: {error.strerror}. Set XDG_DATA_HOME to a folder of yours."
        ) from None
    return home


def _borrowed(client: Client, home: Home, answer: Json) -> Borrowed:
    site, queue = Site(Config.model_validate(answer["config"])), _ReportingQueue(client, home)
    supervisor = Supervisor(home, site, queue, str(client.path), runner=RUNNER)
    tickets = [Ticket.from_json(ticket) for ticket in answer["tickets"]]
    for ticket in tickets:
        ticket.renew_env(Identity.of_caller().env)
    return Borrowed(client, Foreground(supervisor), tickets)


def begin(client: Client, spec: Spec, warn: Callable[[str], None], key: str | None, study_id: str | None) -> Borrowed:
    home = _own_home()
    check_programs(spec)
    spec = with_usable_gpus(spec, probe.survey)
    answer = client.call("borrowed", body=context(env={}, spec=spec.to_json(), key=key, study=study_id))
    for warning in answer["warnings"]:
        warn(warning)
    return _borrowed(client, home, answer)


def resume(client: Client, reference: str, accept_changes: bool) -> Borrowed | None:
    """None if the study did not begin on the daemon's setters, and so is the daemon's to go on with."""
    if find_lender(Home.find()) is None:
        return None
    body = context(env={}, accept_changes=accept_changes)
    answer = client.call("sweeps", reference, "borrow", body=body, user=caller_name())
    return _borrowed(client, _own_home(), answer) if answer["tickets"] else None
