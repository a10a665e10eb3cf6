"""A year's account for 100 nodes of eight cards, beside a bare aggregate query on the same Postgres.

Each card has three jobs a day and a row for no job. Two of the jobs were adopted, and so have a lease and a saving.
Both sides are whole processes, and the best of three.
"""

import contextlib
import os
import subprocess
import sys
import time

import psycopg

from benchmarks.common import scratch_home, show, standin_machine
from orchestrator import boot
from orchestrator.store.database import Database
from tests.support.standin.postgres import Postgres

FILL = """
insert into gpu_usage
select 'u' || n, 'node' || n / 17520, 'GPU-' || n / 2190,
  case when part = 0 then '' else 'j' || job end, case when part = 0 then '' else 'user' || job % 300 end,
  case when part = 0 then '' else 'train' || job % 2000 end, '', to_char(to_timestamp(at), 'YYYY-MM-DD'), '', null,
  at, at + 20000, case when part < 4 then 20000 else 0 end, 1e4, 0, 0, case when part < 4 then 1e7 * random() end,
  case when part > 3 then 1e6 end, case when part > 3 then 9e5 end, case when part > 3 then 2e6 end, (part > 3)::int
from (
  select n, n % 6 as part, n / 6 * 3 + (n % 6 - 1) % 3 as job,
    extract(epoch from date '2026-01-01') + n / 6 % 365 * 86400 + n % 6 % 4 * 20000 as at
  from generate_series(0, 100 * 8 * 365 * 6 - 1) n
) rows order by at;
insert into leases (id, name, kind, state, origin, owner, host, gpu_uuid, created_at, granted_at, ended_at, final,
  setting, gpu_energy_j, summary, details)
select 'l' || id, name, 'auto', 'done', 'measured', owner, host, gpu_uuid, began_at, began_at, ended_at, true,
  '{}', '{}', json_build_object('padding', repeat('x', 600)), '{}' from gpu_usage where tunings = 1;
analyze;
"""
SUMS = "sum(time_s), sum(energy_j), sum(idle_j), sum(saved_j), sum(saved_low_j), sum(saved_high_j)"
YEAR, MONTH = ("2026-01-01", "2026-12-31"), ("2026-06-01", "2026-06-30")
CALLS = [("user", "owner", YEAR), ("host", "host", YEAR), ("job", "job, owner", MONTH), ("job", "job, owner", YEAR)]
BARE = "import psycopg, sys; psycopg.connect(sys.argv[1]).execute(sys.argv[2]).fetchall()"


def best_s(argv):
    times_s = []
    for _ in range(3):
        began_s = time.monotonic()
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        times_s.append(time.monotonic() - began_s)
    return min(times_s)


def row(url, way, by, columns, period):
    since, until = period
    within = f"ended_at > extract(epoch from date '{since}') and began_at < extract(epoch from date '{until}' + 1)"
    bare = f"select {columns}, {SUMS} from gpu_usage where {within} group by {columns}"
    words = ("savings", "--by", by, "--since", since, "--until", until, "--price", "0.3", "--format", "csv")
    ours_s, bare_s = best_s(boot.command("orchestrator.cli", *words)), best_s([sys.executable, "-c", BARE, url, bare])
    return {"by": by, "from": since, "to": until, "read": way, "s": ours_s, "bare s": bare_s, "ratio": ours_s / bare_s}


def main():
    scratch_home()
    with contextlib.closing(Postgres()) as server:
        os.environ["SWEEPCTL_DATABASE_URL"] = url = server.new_database()
        Database(url).prepare()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(FILL)
            connection.execute("vacuum")
        rows = [row(url, "directly", *call) for call in CALLS]
        with standin_machine() as machine:
            machine.env["SWEEPCTL_DATABASE_URL"] = url
            machine.daemon()
            os.environ["SWEEPCTL_HOME"] = str(machine.home)
            rows += [row(url, "through the daemon", *call) for call in CALLS]
    show("savings --format csv, on 1,752,000 rows", rows)


if __name__ == "__main__":
    main()
