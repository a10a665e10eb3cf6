"""Whole sweeps in this process, on the simulator."""

import functools

from orchestrator.answers.best import recommend
from orchestrator.gpu.simulated import cards, simulator
from orchestrator.records import Sweep
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import make_plan
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.jobs.simulated import load_of
from orchestrator.sweep.measuring.runner import carry_out
from orchestrator.sweep.measuring.setup import simulated_measurer
from orchestrator.sweep.search.history import History
from orchestrator.validation import validate


def plan_of(model="v100", **keys):
    return make_plan(validate(Spec, {"workload": {"builtin": "gemm"}} | keys), cards.survey(model)[:1])


def timed_runs_of(plan, seed=0, adjust=lambda gpu: None):
    """The runs, and the GPU time that they took."""
    channel = Channel(None, None)
    runs = []
    measurer = simulated_measurer(plan, plan.gpus[0].uuid.split("-")[1], seed, channel)
    adjust(measurer.meter.samplers[0].gpu)
    carry_out(plan, seed, History(plan.spec), measurer, lambda result: runs.append(result.run), channel)
    return runs, measurer.meter.clock.now()


def runs_of(*arguments, **options):
    return timed_runs_of(*arguments, **options)[0]


def answer_of(runs, spec=None, **options):
    return recommend(Sweep("id", "name", "done", spec=spec.to_json() if spec else {}), runs, **options).to_json()


KNOWN_CARD = cards.CARDS["v100"]
KNOWN_PARAMS = {"n": 10240}
KNOWN_LIMIT_W = 250


def known_plan(strategy):
    """A sweep of every clock, whose truth `true_energy_j` gives."""
    workload = {"builtin": "gemm", "params": KNOWN_PARAMS}
    return plan_of("v100", sweep={"graphics_mhz": "all"}, workload=workload, search={"strategy": strategy})


@functools.cache
def true_energy_j(graphics_mhz):
    """Without noise, and at the temperature that this load would settle at."""
    load = load_of(KNOWN_CARD, "gemm", KNOWN_PARAMS)
    clock_mhz = graphics_mhz or KNOWN_CARD.graphics_mhz[-1]
    steady = KNOWN_CARD.operate(load, clock_mhz, KNOWN_CARD.memory_mhz[0], KNOWN_LIMIT_W)
    temperature_c = simulator.AMBIENT_C + simulator.HEAT_AT_LIMIT_C * steady.power_w / KNOWN_LIMIT_W
    return steady.time_s * steady.power_w * simulator.leakage_factor(temperature_c)


def regret_pct(graphics_mhz):
    return 100 * (true_energy_j(graphics_mhz) / min(map(true_energy_j, KNOWN_CARD.graphics_mhz)) - 1)
