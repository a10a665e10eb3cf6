"""A folder of logs whose names hold the setting, as sweeps."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.importing.logs import Log, describe
from orchestrator.importing.table import Recorded, complete, scalar
from orchestrator.records import RESERVED_NAMES, Run, Sample

ROLES = {
    "workload": ("app", "workload"),
    "gpu": ("arch", "gpu"),
    "graphics_mhz": ("freq", "mhz", "clock", "graphics_mhz"),
    "memory_mhz": ("mem", "memory", "memory_mhz"),
    "power_limit_w": ("cap", "limit", "power_limit_w"),
    "repeat": ("run", "repeat"),
    "gemm_size": ("n", "gemm_size"),
}
_SHAPES = dict.fromkeys(("graphics_mhz", "memory_mhz", "repeat", "gemm_size"), "[0-9]{1,9}")
_SHAPES["power_limit_w"] = r"[0-9]{1,6}(?:\.[0-9]+)?"


def name_pattern(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"\{([A-Za-z]\w*)\}", pattern, flags=re.ASCII)
    roles = [next((role for role, names in ROLES.items() if word.lower() in names), word) for word in parts[1::2]]
    reserved = (set(roles) - set(ROLES)) & RESERVED_NAMES
    if not 0 < len(roles) <= 10 or len(set(roles)) < len(roles) or reserved or "" in parts[2:-1:2]:
        raise InputError(
            "--pattern needs 1 to 10 different placeholders with text between them, like '{app}-{freq}-{run}'. "
            "{app}, {arch}, {freq}, {mem}, {cap}, {run} and {n} have a meaning; others become parameters."
        )
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (f"(?P<{role}>{_SHAPES.get(role, '[^/]+?')})" for role in roles)
    return re.compile("".join(parts) + r"(?:\.(?:csv|tsv|txt|log|out))?(?:\.gz)?", re.IGNORECASE)


def _fill(run: Run, log: Log, active_only: bool) -> None:
    """Totals over the log's GPUs, for the whole log or for its bursts."""
    gpus = [describe(series) for series in log.series]
    if active_only:
        energies = [burst["energy_j"] for gpu in gpus for burst in gpu["active"]] or [None]
        run.time_s = max(gpu["active_time_s"] or 0 for gpu in gpus) or None
    else:
        energies = [gpu["energy_j"] for gpu in gpus]
        run.time_s, run.power_w = gpus[0]["duration_s"], sum(gpu["mean_power_w"] for gpu in gpus)
    run.energy_j = None if None in energies else sum(energies)
    run.window_s, run.executions, run.energy_source = run.time_s, 1, f"imported_{gpus[0]['energy_source'] or 'none'}"
    if any("stuck" in warning for warning in log.warnings):
        run.verdict, run.flags = "invalid", ["sensor_disagreement"]


def samples_of(log: Log) -> Iterator[Sample]:
    for position, series in enumerate(log.series):
        if series.t_s is not None:
            rows = {
                round(t_s * 1e6): round(power_w * 1000) for t_s, power_w in zip(series.t_s, series.power_w, strict=True)
            }
            yield from (Sample(position, t_us, min(power_mw, 2**31 - 1)) for t_us, power_mw in rows.items())


def read_folder(
    folder: Path, pattern: str, read: Callable[[Path], Log], active_only: bool, gemm_size: int | None
) -> tuple[list[Recorded], list[str]]:
    """One sweep for each workload and GPU. Each run's details name its file."""
    matcher, sweeps, warnings, unmatched = name_pattern(pattern), dict[tuple[str, str], Recorded](), [], []
    found = []
    for path in sorted(folder.glob("/".join("*" * (pattern.count("/") + 1)))):
        if path.is_file() and not path.name.startswith("."):
            match = matcher.fullmatch(str(path.relative_to(folder)))
            found.append((path, match.groupdict())) if match else unmatched.append(path.name)
    if not found:
        example = f", for example {unmatched[0]!r}" if unmatched else ""
        raise InputError(f"No file in {folder} matches {pattern!r}. Check the pattern against their names{example}.")
    for path, named in sorted(found, key=lambda pair: int(pair[1].get("repeat", 0))):
        run, log = Run(details={"file": str(path.relative_to(folder))}), read(path)
        run.graphics_mhz, run.memory_mhz = (int(named.get(knob, 0)) or None for knob in ("graphics_mhz", "memory_mhz"))
        run.power_limit_w = float(named.get("power_limit_w", 0)) or None
        run.params = {name: scalar(text) for name, text in named.items() if name not in ROLES or name == "gemm_size"}
        _fill(run, log, active_only)
        warnings += [warning if "--period" in warning else f"{path.name}: {warning}" for warning in log.warnings]
        key = (named.get("gpu", ""), named.get("workload", folder.resolve().name))
        sweeps.setdefault(key, Recorded(*key)).runs.append(run)
    for recorded in sweeps.values():
        complete(recorded, gemm_size)
    warnings += (
        [f"Files that do not match the pattern: {len(unmatched)}, such as {unmatched[0]!r}."] if unmatched else []
    )
    return list(sweeps.values()), list(dict.fromkeys(warnings))
