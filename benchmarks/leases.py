"""On the stand-in: what `exec` costs beside the bare job, and what killing its processes costs the GPU and the job."""

import argparse
import json
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.common import cpu_s, show, standin_machine
from orchestrator import boot
from orchestrator.applying.metered_lease import ACCOUNT_PERIOD_S
from tests.support.lease_kills import LeaseKills
from tests.support.standin import until

STARTS = 9
WATCH_S = 20
SETTING = ("--gpus", "0", "--clock", "900", "--cap", "300")
BEST = ("--gpus", "0", "--best", "test")
ACCOUNTS_A_DAY = round(86400 / ACCOUNT_PERIOD_S)
PROCESSES = {"watcher": "metered_lease", "holder": "leases.holder", "daemon": "cli daemon"}
LAUNCHER = "import os, sys, pynvml; pynvml.nvmlInit(); os.execvp(sys.argv[1], sys.argv[1:])"
HURRIED_HOLDER = """
import sys
if "orchestrator.leases.holder" in sys.orig_argv:
    from orchestrator.leases import holder
    holder.LOOK_S, holder.CHECK_S = 0.0002, 0.0008
"""
WEEK = f"""
from orchestrator.applying import executing, metered_lease
from orchestrator.leases import leasing
from orchestrator.applying.choosing import Choice
from orchestrator.leases.records import LeaseKind, Terms

metered_lease.ACCOUNT_PERIOD_S = 0
gpus = leasing.chosen_gpus([0])
terms = Terms("week", LeaseKind.EXEC, [gpus[0].uuid])
metered = metered_lease.MeteredLease(terms, Choice(executing.knobs_asked(900, None, 300)), gpus, print)
for day in range(7):
    for _ in range({ACCOUNTS_A_DAY}):
        metered.look()
    print(flush=True)
    input()
assert metered.finish().ended_early is None
"""


def delays_s(machine, *before):
    """For each start, the time until the job reads its own clock."""
    for _ in range(STARTS):
        began_s = time.time()
        done = subprocess.run([*before, "date", "+%s.%N"], env=machine.env, capture_output=True, check=True)
        yield float(done.stdout) - began_s


def cpu_pct(processes):
    before_s = cpu_s(*processes)
    time.sleep(WATCH_S)
    return 100 * (cpu_s(*processes) - before_s) / WATCH_S


def private_mb(processes):
    """Pages that several processes share are divided among them."""
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def launcher_s():
    """What a Python program adds that only opens NVML and starts the job. It shows how fast the machine is."""
    with standin_machine() as machine:
        bare_s = statistics.median(delays_s(machine))
        return statistics.median(delays_s(machine, sys.executable, "-c", LAUNCHER)) - bare_s


def cost(way, with_daemon, flags):
    with standin_machine() as machine:
        if "--best" in flags:
            machine.become("h100")
            machine.set(compute_pct=20, ridge_pct=0)
            job = ("standin", "job", "0", "10", "50")
            machine.cli(
                "run", machine.spec(job, sweep={"graphics_mhz": [1200]}, repeats=3, goal={"max_slowdown": "100%"})
            )
        daemon = [psutil.Process(machine.daemon().pid)] if with_daemon else []
        command, bare_s = boot.command("orchestrator.cli", "exec", *flags, "--"), statistics.median(delays_s(machine))
        added_s = [delay_s - bare_s for delay_s in delays_s(machine, *command)]
        time.sleep(2)
        daemon_mb, idle_pct = private_mb(daemon), cpu_pct(daemon) if daemon else 0.0
        machine.start("exec", *flags, "--", "sleep", "1001")
        until(lambda: any(process.name() == "sleep" for process in machine.processes("sleep 1001")))
        time.sleep(2)
        ours = [process for process in machine.processes() if process.cmdline() != ["sleep", "1001"]]
        return {
            "way": way,
            "s before the job": statistics.median(added_s),
            "the first time": added_s[0],
            "% of a core": cpu_pct(ours) - idle_pct,
            "the idle daemon's %": idle_pct,
            "MB added": private_mb(ours) - daemon_mb,
        }


def week():
    """A week's readings and accounts with no pause between them, and a holder that looks as often as it can."""
    with standin_machine() as machine:
        (machine.root / "sitecustomize.py").write_text(HURRIED_HOLDER)
        machine.env["PYTHONPATH"] = f"{machine.root}:{boot.ROOT}"
        machine.configure("requests_per_s = 100000")
        machine.daemon()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", WEEK], env=machine.env, **pipes) as borrower:
            for day in range(1, 8):
                assert borrower.stdout.readline() == "\n"
                ours = {name: machine.processes(words)[0] for name, words in PROCESSES.items()}
                resident_mb = {name: process.memory_info().rss / 1e6 for name, process in ours.items()}
                yield {"day": day} | resident_mb
                print(file=borrower.stdin, flush=True)
        assert borrower.returncode == 0, json.dumps(machine.client().call("leases"))


def kills(count):
    for way, with_daemon, share in (("through the daemon", True, 0.75), ("as root, alone", False, 0.25)):
        with standin_machine() as machine:
            yield {"way": way} | vars(LeaseKills(machine, with_daemon).run(round(share * count)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "week", "kills"])
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    if options.only in (None, "cost"):
        ways = (
            ("through the daemon", True, SETTING),
            ("--best, through the daemon", True, BEST),
            ("as root, alone", False, SETTING),
            ("--best, as root, alone", False, BEST),
        )
        show("What exec adds to the bare job", [cost(*way) for way in ways])
        print(f"A Python launcher that only opens NVML adds {launcher_s():.3f} s.")
    if options.only in (None, "week"):
        show("A simulated week: resident MB", list(week()))
    if options.only in (None, "kills"):
        show("Seeded kills", list(kills(options.kills)))


if __name__ == "__main__":
    main()
