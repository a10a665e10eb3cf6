"""From readings to the rows of the account."""

import random
import re
from collections import Counter

import pytest

from orchestrator.leases.records import Account, LeaseKind, LeaseRecord
from orchestrator.records import State
from orchestrator.usage.ledger import MOST_USERS, NodeLedger
from orchestrator.usage.records import CardReading, NodeJob, Share


@pytest.mark.parametrize("seed", range(10))
def test_the_rows_add_up_to_the_readings_and_the_ledger_stays_small(seed):
    rng, ledger, stored, read_j = random.Random(seed), NodeLedger("a"), {}, Counter()
    for step in range(3000):
        now, uuid = 1.8e9 + 60 * step, rng.choice(["G0", "G1"])
        jobs = [NodeJob(f"j{step // 7 + place}", f"user {step // 7}") for place in range(rng.randrange(3))]
        energy_j = rng.choice([None, rng.uniform(0, 1e4)])
        ledger.enter(CardReading(uuid, now, 60, energy_j, 50, [Share(job, 1 / len(jobs)) for job in jobs]))
        read_j[uuid] += energy_j or 0
        rows = ledger.to_store()
        if rng.random() < 0.3 or step == 2999:
            stored |= {row.id: row for row in rows}
            ledger.stored(rows, now)
    for uuid, total_j in read_j.items():
        assert sum(row.energy_j or 0 for row in stored.values() if row.gpu_uuid == uuid) == pytest.approx(total_j)
    assert len(ledger._open) < 10 and not ledger.unstored and len(ledger.by_user) == MOST_USERS + 1


@pytest.mark.parametrize(
    ("energy_j", "idle_w", "idle_j"), [(204, 100, 204), (700, 100, 220), (700, None, 0)], ids=["idle", "burst", "busy"]
)
def test_a_burst_between_two_idle_readings_is_not_idle_energy(energy_j, idle_w, idle_j):
    ledger = NodeLedger("a")
    ledger.enter(CardReading("G0", 1.8e9, 2, energy_j, 0, idle_w=idle_w))
    assert ledger.to_store()[0].idle_j == pytest.approx(idle_j)


def test_the_greatest_note_of_a_job_is_that_of_its_latest_tuning_and_tells_of_the_earlier():
    ledger = NodeLedger("a")
    for lease_id, granted_at in (("lf", 1.8e9), ("l0", 1.8e9 + 60)):
        lease = LeaseRecord(lease_id, "train", LeaseKind.AUTO, State.DONE, "ann", "a", "G0", granted_at)
        lease.granted_at, lease.ended_at, lease.account = granted_at, granted_at + 30, Account(30, final=True)
        ledger.enter_tuning(NodeJob("j1", "ann"), lease)
    note = max(row.note for row in ledger.to_store())
    assert re.fullmatch(r"tuned on .* as l0 for 30s: .*\. Earlier it was tuned as lf for 30s: .*", note)
