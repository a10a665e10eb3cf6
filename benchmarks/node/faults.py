"""Seeded faults on a stand-in node whose daemon adopts two users' jobs and shares a total. It needs root.

python -m benchmarks.node.faults [FAULTS] [--seed N]. It exits 1 if any did harm.
"""

import argparse
import contextlib
import random
import signal
import time
from collections import Counter

import psutil

from benchmarks.common import show, standin_machine
from orchestrator.daemon.node import WATCHER
from tests.support.auto import KWH, become_h100s, configure, counter_j, is_tuned, plain_job
from tests.support.node import FIRST, OPEN_TO_USERS, SECOND, as_user
from tests.support.standin import CRASH, STALL, UNKNOWN, until

GPUS, TOTAL_W = 3, 1400
MOST_COUNTED = "the account's share of the counters in one daemon's life, at most, %"
HOLDER = "orchestrator.leases.holder"


class Node:
    def __init__(self, machine, seed):
        self.machine, self.rng, self.counts = machine, random.Random(seed), Counter()
        become_h100s(machine, GPUS)
        configure(machine, "tune", 'driver_timeout = "4s"\n' + OPEN_TO_USERS)
        self.balanced_j = 0.0, self.counted_j()
        self.daemon = machine.daemon()
        machine.cli("hold", "--total", TOTAL_W)
        self.jobs = [self.job(gpu) for gpu in (0, 1)]

    def counted_j(self):
        return sum(counter_j(self.machine, gpu) for gpu in range(GPUS))

    def job(self, gpu, user=None, seconds=100_000):
        user = user or (FIRST, SECOND)[gpu % 2]
        return plain_job(self.machine, f"job-{user}", gpu, seconds, **as_user(self.machine, user))

    def ours(self, words=""):
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.daemon.pid).children(recursive=True)
            return [child for child in children if words in " ".join(child.cmdline())]
        return []

    def restart(self):
        """As the unit does: what is left is killed, and the cards are put back."""
        self.daemon.wait()
        until(lambda: not any(self.machine.processes(name) for name in (WATCHER, HOLDER)))
        self.machine.cli("restore", status=None)
        self.counts["cards left changed"] += sum(is_tuned(self.machine, gpu) for gpu in range(GPUS))
        self.balance()
        self.daemon = self.machine.daemon()

    def balance(self):
        """Between two daemons, what the account has gained against what the cards' counters have."""
        before, self.balanced_j = self.balanced_j, (KWH * self.machine.json("savings")["energy_kwh"], self.counted_j())
        share_pct = 100 * (self.balanced_j[0] - before[0]) / (self.balanced_j[1] - before[1])
        self.counts[MOST_COUNTED] = max(self.counts[MOST_COUNTED], share_pct)

    def kill_watcher(self):
        self.machine.kill(self.ours(WATCHER))

    def kill_holder(self):
        self.machine.kill(self.ours(HOLDER)[:1])

    def kill_daemon(self):
        self.daemon.kill()
        self.restart()

    def kill_everything(self):
        self.machine.kill([psutil.Process(self.daemon.pid), *self.ours()])
        self.restart()

    def stop_daemon(self):
        self.daemon.terminate()
        self.restart()

    def suspend_one(self):
        with contextlib.suppress(psutil.Error):
            victim = self.rng.choice([psutil.Process(self.daemon.pid), *self.ours()])
            victim.send_signal(signal.SIGSTOP)
            time.sleep(self.rng.uniform(0.5, 4))
            victim.send_signal(signal.SIGCONT)

    def fail_a_call(self):
        call = self.rng.choice(["SetGpuLockedClocks", "ResetGpuLockedClocks", "SetPowerManagementLimit", "GetSamples"])
        self.machine.tool("fault", self.rng.randrange(GPUS), call, self.rng.choice([UNKNOWN, CRASH, STALL]), 1, 3000)
        time.sleep(2)
        self.machine.tool("mend")

    def visit(self):
        gpu = self.rng.randrange(2)
        visitor = self.job(gpu, (SECOND, FIRST)[gpu])
        began_s = time.monotonic()
        until(lambda: not is_tuned(self.machine, gpu))
        self.counts["slowest giving way, s"] = max(self.counts["slowest giving way, s"], time.monotonic() - began_s)
        visitor.kill()

    def lease(self):
        done = self.machine.cli("exec", "--gpus", 2, "--clock", 1200, "--", "standin", "job", 2, 1, 1500, status=None)
        self.counts["leases refused"] += bool(done.returncode)

    def replace_a_job(self):
        gpu = self.rng.randrange(2)
        self.jobs[gpu].kill()
        self.jobs[gpu] = self.job(gpu)

    def highest_sum_w(self):
        limits_w, sums_w = [700] * GPUS, []
        for line in (self.machine.root / "gpus.calls").read_text().splitlines():
            gpu, call, first, *_ = line.split()
            if "PowerManagementLimit" in call:
                limits_w[int(gpu)] = int(first) // 1000
                sums_w.append(sum(limits_w))
        return max(sums_w[GPUS - 1 :])

    def run(self, faults):
        kinds = (self.kill_watcher, self.kill_holder, self.kill_daemon, self.kill_everything, self.stop_daemon)
        kinds += (self.suspend_one, self.fail_a_call, self.visit, self.lease, self.replace_a_job)
        machine, counts = self.machine, self.counts
        for number in range(faults):
            with contextlib.suppress(AssertionError):
                until(lambda: is_tuned(machine, 0) or is_tuned(machine, 1), timeout_s=12)
            time.sleep(self.rng.uniform(0, 0.5))
            counts["faults"] += 1
            counts["of them under a tuning's setting"] += is_tuned(machine, 0) or is_tuned(machine, 1)
            (kinds[number] if number < len(kinds) else self.rng.choice(kinds))()
            counts["jobs harmed"] += sum(psutil.Process(job.pid).status() in ("zombie", "stopped") for job in self.jobs)
        counts["highest sum of caps, W"] = self.highest_sum_w()
        machine.cli("release")
        self.daemon.terminate()
        self.daemon.wait()
        found = [(700_000, 0)] * GPUS
        now = [(shown["limit_mw"], shown["lock_mhz"]) for shown in map(machine.shown, range(GPUS))]
        counts["cards left changed"] += sum(one != other for one, other in zip(now, found, strict=True))
        self.balance()
        return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with standin_machine(GPUS) as machine:
        machine.root.chmod(0o755)
        try:
            counts = Node(machine, given.seed).run(given.faults)
        except Exception:
            print((machine.root / "daemon.log").read_text()[-5000:])
            raise
    show(f"Faults, under a total of {TOTAL_W} W", [{"": name, "count": value} for name, value in counts.items()])
    is_twice = counts[MOST_COUNTED] > 100.5
    harm = counts["jobs harmed"] or counts["cards left changed"] or counts["highest sum of caps, W"] > TOTAL_W
    raise SystemExit(1 if harm or is_twice else 0)


if __name__ == "__main__":
    main()
