"""Starting a module of ours in a child process, and exchanging messages with it.

Both ends run the same release with the same rights, so a message is any Python value, pickled and led by its length.
How long a child may stay silent is for each parent to decide.
"""

import contextlib
import os
import pickle
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator import boot

LENGTH = struct.Struct("!I")
READ_BYTES = 1 << 16
MOST_UNSENT = 1000
"""Messages kept for a peer that does not read, as after Ctrl-Z. Past this the oldest are dropped."""


def _ready(events: Mapping[int, int], timeout_s: float | None) -> set[int]:
    poller = select.poll()  # unlike select, it takes descriptors past 1,023
    for fd, wanted in events.items():
        poller.register(fd, wanted)
    return {fd for fd, _ in poller.poll(None if timeout_s is None else 1000 * max(0.0, timeout_s))}


def any_readable(fds: Sequence[int], timeout_s: float | None = 0.0) -> bool:
    return bool(_ready(dict.fromkeys(fds, select.POLLIN), timeout_s))


class Link:
    """One end of the socket between a parent and its child. Any thread may send, and one receives.

    No message is None. Sending to a peer that has gone does nothing, and receiving from one raises EOFError.
    """

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        channel.setblocking(False)
        self._unsent: deque[bytes] = deque(maxlen=MOST_UNSENT)
        self._begun, self._unread = b"", bytearray()
        self._sending = threading.Lock()
        self._peer_has_gone = False

    @classmethod
    def to_parent(cls) -> "Link":
        channel = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or our own children would hold the link open after us
        return cls(channel)

    def _write(self) -> bool:
        """Write what the socket takes now. False if something is left."""
        with self._sending:
            try:
                while self._begun or self._unsent:
                    self._begun = self._begun or self._unsent.popleft()
                    self._begun = self._begun[self._channel.send(self._begun, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                return False
            except OSError:
                self._begun = b""
                self._unsent.clear()
        return True

    def _wait(self, events: int, timeout_s: float | None, other_fds: Sequence[int] = ()) -> set[int]:
        return _ready({self._channel.fileno(): events} | dict.fromkeys(other_fds, select.POLLIN), timeout_s)

    def post(self, message: object) -> None:
        """Send without waiting. What does not fit goes out with a later call."""
        data = pickle.dumps(message)
        self._unsent.append(LENGTH.pack(len(data)) + data)
        self._write()

    def offer(self, message: object) -> None:
        """Send what a later message replaces, unless the peer has long stopped reading."""
        if self._write() and self._wait(select.POLLOUT, 0):
            self.post(message)

    def send(self, message: object) -> None:
        """Return once the message, and all before it, are with the peer."""
        self.post(message)
        while not self._write():
            self._wait(select.POLLOUT, None)

    def _take(self) -> Any:
        """The next message if all of it has come."""
        while True:
            if len(self._unread) >= LENGTH.size:
                end = LENGTH.size + LENGTH.unpack_from(self._unread)[0]
                if len(self._unread) >= end:
                    data = self._unread[LENGTH.size : end]
                    del self._unread[:end]
                    return pickle.loads(data)
            if self._peer_has_gone:
                raise EOFError
            try:
                piece = self._channel.recv(READ_BYTES)
                self._unread += piece
                self._peer_has_gone = not piece
            except BlockingIOError:
                return None
            except OSError:
                self._peer_has_gone = True

    def receive(self, timeout_s: float | None = None, other_fds: Sequence[int] = ()) -> Any:
        """The next message. None if the time is up first, or one of `other_fds` becomes readable."""
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        while (message := self._take()) is None:
            events = select.POLLIN if self._write() else select.POLLIN | select.POLLOUT
            ready = self._wait(events, None if deadline_s is None else deadline_s - time.monotonic(), other_fds)
            if self._channel.fileno() not in ready:
                return None
        return message

    async def receive_on_loop(self, timeout_s: float | None = None) -> Any:
        """The same for an event loop. The time counts from the last sign of the peer."""
        import asyncio

        loop, fd = asyncio.get_running_loop(), self._channel.fileno()
        await asyncio.sleep(0)  # a child that talks without pause must not have the loop to itself
        while (message := self._take()) is None:
            ready = asyncio.Event()
            loop.add_reader(fd, ready.set)
            if not self._write():
                loop.add_writer(fd, ready.set)
            try:
                await asyncio.wait_for(ready.wait(), timeout_s)
            except TimeoutError:
                return None
            finally:
                loop.remove_reader(fd)
                loop.remove_writer(fd)
        return message

    def has_news(self) -> bool:
        """Whether a message has begun to come, or the peer has gone."""
        return bool(self._unread or self._wait(select.POLLIN, 0))

    def hang_up(self) -> None:
        """The peer receives EOFError, and can still be heard."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._channel.close()


class Child(Link):
    """A process that runs `module.main()`, in a session of its own so that no terminal's signal reaches it."""

    def __init__(
        self,
        module: str,
        env: Mapping[str, str] = {},
        cwd: str | None = None,
        fds: Sequence[int] = (),
        quiet: bool = False,
    ) -> None:
        """`env` is added to ours, and `fds` are passed on. A `quiet` child has no standard error."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            self.process = subprocess.Popen(
                boot.command(module),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                env={**os.environ, **env},
                cwd=cwd,
                pass_fds=fds,
                start_new_session=True,
            )
            on_failure.pop_all()
        super().__init__(ours)

    def exit_status(self, timeout_s: float) -> int | None:
        """None if it still lives then. A process that is stuck in the driver may outlast even SIGKILL."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout_s)
        return None

    def kill(self) -> None:
        """End it without waiting for that."""
        self.process.kill()
        self.close()
        threading.Thread(target=self.process.wait, daemon=True).start()
