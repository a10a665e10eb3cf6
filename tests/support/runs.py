"""Hand-built runs, and results that live in memory."""

from types import SimpleNamespace

from orchestrator.answers.best import recommend
from orchestrator.records import Run, Setting, Sweep
from orchestrator.results.loaded import Results
from orchestrator.spec.model import Goal


def repeats(mhz, energies_j, time_s=1.0, knobs=None, **more):
    """Runs of one point; with no clock and no other knob, of the baseline. Each takes 0.1% longer than the last."""
    runs = []
    for i, energy_j in enumerate(energies_j):
        run = Run(repeat=i, energy_j=energy_j, time_s=time_s * (1 + i / 1000), power_w=energy_j / time_s, **more)
        run.details = dict(run.details)
        run.setting = Setting(graphics_mhz=mhz, **(knobs or {}))
        run.baseline = run.setting.untouched
        runs.append(run)
    return runs


BASELINE = repeats(None, [100, 101, 99], metrics={"p99": 10})
CURVE = [
    *BASELINE,
    *repeats(1200, [85, 86, 84], 1.03, metrics={"p99": 12}),
    *repeats(900, [70, 71, 69], 1.2, metrics={"p99": 20}),
    *repeats(600, [70.5, 71.5, 69.5], 1.8, metrics={"p99": 40}),
]


def sweep_of(**fields):
    return Sweep("id", "name", "done", **fields)


def answer_to(runs, sweep=None, **goal):
    return recommend(sweep or sweep_of(), runs, Goal.model_validate(goal)).overall


def chosen_mhz(runs, **goal):
    return answer_to(runs, **goal).winner.point.setting.graphics_mhz


def notes_of(runs, sweep=None, **goal):
    return " ".join(answer_to(runs, sweep, **goal).notes)


def results_of(runs, **fields):
    numbered = [Run(**vars(run) | {"id": place}) for place, run in enumerate(runs, 1)]
    source = SimpleNamespace(sweep=lambda _: sweep_of(**fields), runs=lambda _: numbered, samples=lambda _: ())
    return Results(source, "id")
