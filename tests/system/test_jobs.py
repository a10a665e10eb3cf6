"""The three shapes of a user's own job, and workers, on the stand-in."""

import json
import sys

import pytest

from tests.support.standin import until

SWEEP = {"graphics_mhz": [900, 1200], "power_limit_w": [500]}
SERVER = """
import http.server, os, sys
print(os.getpid(), sys.argv[2], file=open("servers", "a"), flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening")
server.serve_forever()
"""
CLIENT = """
import http.client, json, sys, time
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", "/")
time.sleep(0.2)
print("INFO", json.dumps({"tokens": connection.getresponse().status, "run": {"seed": int(sys.argv[2])}}))
"""
TRAINER = """
import itertools, os, time
print(os.getpid(), file=open("trainers", "a"), flush=True)
time.sleep(0.3)
for step in itertools.count(1):
    time.sleep(0.02)
    print(f"\\x1b[32mstep {step * 10}\\x1b[0m loss 1.5", end="\\r")
"""
PLUGIN = '''
import os, time
from workloads.base import Check, Cost, Param, UnsupportedError, Workload

class Nap(Workload):
    """Sleeps."""
    PARAMS = {"mood": Param("fine", "how it goes", choices=("fine", "wrong", "hang", "unsupported"))}
    def cost(self): return Cost(1e9, 1e6)
    def device_bytes(self): return 0
    def prepare(self):
        print(os.getpid(), file=open("workers", "a"), flush=True)
        if self.p.mood == "unsupported": raise UnsupportedError("not here")
    def execute(self):
        time.sleep(600 if self.p.mood == "hang" else 0.01)
        self.stats.count("kernels", 3)
    def synchronise(self): pass
    def check(self): return Check(float(self.p.mood == "wrong"), 0.1)
'''


def python(machine, name, code):
    (machine.root / name).write_text(code)
    return [sys.executable, name]


def shape(machine, which, **more):
    if which == "command":
        keys = {"gpus": [0, 1], "together": True}
        return machine.spec(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES > seen; sleep 0.3"], **keys | more)
    if which == "server":
        server = {
            "command": [*python(machine, "server.py", SERVER), "{port}", "{width}"],
            "ready": more.pop("ready", {"port": "{port}"}),
        }
        metrics = {"tokens": {"json": "tokens"}, "used_seed": {"json": "run.seed"}}
        fixed = {} if "params" in more.get("sweep", {}) else {"params": {"width": 1}}
        workload = {"server": server, "metrics": metrics, "work": "tokens", **fixed}
        return machine.spec([*python(machine, "client.py", CLIENT), "{port}", "{seed}"], workload=workload, **more)
    workload = {"progress": {"regex": r"step (\d+)"}, "metrics": {"loss": {"regex": r"loss (\S+)", "take": "mean"}}}
    return machine.spec(
        python(machine, "train.py", TRAINER), workload=workload, protocol={"min_measure": 0.4, "settle": 0.1}, **more
    )


@pytest.mark.parametrize("which", ["command", "server", "continuous"])
def test_each_shape_sweeps_survives_a_kill_and_leaves_nothing_behind(machine, which):
    daemon = machine.daemon()
    machine.submit(shape(machine, which, sweep=SWEEP, repeats=2))
    until(lambda: machine.status()["runs_done"] >= 2 and machine.workloads())
    machine.kill(machine.processes("orchestrator."))
    daemon.wait()
    machine.daemon()
    machine.reach("done")
    rows = machine.json("export", "test", "--all")
    assert sorted((row["graphics_mhz"] or 0, row["repeat"]) for row in rows) == [
        (g, r) for g in (0, 900, 1200) for r in (0, 1)
    ]
    assert {row["verdict"] for row in rows} == {"valid"}
    assert machine.restored() and machine.controls(1)["limit_mw"] == 700_000 and not machine.workloads()
    each_w = {None: 600, 900: 100 + 500 * 900 / 1980, 1200: 100 + 500 * 1200 / 1980}
    for row in rows:
        assert row["power_w"] == pytest.approx(each_w[row["graphics_mhz"]] * (2 if which == "command" else 1), rel=0.05)
    if which == "command":
        assert (machine.root / "seen").read_text().strip() == rows[0]["gpu_uuid"] and rows[0]["gpu_uuid"].count(
            ","
        ) == 1
        assert machine.cli("show", "test").stdout.split("Each GPU")[1].split("Best")[0].count("000000000001") == 3
    elif which == "server":
        assert (
            len((machine.root / "servers").read_text().splitlines()) == 2
            and len({row["used_seed"] for row in rows}) == 6
        )
        assert rows[0]["energy_per_unit_j"] == pytest.approx(rows[0]["energy_j"] / 200)
    else:
        assert len((machine.root / "trainers").read_text().splitlines()) == 2
        assert all(0.0018 < row["time_s"] < 0.006 and row["loss"] == 1.5 for row in rows)


def test_together_is_all_or_none(machine):
    machine.fault("SetGpuLockedClocks", 4, gpu=1)
    machine.cli("run", shape(machine, "command", sweep=SWEEP), status=2)
    assert machine.restored() and machine.controls(1)["limit_mw"] == 700_000 and not (machine.root / "seen").exists()


@pytest.mark.parametrize("ready", [{"http": "http://127.0.0.1:{port}/health"}, {"log": "^listening"}])
def test_a_server_restarts_only_when_its_parameters_change(machine, ready):
    machine.cli(
        "run", shape(machine, "server", ready=ready, sweep={"power_limit_w": [400], "params": {"width": [1, 2]}})
    )
    assert sorted(line.split()[1] for line in (machine.root / "servers").read_text().splitlines()) == ["1", "2"]


def test_a_server_that_dies_is_started_again(machine):
    run = machine.start("run", shape(machine, "server", repeats=6))
    until(lambda: machine.processes("client.py"))
    machine.kill(machine.processes("server.py"))
    machine.finish(run)
    assert len(machine.rows()) == 6 and len((machine.root / "servers").read_text().splitlines()) == 2


def test_placeholders_hooks_environment_and_directory(machine):
    (machine.root / "sub").mkdir()
    note = ["sh", "-c", 'echo "$0" >> hooks']
    record = "import json, os, sys; json.dump([sys.argv[1:], os.environ['TEXT']], open('argv', 'w')); open(sys.argv[1] + '/x', 'w')"
    hooks = {hook: [*note, hook] for hook in ("setup", "before_run", "after_run", "teardown")}
    command = [sys.executable, "-c", record, "{run_dir}", "{text}", "{{text}}", '{"a": {"b": 1}}', "${HOME}"]
    nasty = "a b; $(touch no) '{seed}'"
    machine.cli(
        "run",
        machine.spec(
            command,
            repeats=2,
            workload=hooks | {"cwd": "sub", "env": {"TEXT": "<{text}>"}},
            sweep={"params": {"text": nasty}},
        ),
    )
    arguments, text = json.loads((machine.root / "sub/argv").read_text())
    assert arguments[1:] == [nasty, "{text}", '{"a": {"b": 1}}', "${HOME}"] and text == f"<{nasty}>"
    assert (machine.root / "sub/hooks").read_text().split() == ["setup", *["before_run", "after_run"] * 2, "teardown"]
    assert len(list(machine.home.glob("runs/*/*/x"))) == 2


def test_markers_in_buffered_output_leave_start_up_out(machine):
    """awk's C library would hold its lines back in a pipe."""
    machine.set(busy=0)
    script = 'BEGIN { print "did 99"; "sleep 0.5" | getline; print "GO"; "standin burn 0 0.4" | getline; print "did 4"; print "did 6"; print "STOP"; "sleep 0.50" | getline }'
    workload = {
        "window": {"start": "^GO", "end": "^STOP"},
        "metrics": {"items": {"regex": r"did (\d+)", "take": "sum"}},
        "work": "items",
    }
    machine.cli("run", machine.spec(["awk", script], workload=workload))
    (row,) = machine.json("export", "test")
    assert 0.35 < row["time_s"] < 0.85 and row["items"] == 10 and row["power_w"] > 400


def test_python_regions_are_the_window(machine):
    code = "import time\nfrom orchestrator import measure\ntime.sleep(0.5)\nwith measure() as m:\n  time.sleep(0.2)\n  m.count('steps', 4)"
    machine.cli(
        "run", machine.spec(python(machine, "job.py", code), workload={"metrics": {"steps": {"reported": True}}})
    )
    (row,) = machine.json("export", "test")
    assert 0.2 <= row["time_s"] < 0.5 and row["steps"] == 4


def test_a_metric_file_left_by_an_earlier_run_is_not_read_again(machine):
    command = ["sh", "-c", """test -e out.json || printf '{\n"a": [1, 7]}' > out.json; sleep 0.1"""]
    machine.cli(
        "run", machine.spec(command, repeats=2, workload={"metrics": {"x": {"file": "out.json", "json": "a.1"}}})
    )
    assert [(row["x"], row["verdict"]) for row in machine.rows()] == [("7", "valid"), ("", "invalid")]


def test_floods_of_binary_output_are_capped_and_the_metric_within_survives(machine):
    flood = "head -c 100000000 /dev/zero; head -c 3000000 /dev/urandom"
    command = ["sh", "-c", f"{flood}; printf '\\nrate 1,234.5\\n'; {flood}"]
    machine.cli("run", machine.spec(command, workload={"metrics": {"rate": {"regex": r"^rate ([\d,.]+)$"}}}))
    assert machine.rows()[0]["rate"] == "1234.5"
    assert sum(path.stat().st_size for path in machine.home.glob("logs/**/*.*")) < 12e6


def test_corrected_extractors_run_again_without_measuring(machine):
    command = ["sh", "-c", "echo >> count; echo speed 42; sleep 0.1"]
    machine.cli(
        "run", machine.spec(command, repeats=2, workload={"metrics": {"rate": {"regex": r"rate (\d+)"}}}), status=1
    )
    before = machine.rows()
    machine.cli("extract", "test", machine.spec(command, workload={"metrics": {"rate": {"regex": r"speed (\d+)"}}}))
    assert [(row["rate"], row["verdict"], row["energy_j"]) for row in machine.rows()] == [
        ("42", "valid", row["energy_j"]) for row in before
    ]
    assert machine.rows(before[0]["sweep"]) == before and (machine.root / "count").read_text() == "\n\n"


def test_a_hung_job_and_its_detached_child_that_ignores_sigterm_are_ended(machine):
    stubborn = "env -u SWEEPCTL_JOB setsid sh -c 'trap \"\" TERM; while :; do sleep 1; done' & sleep 600"
    spec = machine.spec(["sh", "-c", stubborn], workload={"timeout": "300ms"}, protocol={"retries": 1})
    assert "timed out" in machine.cli("run", spec, status=1).stderr
    assert [row["attempt"] for row in machine.rows("test", "--all")] == ["0", "1"] and not machine.processes()


def test_an_extra_sensor_can_be_the_goal(machine):
    sensors = {"node": {"command": ["sh", "-c", "standin show 0"], "regex": r'"clock_mhz": (\d+)', "period": "50ms"}}
    machine.cli(
        "run",
        machine.spec(
            ["sleep", "0.5"], sweep={"graphics_mhz": [900, 1200]}, sensors=sensors, goal={"minimize": "node_energy_j"}
        ),
    )
    assert {row["graphics_mhz"]: row["node_power_w"] for row in machine.rows()} == {
        "": "1980",
        "900": "900",
        "1200": "1200",
    }
    assert machine.json("best", "test")["setting"]["graphics_mhz"] == 900
    assert "administrator" in machine.cli("run", machine.spec(sensors={"ipmi": {}}), status=2).stderr


def test_flags_need_no_file(machine):
    quick = [f"--set=protocol.{key}=0" for key in ("settle", "warmup_runs", "min_measure")]
    shown = machine.cli(
        "run", "--clocks", "1.8GHz:max:180", "--caps", "400W", "--repeats", 1, *quick, "--", "sleep", "0.1"
    ).stdout
    assert (
        sorted(row["graphics_mhz"] for row in machine.rows("sleep")) == ["", "1800", "1980"]
        and "Best for least energy" in shown
    )


@pytest.fixture
def plugin(machine):
    """A third party's workload, in a directory that also holds folders named like ours."""
    (machine.root / "nap.py").write_text(PLUGIN)
    (machine.root / "nap-1.dist-info").mkdir()
    (machine.root / "nap-1.dist-info/METADATA").write_text("Name: nap\nVersion: 1\n")
    (machine.root / "nap-1.dist-info/entry_points.txt").write_text("[sweepctl.workloads]\nnap = nap:Nap\n")
    for name in ("workloads", "migrations", "orchestrator"):
        (machine.root / name).mkdir()
        (machine.root / name / "__init__.py").write_text("raise SystemExit('shadowed')")
    machine.env["PYTHONPATH"] = str(machine.root)
    return {"builtin": "nap"}


def test_a_worker_stays_warm_across_settings_and_counts_each_run_afresh(machine, plugin):
    assert "nap" in [workload["name"] for workload in machine.json("workloads")]
    machine.cli("run", machine.spec(None, workload=plugin, sweep=SWEEP, protocol={"min_measure": 0.3, "settle": 0.1}))
    assert len((machine.root / "workers").read_text().split()) == 1
    for row in machine.json("export", "test"):
        assert (
            row["verdict"] == "valid" and row["gflops"] == pytest.approx(1 / row["time_s"]) and row["window_s"] >= 0.3
        )
        stats = machine.json("show", "test", "--run", row["run_id"])["details"]["stats"]
        assert stats["counters"]["kernels"]["count"] == 3 * row["executions"]
    assert "kernels" in machine.cli("show", "test").stdout


def test_wrong_hung_and_unsupported_workloads(machine, plugin):
    moods = {"params": {"mood": ["fine", "wrong", "hang", "unsupported"]}}
    machine.cli("run", machine.spec(None, workload=plugin | {"timeout": 5}, sweep=moods, protocol={"retries": 0}))
    rows = {row["mood"]: row for row in machine.rows("test", "--all")}
    assert (rows["wrong"]["verdict"], rows["wrong"]["flags"]) == ("invalid", "wrong_result")
    assert "timed out" in rows["hang"]["error"] and rows["unsupported"]["flags"] == "unsupported"
    assert machine.json("best", "test")["params"] == {"mood": "fine"} and not machine.processes()
