"""The answers that `exec --best` last worked out, so that the next job need not wait for the analysis to load."""

import contextlib
import hashlib
import json

from orchestrator import __version__
from orchestrator.paths import Home, write_durably
from orchestrator.records import Json
from orchestrator.results.sources import Found
from orchestrator.store.packed import MOST_SWEEPS

FILE = "kept-answers.json"
MOST_KEPT = 50


def fingerprint(study: Found, question: object) -> str:
    """Of all that an answer follows from, every run included, so that a kept one cannot be out of date."""
    digest = hashlib.sha256(ascii((__version__, question)).encode())
    ids = [status.id for status in study.statuses]
    for first in range(0, len(ids), MOST_SWEEPS):
        some = ids[first : first + MOST_SWEEPS]
        digest.update(ascii(study.source.records(some)).encode())
        for run in study.source.runs_of(some):
            digest.update(ascii(run).encode())
    return digest.hexdigest()


def kept(home: Home) -> dict[str, Json]:
    """By fingerprint, oldest first."""
    try:
        return dict(json.loads((home.root / FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def keep(home: Home, key: str, answer: Json) -> None:
    newest = [*kept(home).items(), (key, answer)][-MOST_KEPT:]
    with contextlib.suppress(OSError):  # a home that is read-only or full costs only the time
        home.root.mkdir(parents=True, exist_ok=True)
        write_durably(home.root / FILE, dict(newest), durable=False)
