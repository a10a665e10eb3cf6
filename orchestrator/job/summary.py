"""The `--summary` file while its job runs, from which the job can log its own energy."""

import contextlib
import os
from pathlib import Path

from orchestrator.paths import write_durably
from orchestrator.records import Json

VARIABLE = "SWEEPCTL_SUMMARY"


class LiveSummary:
    """A pipe or a terminal gets only the last figures, so the job is not told of one."""

    def __init__(self, path: Path | None) -> None:
        is_file = path is not None and (path.is_file() or not path.exists()) and path.absolute().parts[1] != "dev"
        self._path = Path(os.path.realpath(path)) if path and is_file else None

    @property
    def variables(self) -> dict[str, str]:
        return {VARIABLE: str(self._path)} if self._path else {}

    def write(self, figures: Json) -> None:
        """A reader sees the old figures or the new. A failure is left for the last write to tell."""
        if self._path:
            with contextlib.suppress(OSError):
                write_durably(self._path, figures, mode=0o666, durable=False)
