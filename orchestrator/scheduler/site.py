"""The site's configuration as it is at this moment."""

from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.spec.policy import Config, load_config


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Site:
    def __init__(self, path: Path, required: bool = False) -> None:
        self._path, self._stamp = path, _stamp(path)
        self._config = load_config(path, required)
        self.problem: str | None = None
        """Why the file's present content is not in force."""

    @property
    def config(self) -> Config:
        """An edit counts at once. A file that is missing, empty or wrong lifts nothing: the last good one holds."""
        stamp = _stamp(self._path)
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                if stamp and stamp[1] == 0:  # as it is for a moment while an editor writes it
                    raise InputError(f"{self._path} is empty.")
                self._config, self.problem = load_config(self._path, required=True), None
            except InputError as error:
                self.problem = f"The last valid configuration stays in force. {error}"
        return self._config
