"""The supervisor and its queue, with sweeps that wait and so need no runner."""

import asyncio
import errno

import pytest

from orchestrator.errors import UnavailableError
from orchestrator.leases.queue import Claim
from orchestrator.paths import Home
from orchestrator.records import State
from orchestrator.spec.policy import Site
from orchestrator.sweep import timetable
from orchestrator.sweep.scheduling.supervisor import Supervisor

LATER = {"start_at": "2100-01-01 00:00"}


@pytest.fixture
def supervise(queue, tmp_path):
    """Serve these tickets until none is merely queued, and return their states in the database."""

    async def supervise(*tickets):
        supervisor = Supervisor(Home.at(tmp_path), Site(tmp_path / "config.toml"), queue, "unused")
        await queue.add(list(tickets))
        serving = asyncio.create_task(supervisor.serve())
        while not serving.done() and any(ticket.state == State.QUEUED for ticket in tickets):
            await asyncio.sleep(0.001)
        supervisor.shut_down()
        await serving
        return [queue.store.sweep(ticket.id).state for ticket in tickets]

    return lambda *tickets: asyncio.run(asyncio.wait_for(supervise(*tickets), 20))


def test_any_exception_in_scheduling_fails_that_sweep_alone(new_ticket, supervise, monkeypatch):
    broken, healthy = new_ticket(schedule=LATER | {"cron": "@daily"}), new_ticket(schedule=LATER)
    slot_for = timetable.slot_for
    monkeypatch.setattr(timetable, "slot_for", lambda ticket, now: 1 / 0 if ticket is broken else slot_for(ticket, now))
    assert supervise(broken, healthy) == [State.FAILED, State.WAITING]
    assert "division by zero" in broken.reason and broken.recurs_at is None


def test_schedules_that_an_earlier_release_let_into_the_spool_stop_nobody_else(new_ticket, supervise):
    empty_window, far, healthy = new_ticket(), new_ticket(), new_ticket(schedule=LATER)
    empty_window.spec["schedule"]["window"] = ["24:00-00:00"]
    far.spec["schedule"]["timezone"], far.start_at = "America/New_York", 253402318740.0  # the last minute of 9999
    del empty_window.timing, far.timing
    assert supervise(empty_window, far, healthy) == [State.FAILED, State.FAILED, State.WAITING]
    assert "closes as it opens" in empty_window.reason


def test_a_sweep_that_the_database_lost_is_back_in_it_as_soon_as_the_spool_is_adopted(new_ticket, queue):
    ticket = new_ticket(schedule=LATER)
    ticket.mirrored = True
    queue.spool.save(ticket)
    asyncio.run(queue.adopt_spool(lambda ticket: True))
    assert [sweep.id for sweep in queue.store.sweeps()] == [ticket.id]
    assert "had lost 1 unfinished" in queue.incidents[0]


def test_the_queue_is_listed_in_the_order_of_starting_and_says_what_it_waits_for(new_ticket, queue, tmp_path):
    tickets = [new_ticket(schedule=LATER), new_ticket(), new_ticket(), new_ticket(schedule={"priority": -1})]
    tickets.insert(1, tickets.pop())
    supervisor = Supervisor(Home.at(tmp_path), Site(tmp_path / "config.toml"), queue, "unused")
    supervisor.leases.claims = lambda: {tickets[0].uuids[0]: Claim("ann's lease train")}

    async def listed():
        await queue.add(tickets)
        serving = asyncio.create_task(supervisor.serve())
        while not queue.turns:
            await asyncio.sleep(0.001)
        statuses = list(map(queue.status, tickets))
        supervisor.shut_down()
        await serving
        return statuses

    later, low, first, second = asyncio.run(listed())
    assert [one.turn for one in (first, second, low, later)] == [1, 2, 3, 4]
    assert (first.state, first.reason) == ("queued", "its GPU is taken by ann's lease train")


@pytest.mark.parametrize("state", [State.CANCELLED, State.PAUSED])
def test_a_stop_on_a_full_disk_outlasts_a_restart(new_ticket, queue, tmp_path, monkeypatch, state):
    ticket = new_ticket(schedule=LATER | {"cron": "@daily"})
    asyncio.run(queue.add([ticket]))
    supervisor = Supervisor(Home.at(tmp_path), Site(tmp_path / "config.toml"), queue, "unused")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr("orchestrator.store.spool.write_durably", full)
        supervisor.stop_for_good(ticket, state)
        loaded = queue.spool.load(ticket.id)
        assert loaded.state == state and (loaded.recurs_at is None) == (state == State.CANCELLED)
        disk.setattr(queue.spool, "request", full)
        with pytest.raises(UnavailableError, match="A restart would forget it"):
            supervisor.stop_for_good(ticket, state)
    queue.spool.save(loaded)
    assert queue.spool.requested(ticket.id) is None and queue.spool.load(ticket.id).state == state
