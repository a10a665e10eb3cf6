"""Every reading command, route and page, on a year's history and on ten times that, on SQLite and Postgres.

python -m benchmarks.reading [--database sqlite|postgres] [--only WORD] [--seed N]

A floor is a new process that fetches the same rows with the bare driver, JSON decoded. A start-up is the same call on a
history that is nearly empty. The ratio is what a call takes beyond its start-up, over its floor.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from benchmarks import history
from benchmarks.common import show
from orchestrator import boot
from orchestrator.store.schema import leases
from orchestrator.store.store import BRIEF, LISTED
from orchestrator.transport import Client
from tests.support.standin import until
from tests.support.standin.postgres import Postgres

FLOOR = """
import json, sys
url, *queries = sys.argv[1:]
if url.startswith("sqlite"):
    import sqlite3
    sqlite3.register_converter("JSON", json.loads)
    connection = sqlite3.connect(url.removeprefix("sqlite:///"), detect_types=sqlite3.PARSE_DECLTYPES)
else:
    import psycopg
    connection = psycopg.connect(url)
for query in queries:
    connection.execute(query).fetchall()
"""
SWEEPS = (
    f"SELECT {', '.join([*(one.name for one in BRIEF), *(f'provenance -> {key!r}' for key in LISTED)])} FROM sweeps"
)
LEASES = f"SELECT {', '.join(column.name for column in leases.c if column.name != 'details')} FROM leases"
RECENT = " ORDER BY created_at DESC LIMIT 200"
RECENT_SWEEPS = f"{SWEEPS} WHERE state NOT IN ('done', 'failed', 'cancelled') OR id IN (SELECT id FROM sweeps{RECENT})"
MONTH = f" WHERE ended_at > {time.time() - 30 * 86400}"
TUNINGS = f"{LEASES} WHERE kind = 'tune'"
STUDY = (
    "SELECT * FROM sweeps WHERE name = 'study'",
    "SELECT runs.* FROM runs JOIN sweeps ON sweeps.id = sweep_id WHERE name = 'study'",
)
CARD = ("SELECT * FROM runs WHERE sweep_id = '{card}'",)
SAMPLES = ("SELECT * FROM samples",)
TUNING = ("SELECT * FROM leases WHERE name = 'tuned'",)

COMMANDS = {
    "status": (RECENT_SWEEPS, TUNINGS + RECENT),
    "status study": STUDY[:1],
    "status --all": (SWEEPS, TUNINGS),
    "status --json": (SWEEPS,),
    "status --user user7": (SWEEPS, TUNINGS),
    "status --leases": (LEASES + RECENT,),
    "status --leases --json": (LEASES,),
    "watch": (RECENT_SWEEPS,),
    "wait study": STUDY[:1],
    "logs {card}": CARD,
    "savings": (LEASES,),
    "savings --since 30d": (LEASES + MONTH,),
    "best study": STUDY,
    "show study": STUDY,
    "show tuned": TUNING,
    "fleet study": STUDY,
    "advise study": STUDY,
    "compare study study": STUDY * 2,
    "export study": STUDY,
    "export study --what points": STUDY,
    "export {card} --what samples": SAMPLES,
    "report study -o {folder}/report.html": STUDY,
    "plot study -o {folder}/plot.svg": STUDY,
}
THROUGH_THE_DAEMON = ("status", "status --json", "savings", "best study", "export {card} --what samples")
ROUTES = {
    "sweeps?limit=20": (RECENT_SWEEPS,),
    "sweeps?whole=1": (SWEEPS,),
    "sweeps/study/study": STUDY[:1],
    "sweeps/{card}/record": CARD,
    "sweeps/{card}/runs": CARD,
    "runs/{run}/samples": (SAMPLES[0] + " LIMIT 20000",),
    "leases?limit=20": (LEASES + RECENT,),
    "leases": (LEASES,),
    "leases/l0000000000": TUNING,
}
PAGES = {
    "": (RECENT_SWEEPS, LEASES + RECENT, LEASES + MONTH),
    "history": (SWEEPS, LEASES),
    "history?q=user7": (SWEEPS, LEASES),
    "savings": (LEASES,),
    "sweep/{card}": (*CARD, *STUDY[:1], *SAMPLES),
    "lease/l0000000000": TUNING,
    "lease/l0000000000/report": TUNING,
    "sweep/{card}/report": (*CARD, *SAMPLES),
    "compare?sweep={card}&sweep=s0000000000": CARD,
    "sweep/{card}/study": STUDY,
}


def took_s(action):
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


class Site:
    """One filled database, and the processes that read it."""

    def __init__(self, folder, url, names):
        self._url, self._names = url, names | {"folder": folder}
        self._env = os.environ | {"SWEEPCTL_HOME": str(folder), "SWEEPCTL_DATABASE_URL": url}
        self._client, self._floors_s = Client(folder / "sweepctl.sock"), {}

    def _command(self, line):
        return boot.command("orchestrator.cli", *line.format(**self._names).split())

    def floor_s(self, queries):
        if queries not in self._floors_s:
            argv = [sys.executable, "-c", FLOOR, self._url, *(query.format(**self._names) for query in queries)]
            self._floors_s[queries] = took_s(lambda: subprocess.run(argv, check=True))
        return self._floors_s[queries]

    def run(self, line):
        done = subprocess.run(self._command(line), env=self._env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            raise SystemExit(f"{line}: {done.stderr.decode()}")

    @contextlib.contextmanager
    def serving(self, line):
        with subprocess.Popen(
            self._command(line), env=self._env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as one:
            try:
                yield one
            finally:
                one.terminate()

    @contextlib.contextmanager
    def daemon(self):
        with self.serving("daemon --simulate h100"):
            until(lambda: self._client.path.exists())
            yield

    def get(self, route):
        target = f"/v1/{route.format(**self._names)}"
        subprocess.run(
            ["curl", "-sf", "-o", os.devnull, "--unix-socket", self._client.path, f"http://x{target}"], check=True
        )

    def longest_ping_s(self, action):
        """While `action` runs."""
        pings_s, over = [0.0], threading.Event()

        def ping():
            while not over.wait(0.05):
                pings_s.append(took_s(self._client.ping))

        pinger = threading.Thread(target=ping)
        pinger.start()
        try:
            return took_s(action), max(pings_s)
        finally:
            over.set()
            pinger.join()

    def open_page(self, address, page):
        """Until nothing on it is still being worked out."""
        base, token = address.split("?")
        url = f"{base}{page.format(**self._names)}{'&' if '?' in page else '?'}{token}"
        until(lambda: b"Reading its results" not in urllib.request.urlopen(url, timeout=600).read(), timeout_s=600)

    def times(self, only):
        """By what is called: its time, its floor, and the longest that the daemon kept a ping waiting meanwhile."""

        def wanted(kind, calls):
            return [(f"{kind}{call}", call, calls[call]) for call in calls if only in f"{kind}{call}"]

        found = {}
        for label, line, queries in wanted("sweepctl ", COMMANDS):
            found[label] = took_s(lambda line=line: self.run(line)), self.floor_s(queries), None
        asked = [(self.run, *one) for one in wanted("daemon: ", {line: COMMANDS[line] for line in THROUGH_THE_DAEMON})]
        asked += [(self.get, *one) for one in wanted("GET /v1/", ROUTES)]
        with self.daemon() if asked else contextlib.nullcontext():
            for ask, label, call, queries in asked:
                time_s, ping_s = self.longest_ping_s(lambda ask=ask, call=call: ask(call))
                found[label] = time_s, self.floor_s(queries), ping_s
        if pages := wanted("page /", PAGES):
            with self.serving("ui --port 0 --json") as ui:
                address = json.loads(ui.stdout.readline())["url"]
                for label, page, queries in pages:
                    found[label] = took_s(lambda page=page: self.open_page(address, page)), self.floor_s(queries), None
        return found


def rows_for(new_url, models, folder, options):
    measured = []
    for size in (history.NEARLY_EMPTY, history.YEAR, history.YEAR.times(10)):
        home = Path(tempfile.mkdtemp(dir=folder))
        url = new_url(home)
        card, run = history.fill(url, models, size, options.seed)
        measured.append(Site(home, url, {"card": card, "run": run}).times(options.only))
    for label, (start_s, _, _) in measured[0].items():
        (year_s, year_floor_s, _), (ten_s, ten_floor_s, ping_s) = measured[1][label], measured[2][label]
        yield {
            "call": label.partition(" -o ")[0],
            "start-up s": round(start_s, 2),
            "year s": round(year_s, 2),
            "ratio": round(max(0, year_s - start_s) / year_floor_s, 1),
            "×10 s": round(ten_s, 2),
            "×10 floor s": round(ten_floor_s, 2),
            "×10 ratio": round(max(0, ten_s - start_s) / ten_floor_s, 1),
            "longest ping s": ping_s and round(ping_s, 2),
        }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--database", choices=["sqlite", "postgres"])
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0)
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="sweepctl-bench-"))
    os.environ.pop("SWEEPCTL_DATABASE_URL", None)
    os.environ["SWEEPCTL_HOME"] = str(folder / "models")
    try:
        models = history.Models()
        if options.database != "postgres":
            show("SQLite", list(rows_for(lambda home: f"sqlite:///{home}/sweepctl.db", models, folder, options)))
        if options.database != "sqlite":
            with contextlib.closing(Postgres()) as server:
                show("Postgres", list(rows_for(lambda _: server.new_database(), models, folder, options)))
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
