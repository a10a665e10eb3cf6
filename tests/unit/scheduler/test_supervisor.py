"""The supervisor and its queue, with sweeps that wait and so need no runner."""

import asyncio
import time

import pytest

from orchestrator.paths import Home
from orchestrator.records import State
from orchestrator.scheduler import timetable
from orchestrator.scheduler.site import Site
from orchestrator.scheduler.supervisor import Supervisor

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


def test_a_cron_successor_meets_the_policy_of_its_own_night(new_ticket, queue, tmp_path):
    first = new_ticket(sweep={"graphics_mhz": [600]}, schedule={"cron": "@yearly"})
    first.state, first.recurs_at = State.DONE, time.time()
    (tmp_path / "config.toml").write_text("[policy]\nmin_graphics_mhz = 900")

    async def successor():
        supervisor = Supervisor(Home.at(tmp_path), Site(tmp_path / "config.toml"), queue, "unused")
        await queue.add([first])
        serving = asyncio.create_task(supervisor.serve())
        while not (failed := [ticket for ticket in queue.tickets.values() if ticket.state == State.FAILED]):
            await asyncio.sleep(0.001)
        supervisor.shut_down()
        await serving
        return failed[0]

    refused = asyncio.run(asyncio.wait_for(successor(), 20))
    assert "site policy allows at least 900" in refused.reason and refused.recurs_at > time.time()
