"""Pin a release, with that release's own code and stand-in GPUs: `make pin RELEASE=commit`.

| Sweep | How the release left it |
|---|---|
| finished, simulated, adaptive, imported | done; the first with kept output |
| paused | paused through the daemon, after two runs |
| unsaved | killed in the foreground while a finished run waited for the database |
| killed | killed with its daemon, with GPU 0 changed and a live journal |
| queued | behind that one |
| later | waiting for a time to come; with a cron line in a release that has leases |

Such a release also leaves the lease `capped` and the tuning `tuned`, both ended, and on GPU 1 a hold of 500 W under the
lease `cut`, which was killed with its daemon and has a live journal too.
"""

import contextlib
import importlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from .home import FIXTURES, Release

SETTINGS = {"graphics_mhz": [900, 1200], "power_limit_w": [400]}
# While the file named after its sweep exists, the third execution waits for that file to go.
JOB = """
if [ -e $0.stall ]; then
    echo >> $0.stall
    while [ "$(cat $0.stall 2>/dev/null | wc -l)" -ge 3 ]; do sleep 0.05; done
fi
sleep 0.15; echo rate=$RATE other=7
"""


def export_release(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=FIXTURES.parents[1], check=True, capture_output=True)
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    sys.path.insert(0, str(folder))
    return importlib.import_module("tests.support.standin" if (folder / "tests/support").exists() else "tests.standin")


def write_spec(machine, name, env=None, **keys):
    workload = {"metrics": {"rate": {"regex": r"rate=(\d+)"}}, "params": {"n": 1}, "env": env or {}}
    return machine.spec(["sh", "-c", JOB, name], name, workload, **{"seed": 1, "sweep": SETTINGS} | keys)


def make_finished_sweeps(machine):
    from .answers import TABLE

    machine.cli("run", write_spec(machine, "finished", {"RATE": "5"}, repeats=2))
    simulated = {"command": None, "workload": {"builtin": "stream"}, "protocol": {"min_measure": 0.3}, "seed": 1}
    grid = machine.spec(name="simulated", repeats=2, sweep={"graphics_mhz": [1200]}, **simulated)
    search = {"strategy": "adaptive", "budget": 3}
    adaptive = machine.spec(
        name="adaptive", repeats=2, sweep={"graphics_mhz": "900:max:105"}, search=search, **simulated
    )
    for spec in (grid, adaptive):
        machine.cli("run", spec, "--simulate", "h100")
    (machine.root / "table.csv").write_text(TABLE)
    machine.cli("import", "table.csv", "--name", "imported")


@contextlib.contextmanager
def until_stalled(machine, standin, name):
    stall = machine.root / f"{name}.stall"
    stall.touch()
    yield stall
    standin.until(lambda: len(stall.read_text()) >= 3, what=f"the third run of {name}")


def make_unsaved_run(machine, standin):
    with until_stalled(machine, standin, "unsaved") as stall:
        machine.start("run", write_spec(machine, "unsaved", {"RATE": "5"}))
    with contextlib.closing(sqlite3.connect(machine.home / "sweepctl.db", isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        stall.unlink()
        standin.until(lambda: list(machine.home.glob("spool/*.unsaved")) and machine.restored())
        machine.kill(machine.processes())


def make_leases(machine):
    machine.cli("exec", "--gpus", 0, "--cap", 400, "--name", "capped", "--", "standin", "burn", 0, 1)
    machine.cli("tune", "--simulate", "h100", "--name", "tuned")
    machine.cli("hold", "--gpus", 1, "--cap", 500)


def make_queue(machine, standin, with_leases):
    from .answers import reach, request

    def submit(name, **keys):
        spec = json.loads(write_spec(machine, name, **keys).read_text())
        body = {"spec": spec, "cwd": str(machine.root), "env": {"PATH": os.defpath, "RATE": "5"}}
        assert "200" in request(machine, "POST /v1/sweeps", body)

    machine.daemon()
    with until_stalled(machine, standin, "paused"):
        submit("paused")
    request(machine, "POST /v1/sweeps/paused/pause")
    reach(machine, "paused", "paused")
    later = {"start_at": "2099-01-01 00:00", "window": "weekdays 22:00-07:00", "priority": 5}
    submit("later", schedule=later | ({"cron": "0 22 * * *"} if with_leases else {}))
    if with_leases:
        machine.start("exec", "--gpus", 1, "--clock", 900, "--cap", 300, "--name", "cut", "--", "sleep", 600)
        standin.until(lambda: machine.controls(1)["lock_mhz"] and list(machine.home.glob("leases/*.json")))
    with until_stalled(machine, standin, "killed"):
        submit("killed")
    submit("queued")
    machine.kill(machine.processes())
    assert not machine.restored(), "the seed put the baseline third; choose another"


def record_interface(release, checkout, root):
    from . import answers, interface

    release.write_json("flags.json", interface.flags(), root)
    release.write_json("spec-keys.json", interface.spec_keys(json.loads(answers.invoke(root, "init --schema"))), root)
    release.write_json("python.json", interface.python_names(answers.load(root, "finished"), imported_too=False), root)
    release.write_json("names.json", interface.constants() | interface.errors() | interface.header_functions(), root)
    release.write_json(
        "specs.json", {path.name: path.read_text() for path in sorted(checkout.glob("examples/*.toml"))}, root
    )
    every_key = re.findall(r"^(?:# )?(\w+ = .*|\[[\w.]+\])$", (checkout / "deploy/config.toml").read_text(), re.M)
    # The sample names a database server, which no test may try to reach.
    config = re.sub(r'postgresql://[^"]*', f"sqlite:///{root}/home/sweepctl.db", "\n".join(every_key) + "\n")
    release.write("config.toml", config, root)


def main():
    commit = sys.argv[1]
    release = Release(FIXTURES / f"release-{commit}")
    shutil.rmtree(release.folder, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        checkout = Path(tempfile.mkdtemp(dir=scratch))
        standin = export_release(commit, checkout)
        os.environ["SWEEPCTL_SETTER_UUID_PREFIX"] = standin.UUID_PREFIX
        os.environ.pop("SWEEPCTL_DATABASE_URL", None)
        library = standin.build(scratch / "library")
        from . import answers  # only now, so that it imports the release

        assert Path(answers.orchestrator.__file__).is_relative_to(checkout)

        def new_machine():
            machine = standin.Machine(Path(tempfile.mkdtemp(dir=scratch)), library)
            machine.env["PYTHONPATH"] = str(checkout)
            stack.callback(machine.close)
            return machine

        maker = new_machine()
        make_finished_sweeps(maker)
        make_unsaved_run(maker, standin)
        if with_leases := (checkout / "orchestrator/lease").exists():
            make_leases(maker)
        make_queue(maker, standin, with_leases)
        release.store(maker.root)
        release.write_json("controls.json", maker.controls(), maker.root)
        if with_leases:
            release.write_json("controls-1.json", maker.controls(1), maker.root)

        reader, alone, served = new_machine(), new_machine(), new_machine()
        for machine in (reader, alone, served):
            release.unpack_on(machine)
        record_interface(release, checkout, reader.root)
        release.write_json("stored.json", answers.stored(reader.root), reader.root)
        if with_leases:
            release.write_json("stored-leases.json", answers.stored_leases(reader.root), reader.root)
            release.write_json("computed-since.json", answers.computed_since_leases(reader.root), reader.root)
        release.write_json("computed.json", answers.computed(reader.root), reader.root)
        release.write_json("without-daemon.json", answers.without_daemon(alone), alone.root)
        release.write_json("metrics.json", answers.metric_names(answers.start_daemon(served)), served.root)
        release.write_json("stored-over-http.json", answers.stored_over_http(served), served.root)
        release.write_json("with-daemon.json", answers.with_daemon(served), served.root)
        if with_leases:
            release.write_json("with-leases.json", answers.with_leases(served), served.root)


if __name__ == "__main__":
    main()
