"""Seeded faults against a daemon that is kept sweeping on the stand-in, and a count of what they cost.

Its second GPU has a hold, and jobs under `exec` and `tune` in turn. A fault is a function of a `Chaos`. It does
its damage, counts what must not happen, and then does what an administrator would, so that the next fault finds a
daemon at work.
"""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import time
from dataclasses import dataclass, field

import psutil
import sqlalchemy as sa

from orchestrator.errors import DeniedError, InputError
from orchestrator.store.database import Database
from tests.support.node import RUNNER, WE_MAY_HOLD
from tests.support.standin import HANG, until

# Each execution leaves a detached child behind.
WORK = ["sh", "-c", "setsid sleep 600 & sleep 0.15"]
SWEEP = {"graphics_mhz": "600:1800:300", "power_limit_w": [300, 500]}
RUNS = 11
DRIVER_TIMEOUT_S = 4
CONFIG = f"driver_timeout = {DRIVER_TIMEOUT_S}\n{WE_MAY_HOLD}"
HOLDER = "orchestrator.leases.holder"
HELD_W = 550
TENANTS = (("exec", "--clock", 1200, "--cap", 500, "--wait"), ("tune",))
TENANTS_JOB = "echo >>starts; until test -e go; do standin job 1 1 500; done; echo >>ends"
TIGHTER = ("gpus = [1]", "max_graphics_mhz = 500", "max_power_limit_w = 250")
"""Each forbids every setting of the sweep."""
HOLDERS_CHECK_S = 3.0
"""Within this time a holder writes a spoilt journal again, and sees a limit that someone else has set."""
POLICY_DELAY_S = 2.0
"""A sweep that is running when the policy changes gets this long to stop. Any other gets no time at all."""


@dataclass
class Harm:
    """Every one of these must stay 0."""

    lost: int = 0
    doubled: int = 0
    orphans: int = 0
    left_changed: int = 0
    against_policy: int = 0
    unreported: int = 0
    unfinished: int = 0
    above_the_layers: int = 0
    jobs_harmed: int = 0


@dataclass
class Tally:
    faults: int = 0
    under_a_setting: int = 0
    under_a_lease: int = 0
    runs: int = 0
    slowest_restore_s: float = 0.0
    harm: Harm = field(default_factory=Harm)


def holds_soon(condition):
    try:
        return bool(until(condition))
    except AssertionError:
        return False


class Chaos:
    def __init__(self, machine, seed=0):
        self.machine, self.random, self.tally = machine, random.Random(seed), Tally()
        self.harm = self.tally.harm
        self._sweeps, self._seen = [], {}
        machine.configure(CONFIG)
        machine.set(1, busy=0, voltage_pct=100, limit_mw=650_000)
        self._found, self._tenants, self._tenant = machine.controls(1), 0, None
        self.daemon = machine.daemon()
        self.hold(HELD_W)

    def hold(self, limit_w, duration_s=None):
        self.call(
            "holds", body={"holds": [{"gpu": 1, "setting": {"power_limit_w": limit_w}}], "duration_s": duration_s}
        )

    def limit_w(self):
        return self.machine.controls(1)["limit_mw"] / 1000

    def lines(self, name):
        path = self.machine.root / name
        return len(path.read_text()) if path.exists() else 0

    def start_tenant(self):
        (self.machine.root / "go").unlink(missing_ok=True)
        words, self._tenants = TENANTS[self._tenants % len(TENANTS)], self._tenants + 1
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._tenant = self.machine.start(*words, "--gpus", 1, "--", "sh", "-c", TENANTS_JOB, **quiet)
        until(lambda: self.lines("starts") >= self._tenants, timeout_s=120, what="the tenant's start")

    def end_tenant(self):
        (self.machine.root / "go").touch()
        self._tenant.wait(120)
        self.harm.jobs_harmed += not holds_soon(lambda: self.lines("starts") == self.lines("ends") == self._tenants)
        held = self._found | {"limit_mw": 1000 * HELD_W}
        self.harm.left_changed += not holds_soon(lambda: self.machine.controls(1) == held)

    @property
    def sweep(self):
        return self._sweeps[-1]

    def call(self, *parts, **options):
        return self.machine.client().call(*parts, **options)

    def state(self):
        return self.machine.status(self.sweep)["state"]

    def stands_still(self):
        return self.state() in ("done", "failed", "paused")

    def pause(self):
        with contextlib.suppress(InputError):  # it has just finished
            self.call("sweeps", self.sweep, "pause", body={})
        until(self.stands_still)

    def resume(self):
        if self.state() in ("failed", "paused"):
            self.call("sweeps", self.sweep, "resume", body={})

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.wait()
        self.expect_restored()

    def start_daemon(self):
        self.daemon = self.machine.daemon()

    def expect_restored(self):
        began_s = time.monotonic()
        self.harm.left_changed += not holds_soon(self.machine.restored)
        self.tally.slowest_restore_s = max(self.tally.slowest_restore_s, time.monotonic() - began_s)

    def expect_report(self, condition):
        self.harm.unreported += not holds_soon(condition)

    def cut_short(self, path):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.truncate(int(self.random.random() * file.seek(0, os.SEEK_END)))

    def run(self, count, faults=None):
        """`count` faults, in rounds that each hold every kind once."""
        kinds = list(faults or FAULTS)
        self.start_tenant()
        for number in range(count):
            if number % len(kinds) == 0:
                self.random.shuffle(kinds)
            self._await_a_moment()
            self._seen |= self._stored_runs([self.sweep])
            self.tally.faults += 1
            self.tally.under_a_setting += not self.machine.restored()
            self.tally.under_a_lease += bool(self.machine.processes(HOLDER))
            kinds[number % len(kinds)](self)
            if self.random.random() < 0.3:
                self.end_tenant()
                self.start_tenant()
        self._count_at_the_end()
        return self.tally

    def _at_work(self):
        if not self._sweeps or self.state() == "done":
            spec = self.machine.spec(WORK, sweep=SWEEP, protocol={"retries": 20, "max_failures": 100})
            self._sweeps.append(self.machine.submit(spec))
        self._resume_after_repeated_hangs()
        return self.machine.workloads()

    def _resume_after_repeated_hangs(self):
        """Any other failure is harm, unless the fault that caused it has dealt with it."""
        status = self.machine.status(self.sweep)
        if status["state"] == "failed":
            assert "stopped answering" in status["reason"], status["reason"]
            self.resume()

    def _await_a_moment(self):
        self._at_work()
        if self.random.random() < 0.8:  # otherwise the fault may come while things are starting
            until(self._at_work, timeout_s=120, what="a workload's start")
        time.sleep(self.random.uniform(0, 0.7))

    def _stored_runs(self, sweeps):
        """By what identifies an attempt: a database that is put back may number its runs anew."""
        runs = [(sweep, run) for sweep in sweeps for run in self.call("sweeps", sweep, "runs")]
        return {(sweep, run["started_at"]): run | {"id": None} for sweep, run in runs}

    def _finished(self):
        self._resume_after_repeated_hangs()
        return self.state() == "done"

    def _count_at_the_end(self):
        machine = self.machine
        self.end_tenant()
        limits_mw = [int(call.split()[1]) for call in machine.calls(1) if "Limit" in call]
        self.harm.above_the_layers += sum(limit_mw > 1000 * HELD_W for limit_mw in limits_mw)
        self.call("holds", "release", body={})
        self.harm.left_changed += machine.controls(1) != self._found
        until(self._finished, timeout_s=180, what="the last sweep's end")
        final = self._stored_runs(self._sweeps)
        finished = [(sweep, run) for (sweep, _), run in final.items() if run["status"] == "finished"]
        points = {(sweep, run["graphics_mhz"], run["power_limit_w"]) for sweep, run in finished}
        self.tally.runs = len(finished)
        self.harm.unfinished += sum(machine.status(sweep)["runs_done"] != RUNS for sweep in self._sweeps)
        self.harm.lost += sum(final.get(key) != run for key, run in self._seen.items())
        self.harm.doubled += len(finished) - len(points)
        self.harm.orphans += len(machine.workloads())
        self.harm.left_changed += not machine.restored() or bool(machine.journals())


def kill_the_supervisor(chaos):
    chaos.kill_daemon()
    chaos.start_daemon()


def kill_the_runner(chaos):
    chaos.machine.kill(chaos.machine.processes(RUNNER))
    chaos.expect_restored()


def kill_the_workload(chaos):
    chaos.machine.kill(chaos.machine.workloads())


def kill_everything(chaos):
    machine = chaos.machine
    machine.kill(machine.processes("orchestrator.") + machine.workloads())
    chaos.daemon.wait()
    machine.cli("restore")  # as the unit's ExecStopPost does
    chaos.harm.left_changed += not machine.restored()
    chaos.harm.orphans += len(machine.workloads())
    chaos.start_daemon()


def take_the_lock_of_a_dead_runner(chaos):
    machine = chaos.machine
    lock = until(lambda: next((machine.root / "custody").glob("*0.lock"), None))
    with lock.open() as held:
        with stopped([psutil.Process(chaos.daemon.pid)]):  # or it would be first at the lock
            machine.kill(machine.processes(RUNNER))
            fcntl.flock(held, fcntl.LOCK_EX)
        if not machine.restored():
            chaos.expect_report(lambda: str(os.getpid()) in "".join(chaos.call("ping")["quarantine"].values()))
        else:
            time.sleep(3)  # a journal may be there although nothing has been set yet
    chaos.expect_restored()
    until(lambda: not chaos.call("ping")["quarantine"])
    chaos.pause()
    chaos.resume()


@contextlib.contextmanager
def stopped(processes):
    def send(number):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def stop_a_process(chaos):
    """Sometimes for longer than a runner may be silent."""
    machine = chaos.machine
    victims = chaos.random.choice([machine.processes(name) for name in ("orchestrator.cli", RUNNER, "sleep 0.15")])
    with stopped(victims):
        time.sleep(chaos.random.uniform(0, 1.5 * DRIVER_TIMEOUT_S))


def hang_the_driver(chaos):
    """One call never returns. Half the time the owner pauses the sweep meanwhile."""
    machine = chaos.machine
    call = chaos.random.choice(["GetClockInfo", "SetGpuLockedClocks", "SetPowerManagementLimit"])
    runners = machine.processes(RUNNER)
    machine.fault(call, HANG, times=1)
    if chaos.random.random() < 0.5:
        time.sleep(1)
        chaos.pause()
    until(lambda: not any(runner.is_running() for runner in runners), timeout_s=120)
    machine.tool("mend")
    chaos.pause()
    chaos.expect_restored()
    until(lambda: not chaos.call("ping")["quarantine"])
    chaos.resume()


def truncate_the_spool_file(chaos):
    path = chaos.machine.home / "spool" / f"{chaos.sweep}.json"
    chaos.kill_daemon()
    backup = path.read_bytes()
    chaos.cut_short(path)
    chaos.start_daemon()
    chaos.expect_report(lambda: any(str(path) in problem for problem in chaos.call("ping")["problems"]))
    path.write_bytes(backup)
    with contextlib.suppress(InputError):  # it had finished
        chaos.call("sweeps", chaos.sweep, "resume", body={})


def truncate_an_unsaved_run(chaos):
    chaos.pause()
    if chaos.state() != "done":
        path = chaos.machine.home / "spool" / f"{chaos.sweep}.unsaved"
        path.write_text('{"run": {"graphics_mhz": 900, "energy_j": 75.0}, "samples": [[0, 0, 500000]]}')
        chaos.cut_short(path)
        chaos.resume()
        chaos.expect_report(lambda: not path.exists() and "damaged" in str(chaos.machine.status(chaos.sweep)))


def truncate_the_journal_and_the_log(chaos):
    """Their writer lives. A journal that is cut short after its writer's death holds no way back."""
    for path in [*chaos.machine.journals(), chaos.machine.home / "logs" / f"{chaos.sweep}.log"]:
        chaos.cut_short(path)
    chaos.pause()
    chaos.expect_restored()
    time.sleep(HOLDERS_CHECK_S)
    chaos.resume()


def kill_the_holder(chaos):
    chaos.machine.kill(chaos.machine.processes(HOLDER))


def kill_the_tenants_watcher(chaos):
    chaos.machine.kill(chaos.machine.processes("metered_lease") + chaos.machine.processes("tuning.watcher"))
    chaos.end_tenant()
    chaos.start_tenant()


def hold_lower_for_a_while(chaos):
    """Half the time the holder dies under it."""
    chaos.hold(300, duration_s=3)
    chaos.harm.above_the_layers += chaos.limit_w() > 300
    if chaos.random.random() < 0.5:
        kill_the_holder(chaos)
    until(lambda: len(chaos.call("holds")["holds"]) == 1)


def lower_the_limit_from_outside(chaos):
    """A site's agent does, under a lease that then dies, and later gives the card its own limit again."""
    machine = chaos.machine
    machine.set(1, limit_mw=255_000)
    calls_before = len(machine.calls(1))
    time.sleep(chaos.random.uniform(0, 3))
    kill_the_holder(chaos)
    time.sleep(2)
    limits_mw = [int(call.split()[1]) for call in machine.calls(1)[calls_before:] if "Limit" in call]
    chaos.harm.above_the_layers += sum(limit_mw > 255_000 for limit_mw in limits_mw)
    machine.set(1, limit_mw=650_000)
    time.sleep(HOLDERS_CHECK_S)
    chaos.hold(HELD_W)
    chaos.harm.above_the_layers += not holds_soon(lambda: chaos.limit_w() <= HELD_W)


def take_the_database_away(chaos):
    """SQLite's file is deleted. Postgres drops every connection."""
    if url := chaos.machine.env.get("SWEEPCTL_DATABASE_URL"):
        others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        with contextlib.closing(Database(url)) as database, database.reading() as connection:
            connection.execute(sa.text(f"SELECT pg_terminate_backend(pid) FROM {others}"))
        return
    path = chaos.machine.home / "sweepctl.db"
    reported = len(chaos.call("ping")["problems"])
    path.unlink()
    chaos.expect_report(lambda: path.exists() and len(chaos.call("ping")["problems"]) > reported)


def _tighten(chaos):
    chaos.machine.configure(f"{CONFIG}{chaos.random.choice(TIGHTER)}\n")


def _try_to_get_round_the_policy(chaos, calls_before):
    machine = chaos.machine
    until(chaos.stands_still)
    machine.configure("")  # a file that is cut short must lift nothing
    with contextlib.suppress(DeniedError):
        chaos.resume()
    until(chaos.stands_still)
    putting_back = ("ResetGpuLockedClocks 0 0", f"SetPowerManagementLimit {machine.found['limit_mw']} 0")
    chaos.harm.against_policy += sum(call not in putting_back for call in machine.calls()[calls_before:])
    chaos.harm.left_changed += not machine.restored()
    machine.configure(CONFIG)
    chaos.resume()


def tighten_policy_under_a_running_sweep(chaos):
    _tighten(chaos)
    with contextlib.suppress(AssertionError):
        until(chaos.stands_still, timeout_s=POLICY_DELAY_S)
    _try_to_get_round_the_policy(chaos, len(chaos.machine.calls()))


def tighten_policy_while_the_daemon_is_down(chaos):
    chaos.kill_daemon()
    until(lambda: not chaos.machine.processes(RUNNER))
    calls_before = len(chaos.machine.calls())
    _tighten(chaos)
    chaos.start_daemon()
    _try_to_get_round_the_policy(chaos, calls_before)


FAULTS = (
    kill_the_supervisor,
    kill_the_runner,
    kill_the_workload,
    kill_everything,
    take_the_lock_of_a_dead_runner,
    stop_a_process,
    hang_the_driver,
    truncate_the_spool_file,
    truncate_an_unsaved_run,
    truncate_the_journal_and_the_log,
    take_the_database_away,
    tighten_policy_under_a_running_sweep,
    tighten_policy_while_the_daemon_is_down,
    kill_the_holder,
    kill_the_tenants_watcher,
    hold_lower_for_a_while,
    lower_the_limit_from_outside,
)
