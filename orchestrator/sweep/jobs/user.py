"""What the three shapes of a user's own job share: markers, marked regions and metric files."""

from collections.abc import Iterator

import regex

from orchestrator.gpu.journal import journal_folder
from orchestrator.meter import marks
from orchestrator.meter.meter import Window
from orchestrator.spec.template import fill
from orchestrator.sweep.extract import plain
from orchestrator.sweep.jobs.capture import SEARCH_TIMEOUT_S, Capture
from orchestrator.sweep.jobs.host import Child, Host, Values
from orchestrator.sweep.jobs.hosted import HostedJob
from orchestrator.sweep.jobs.job import RunFailure

_READ_FILE = 'test -f "$1" && stat -L -c "%i %s %y" -- "$1" && head -c "$2" -- "$1"'


def matches(pattern: str, text: str, start: int = 0) -> Iterator[regex.Match[str]]:
    """Matches in live output, where a slow pattern would hold the job up."""
    try:
        yield from regex.finditer(pattern, text, regex.MULTILINE, pos=start, timeout=SEARCH_TIMEOUT_S)
    except TimeoutError:
        raise RunFailure(f"the regex {pattern!r} is too slow on this output; simplify it") from None


class Listener:
    """Follows one execution's output: the windows that its markers open and close, and what is printed inside."""

    def __init__(self, host: Host, reader: marks.MarkReader) -> None:
        self._meter, self._markers, self._reader = host.meter, host.workload.markers, reader
        self.windows: list[Window] = []
        self.opened_s = self._meter.clock.now() if self._markers.end and not self._markers.start else None
        self.inside = Capture(host.limit_bytes, host.patterns)

    def hear(self, lines: bytes) -> None:
        if not (self._markers.start or self._markers.end):
            self._reader.read()
            if self._reader.inside:
                self.inside.add(lines)
            return
        text, position, now_s = plain(lines), 0, self._meter.clock.now()
        while position < len(text):
            pattern = self._markers.start if self.opened_s is None else self._markers.end
            found = next(matches(pattern, text, position), None) if pattern else None
            line_end = (text.find("\n", max(found.start(), found.end() - 1)) + 1 if found else 0) or len(text)
            if self.opened_s is not None:
                self.inside.add(text[position:line_end].encode())
            if found:
                self._toggle(now_s)
            position = line_end

    def _toggle(self, now_s: float) -> None:
        self._meter.mark()
        if self.opened_s is None:
            self.opened_s = now_s
            return
        if now_s > self.opened_s and len(self.windows) < marks.MOST_REGIONS:
            self.windows.append((self.opened_s, now_s))
            self._meter.close_after(now_s)
        self.opened_s = None


class UserJob(HostedJob):
    def __init__(self, host: Host, seed: int) -> None:
        super().__init__(host, seed)
        # Not under the home, which the workload's user may be unable to enter: its marks would be lost in silence.
        pipe = journal_folder() / f"{host.folder.name}.marks"
        pipe.unlink(missing_ok=True)
        self.reader = marks.MarkReader(pipe, self.meter)
        host.identity.give(pipe)
        host.env[marks.VARIABLE] = str(pipe)
        self._files = {metric.file for metric in self.workload.metrics.values() if metric.file}

    def read_files(self, values: Values, limit_bytes: int) -> dict[str, tuple[str, str]]:
        """Each metric file's stamp and content. They are read with the user's rights, never with ours."""
        found = {}
        _, env, cwd = self.host.launch([], values)
        for template in self._files:
            argv = ["/bin/sh", "-c", _READ_FILE, "sh", fill(template, values), str(limit_bytes)]
            chunks: list[bytes] = []
            env |= {"PATH": "/usr/bin:/bin"}
            with Child(self.host, "reading a file", argv, env, cwd, listener=chunks.append, logged=False) as child:
                try:
                    child.wait()
                except RunFailure:
                    continue
            stamp, _, content = b"".join(chunks).decode(errors="replace").partition("\n")
            found[template] = (stamp, content)
        return found

    def written_since(self, before: dict[str, tuple[str, str]], values: Values) -> dict[str, str]:
        """The metric files, leaving out any that an earlier run left behind."""
        now = self.read_files(values, self.host.limit_bytes)
        return {name: text for name, (stamp, text) in now.items() if stamp != before.get(name, ("",))[0]}

    def close(self) -> None:
        super().close()
        self.reader.close()
