from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from orchestrator.spec import nights

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(f"2027-{text}").timestamp()


@pytest.mark.parametrize(
    ("windows", "now", "opens", "closes"),
    [
        (["weekdays 22:00-07:00"], "01-09T03:00+01", "01-08T22:00+01", "01-09T07:00+01"),
        (["Mon – Fri 22:00 – 07:00"], "01-09T07:00+01", "01-11T22:00+01", "01-12T07:00+01"),
        (["weekdays 22:00-07:00", "weekends"], "01-08T12:00+01", "01-08T22:00+01", "01-11T00:00+01"),
        (["fri 24:00-06:00"], "01-08T12:00+01", "01-09T00:00+01", "01-09T06:00+01"),
        (["sat-mon 18:00-24:00"], "01-11T12:00+01", "01-11T18:00+01", "01-12T00:00+01"),
        (["22:00-07:00"], "10-30T12:00+02", "10-30T22:00+02", "10-31T07:00+01"),
        (["02:30-05:00"], "03-27T12:00+01", "03-28T03:00+02", "03-28T05:00+02"),
        (["02:10-02:50"], "03-27T12:00+01", "03-29T02:10+02", "03-29T02:50+02"),
    ],
)
def test_windows_across_midnight_weekends_and_clock_changes(windows, now, opens, closes):
    assert nights.next_opening(windows, at(now), BERLIN) == (at(opens), at(closes))


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        ("24:00-00:00", "closes as it opens"),
        ("22:00-25:00", "not a time of day"),
        ("22:00", "not a window"),
        ("nights 22:00-07:00", "not a day"),
        ("", "not a day"),
        ("mon," * 100 + "tue 22:00-07:00", "longer than"),
    ],
)
def test_refusals_name_the_cause(window, cause):
    with pytest.raises(ValueError, match=cause):
        nights.Window.parse(window)
