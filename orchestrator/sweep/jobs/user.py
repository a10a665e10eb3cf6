"""What the three shapes of a user's own job share: markers, marked regions and metric files."""

from typing import NamedTuple

from orchestrator.errors import RunFailure
from orchestrator.gpu.journal import journal_folder
from orchestrator.job.lines import TimedLines, matches, plain, settled_matches
from orchestrator.meter import marks
from orchestrator.meter.sensor import Window
from orchestrator.paths import MARKS_VARIABLE
from orchestrator.spec.template import fill
from orchestrator.sweep.jobs.host import JobHost, JobProcess, Launch, Values
from orchestrator.sweep.jobs.hosted import HostedJob

_READ_FILE = 'test -f "$1" && stat -L -c "%i %s %y" -- "$1" && head -c "$2" -- "$1"'


class MetricFile(NamedTuple):
    stamp: str
    """Changes whenever the file is written."""
    text: str


class Listener:
    """Follows one execution's output: the windows that its markers open and close, and what is printed inside."""

    def __init__(self, host: JobHost, reader: marks.MarkReader) -> None:
        self._meter = host.meter
        self._markers = host.workload.markers
        self._reader = reader
        self._line_holds_marker = False
        self.windows: list[Window] = []
        self.opened_s = self._meter.clock.now() if self._markers.end and not self._markers.start else None
        self.inside = host.capture()

    def doubt(self) -> str | None:
        """What should have opened the first window, if none has opened."""
        if self._markers.start and self.opened_s is None and not self.windows:
            return f"window.start {self._markers.start!r} has not matched"
        if self._markers.region and not self._reader.inside and not self._reader.regions:
            return f"no region named {self._markers.region!r} has begun"
        return None

    @property
    def _awaited(self) -> str | None:
        return self._markers.start if self.opened_s is None else self._markers.end

    def hear(self, heard: TimedLines) -> None:
        if not (self._markers.start or self._markers.end):
            self._reader.read()
            if self._reader.inside and heard.finished:
                self.inside.add(heard.raw)
        elif heard.finished:
            self._hear_lines(plain(heard.raw), heard.t_s)
        elif not self._line_holds_marker and self._awaited and settled_matches(self._awaited, heard):
            self._line_holds_marker = True
            self._toggle(heard.t_s)

    def _hear_lines(self, text: str, t_s: float) -> None:
        """A line holds one marker at most. The one that closes a window is inside it; the one that opens it is not."""
        position = 0
        if self._line_holds_marker:
            self._line_holds_marker = False
            position = _line_end(text, 0)
            if self.opened_s is None:
                self.inside.add(text[:position].encode())
        while position < len(text):
            found = next(matches(self._awaited, text, position), None) if self._awaited else None
            end = _line_end(text, max(found.start(), found.end() - 1)) if found else len(text)
            if self.opened_s is not None:
                self.inside.add(text[position:end].encode())
            if found:
                self._toggle(t_s)
            position = end

    def _toggle(self, t_s: float) -> None:
        self._meter.mark()
        if self.opened_s is None:
            self.opened_s = t_s
            return
        if t_s > self.opened_s and len(self.windows) < marks.MOST_REGIONS:
            self.windows.append((self.opened_s, t_s))
            self._meter.close_after(t_s)
        self.opened_s = None


def _line_end(text: str, position: int) -> int:
    newline = text.find("\n", position)
    return len(text) if newline < 0 else newline + 1


class UserJob(HostedJob):
    def __init__(self, host: JobHost, seed: int) -> None:
        super().__init__(host, seed)
        # Not under the home, which the workload's user may be unable to enter: its marks would be lost in silence.
        pipe = journal_folder() / f"{host.run_dirs.folder.name}.marks"
        pipe.unlink(missing_ok=True)
        self.reader = marks.MarkReader(pipe, self.meter)
        host.identity.give(pipe)
        host.env[MARKS_VARIABLE] = str(pipe)
        self._files = {metric.file for metric in self.workload.metrics.values() if metric.file}

    def _read_file(self, path: str, values: Values, limit_bytes: int) -> MetricFile | None:
        """It is read with the user's rights, never with ours."""
        _, env, cwd = self.host.launch([], values)
        launch = Launch(
            ["/bin/sh", "-c", _READ_FILE, "sh", path, str(limit_bytes)], env | {"PATH": "/usr/bin:/bin"}, cwd
        )
        pieces: list[TimedLines] = []
        with JobProcess(self.host, "reading a file", launch, listener=pieces.append, logged=False) as child:
            try:
                child.wait()
            except RunFailure:
                return None
        content = b"".join(piece.raw for piece in pieces if piece.finished)
        stamp, _, text = content.decode(errors="replace").partition("\n")
        return MetricFile(stamp, text)

    def read_files(self, values: Values, limit_bytes: int) -> dict[str, MetricFile]:
        files = {template: self._read_file(fill(template, values), values, limit_bytes) for template in self._files}
        return {template: file for template, file in files.items() if file}

    def written_since(self, before: dict[str, MetricFile], values: Values) -> dict[str, str]:
        """The metric files, leaving out any that an earlier run left behind."""
        now = self.read_files(values, self.host.limit_bytes)
        return {name: file.text for name, file in now.items() if name not in before or file.stamp != before[name].stamp}

    def close(self) -> None:
        super().close()
        self.reader.close()
