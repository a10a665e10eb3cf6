"""A site's history for the reading benchmark: sweeps, a study, leases and tunings, made from the simulator's own."""

import dataclasses
import random
import time

import sqlalchemy as sa

from benchmarks.common import sweepctl, sweepctl_json
from orchestrator import load
from orchestrator.leases.leasing import recorded_leases
from orchestrator.leases.records import Account, LeaseKind, LenderReadings, Selection
from orchestrator.records import Origin, Sample, Setting
from orchestrator.store import schema
from orchestrator.store.store import Store, insert_samples

YEAR_S = 365 * 86400
CARD_SPREAD = 0.02
REPEAT_SPREAD = 0.0012
"""Both as measured on a cluster of V100s."""


@dataclasses.dataclass(frozen=True)
class Size:
    sweeps: int
    leases: int
    """One in ten is a tuning."""
    cards: int
    """Of the study, at 125 runs each."""
    samples: int
    """Of one run."""

    def times(self, factor):
        return Size(*(factor * count for count in dataclasses.astuple(self)))


NEARLY_EMPTY = Size(2, 10, 3, 100)
YEAR = Size(2000, 30_000, 40, 100_000)


class Models:
    """One simulated sweep of 24 clocks and the baseline, five times each, and one simulated tuning."""

    def __init__(self):
        sweepctl("run", "--simulate=h100", "--builtin=gemm", "--name=card", "--clocks=945:1980:45", "--repeats=5")
        sweepctl("tune", "--simulate=h100", "--name=model")
        results = load("card")
        self.sweep, self.runs = results.sweep, results.attempts
        [self.tuning] = recorded_leases(Selection(id=sweepctl_json("status", "model")["id"]))


def _run_rows(sweep_id, runs, rng):
    factor = rng.gauss(1, CARD_SPREAD)
    for run in runs:
        noise = factor * rng.gauss(1, REPEAT_SPREAD)
        row = vars(run) | {"sweep_id": sweep_id, "point": run.point.key, "flags": ";".join(run.flags)}
        del row["id"]
        yield row | {"time_s": run.time_s * noise, "energy_j": run.energy_j * noise}


def _sweeps(models, size, rng):
    """Each with its runs. The everyday ones have a tenth of a card's."""

    def made(number, runs, **fields):
        sweep = dataclasses.replace(
            models.sweep, id=f"s{number:010x}", runs_done=len(runs), runs_planned=len(runs), **fields
        )
        return sweep, runs

    for number in range(size.sweeps):
        at, provenance = (
            time.time() - 60 - YEAR_S * (1 - number / size.sweeps),
            models.sweep.provenance | {"study": f"study{number}"},
        )
        named = {"name": f"job-{number % 300}", "owner": f"user{number % 40}", "host": f"node{number % 16}"}
        yield made(number, models.runs[:12], created_at=at, ended_at=at + 50, provenance=provenance, **named)
    for card in range(size.cards):
        yield made(
            size.sweeps + card,
            models.runs,
            name="study",
            host=f"node{card // 8}" if card >= 8 else models.sweep.host,
            gpu_uuid=f"SIM-{card}",
        )


def _lease_rows(models, size, rng):
    for number in range(size.leases):
        at, time_s = time.time() - 7200 - YEAR_S * (1 - number / size.leases), rng.uniform(10, 7200)
        uuids = [f"GPU-{gpu:08x}" for gpu in rng.sample(range(128), rng.choice([1, 1, 1, 2, 8]))]
        by_gpu = {uuid: time_s * rng.uniform(200, 600) for uuid in uuids}
        energy_j, is_tuning = sum(by_gpu.values()), number % 10 == 0
        saved_j = energy_j * rng.uniform(0, 0.2)
        account = Account(
            time_s, energy_j, by_gpu, energy_j / time_s, saved_j, (0.8 * saved_j, 1.2 * saved_j), final=True
        )
        if is_tuning:
            details = models.tuning.account.details if number == 0 else {}
            account = dataclasses.replace(account, summary=models.tuning.account.summary, details=details)
        yield dataclasses.replace(
            models.tuning,
            id=f"l{number:010x}",
            name="tuned" if number == 0 else f"train-{number % 500}.py",
            kind=LeaseKind.TUNE if is_tuning else LeaseKind.EXEC,
            origin=Origin.MEASURED,
            owner=f"user{number % 40}",
            gpu_uuid=",".join(uuids),
            setting=Setting(1200),
            created_at=at,
            granted_at=at,
            ended_at=at + time_s,
            account=LenderReadings(time_s, by_gpu, 2 * energy_j).entered_in(account),
        ).to_json()


def fill(url, models, size, seed):
    """Returns the id of the study's first sweep, and of its run that has the samples."""
    rng, store = random.Random(seed), Store(url)
    sweeps = list(_sweeps(models, size, rng))
    first_card = sweeps[size.sweeps][0].id
    with store.database.writing() as connection:
        connection.execute(sa.insert(schema.sweeps), [vars(sweep) for sweep, _ in sweeps])
        connection.execute(
            sa.insert(schema.runs), [row for one, runs in sweeps for row in _run_rows(one.id, runs, rng)]
        )
        connection.execute(sa.insert(schema.leases), list(_lease_rows(models, size, rng)))
        run_id = connection.scalar(sa.select(sa.func.min(schema.runs.c.id)).where(schema.runs.c.sweep_id == first_card))
        readings = (
            Sample(0, 20_000 * at, rng.randrange(300_000, 600_000), 1980, 2619, 60, 99, 0) for at in range(size.samples)
        )
        insert_samples(connection, run_id, readings)
        connection.execute(sa.text("ANALYZE"))
    store.database.close()
    return first_card, run_id
