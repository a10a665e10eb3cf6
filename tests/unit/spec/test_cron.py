"""Cron lines mean what crontab(5) says that they mean."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from orchestrator.spec.cron import next_recurrence

NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)  # a Friday


def firings(line, count, after=NEW_YEAR - timedelta(seconds=1), zone=UTC):
    found, moment = [], after.timestamp()
    for _ in range(count):
        moment = next_recurrence(line, moment, zone)
        found.append(datetime.fromtimestamp(moment, zone))
    return found


@pytest.mark.parametrize(
    ("line", "shown", "expected"),
    [
        ("0 0 1 jan-dec/3 *", "%b", "Jan Apr Jul Oct Jan"),
        ("0 0 1 */5 *", "%b", "Jan Jun Nov Jan"),
        ("0 0 1 FEB,Sep *", "%b", "Feb Sep Feb"),
        ("0 */24 * * *", "%d/%H", "01/00 02/00"),
        ("*/90 * * * *", "%H:%M", "00:00 01:00"),
        ("*/25 * * * *", "%H:%M", "00:00 00:25 00:50 01:00"),
        ("0 1-9/4,12,20-21 * * *", "%H", "01 05 09 12 20 21 01"),
        ("0 0 */10 * *", "%d", "01 11 21 31 01"),
        ("0 0 31 * *", "%b", "Jan Mar May"),
        ("0 0 29 2 *", "%Y", "2028 2032"),
        ("0 22 * * 1-5", "%a", "Fri Mon Tue Wed Thu Fri"),
        ("0 22 * * 0", "%a%d", "Sun03 Sun10"),
        ("0 22 * * 7", "%a%d", "Sun03 Sun10"),
        ("0 22 * * 5-7", "%a", "Fri Sat Sun Fri"),
        ("0 22 * * sun-tue", "%a", "Sun Mon Tue Sun"),
        ("0 22 * * fri-mon", "%a", "Fri Sat Sun Mon Fri"),
        ("0 22 * * */2", "%a", "Sat Sun Tue Thu Sat"),
        ("0 22 * * mon-fri/2", "%a", "Fri Mon Wed Fri"),
        # Either day field may match, unless one of them begins with a star.
        ("30 4 2,13 * 5", "%a%d", "Fri01 Sat02 Fri08 Wed13 Fri15"),
        ("30 4 */2 * 5", "%a%d", "Fri01 Fri15 Fri29"),
        ("30 4 1-7 * */7", "%a%d", "Sun03 Sun07"),
        ("0 0 30 2 mon", "%a%d", "Mon01 Mon08"),
        ("\t05  08 * * * ", "%d/%H:%M", "01/08:05 02/08:05"),
        ("@yearly", "%Y-%j/%H", "2027-001/00 2028-001/00"),
        ("@annually", "%Y-%j/%H", "2027-001/00 2028-001/00"),
        ("@monthly", "%b%d/%H", "Jan01/00 Feb01/00"),
        ("@weekly", "%a%d/%H", "Sun03/00 Sun10/00"),
        ("@daily", "%d/%H", "01/00 02/00"),
        ("@midnight", "%d/%H", "01/00 02/00"),
        ("@hourly", "%H:%M", "00:00 01:00"),
    ],
)
def test_firings(line, shown, expected):
    assert [when.strftime(shown) for when in firings(line, len(expected.split()))] == expected.split()


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("2027-10-30T12:00+02", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        ("2027-10-31T02:10+01", ["2027-11-01T02:30+01:00"]),
        ("2027-03-27T12:00+01", ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"]),
    ],
)
def test_a_repeated_time_fires_once_and_a_skipped_one_right_after(after, expected):
    found = firings("30 2 * * *", len(expected), datetime.fromisoformat(after), ZoneInfo("Europe/Berlin"))
    assert [when.isoformat(timespec="minutes") for when in found] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("@reboot", "five fields"),
        ("0 22 * *", "five fields"),
        ("0 22 * * * job", "five fields"),
        ("60 * * * *", "minute runs from 0 to 59"),
        ("0 24 * * *", "hour runs from 0 to 23"),
        ("0 0 0 * *", "day of the month runs from 1 to 31"),
        ("0 0 * ju *", "month runs from 1 to 12"),
        ("0 0 * * 8", "weekday runs from 0 to 7"),
        ("*/0 * * * *", "not a value"),
        ("0 22-6 * * *", "runs backwards"),
        ("0 0 30 2 *", "no date matches"),
        ("0 0 31 4,6,9,11 *", "no date matches"),
    ],
)
def test_refusals_name_the_cause(line, cause):
    with pytest.raises(ValueError, match=cause):
        firings(line, 1)


def test_a_long_line_is_refused_and_not_cut_to_another_meaning():
    with pytest.raises(ValueError, match="longer than"):
        firings("0 0 * * " + "1," * 1000 + "2", 1)
    every_minute_and_hour = f"{','.join(map(str, range(60)))} {','.join(map(str, range(24)))}"
    assert firings(f"{every_minute_and_hour} * * sun", 1)[0].strftime("%a") == "Sun"
