"""Who else is on a GPU, in words for `plan` and `doctor`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.gpu.device import Client, GpuInfo
from orchestrator.sweep.neighbours import Claims, listing, residents


@dataclass
class Occupancy:
    obstacle: str | None = None
    """Why a sweep could not count on having the GPU to itself."""
    notes: list[str] = field(default_factory=list)
    """On the processes that are no obstacle."""


def occupancy(
    gpu: GpuInfo, clients: list[Client] | None, ignore_patterns: Sequence[str], attach: Sequence[str | int] = ()
) -> Occupancy:
    if clients is None:
        return Occupancy(f"the processes on {gpu} cannot be listed, so nobody can tell whether it is in use")
    claims = Claims(attach)
    attached, ignored, drawing, strangers = [], [], [], []
    for resident in residents(clients, ignore_patterns):
        if resident.ignored:
            ignored.append(resident)
        elif claims.names(resident.pid):
            attached.append(resident)
        elif resident.graphics:
            drawing.append(resident)
        else:
            strangers.append(resident)
    found = Occupancy(f"{gpu} is in use by {listing(strangers)}" if strangers else None)
    if attached:
        found.notes.append(f"On {gpu}, and attached to the job: {listing(attached)}.")
    if ignored:
        found.notes.append(f"On {gpu}, and ignored by site policy: {listing(ignored)}.")
    if drawing:
        found.notes.append(f"Drawing on {gpu}, which counts towards a job's energy: {listing(drawing)}.")
    return found
