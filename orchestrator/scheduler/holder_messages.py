"""What passes between a lender and the holder that it starts, one line of JSON each.

The lender writes an `Order`, and after it any number of settings. The end of its pipe means "give the GPUs back".
"""

import json
import subprocess
from dataclasses import dataclass
from enum import StrEnum, auto

from orchestrator import boot


class Word(StrEnum):
    """What a holder says."""

    OPENED = auto()
    """With the GPUs' descriptions. It has no custody yet."""
    APPLIED = auto()
    """With each GPU's writes."""
    DECLINED = auto()
    """With the reason why a setting was refused. The one before it is in force."""
    NOTICE = auto()
    MOVED = auto()
    """With a notice that a layer beneath the lease has changed."""
    JOURNALS = auto()
    """With a copy of each GPU's journal, in case both the holder and the file are lost."""
    BEAT = auto()
    READINGS = auto()
    """With each GPU's sums since the first setting."""
    ENDED = auto()
    """With the cause and the reason, once it has tried to put the GPUs back."""


@dataclass(frozen=True)
class Order:
    gpus: list[str]
    home: str
    mechanism: str
    return_lock_mhz: list[int] | None
    uid: int
    """The borrower."""
    pid: int | None
    """The borrower's process, if it can be seen from here. The lease ends with it."""
    privileged: bool
    attach: list[int | str]
    ignore: list[str]
    duration_s: float | None
    """Counted from the first setting. The holder keeps it too, since its lender may be stopped."""
    job_pid: int | None = None
    """The process whose descendants are the job, if that is not the borrower's."""
    attended: bool = False
    """Whether a setting is safe only while the borrower watches it, as a tuner's is. It ends if that is stopped."""
    ranged: bool = True
    """Whether a clock is a ceiling. A sweep's is fixed."""


def start_holder() -> subprocess.Popen[bytes]:
    """It touches nothing until it has an order, and ends with its pipe."""
    return subprocess.Popen(
        boot.command("orchestrator.scheduler.holder"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    )


def encode(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
