import asyncio
from datetime import datetime

import pytest

from orchestrator.records import State
from orchestrator.scheduler.recurrence import recur, series_of, successor_of
from tests.support.tickets import tickets_of

NIGHTLY = {"cron": "0 22 * * *", "timezone": "UTC"}
DAY_S = 86400


@pytest.fixture
def fire(queue):
    """Returns the tickets that the firing added."""

    async def fire(ticket, now):
        before = {*queue.tickets, ticket.id}
        await recur(ticket, queue, now)
        return [new for new in queue.tickets.values() if new.id not in before]

    return lambda ticket, now: asyncio.run(fire(ticket, now))


@pytest.mark.parametrize("state", [State.DONE, State.FAILED])
def test_a_firing_makes_one_successor_even_if_a_crash_repeats_it(new_ticket, fire, state):
    ticket = new_ticket(schedule=NIGHTLY | {"stop_by": "06:00"})
    ticket.state, ticket.runs_done, due = state, 3, ticket.recurs_at
    (successor,) = fire(ticket, due)
    assert (successor.state, successor.runs_done, successor.identity.env) == (State.QUEUED, 0, {"TOKEN": "hunter2"})
    assert successor.spec["workload"]["env"] == {"KEY": "hunter2"}
    assert (successor.start_at, successor.stop_by, successor.recurs_at) == (due, due + 8 * 3600, due + DAY_S)
    assert ticket.recurs_at is None
    ticket.recurs_at = due
    assert fire(ticket, due + 5) == []


@pytest.mark.parametrize("state", [State.QUEUED, State.WAITING, State.RUNNING, State.PAUSED])
def test_a_firing_is_skipped_while_the_last_is_unfinished(new_ticket, fire, state):
    ticket = new_ticket(schedule=NIGHTLY)
    ticket.state, due = state, ticket.recurs_at
    assert fire(ticket, due) == [] and ticket.recurs_at == due + DAY_S


def test_one_that_its_stop_by_time_paused_does_not_hold_up_the_series(new_ticket, fire):
    ticket = new_ticket(schedule=NIGHTLY | {"stop_by": "06:00"})
    ticket.state, ticket.overdue = State.PAUSED, True
    assert len(fire(ticket, ticket.recurs_at)) == 1


def test_a_series_ends_at_a_dated_stop_by(new_ticket, fire):
    ticket = new_ticket(schedule=NIGHTLY | {"stop_by": "2100-01-01 00:00"})
    ticket.state = State.DONE
    assert fire(ticket, datetime.fromisoformat("2100-01-01 22:00Z").timestamp()) == [] and ticket.recurs_at is None


def test_the_cards_of_one_night_are_one_study_and_all_nights_one_series(spool):
    first = tickets_of(spool, gpus=[0, 1], schedule=NIGHTLY)
    second = [successor_of(ticket, ticket.recurs_at) for ticket in first]
    third = [successor_of(ticket, ticket.recurs_at) for ticket in second]
    every = [*first, *second, *third]
    assert [len({ticket.provenance["study"] for ticket in some}) for some in (first, second, third, every)] == [
        1,
        1,
        1,
        3,
    ]
    assert len(set(map(series_of, every))) == 1 and len({ticket.id for ticket in every}) == 6
