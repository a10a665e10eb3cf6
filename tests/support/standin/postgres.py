"""A throwaway Postgres server that listens only on a Unix socket."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

NOBODY = 65534


def binaries():
    """Postgres's programs, if this user can run them: initdb wants an entry in the user database."""
    try:
        pwd.getpwuid(os.geteuid())
    except KeyError:
        return None
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [Path(shutil.which("initdb") or "/missing")]
    return found[-1].parent if found[-1].exists() else None


class Postgres:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="pg-"))
        self._names = (f"db{number}" for number in itertools.count())
        self._user = {"user": NOBODY, "group": NOBODY} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            os.chown(self.folder, NOBODY, NOBODY)
        self._run("initdb", "-D", "data", "-A", "trust", "-U", "sweepctl", "-E", "UTF8", "--locale=C", "--no-sync")
        self.start()

    def _run(self, program, *words, check=True):
        subprocess.run(
            [binaries() / program, *words], cwd=self.folder, check=check, stdout=subprocess.DEVNULL, **self._user
        )

    def start(self):
        self._run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", f"-k {self.folder} -c listen_addresses=''", "start")

    def stop(self, check=True):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop", check=check)

    def new_database(self, encoding=None):
        name = next(self._names)
        options = ["-E", encoding, "--locale=C", "-T", "template0"] if encoding else []
        self._run("createdb", "-h", str(self.folder), "-U", "sweepctl", *options, name)
        return f"postgresql://sweepctl@/{name}?host={self.folder}"

    def close(self):
        self.stop(check=False)
        shutil.rmtree(self.folder)
