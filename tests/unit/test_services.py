"""The services' handlers, called in this process as any user."""

import asyncio
import os
from collections.abc import AsyncIterator
from dataclasses import replace

import pytest

from orchestrator.errors import DeniedError, InputError, NotFoundError
from orchestrator.leases import service as leases_service
from orchestrator.leases.records import Account, LeaseKind, LeaseRecord
from orchestrator.leases.service import LeasesService
from orchestrator.leases.spool import LeaseSpool, SpooledLease
from orchestrator.leases.store import put_lease
from orchestrator.paths import Home
from orchestrator.processes import Identity, ProcessId
from orchestrator.records import LAST_LINES, State
from orchestrator.results.housekeeping import Housekeeping
from orchestrator.results.service import ResultsService
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.store.archive import Archive
from orchestrator.store.spool import DAEMON
from orchestrator.sweep import admission
from orchestrator.sweep.service import SweepsService
from orchestrator.transport import InProcess, Request
from orchestrator.users import Caller, user_name

OWNER, STRANGER = (Caller(0, uid, uid, []) for uid in (61001, 61002))
CONFIG = Config.model_validate({})


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)  # as the system's daemon, which can run work for anyone
    return Archive(Home.at(tmp_path))


def ask(handler, caller, body=None, query=None, **path):
    async def read_body():
        return body or {}

    async def answer():
        value = await handler(Request(caller, path, query or {}, read_body))
        return [item async for page in value for item in page] if isinstance(value, AsyncIterator) else value

    return asyncio.run(answer())


def stored(archive, state, reason=None, gpus=(0,)):
    spec = {"name": "night", "gpus": list(gpus), "workload": {"command": ["train", "--key=secret"]}}
    study = admission.preflight(Spec.model_validate(spec), "h100", list, CONFIG, for_daemon=False)
    tickets = admission.make_tickets(
        study, Identity(OWNER.uid, OWNER.gid, [], "/", {}), archive.spool, True, None, None
    )
    for ticket in tickets:
        ticket.state, ticket.reason = state, reason
        archive.store.add_sweeps([ticket.record()])
        archive.spool.save(ticket)
    return tickets


class Noting:
    """A supervision that only notes what it is given."""

    through_daemon, config = False, CONFIG

    def __init__(self):
        self.started, self.stopped, self.refused = [], [], set()

    def admit(self, ticket):
        if ticket.id in self.refused:
            raise DeniedError("Policy forbids it.")

    async def plan(self, planning):
        return planning()

    async def start(self, tickets, tie):
        self.started += tickets

    async def stop(self, tickets, state):
        self.stopped += [(ticket.id, state) for ticket in tickets]


def test_a_job_s_output_and_arguments_are_for_its_owner_alone(archive):
    [ticket] = stored(archive, State.FAILED, f"It crashed{LAST_LINES}token=secret")
    archive.home.private("logs")
    archive.home.log(ticket.id).write_text("token=secret")
    results = ResultsService(archive)
    for handler in (results.status, results.listing, results.record):
        assert "secret" in str(ask(handler, OWNER, ref="night")) and "secret" not in str(
            ask(handler, STRANGER, ref="night")
        )
    assert ask(results.log, OWNER, ref="night") == {"text": "token=secret", "offset": 12}
    with pytest.raises(DeniedError, match="belongs to"):
        ask(results.log, STRANGER, ref="night")


def test_reading_a_home_that_has_nothing_creates_nothing(archive):
    service = InProcess(ResultsService(archive).routes())
    assert service.call("sweeps") == []
    with pytest.raises(NotFoundError, match="none has been run"):
        service.call("sweeps", "a/{name}", "study")
    assert not list(archive.home.root.iterdir())


@pytest.mark.parametrize(
    "body", [{}, {"sweeps": "s1"}, {"sweeps": [1]}, {"sweeps": [], "after": True}, {"sweeps": ["s"] * 501}]
)
def test_a_bad_list_of_sweeps_is_refused(archive, body):
    with pytest.raises(InputError, match="up to 500 ids"):
        ask(ResultsService(archive).many_runs, OWNER, body)


def test_only_the_owner_steers_and_a_terminal_s_sweep_is_asked_through_the_spool(archive):
    first, second = stored(archive, State.RUNNING, gpus=(0, 1))
    service = SweepsService(ResultsService(archive), supervision := Noting())
    pause = service.routes()[0].handler
    with pytest.raises(DeniedError):
        ask(pause, STRANGER, ref="night")
    with archive.spool.claim(first.id):
        ask(pause, OWNER, ref="night")
        with pytest.raises(InputError, match="another terminal"):
            ask(service.resume, OWNER, ref="night")
    assert supervision.stopped == [(second.id, State.PAUSED)] and archive.spool.requested(first.id) == State.PAUSED


def test_a_study_resumes_whole_or_not_at_all_and_in_the_caller_s_environment(archive):
    _, second = stored(archive, State.PAUSED, gpus=(0, 1))
    service = SweepsService(ResultsService(archive), supervision := Noting())
    supervision.refused = {second.id}
    with pytest.raises(DeniedError, match="Policy"):
        ask(service.resume, OWNER, ref="night")
    assert supervision.started == []
    supervision.refused = set()
    ask(service.resume, OWNER, {"env": {"A": "1"}}, ref="night")
    assert [ticket.identity.env for ticket in supervision.started] == [{"A": "1"}] * 2


def test_an_extension_reopens_a_finished_sweep_with_only_its_new_runs(archive):
    stored(archive, State.DONE)
    service = SweepsService(ResultsService(archive), supervision := Noting())
    ask(service.extend, OWNER, {"add": {"more_repeats": 2}}, ref="night")
    assert [(ticket.runs_planned, ticket.is_newly_extended) for ticket in supervision.started] == [(2, True)]


def test_labels_reach_the_ticket_and_deleting_leaves_nothing(archive):
    [ticket] = stored(archive, State.DONE)
    housekeeping = Housekeeping(ResultsService(archive))
    with pytest.raises(DeniedError):
        ask(housekeeping.delete, STRANGER, ref="night")
    ask(housekeeping.label, OWNER, {"name": "paper", "add": ["a"]}, ref="night")
    assert (archive.spool.load(ticket.id).name, archive.store.sweep(ticket.id).provenance["tags"]) == ("paper", ["a"])
    assert ask(housekeeping.delete, OWNER, ref="paper") == {"deleted": [ticket.id]}
    assert archive.store.sweeps() == [] and archive.spool.ids() == []


def test_a_daemon_that_does_not_answer_keeps_its_own_tickets(archive):
    [ticket] = stored(archive, State.PAUSED)
    archive.spool.save(replace(ticket, foreground=False))
    with archive.spool.claim(DAEMON), pytest.raises(InputError, match="starting or stopping"):
        ask(Housekeeping(ResultsService(archive)).label, OWNER, {"name": "x"}, ref="night")


def tuning(number, **fields):
    named = f"l{number:010x}", "job", LeaseKind.TUNE, State.DONE, user_name(OWNER.uid), "node", "GPU-1"
    return LeaseRecord(*named, created_at=number // 3, ended_at=9e9, account=Account(final=True), **fields)


def test_leases_come_once_each_across_pages_and_the_spool_s_record_counts(archive, monkeypatch):
    monkeypatch.setattr(leases_service, "PAGE", 4)
    for number in range(11):
        put_lease(archive.store.database, tuning(number))
    for number in (5, 11):
        LeaseSpool(archive.home).enter(SpooledLease(tuning(number, reason="newer"), OWNER.uid, None, ProcessId.ours()))
    listing = LeasesService(archive, LeaseSpool(archive.home)).listing
    listed = ask(listing, STRANGER)
    assert [int(lease["id"][1:], 16) for lease in listed] == list(reversed(range(12))) and listed[6][
        "reason"
    ] == "newer"
    assert ask(listing, STRANGER, query={"limit": "6"}) == listed[:6]


def test_a_deleted_tuning_is_not_stored_again_by_a_process_that_had_read_it(archive):
    LeaseSpool(archive.home).enter(SpooledLease(tuning(1), OWNER.uid, None, ProcessId.ours()))
    copier, service = LeaseSpool(archive.home), LeasesService(archive, LeaseSpool(archive.home))
    copier.find(tuning(1).id)
    with pytest.raises(DeniedError):
        ask(service.delete, STRANGER, id=tuning(1).id)
    ask(service.delete, OWNER, id=tuning(1).id)
    copier.copy_to(lambda lease: put_lease(archive.store.database, lease))
    assert ask(service.listing, OWNER) == []
