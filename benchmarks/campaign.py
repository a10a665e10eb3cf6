"""On a GPU, read-only: example specs through the daemon, which is killed outright in the middle of the first.

python -m benchmarks.campaign [--set KEY=VALUE] [SPEC...]
"""

import argparse
import contextlib
import subprocess
import time

import psutil

from benchmarks.common import scratch_home, sweepctl, sweepctl_json
from orchestrator import boot

SPECS = [f"examples/{name}.toml" for name in ("gemm-sizes", "stream-ops", "command", "server", "continuous", "native")]


@contextlib.contextmanager
def running_daemon():
    daemon = psutil.Popen(boot.command("orchestrator.cli", "daemon"), stderr=subprocess.DEVNULL)
    try:
        while "answers" not in sweepctl("ping", check=False):
            time.sleep(0.1)
        yield daemon
    finally:
        daemon.terminate()
        daemon.wait()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("specs", nargs="*", default=SPECS)
    parser.add_argument("--set", action="append", default=[], help="passed to submit")
    args = parser.parse_args()
    scratch_home()
    with running_daemon() as daemon:
        ids = [sweepctl_json("submit", spec, *(f"--set={pair}" for pair in args.set))["id"] for spec in args.specs]
        while (status := sweepctl_json("status", ids[0]))["runs_done"] < 2 and status["state"] != "failed":
            time.sleep(0.3)
        before = sweepctl_json("export", ids[0])
        for process in [daemon, *daemon.children(recursive=True)]:
            process.kill()
    with running_daemon():
        for sweep in ids:
            print(sweepctl("wait", sweep, check=False), end="")
            print(sweepctl("show", sweep).split("\nStatistics")[0].split("\nThe best")[0])
        after = sweepctl_json("export", ids[0], "--all")
    slots = {tuple(run.values())[: list(run).index("repeat") + 1] for run in after}
    lost = sum(run not in after for run in before)
    print(
        f"Killed after {len(before)} runs: {len(after)} of {status['runs_planned']} in the end, "
        f"{lost} lost, {len(after) - len(slots)} doubled"
    )


if __name__ == "__main__":
    main()
