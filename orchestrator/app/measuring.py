"""`sweepctl measure`: the energy of one command. It needs no root, daemon or database."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.meter.choice import choose_gpus
from orchestrator.meter.command import CommandResult, measure_command
from orchestrator.meter.tracefile import TraceForm, write_trace


def _check_writable(trace: Path) -> None:
    if trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK):
        raise InputError(f"--trace: cannot write {trace}. Choose another path.")


def measure(
    argv: Sequence[str],
    gpus: Sequence[int | str] = (),
    period_s: float | None = None,
    trace: Path | None = None,
    trace_form: TraceForm = TraceForm.CSV,
    stdout: int | None = None,
) -> CommandResult:
    """Run a command and meter it. If `gpus` are named it sees only those. `stdout` is a descriptor for its output."""
    if not argv:
        raise InputError("Give a command: sweepctl measure -- python train.py")
    if trace:
        _check_writable(trace)
    choice = choose_gpus(gpus, by_use=True)
    result = measure_command(argv, choice, period_s, stdout)
    if choice.doubt:
        result.notes.append(f"{choice.doubt}; choose with --gpu")
    if any(gpu.mig for gpu in result.gpus):
        result.notes.append("the GPU is split by MIG, and its energy is the whole card's, other instances included")
    if trace:
        try:
            write_trace(trace, result.samples, trace_form)
        except OSError as error:  # the command has run, so its energy must still be reported
            result.notes.append(f"the trace could not be written to {trace}: {error.strerror}")
    return result
