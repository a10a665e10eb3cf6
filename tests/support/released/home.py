"""A release's home as text files, with placeholders for whatever belonged to the machine that made it."""

import contextlib
import json
import os
import platform
import pwd
import re
import socket
import sqlite3
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures"
KEPT = ("spool", "logs", "leases", "holds")
IDENTITY = re.compile(r'"uid": \d+, "gid": \d+, "groups": \[[\d, ]*\]')
IDENTITY_PLACEHOLDER = '"uid": "@UID@", "gid": "@GID@", "groups": "@GROUPS@"'


def _words():
    return {
        "@HOST@": socket.gethostname(),
        "@USER@": pwd.getpwuid(os.geteuid()).pw_name,
        "@KERNEL@": platform.release(),
        "@BOOT_ID@": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
    }


def with_placeholders(text, root):
    for placeholder, word in _words().items():
        for quote in "\"'":  # of JSON and of SQL; a user or a host may be named like any other word
            text = text.replace(quote + word + quote, quote + placeholder + quote)
    return IDENTITY.sub(IDENTITY_PLACEHOLDER, text).replace(str(root), "@ROOT@")


def filled(text, root):
    identity = f'"uid": {os.geteuid()}, "gid": {os.getegid()}, "groups": {os.getgroups()}'
    for placeholder, word in (_words() | {IDENTITY_PLACEHOLDER: identity, "@ROOT@": str(root)}).items():
        text = text.replace(placeholder, word)
    return text


def _journals(root):
    return root / "custody" / f"sweepctl-journals-{os.geteuid()}"


@dataclass(frozen=True)
class Release:
    """One folder under tests/fixtures. `root` is laid out as a stand-in machine's, with `home` and `custody`."""

    folder: Path

    def __str__(self):
        return self.folder.name

    @property
    def has_leases(self):
        return (self.folder / "controls-1.json").exists()

    def write(self, name, text, root):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(with_placeholders(text, root))

    def write_json(self, name, entries, root):
        """One entry a line."""
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        self.write(name, "{\n" + ",\n".join(lines) + "\n}\n", root)

    def read(self, name, root="/"):
        return filled((self.folder / name).read_text(), root)

    def read_json(self, name, root="/"):
        return json.loads(self.read(name, root))

    def store(self, root):
        with contextlib.closing(sqlite3.connect(root / "home/sweepctl.db")) as database:
            self.write("database.sql", "\n".join(database.iterdump()) + "\n", root)
        for path in (path for folder in KEPT for path in root.glob(f"home/{folder}/**/*")):
            if path.is_file():
                self.write(path.relative_to(root), path.read_text(), root)
        for path in (path for path in _journals(root).iterdir() if path.suffix in (".json", ".held")):
            self.write(f"journals/{path.name}", path.read_text(), root)

    def unpack(self, root):
        for private in ("spool", "logs"):
            (root / "home" / private).mkdir(mode=0o700, parents=True)
        for path in self.folder.glob("home/**/*.*"):
            target = root / path.relative_to(self.folder)
            target.parent.mkdir(exist_ok=True)
            target.write_text(filled(path.read_text(), root))
        with contextlib.closing(sqlite3.connect(root / "home/sweepctl.db")) as database:
            database.executescript(f"PRAGMA journal_mode=WAL;\n{self.read('database.sql', root)}")

    def leave_changed(self, machine):
        """The stand-in GPU and its journal, as the release left them when it was killed."""
        _journals(machine.root).mkdir(mode=0o755, parents=True, exist_ok=True)
        for path in self.folder.glob("journals/*"):
            (_journals(machine.root) / path.name).write_text(filled(path.read_text(), machine.root))
        machine.set(**self.read_json("controls.json"))
        if self.has_leases:
            machine.set(1, **self.read_json("controls-1.json"))

    def unpack_on(self, machine):
        self.unpack(machine.root)
        self.leave_changed(machine)


RELEASES = [Release(folder) for folder in sorted(FIXTURES.glob("release-*"))]
