"""A bound on each user's open connections, so that nobody can use up the daemon's descriptors."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable

MOST_PER_USER = 64


class Connections:
    """Makes the protocol of each new connection. Past the bound, that user's longest-idle one is closed."""

    def __init__(self, serve: Callable[[], asyncio.Protocol], user_of: Callable[[asyncio.Transport], Hashable]) -> None:
        self._serve, self._user_of = serve, user_of
        self._open: defaultdict[Hashable, dict[asyncio.Transport, None]] = defaultdict(dict)
        """For each user, from the longest idle to the most recently used."""

    def __call__(self) -> asyncio.Protocol:
        return _Counted(self._serve(), self)

    def opened(self, transport: asyncio.Transport) -> Hashable:
        user = self._user_of(transport)
        theirs = self._open[user]
        theirs[transport] = None
        if len(theirs) > MOST_PER_USER:
            idlest = next(iter(theirs))
            del theirs[idlest]
            idlest.abort()
        return user

    def used(self, user: Hashable, transport: asyncio.Transport) -> None:
        if transport in self._open[user]:
            self._open[user][transport] = self._open[user].pop(transport)

    def closed(self, user: Hashable, transport: asyncio.Transport) -> None:
        self._open[user].pop(transport, None)


def keep_open(transport: asyncio.BaseTransport | None) -> None:
    """Take a connection out of the count, because something else bounds its kind and silence is no sign of neglect."""
    if transport is not None and isinstance(counted := transport.get_protocol(), _Counted):
        counted.leave_count()


class _Counted(asyncio.Protocol):
    def __init__(self, inner: asyncio.Protocol, connections: Connections) -> None:
        self._inner, self._connections = inner, connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._user = self._connections.opened(transport)
        self._inner.connection_made(transport)

    def leave_count(self) -> None:
        self._connections.closed(self._user, self._transport)

    def data_received(self, data: bytes) -> None:
        self._connections.used(self._user, self._transport)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.closed(self._user, self._transport)
        self._inner.connection_lost(error)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
