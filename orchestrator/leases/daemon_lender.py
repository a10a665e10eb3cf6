"""Borrowing GPUs from the daemon."""

import contextlib
import http.client
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict

from orchestrator.errors import LeaseEndedError, NotFoundError, SweepctlError, UnavailableError
from orchestrator.leases.events import Cause, Ended, Event, Granted, Waiting, event_from_json
from orchestrator.leases.records import Account, Applied, Asked, Terms
from orchestrator.transport import Client

QUICK_S = 5.0
"""No job waits longer than this for a daemon that has been stopped."""
DAEMON_GONE = "The daemon has stopped."


class DaemonLender:
    def __init__(self, client: Client, terms: Terms) -> None:
        self._client, self._uuids = client, terms.gpus
        self._id: str | None = None
        self._channel, self._lines = client.stream("leases", body=asdict(terms))

    def events(self) -> Iterator[Event]:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException), self._lines:
            for line in self._lines:
                event = event_from_json(json.loads(line))
                if isinstance(event, Granted | Waiting):
                    self._id = event.grant.id if isinstance(event, Granted) else event.id
                yield event
                if isinstance(event, Ended):
                    return
        yield Ended(Cause.FAILED, DAEMON_GONE, restored=False)
        yield self._after_the_daemon()

    def _after_the_daemon(self) -> Ended:
        """Its holder puts the GPUs back. If that has died too, root can do so from here, and others must wait."""
        from orchestrator.gpu import probe

        reports = [probe.restore(uuid, retry_s=0.0) for uuid in self._uuids]
        if all(report.clean for report in reports):
            return Ended(Cause.FAILED, DAEMON_GONE)
        remedy = "sweepctl restore" if os.geteuid() == 0 else "sudo sweepctl restore"
        reason = f"{DAEMON_GONE} The GPU may stay changed until it starts again, or until `{remedy}`."
        return Ended(Cause.FAILED, reason, restored=False)

    def apply(self, lease_id: str, setting: Asked) -> Applied:
        try:
            return Applied.from_json(self._client.call("leases", lease_id, "setting", body={"setting": setting}))
        except (NotFoundError, UnavailableError) as error:
            self._hang_up()  # nobody knows which setting is in force, and this way none is
            raise LeaseEndedError(str(error)) from None

    def report(self, lease_id: str, account: Account) -> None:
        self._client.call("leases", lease_id, "account", body=vars(account), timeout_s=QUICK_S)

    def release(self) -> None:
        try:
            if self._id is not None:
                self._client.call("leases", self._id, "release", body={}, timeout_s=QUICK_S)
        except LeaseEndedError:
            pass
        except SweepctlError:
            self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._hang_up()
        self._channel.close()
