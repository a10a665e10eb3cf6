"""Restored means that the journal is gone, whoever holds the lock and whatever has been stopped."""

import fcntl
import os
import signal

import psutil

from tests.support.chaos import stopped
from tests.support.node import BOTH, GATED, RUNNER, go
from tests.support.standin import until


def test_a_lock_that_is_held_when_the_runner_dies_means_quarantine_until_it_is_let_go(machine):
    daemon = machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    machine.submit(machine.spec(name="next"))
    (lock,) = (machine.root / "custody").glob("*.lock")
    with lock.open() as held:
        with stopped([psutil.Process(daemon.pid)]):  # or it would be first at the lock
            machine.kill(machine.processes(RUNNER))
            fcntl.flock(held, fcntl.LOCK_EX)
        assert str(os.getpid()) in machine.reach("failed", reason="NOT restored")["reason"]
        machine.reach("waiting", "next", reason="quarantined")
        assert str(os.getpid()) in machine.cli("ping").stdout
        assert not machine.restored() and machine.journals() and not machine.workloads()
    machine.reach("done", "next")
    assert machine.restored() and not machine.journals() and "NOT restored" not in machine.status()["reason"]


def test_a_dead_runner_s_damaged_journal_means_quarantine_until_it_is_deleted(machine):
    machine.daemon()
    machine.submit(machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    (journal,) = machine.journals()
    journal.write_text(journal.read_text()[:30])
    machine.kill(machine.processes(RUNNER))
    machine.reach("failed", reason=str(journal))
    assert str(journal) in "".join(machine.client().call("ping")["quarantine"].values()) and not machine.workloads()
    machine.set(**machine.found)
    journal.unlink()
    machine.reach("done", machine.submit(machine.spec(name="next")))


def test_modes_that_a_job_changes_are_reported_and_a_sweep_that_it_spoils_says_how(machine):
    machine.daemon()
    job = "standin set 0 persistence 0 compute_mode 3 limit_mw 680000; sleep 0.15"
    machine.submit(machine.spec(["sh", "-c", job]))
    failed = machine.reach("failed", reason="settings_changed")
    warnings = " ".join(failed["warnings"])
    assert "persistence mode from on to off" in warnings and "mode from default to exclusive process" in warnings
    assert "from 650 W to 680 W. It was put back" in warnings and machine.restored()


def test_ctrl_z_puts_the_gpu_back_and_fg_goes_on(machine):
    run = machine.start("run", machine.spec(GATED, sweep=BOTH))
    machine.wait_until_changed()
    run.send_signal(signal.SIGTSTP)
    until(lambda: psutil.Process(run.pid).status() == psutil.STATUS_STOPPED)
    assert machine.restored() and not machine.journals() and not machine.workloads()
    assert "Ctrl-Z" in machine.json("status", "test")["reason"]
    go(machine)
    run.send_signal(signal.SIGCONT)
    machine.finish(run)
    assert len(machine.rows("test", "--all")) == 2 and machine.restored()


def test_a_runner_whose_supervisor_is_frozen_finishes_and_is_not_taken_for_stuck(machine):
    """Each point is announced with its parameter, so these few fill the pipe."""
    machine.configure('driver_timeout = "3s"')
    run = machine.start("run", machine.spec(GATED, sweep=BOTH, repeats=12, workload={"params": {"text": "x" * 20_000}}))
    machine.wait_until_changed()
    with stopped([psutil.Process(run.pid)]):
        go(machine)
        until(lambda: not machine.journals())
        assert machine.restored()
    machine.finish(run)
    assert len(machine.rows("test", "--all")) == 24
