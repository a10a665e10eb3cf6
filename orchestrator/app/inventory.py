"""What `gpus` and `workloads` list."""

from dataclasses import dataclass

from orchestrator.gpu import probe
from orchestrator.gpu.backend import backend_for
from orchestrator.records import Json


@dataclass
class WorkloadListing:
    name: str
    summary: str
    params: dict[str, Json]
    metrics: list[str]


def list_gpus(simulate: str | None = None) -> probe.Survey:
    """Of a model's cards, which are all alike, only the first."""
    if simulate is None:
        return probe.full_survey()
    return probe.Survey(backend_for(simulate).survey(wanted=[0]))


def workload_names() -> list[str]:
    from orchestrator.spec import builtins

    return list(builtins.catalogue().names())


def describe_workload(name: str) -> WorkloadListing:
    from orchestrator.spec import builtins

    workload = builtins.find(name)
    params = {key: param.describe() for key, param in workload.parameters().items()}
    return WorkloadListing(name, (workload.__doc__ or "").partition("\n")[0], params, list(workload.metric_names()))
