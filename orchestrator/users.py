"""Who is calling. It loads nothing heavy, because `status` asks."""

import array
import os
import pwd
import socket
import struct
from dataclasses import dataclass
from typing import Self

_SO_PEERGROUPS = 59


@dataclass(frozen=True)
class Caller:
    """The process that asks something of a service, by the kernel's word and never by its own."""

    pid: int
    uid: int
    gid: int
    groups: list[int]

    @classmethod
    def this_process(cls) -> Self:
        return cls(os.getpid(), os.geteuid(), os.getegid(), os.getgroups())

    @classmethod
    def on(cls, connection: socket.socket) -> Self:
        pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        try:
            groups = array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).tolist()
        except OSError:  # an old kernel, or over 256 groups: fewer rights are safe
            groups = [gid]
        return cls(pid, uid, gid, groups)

    @property
    def gids(self) -> list[int]:
        return sorted({self.gid, *self.groups})

    @property
    def has_our_rights(self) -> bool:
        """Whether it could open this process's files itself."""
        return self.uid in (0, os.geteuid())


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def caller_uid() -> int:
    """This process's user, or under sudo the user who called it."""
    behind_sudo = os.environ.get("SUDO_UID", "")
    if os.geteuid() == 0 and behind_sudo.isdigit():
        return int(behind_sudo)
    return os.geteuid()


def caller_name() -> str:
    return user_name(caller_uid())
