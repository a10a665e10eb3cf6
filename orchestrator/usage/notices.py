"""A line for each adopted job, in a file that only its owner can read. They need not be allowed to ask the daemon."""

import contextlib
import os
import time
from pathlib import Path

from orchestrator.leases.records import LeaseRecord
from orchestrator.paths import Home, drafted
from orchestrator.units import duration_text, energy_text
from orchestrator.usage.ledger import figures_text
from orchestrator.usage.records import NodeJob

MOST_LINES = 200
LONGEST_LINE = 1000


def path_for(root: Path, uid: int) -> Path:
    return root / "tuned" / f"{uid}.txt"


def read(root: Path, uid: int) -> list[str]:
    """The file is the user's own, so it may hold anything."""
    with contextlib.suppress(OSError), path_for(root, uid).open(errors="replace") as file:
        return file.read(MOST_LINES * LONGEST_LINE).splitlines()
    return []


def leave(home: Home, uid: int, job: NodeJob, lease: LeaseRecord) -> None:
    account, path = lease.account, path_for(home.root, uid)
    used = "" if account.energy_j is None else f" and used {energy_text(account.energy_j)}"
    line = (
        f"{time.strftime('%F %H:%M')} {job.name} ({job.place or job.id}) was tuned for "
        f"{duration_text(account.time_s)}{used}: {figures_text(lease)}. Its id is {lease.id}."
    )
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)
        with drafted(path, durable=False) as draft:
            draft.touch(0o600)
            draft.write_text(
                "".join(f"{one}\n" for one in [*read(home.root, uid), line][-MOST_LINES:]), errors="replace"
            )
            os.chown(draft, uid, -1)
