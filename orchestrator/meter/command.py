"""The energy of one command, with no sweep."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.clock import Clock
from orchestrator.errors import InputError
from orchestrator.gpu.device import Gpu
from orchestrator.meter import marks
from orchestrator.meter.meter import Meter, figures
from orchestrator.meter.sampler import Sampler
from orchestrator.records import Sample


def _idled(sampler: Sampler, start_s: float, end_s: float) -> bool:
    """Utilisation can take a second to notice work, so a shorter command is given the benefit of the doubt."""
    states = sampler.trace.states_between(start_s, sampler.trace.states[-1].t_s)
    return end_s - start_s > 1 and all(state.utilization_pct == 0 for state in states)


def measure_command(
    argv: Sequence[str], gpus: Sequence[Gpu], period_s: float | None, env: dict[str, str], stdout: int | None
) -> tuple[dict[str, Any], list[Sample]]:
    """Run a command to its end. Returns its figures, with those of each region that it marked, and its trace."""
    clock = Clock()
    meter = Meter(gpus, clock, period_s)
    with tempfile.TemporaryDirectory(prefix="sweepctl-") as folder:
        reader = marks.MarkReader(Path(folder, "marks"), meter)
        meter.poll()
        meter.mark()
        start_s = clock.now()
        try:
            child = subprocess.Popen(argv, env=os.environ | env | {marks.VARIABLE: str(reader.path)}, stdout=stdout)
        except OSError as error:
            raise InputError(f"Cannot run {argv[0]!r}: {error.strerror}. Check its path and permissions.") from None
        # Ctrl-C reaches the command from the terminal; its figures so far are still worth reporting.
        previous = (
            signal.signal(signal.SIGINT, lambda *_: None),
            signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
        )
        try:
            with meter.waking_on_exit(child.pid) as watch:
                meter.wait(lambda: child.poll() is not None)
        finally:
            signal.signal(signal.SIGINT, previous[0])
            signal.signal(signal.SIGTERM, previous[1])
        end_s = watch.ended_s()
        reader.read()
        meter.mark()
        meter.sleep(meter.close_after(end_s) - clock.now())
        meter.drain()
        reader.close()

    whole = meter.measure([(start_s, end_s)])
    names = dict.fromkeys(name for name, _, _ in reader.regions)
    idle = [f"{sampler.gpu.info} did no work" for sampler in meter.samplers if _idled(sampler, start_s, end_s)]
    result = whole.figures() | {
        "exit_status": child.returncode,
        "notes": whole.total.notes + ["counter and power samples disagree"] * whole.total.disagreement + idle,
        "gpus": [{"uuid": uuid, **figures(energy)} for uuid, energy in whole.per_gpu.items()],
        "regions": [
            {"name": name, "count": sum(label == name for label, _, _ in reader.regions)}
            | meter.measure(reader.windows(name)).figures()
            for name in names
        ],
        "metrics": reader.metrics,
    }
    return result, list(meter.samples(start_s, start_s - 0.2, clock.now()))
