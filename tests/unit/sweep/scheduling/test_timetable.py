from datetime import datetime

import pytest

from orchestrator.errors import InputError
from orchestrator.sweep.timetable import Slot, Wait, is_overdue, set_times, slot_for


def at(text):
    return datetime.fromisoformat(f"2027-01-{text}Z").timestamp()


@pytest.fixture
def scheduled(new_ticket):
    def scheduled(**schedule):
        ticket = new_ticket(schedule={"timezone": "UTC"} | schedule)
        set_times(ticket, at("04 12:00"))
        return ticket

    return scheduled


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("04 12:00", Wait(at("04 22:00"), "its window opens at Mon 2027-01-04 22:00 UTC")),
        ("04 22:00", Slot(at("05 06:59:58"), whole_window=True, from_opening=True)),
        ("05 03:00", Slot(at("05 06:59:58"), whole_window=False)),
        ("05 06:59:59", Wait(at("05 07:00"), "its window is closing")),
        ("09 07:00", Wait(at("11 22:00"), "its window opens at Mon 2027-01-11 22:00 UTC")),
    ],
)
def test_a_slot_ends_in_time_to_put_the_gpu_back(scheduled, now, expected):
    assert slot_for(scheduled(window="weekdays 22:00-07:00"), at(now)) == expected


def test_a_night_is_not_a_whole_window_when_the_weekend_is_longer(scheduled):
    ticket = scheduled(window=["22:00-07:00", "weekends"])
    assert [slot_for(ticket, at(now)).whole_window for now in ("04 22:00", "08 22:00")] == [False, True]
    assert [slot_for(ticket, at(now)).from_opening for now in ("04 22:00", "05 03:00")] == [True, False]


def test_stop_by_counts_from_the_start_and_cuts_a_window_short(scheduled):
    ticket = scheduled(window="22:00-07:00", start_at="23:00", stop_by="13:00")
    assert (slot_for(ticket, at("04 22:30")).until, ticket.stop_by) == (at("04 23:00"), at("05 13:00"))
    ticket = scheduled(window="22:00-07:00", stop_by="03:00")
    assert slot_for(ticket, at("04 22:00")) == Slot(at("05 02:59:58"))
    assert [is_overdue(ticket, at(now)) for now in ("05 02:59:57", "05 02:59:58")] == [False, True]


@pytest.mark.parametrize("zone", ["America/New_York", "Pacific/Kiritimati", "UTC"])
def test_the_ends_of_the_calendar(scheduled, zone):
    with pytest.raises(InputError, match="after the year 2200"):
        scheduled(start_at="9999-12-31 23:59", timezone=zone)
    assert "2200-12-30" in slot_for(scheduled(start_at="2200-12-30 12:00", timezone=zone), at("04 12:00")).reason
    unbounded = scheduled(start_at="0001-01-01 00:00", stop_by="9999-12-31 23:59", timezone=zone)
    assert isinstance(slot_for(unbounded, at("04 12:00")), Slot)
