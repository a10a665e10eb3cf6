"""Sweeps side by side."""

from collections.abc import Sequence
from typing import Any

from orchestrator.records import Sweep

ANSWER_KEYS = (
    "setting",
    "params",
    "energy_saving_pct",
    "energy_saving_ci_pct",
    "slowdown_pct",
    "slowdown_ci_pct",
    "energy_j",
    "time_s",
    "power_w",
    "goal",
    "found",
    "beats_baseline",
    "ties",
    "notes",
)


def labels(sweeps: Sequence[Sweep]) -> list[str]:
    """Each sweep's title, with whatever else tells it from the others."""
    differing = [name for name in ("host", "driver") if len({getattr(sweep, name) for sweep in sweeps}) > 1]
    texts = [
        ", ".join([s.title, *(f"{name} {getattr(s, name)}" for name in differing if getattr(s, name))]) for s in sweeps
    ]
    return [
        f"{text} ({sweep.id})" if texts.count(text) > 1 else text for text, sweep in zip(texts, sweeps, strict=True)
    ]


def compare(sweeps: Sequence[Sweep], answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [
        {"label": label, "sweep": sweep.id, "name": sweep.name, "simulated": sweep.simulated}
        | {"gpu_name": sweep.gpu_name, "host": sweep.host, "driver": sweep.driver}
        | {key: answer.get(key) for key in ANSWER_KEYS}
        for label, sweep, answer in zip(labels(sweeps), sweeps, answers, strict=True)
    ]
    work = {repr((s.spec.get("workload") or s.name, a["params"])) for s, a in zip(sweeps, answers, strict=True)}
    cautions = {
        "The workloads differ, so compare percentages and not joules.": len(work) > 1,
        "The goals differ. Give one goal for all with --minimize or --max-slowdown.": len({row["goal"] for row in rows})
        > 1,
        "Simulated and measured sweeps are mixed here.": len({sweep.simulated for sweep in sweeps}) > 1,
    }
    return {"sweeps": rows, "notes": [text for text, holds in cautions.items() if holds]}
