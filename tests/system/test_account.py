"""From readings to rows, and from rows to a month's account, on both databases."""

import csv
import io
import json
import os
import re
from datetime import datetime

import pytest

from orchestrator.leases.records import Account, LeaseKind, LeaseRecord, LenderReadings
from orchestrator.leases.store import put_lease
from orchestrator.records import State
from orchestrator.store.maintenance import copy
from orchestrator.store.store import Store
from orchestrator.usage.ledger import NodeLedger
from orchestrator.usage.records import CardReading, NodeJob, Share, Split
from orchestrator.usage.savings import savings
from orchestrator.usage.store import put_usage
from tests.support.standin import run_here

KWH = 3.6e6
HOUR_S = 3600.0
NEW_MONTH = datetime(2026, 12, 1).timestamp()
TRAIN, SERVE = NodeJob("slurm-1", "ann", "train.py", "Slurm job 1"), NodeJob("j2", "bob", "=serve")


@pytest.fixture
def store(database_url, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path))
    monkeypatch.setenv("SWEEPCTL_DATABASE_URL", database_url)
    return Store(database_url)


def hours(ledger, first, count, *shares, uuid="G0", busy_pct=90):
    """A kWh in each hour, counted from the new month."""
    for hour in range(first, first + count):
        split = Split.EVENLY if len(shares) > 1 else None
        reading = CardReading(uuid, NEW_MONTH + HOUR_S * (hour + 1), HOUR_S, KWH, busy_pct, shares, split)
        ledger.enter(reading._replace(idle_w=None if busy_pct else 1000))


def lease(kind, first, count, **account):
    record = LeaseRecord("l1", "train.py", kind, State.DONE, "ann", "a", "G0", NEW_MONTH + first * HOUR_S)
    record.granted_at, record.ended_at = record.created_at, record.created_at + count * HOUR_S
    record.account = Account(time_s=count * HOUR_S, energy_j=count * KWH, final=True, **account)
    return record


@pytest.fixture
def month(store):
    """On two nodes. A job runs across the month's start, and is tuned for its last four hours."""
    first, second = NodeLedger("a"), NodeLedger("b")
    hours(first, -3, 5, Share(TRAIN))
    hours(first, 2, 2, Share(TRAIN, 0.5), Share(SERVE, 0.5))
    hours(first, 4, 1, busy_pct=0)
    hours(second, 0, 2, Share(TRAIN), uuid="G1")
    first.enter_tuning(TRAIN, tuned := lease(LeaseKind.AUTO, -2, 4, saved_j=KWH, saved_ci_j=(0.5 * KWH, 2 * KWH)))
    put_lease(store.database, tuned)
    for ledger in (first, second, first):  # storing a row again changes nothing
        put_usage(store.database, ledger.to_store())
    return store


def energies(found, by):
    return {key[0]: round(total.energy_kwh, 6) for key, total, _ in found.totals.largest_first(by)}


def test_a_month_is_grouped_across_nodes_and_cut_at_its_start(month):
    found = savings("2026-12-01", until="2026-12-31", groupings=["user", "job", "host"])
    assert energies(found, "user") == {"ann": 5, "bob": 1, "(no job)": 1}
    assert energies(found, "job") == {"slurm-1": 5, "j2": 1, "(no job)": 1} and energies(found, "host") == {
        "a": 5,
        "b": 2,
    }
    total = found.totals.overall
    assert (total.energy_kwh, total.idle_kwh, total.shared_kwh, total.saved_kwh) == pytest.approx((7, 1, 2, 0.5))
    assert total.saved_ci_kwh == pytest.approx((0.25, 1)) and total.estimated == 1
    assert energies(savings(until="2026-11-30"), "user") == {"ann": 3}
    assert energies(savings("2026-12-01 00:30", until="2026-12-01 01:00", user="ann"), "gpu").keys() == {"G0", "G1"}


def test_a_lease_adds_its_saving_and_only_the_energy_that_no_watcher_counted(month):
    mine = lease(LeaseKind.EXEC, 0, 4)
    account = Account(4 * HOUR_S, 4 * KWH, saved_j=KWH, saved_ci_j=(KWH, KWH))
    mine.id = "l2"
    mine.account = LenderReadings(4 * HOUR_S, {"G0": 4 * KWH}, 9 * KWH, {}, 3 * KWH, "slurm-1").entered_in(account)
    put_lease(month.database, mine)
    key, total, job = savings(groupings=["job"]).totals.largest_first("job")[0]
    assert key == ("slurm-1", "ann") and job["place"] == "Slurm job 1"
    assert re.fullmatch(r"run at baseline as l2; also tuned on [\d-]{10} [\d:]{8} as l1 for .*", job["note"])
    assert (total.energy_kwh, total.watched_kwh, total.saved_kwh) == pytest.approx((9, 8, 2))


def test_the_command_gives_a_table_csv_and_json(month, tmp_path):
    def told(*words, status=0):
        done = run_here(["savings", *words], dict(os.environ), tmp_path)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    text = told("--by", "user,job", "--since", "2026-12-01", "--format", "CSV", "--price", "2", "--co2", "500")
    lines = [",".join(row) for row in csv.reader(io.StringIO(text))]
    assert lines[0].startswith("job,user,name,place,host,split,note,day,energy_kwh,cost,co2_kg,saved_kwh,saved_low_kwh")
    assert lines[1].startswith("slurm-1,ann,train.py,Slurm job 1,b,evenly,") and ",5,10,2.5,0.5,0.25,1," in lines[1]
    assert lines[3].startswith("j2,bob,'=serve,,a,evenly,,2026-12-01,1,2,0.5,,,,")
    assert [row["host"] for row in json.loads(told("--by", "host", "--json"))["by_host"]] == ["a", "b"]
    assert re.search(r"slurm-1: tuned on [\d-]{10} [\d:]{8} as l1", told("--by", "job"))
    assert "the GPUs used 10 kWh" in told()
    assert "one table" in told("--by", "gpu", "--by", "user", "--format", "csv", status=2)
    assert "--until: 'soon' is no time" in told("--until", "soon", status=2)
    assert "not after --since" in told("--since", "2026-12-02", "--until", "2026-11-01", status=2)


def test_any_name_reaches_the_csv_file_as_text(store, tmp_path):
    names = ['a,"b"', "two\nlines\r", "\\.", "NULL", "nan", "100%s", "日本語", "007", " +1", "@x", "\tx"]
    ledger = NodeLedger("a")
    for place, name in enumerate(names):
        hours(ledger, 20 * place, len(names) - place, Share(NodeJob(f"j{place}", "ann", name)), uuid=f"G{place}")
    put_usage(store.database, ledger.to_store())
    savings(groupings=["name"]).write_csv(file := io.BytesIO(), "name")
    written = [row["name"] for row in csv.DictReader(io.StringIO(file.getvalue().decode(), newline=""))]
    assert written == [*names[:-3], *(f"'{name}" for name in names[-3:])]
    assert savings(name="100%s").totals.overall.energy_kwh == pytest.approx(6)


def test_a_copy_of_the_database_has_the_account(month, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/copy.db"
    for _ in range(2):
        copy(month, Store(url))
    original = savings(groupings=["job"]).to_json()
    monkeypatch.setenv("SWEEPCTL_DATABASE_URL", url)
    assert savings(groupings=["job"]).to_json() == original and len(original["by_job"]) == 3
