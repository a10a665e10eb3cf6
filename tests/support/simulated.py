"""Whole sweeps in this process, on the simulator."""

from orchestrator.analysis.best import best
from orchestrator.gpu.simulated import cards
from orchestrator.records import Sweep
from orchestrator.search.history import History
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import make_plan
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.runner import carry_out
from orchestrator.sweep.setup import simulated_measurer


def plan_of(model="v100", **keys):
    return make_plan(validate(Spec, {"workload": {"builtin": "gemm"}} | keys), cards.survey(model)[:1])


def timed_runs_of(plan, seed=0, adjust=lambda gpu: None):
    """The runs, and the GPU time that they took."""
    channel, runs = Channel(None, None), []
    measurer = simulated_measurer(plan, plan.gpus[0].uuid.split("-")[1], seed, channel)
    adjust(measurer.custodies[0].gpu)
    carry_out(plan, seed, History(plan.spec), measurer, lambda result: runs.append(result.run), channel)
    return runs, measurer.meter.clock.now()


def runs_of(*arguments, **options):
    return timed_runs_of(*arguments, **options)[0]


def answer_of(runs, spec=None, **options):
    return best(Sweep("id", "name", "done", spec=spec.to_json() if spec else {}), runs, **options)
