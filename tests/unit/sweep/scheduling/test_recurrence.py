import asyncio
from datetime import datetime

import pytest

from orchestrator.records import Labelled, State
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission
from orchestrator.sweep.scheduling.recurrence import fire as fire_series
from orchestrator.validation import validate
from tests.support.tickets import tickets_of

NIGHTLY = {"cron": "0 22 * * *", "timezone": "UTC"}
DAY_S = 86400


@pytest.fixture
def fire(queue):
    """Returns the tickets that the firing added."""

    async def fire(ticket, now, policy):
        async def admit(spec, simulate):
            config = validate(Config, {"policy": policy})
            return admission.preflight(validate(Spec, spec), simulate, list, config, for_daemon=True)

        queue.adopt(ticket)
        before = set(queue.tickets)
        await fire_series(ticket, queue, admit, now)
        return [new for new in queue.tickets.values() if new.id not in before]

    return lambda ticket, now, **policy: asyncio.run(fire(ticket, now, policy))


@pytest.mark.parametrize("state", [State.DONE, State.FAILED])
def test_a_firing_makes_one_successor_even_if_a_crash_repeats_it(new_ticket, fire, state):
    ticket = new_ticket(schedule=NIGHTLY | {"stop_by": "06:00"})
    ticket.state, ticket.runs_done, due, series = state, 3, ticket.recurs_at, ticket.series
    (successor,) = fire(ticket, due)
    assert (successor.state, successor.runs_done, successor.identity.env) == (State.QUEUED, 0, {"TOKEN": "hunter2"})
    assert successor.spec["workload"]["env"] == {"KEY": "hunter2"}
    assert (successor.start_at, successor.stop_by, successor.recurs_at) == (due, due + 8 * 3600, due + DAY_S)
    assert ticket.recurs_at is None
    ticket.recurs_at, ticket.series = due, series
    assert fire(ticket, due + 5) == []
    assert (ticket.recurs_at, successor.recurs_at) == (None, due + DAY_S)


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


def done(tickets, queue):
    for ticket in tickets:
        ticket.state = State.DONE
        queue.adopt(ticket)
    return tickets


@pytest.mark.parametrize("gpus", [[0, 1], "all"])
def test_the_cards_of_one_night_are_one_study_and_one_that_is_cancelled_stays_out(spool, queue, fire, gpus):
    first = done(tickets_of(spool, gpus=gpus, schedule=NIGHTLY), queue)
    second = done(fire(first[0], first[0].recurs_at), queue)
    second[1].recurs_at = None
    third = done(fire(second[0], second[0].recurs_at), queue)
    fourth = fire(third[0], third[0].recurs_at)
    assert [len({one.provenance["study"] for one in some}) for some in (first, second, first + second)] == [1, 1, 2]
    cards = [[one.uuids for one in some] for some in (first, second, third, fourth)]
    assert cards[0] == cards[1] and cards[2] == cards[3] == [uuids for uuids in cards[0] if uuids != second[1].uuids]


def test_a_firing_that_was_missed_does_not_start_after_its_stop_by(new_ticket, fire):
    ticket = new_ticket(schedule=NIGHTLY | {"stop_by": "06:00"})
    ticket.state, due = State.DONE, ticket.recurs_at
    assert fire(ticket, due + 3 * DAY_S + 12 * 3600) == []
    assert ticket.recurs_at == due + 4 * DAY_S and "was missed" in ticket.warnings[-1]
    (late,) = fire(ticket, due + 40 * DAY_S + 3600)
    assert (late.start_at, late.stop_by) == (due + 40 * DAY_S, due + 40 * DAY_S + 8 * 3600)


def test_renaming_or_tagging_one_night_leaves_the_next(new_ticket, fire):
    ticket = new_ticket(schedule=NIGHTLY)
    ticket.state = State.DONE
    ticket.take_labels(Labelled("before-update", {"tags": ["paper"]}))
    (night,) = fire(ticket, ticket.recurs_at)
    assert (night.name, night.spec["name"], night.status().tags) == ("test", "test", [])


def test_a_night_that_is_refused_says_why_and_the_series_goes_on(new_ticket, fire):
    ticket = new_ticket(sweep={"graphics_mhz": [600]}, schedule=NIGHTLY)
    ticket.state = State.DONE
    (refused,) = fire(ticket, ticket.recurs_at, min_graphics_mhz=900)
    assert refused.state == State.FAILED and "site policy allows at least 900" in refused.reason
    assert [night.state for night in fire(refused, refused.recurs_at)] == [State.QUEUED]


def test_a_series_in_the_spool_of_an_earlier_release_goes_on_with_all_its_cards(spool, queue, fire):
    stored = [ticket.to_json() for ticket in tickets_of(spool, gpus=[0, 1], schedule=NIGHTLY)]
    old = done(
        [Ticket.from_json({name: value for name, value in one.items() if name != "series"}) for one in stored], queue
    )
    assert [night.uuids for night in fire(old[0], old[0].recurs_at)] == [ticket.uuids for ticket in old]
