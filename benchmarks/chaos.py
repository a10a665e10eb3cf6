"""Seeded faults at random moments, on the stand-in: python -m benchmarks.chaos [FAULTS] [--database D] [--seed N]

tests/support/chaos.py has the kinds of fault. It exits 1 if any did harm.
"""

import argparse
import contextlib
from dataclasses import asdict

from benchmarks.common import standin_machine
from orchestrator.cli.output import table
from tests.support.chaos import Chaos, Harm
from tests.support.standin.postgres import Postgres

DATABASES = ("sqlite", "postgres")


def tally_on(database, faults, seed):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Postgres())) if database == "postgres" else None
        machine = stack.enter_context(standin_machine())
        if server:
            machine.env["SWEEPCTL_DATABASE_URL"] = server.new_database()
        try:
            return Chaos(machine, seed).run(faults)
        except Exception:
            print((machine.root / "daemon.log").read_text()[-5000:])
            raise


def counts(tally):
    flat = asdict(tally) | asdict(tally.harm)
    del flat["harm"]
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=200)
    parser.add_argument("--database", choices=DATABASES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    databases = [options.database] if options.database else DATABASES
    tallies = [tally_on(database, options.faults, options.seed) for database in databases]
    rows = [[name.replace("_", " "), *(counts(tally)[name] for tally in tallies)] for name in counts(tallies[0])]
    table("Chaos", ["", *databases], rows)
    raise SystemExit(0 if all(tally.harm == Harm() for tally in tallies) else 1)


if __name__ == "__main__":
    main()
