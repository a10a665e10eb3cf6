"""What a runner needs of others: somewhere to save runs, and the right to change its GPUs."""

import contextlib
from collections.abc import Sequence

from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, RefusedError
from orchestrator.gpu.journal import Journal
from orchestrator.spec.model import Spec
from orchestrator.store.store import Store
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.messages import Order


class Means:
    """Those of a runner that has both itself. One without root borrows them from the daemon."""

    def __init__(self, order: Order, channel: Channel) -> None:
        self.order, self.channel = order, channel

    def open_store(self) -> Store:
        return Store(self.order.database_url, patience_s=2.0, may_create=False)

    def take(self, gpus: Sequence[Gpu], spec: Spec, stack: contextlib.ExitStack) -> list[Custody]:
        """Custody of each GPU, until `stack` unwinds."""
        order, channel, custodies = self.order, self.channel, []
        for gpu in gpus:
            if spec.changes_settings and gpu.info.refusal:
                raise RefusedError(f"{gpu.info}: {gpu.info.refusal}.")
        for gpu in gpus:
            journal, return_lock_mhz = Journal(gpu.info.uuid), order.config.policy.return_lock_mhz
            custody = Custody(
                gpu, journal, order.token, spec.sweep.mechanism, return_lock_mhz, channel.beat, channel.caution
            )
            stack.callback(custody.release)
            custodies.append(custody)
        return custodies

    def confirm(self) -> None:
        """Raise Interrupted if the GPUs may have been taken back during the run that has just ended."""
