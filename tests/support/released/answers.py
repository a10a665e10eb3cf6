"""Asking a pinned home everything that a script could. Answers are keyed by the command or request."""

import csv
import dataclasses
import http.client
import io
import json
import os
import re
import shlex
import socket
import time
import urllib.request
from unittest import mock

from typer.testing import CliRunner

import orchestrator
from orchestrator.cli import build_app

FINISHED = ("finished", "simulated", "adaptive", "imported")
UNFINISHED = ("paused", "unsaved", "killed", "queued", "later")
TIMEOUT_S = 120
TABLE = "graphics_mhz,time_s,power_w,score\n900,2.0,200,7\n900,2.1,201,7\n1500,1.5,300,9\n1500,1.6,301,9\n"
REGION = """
import json, time, orchestrator
with orchestrator.measure("step", gpu=0, period="20ms", sync=False) as region:
    time.sleep(0.3)
    region.count("steps", 1)
region.save_trace("region.csv", form="watts")
names = "name time_s energy_j power_w uncertainty_j above_idle_j energy_source cpu_energy_j start_s end_s".split()
print(json.dumps({name: getattr(region, name) for name in names} | {
    "as_dict": region.as_dict(),
    "samples": [sample._asdict() for sample in region.samples[:1]],
    "public": {name: True for name in dir(region) if not name.startswith("_")},
}))
"""


def _in_home(root):
    return mock.patch.dict(os.environ, SWEEPCTL_HOME=str(root / "home"), SWEEPCTL_CUSTODY_DIR=str(root / "custody"))


def invoke(root, line):
    """Run a command that needs no GPU in this process, and return what it printed."""
    words = shlex.split(line.format(root=root))
    with _in_home(root):
        result = CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}: {result.output}"
    return result.stdout


def _parsed(root, line):
    text = invoke(root, line)
    return list(csv.DictReader(io.StringIO(text))) if "--format csv" in line else json.loads(text)


def load(root, name):
    with _in_home(root):
        return orchestrator.load(name)


def stored(root):
    """What the database holds, which must never read differently."""
    lines = [f"export {name} --all --json" for name in (*FINISHED, "paused", "killed")]
    lines += ["export finished --format csv", "export imported --format csv", "logs paused --json"]
    found = {line: _parsed(root, line) for line in lines}
    for line in ("export paused --what samples --json", "export paused --what samples --format csv"):
        found[line] = _parsed(root, line)[::10]
    for name in FINISHED:
        results = load(root, name)
        found[f"load({name}).sweep"] = dataclasses.asdict(results.sweep)
        found[f"load({name}).attempts[0]"] = dataclasses.asdict(results.attempts[0])
        found[f"load({name}) point keys"] = [run.point.key for run in results.attempts]
        found[f"load({name}) samples"] = len(results.samples())
    return json.loads(json.dumps(found))


def computed(root):
    """What is worked out afresh without a GPU, and so may be corrected."""
    (root / "table.csv").write_text(TABLE)
    (root / "power.csv").write_text("\n".join(["100"] * 30 + ["400", "402"] * 20 + ["100"] * 30))
    (root / "extract.toml").write_text("[workload]\ncommand = ['true']\nmetrics.rate.regex = 'other=(\\d+)'\n")
    lines = [f"best {name} --json" for name in FINISHED] + [
        "best finished --per n --max-slowdown 50% --json",
        "show finished --json",
        "show simulated --json",
        "show finished --run 1 --json",
        "export finished --what points --json",
        "export simulated --what points --format csv",
        "compare simulated adaptive --json",
        "status --all --json",
        "status paused --json",
        "wait finished --json",
        "plan --simulate h100 --builtin gemm --clocks 905 --memory min --caps 400 --json",
        "gpus --simulate v100 --json",
        "init {root}/starter.toml --simulate h100 --json",
        "workloads --json",
        "analyze {root}/power.csv --period 20ms --json",
        "import {root}/table.csv --name again --json",
        "extract finished {root}/extract.toml --json",
        "db upgrade --json",
        "db backup {root}/backup.db --json",
        "db copy sqlite:///{root}/copy.db --json",
    ]
    found = {line: _parsed(root, line) for line in lines}
    results = load(root, "simulated")
    found["load()"] = {
        "runs": results.runs[:1],
        "points": results.points,
        "samples": results.samples()[:1],
        "best": results.best(minimize="edp", max_slowdown="50%"),
        "status": results.sweep.status(),
    }
    found["db prune"] = _parsed(root, "db prune --older-than 1s --json")
    return json.loads(json.dumps(found))


def without_daemon(machine):
    """Put the GPU back, finish two sweeps in the foreground, and use the commands that need a GPU."""
    lines = [
        "restore --json",
        "resume --json paused",
        "resume --json unsaved",
        "cancel --json later",
        "gpus --json",
        "doctor --json",
        "measure --json -- sleep 0.3",
        "run --json --simulate h100 --builtin stream --clocks 1200 --repeats 2 --name new",
        "report --json finished",
        "plot --json finished -o charts",
        "best --json missing",
    ]
    found = {}
    for line in lines:
        done = machine.cli(*line.split(), status=None)
        found[line] = {f"exit {done.returncode}": json.loads(done.stdout)}
    return found | {"measure()": machine.python(REGION)}


def request(machine, line, body=None):
    """One request on the daemon's socket, as `curl --unix-socket` would make it. Returns {status: answer}."""
    method, path = line.split()
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.settimeout(TIMEOUT_S)
        connection.sock.connect(str(machine.home / "sweepctl.sock"))
        connection.request(method, path, json.dumps(body or {}) if method == "POST" else None)
        response = connection.getresponse()
        return {str(response.status): json.loads(response.read())}
    finally:
        connection.close()


def reach(machine, name, state):
    deadline_s = time.monotonic() + TIMEOUT_S
    while (status := request(machine, f"GET /v1/sweeps/{name}")["200"])["state"] != state:
        assert time.monotonic() < deadline_s and status["state"] != "failed", status
        time.sleep(0.1)


def start_daemon(machine):
    """Returns the address of its metrics."""
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    machine.configure(f"[metrics]\nenabled = true\nport = {port}\n")
    machine.daemon()
    return f"http://127.0.0.1:{port}/metrics"


def metric_names(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=TIMEOUT_S) as response:
        return {"/metrics": re.findall(r"^# TYPE (\w+)", response.read().decode(), re.M)}


def stored_over_http(machine):
    (sweep_id,) = (status["id"] for status in request(machine, "GET /v1/sweeps/finished").values())
    output = min(machine.home.glob(f"logs/{sweep_id}/*.json")).stem
    lines = [
        "GET /v1/sweeps/finished/record",
        "GET /v1/sweeps/finished/runs?after=4",
        "GET /v1/sweeps/finished/log?offset=10",
        f"GET /v1/sweeps/finished/outputs/{output}",
        "GET /v1/runs/1/samples?gpu=0&t_us=0",
    ]
    return {line: request(machine, line) for line in lines}


def with_daemon(machine):
    """Let the daemon finish what was queued and what was killed, then use every other route."""
    for name in ("killed", "queued"):
        reach(machine, name, "done")
    lines = ["GET /v1/ping", "GET /v1/sweeps?limit=2", "GET /v1/sweeps/later", "GET /v1/sweeps/missing"]
    lines += ["GET /v1/sweeps?limit=many", "POST /v1/sweeps/later/pause", "POST /v1/sweeps/later/cancel"]
    found = {line: request(machine, line) for line in lines}
    for line in (
        "submit --json --name new --set schedule.start_at=2099-01-01T00:00 -- true",
        "pause --json new",
        "ping --json",
    ):
        found[line] = json.loads(machine.cli(*line.split()).stdout)
    submission = {
        "spec": {"name": "posted", "workload": {"command": ["true"]}, "schedule": {"start_at": "2099-01-01 00:00"}},
        "cwd": str(machine.root),
        "env": {"PATH": os.defpath},
        "tied": False,
        "key": "once",
    }
    found["POST /v1/sweeps"] = request(machine, "POST /v1/sweeps", submission)
    resumed = request(machine, "POST /v1/sweeps/paused/resume", {"tied": False, "accept_changes": True})
    found["POST /v1/sweeps/paused/resume"] = {code: dict.fromkeys(status) for code, status in resumed.items()}
    reach(machine, "paused", "done")
    return found


def stored_leases(root):
    ended = [lease for lease in _parsed(root, "status --leases --json") if lease["name"] != "cut"]
    return {"status --leases --json": ended, "show tuned --json": _parsed(root, "show tuned --json")}


def computed_since_leases(root):
    """The commands that came in the same release as leases."""
    lines = [
        "savings --json --price 0.3 --co2 300",
        "advise simulated --json",
        "export simulated --what best --json",
        "best simulated --gpus 8 --price 0.3 --format hold --json",
        "tag imported paper --json",
    ]
    return {line: _parsed(root, line) for line in lines}


def with_leases(machine):
    """The daemon's routes and commands for leases and holds. It ends with the hold released."""
    found = {line: request(machine, line) for line in ("GET /v1/leases", "GET /v1/holds")}
    found["hold --json"] = json.loads(machine.cli("hold", "--json").stdout)
    machine.cli("exec", "--gpus", 0, "--cap", 400, "--summary", "exec.json", "--", "standin", "burn", 0, 0.5)
    found["exec --summary"] = json.loads((machine.root / "exec.json").read_text())
    found["release --json"] = json.loads(machine.cli("release", "--json").stdout)
    return found
