"""The one gate on the way to a setter. Every start passes it, against the policy and holds of that moment."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.standing import with_hold, with_lent_watts
from orchestrator.hardware import GpuInfo
from orchestrator.records import Origin
from orchestrator.spec.policy import Config


@dataclass(frozen=True)
class Demand:
    """What someone wants to do to which GPUs."""

    gpus: Sequence[GpuInfo]
    knob_values: Mapping[str, Sequence[float]]
    through_daemon: bool
    site_sensors: Collection[str] = ()
    """The names of the administrator's sensors that it uses."""
    is_hold: bool = False


def admit(demand: Demand, config: Config, simulated_only: bool = False) -> None:
    real = demand.gpus[0].origin == Origin.MEASURED
    if real and simulated_only:
        raise DeniedError("This is for a real GPU, and the daemon runs with --simulate. Start it without, and resume.")
    if real or demand.through_daemon:
        gpus = [with_lent_watts(with_hold(gpu)) if real and not demand.is_hold else gpu for gpu in demand.gpus]
        config.policy.check_values(gpus, demand.knob_values)
    if demand.through_daemon:
        config.policy.check_not_raised(demand.gpus, demand.knob_values)
    for name in demand.site_sensors:
        if name not in config.sensors or not config.sensors[name].command:
            raise InputError(f"sensors.{name}: give a `command`, or ask the administrator to declare this sensor.")
