"""Where sweepctl keeps things."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MARKS_VARIABLE = "SWEEPCTL_MARKS"
SYSTEM_ROOT = Path("/var/lib/sweepctl")
SYSTEM_SOCKET = Path("/run/sweepctl/sweepctl.sock")
SYSTEM_CONFIG = Path("/etc/sweepctl/config.toml")
NO_HOME = "/nonexistent"


@dataclass(frozen=True)
class Home:
    """One installation's database, socket, spool and logs."""

    root: Path
    socket: Path
    config: Path

    @classmethod
    def at(cls, root: Path) -> "Home":
        return cls(root, root / "sweepctl.sock", root / "config.toml")

    @classmethod
    def find(cls) -> "Home":
        if chosen := os.environ.get("SWEEPCTL_HOME"):
            return cls.at(Path(chosen).absolute())
        if os.geteuid() == 0:
            return cls(SYSTEM_ROOT, SYSTEM_SOCKET, SYSTEM_CONFIG)
        return cls.of_user()

    @classmethod
    def of_user(cls) -> "Home":
        """A user with no HOME and no entry in passwd has nowhere to keep results, but can still use a daemon."""
        home = os.path.expanduser("~")
        data = os.environ.get("XDG_DATA_HOME") or Path(NO_HOME if home == "~" else home, ".local/share")
        return cls.at(Path(data, "sweepctl"))

    def sockets(self) -> list[Path]:
        """Where a client looks for a daemon: its own, then the system's."""
        return [self.socket] if os.environ.get("SWEEPCTL_HOME") else list(dict.fromkeys([self.socket, SYSTEM_SOCKET]))

    @property
    def database(self) -> Path:
        return self.root / "sweepctl.db"

    def private(self, name: str) -> Path:
        """A folder that only this home's owner can enter."""
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / name).mkdir(mode=0o700, exist_ok=True)
        return self.root / name

    def log(self, sweep_id: str) -> Path:
        return self.root / "logs" / f"{sweep_id}.log"

    def output(self, sweep_id: str, name: str) -> Path:
        return self.root / "logs" / sweep_id / f"{name}.json"


def shipped(name: str) -> Path:
    """A folder that sits inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def sync_to_disk(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def drafted(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write, which then takes the place of `path`: a crash leaves the old content or the new."""
    draft = path.absolute().with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        if durable:
            sync_to_disk(draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    if durable:
        with contextlib.suppress(PermissionError):  # a drop box can be written and not read
            sync_to_disk(draft.parent)


def write_durably(path: Path, value: Any, mode: int = 0o600, durable: bool = True) -> None:
    """Replace a JSON file."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with drafted(path, durable) as draft, open(os.open(draft, flags, mode), "w") as file:
        file.write(json.dumps(value))
