"""A folder of logs whose names hold the setting, as sweeps."""

import contextlib
import functools
import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError, SweepctlError
from orchestrator.flags import Flag, Verdict
from orchestrator.importing.logs import NO_TIMES, Log, LogOptions, read_log
from orchestrator.importing.recorded import Imported, Recorded, complete, scalar
from orchestrator.importing.series import summarise
from orchestrator.importing.source import Progress, no_progress
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT, every_knob
from orchestrator.records import RESERVED_NAMES, Run, Setting

_PLACEHOLDERS = {
    "app": "workload",
    "arch": "gpu",
    "uuid": "gpu_uuid",
    "run": "repeat",
    "n": "gemm_size",
    **dict.fromkeys(("freq", "mhz", "clock"), GRAPHICS_CLOCK.name),
    **dict.fromkeys(("mem", "memory"), MEMORY_CLOCK.name),
    **dict.fromkeys(("cap", "limit"), POWER_LIMIT.name),
}
_NOT_PARAMETERS = ("workload", "gpu", "gpu_uuid", "repeat")
_WHOLE = "[0-9]{1,9}"
FILES_FOR_EACH_PROCESS = 16
"""Fewer are read sooner than a process starts."""


@dataclass
class _LogRun:
    """A log as one run, with its samples packed as (GPU, µs, mW)."""

    run: Run
    samples: np.ndarray
    log: Log


@dataclass
class ImportedFolder(Imported):
    packed_samples: dict[str, np.ndarray]

    def samples_of(self, run: Run) -> Iterator[tuple[int, ...]]:
        return zip(*self.packed_samples[run.details["file"]].tolist(), strict=True)


def name_pattern(pattern: str) -> re.Pattern[str]:
    shapes = {knob.name: _WHOLE if knob.unit == "MHz" else r"[0-9]{1,6}(?:\.[0-9]+)?" for knob in every_knob()}
    shapes |= {"repeat": _WHOLE, "gemm_size": _WHOLE}
    meaningful = {*shapes, *_NOT_PARAMETERS}
    parts = re.split(r"\{([A-Za-z]\w*)\}", pattern, flags=re.ASCII)
    roles = [
        word.lower() if word.lower() in meaningful else _PLACEHOLDERS.get(word.lower(), word) for word in parts[1::2]
    ]
    reserved = (set(roles) - meaningful) & RESERVED_NAMES
    if not 0 < len(roles) <= 10 - pattern.count("*") or len(set(roles)) < len(roles) or reserved or "" in parts[2:-1:2]:
        raise InputError(
            "--pattern needs 1 to 10 different placeholders with text between them, like '{app}-{freq}-{run}'. "
            "{app}, {arch}, {uuid}, {freq}, {mem}, {cap}, {run} and {n} have a meaning; others become parameters. "
            "* stands for text to ignore."
        )
    parts[::2] = (re.escape(text).replace(r"\*", "[^/]*?") for text in parts[::2])
    parts[1::2] = (f"(?P<{role}>{shapes.get(role, '[^/]+?')})" for role in roles)
    return re.compile("".join(parts) + r"(?:\.(?:csv|tsv|txt|log|out))?(?:\.gz)?", re.IGNORECASE)


def _run_of(log: Log, active_only: bool) -> Run:
    """Totals over the log's GPUs, for the whole log or for its bursts."""
    run = Run(executions=1, energy_source=f"imported_{log.series[0].energy[1] or 'none'}")
    if active_only:
        summaries = [summarise(series) for series in log.series]
        energies_j = [burst.energy_j for summary in summaries for burst in summary.active]
        run.time_s = max(summary.active_time_s or 0 for summary in summaries) or None
    else:
        energies_j = [series.energy[0] for series in log.series]
        run.time_s = log.series[0].logged_s or None
        run.power_w = sum(float(series.power_w.mean()) for series in log.series)
    if energies_j and None not in energies_j:
        run.energy_j = sum(filter(None, energies_j))
    run.window_s = run.time_s
    if any(series.breaks for series in log.series):
        run.verdict, run.flags = Verdict.SUSPECT, [Flag.SAMPLING_GAP]
    if any(series.stuck for series in log.series):
        run.verdict, run.flags = Verdict.INVALID, [*run.flags, Flag.SENSOR_DISAGREEMENT]
    return run


def _packed_samples(log: Log) -> np.ndarray:
    parts = [np.empty((3, 0), np.int64)]
    for position, series in enumerate(log.series):
        if series.t_s is not None:
            t_us = (series.t_s * 1e6).round()
            power_mw = np.minimum((series.power_w * 1000).round(), 2**31 - 1)
            distinct = np.diff(t_us, prepend=-1) > 0
            parts.append(np.array([np.full(len(t_us), position), t_us, power_mw], np.int64)[:, distinct])
    return np.concatenate(parts, axis=1)


def _read_one(path: Path, options: LogOptions, active_only: bool) -> _LogRun | InputError:
    try:
        log = read_log(path, options)
    except InputError as error:
        return error
    read = _LogRun(_run_of(log, active_only), _packed_samples(log), log)
    log.series = []  # They would only be copied between processes.
    return read


@contextlib.contextmanager
def _reading(
    paths: list[Path], read: Callable[[Path], _LogRun | InputError]
) -> Iterator[Iterator[_LogRun | InputError]]:
    """Results in order, from as many processes as there are cores and files for."""
    processes = min(len(os.sched_getaffinity(0)), len(paths) // FILES_FOR_EACH_PROCESS)
    if processes < 2:
        yield map(read, paths)
        return
    # Forked workers need not import Arrow again. Ctrl-C is for the parent to handle.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield pool.map(read, paths, chunksize=4)
    except BrokenProcessPool:
        raise SweepctlError("A process that read logs was killed, perhaps for memory. Nothing was stored.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _matching_files(folder: Path, pattern: str, warnings: list[str]) -> dict[Path, dict[str, str]]:
    """The files in the order of their repeats, with what their names say."""
    matcher, found, unmatched = name_pattern(pattern), {}, []
    for path in sorted(folder.glob("/".join("*" * (pattern.count("/") + 1)))):
        if not path.is_file() or path.name.startswith("."):
            continue
        if match := matcher.fullmatch(str(path.relative_to(folder))):
            found[path] = match.groupdict()
        else:
            unmatched.append(path.name)
    if not found:
        example = f", for example {unmatched[0]!r}" if unmatched else ""
        raise InputError(f"No file in {folder} matches {pattern!r}. Check the pattern against their names{example}.")
    if unmatched:
        warnings.append(f"Files that do not match the pattern: {len(unmatched)}, such as {unmatched[0]!r}.")
    return dict(sorted(found.items(), key=lambda pair: int(pair[1].get("repeat", 0))))


def _name_run(run: Run, named: dict[str, str]) -> None:
    knobs = [knob for knob in every_knob() if knob.name in named]
    values = {knob.name: int(named[knob.name]) if knob.unit == "MHz" else float(named[knob.name]) for knob in knobs}
    # No card runs at 0 MHz or 0 W: such a name marks the run at the card's own setting.
    run.setting = Setting.of({name: v for name, v in values.items() if v != 0 or name not in _PLACEHOLDERS.values()})
    run.params = {name: scalar(text) for name, text in named.items() if name not in (*values, *_NOT_PARAMETERS)}


def read_folder(
    folder: Path,
    pattern: str,
    options: LogOptions,
    active_only: bool = False,
    gemm_size: int | None = None,
    progress: Progress = no_progress,
    meanwhile: Callable[[], object] = lambda: None,
) -> ImportedFolder:
    """One sweep for each workload and GPU. Each run's details name its file.

    `meanwhile` is called while other processes read.
    """
    result = ImportedFolder("", [], [], [], {})
    files = _matching_files(folder, pattern, result.warnings)
    sweeps: dict[tuple[str, str, str], Recorded] = {}
    formats, refusals = [], []
    with _reading(list(files), functools.partial(_read_one, options=options, active_only=active_only)) as results:
        meanwhile()
        for count, ((path, named), read) in enumerate(zip(files.items(), results, strict=True), 1):
            progress("Reading", count / len(files))
            if isinstance(read, InputError):
                refusals.append(read)
                continue
            name = str(path.relative_to(folder))
            read.run.details["file"], result.packed_samples[name] = name, read.samples
            _name_run(read.run, named)
            formats.append(read.log.format)
            result.columns += [column for column in read.log.columns if column not in result.columns]
            result.warnings += [text if text == NO_TIMES else f"{name}: {text}" for text in read.log.warnings]
            gpu, uuid = named.get("gpu", ""), named.get("gpu_uuid", "")
            workload = named.get("workload") or folder.resolve().name
            sweeps.setdefault((gpu, uuid, workload), Recorded(gpu, workload, gpu_uuid=uuid)).runs.append(read.run)
    # A large study has a few logs that were cut off. If most are refused, the options are wrong.
    if 2 * len(refusals) >= len(files):
        raise refusals[0]
    for recorded in sweeps.values():
        complete(recorded, gemm_size)
    result.format, result.sweeps = ", ".join(dict.fromkeys(formats)), list(sweeps.values())
    result.warnings = [*(f"A log was left out. {error}" for error in refusals), *dict.fromkeys(result.warnings)]
    return result
