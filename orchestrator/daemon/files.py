"""A sweep's log and kept output, for its owner."""

import json
import re
from typing import Any, NamedTuple

from orchestrator.errors import DeniedError, NotFoundError
from orchestrator.paths import Home

CHUNK_BYTES = 1 << 20


class LogChunk(NamedTuple):
    text: str
    offset: int
    """Where the next one begins."""


def read_log(home: Home, sweep_id: str, offset: int) -> LogChunk:
    try:
        with home.log(sweep_id).open("rb") as file:
            offset = offset if 0 <= offset <= file.seek(0, 2) else 0  # it was rotated
            file.seek(offset)
            data = file.read(CHUNK_BYTES)
    except FileNotFoundError:
        data = b""
    except PermissionError:
        raise DeniedError("Only a sweep's owner or root may read its log.") from None
    return LogChunk(data.decode(errors="replace"), offset + len(data))


def read_output(home: Home, sweep_id: str, name: str) -> Any:
    try:
        if re.fullmatch(r"[0-9a-f-]+", name):
            return json.loads(home.output(sweep_id, name).read_text())
    except (OSError, ValueError):
        pass
    raise NotFoundError(f"The output of run {name} was not kept on this node.")
