"""What Slurm's prolog and epilog do on a node: start and end the process that holds a job's lease."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator import boot
from orchestrator.answers.usage import AUTO_WORD, COMMENT_PREFIX, auto_word_in
from orchestrator.errors import InputError
from orchestrator.paths import Home

START_TIMEOUT_S = 45.0
"""A job waits no longer for its setting. Without persistence mode the driver takes seconds to start, for each card."""
END_TIMEOUT_S = 25.0
NOT_APPLIED = "This job runs WITHOUT the setting that its comment asks for."


class JobFiles:
    """What a node knows of one job, from its prolog to its epilog."""

    def __init__(self) -> None:
        self.job = os.environ.get("SLURM_JOB_ID", "")
        if not (self.job.isascii() and self.job.isdigit()):
            raise InputError("Slurm runs this command, from its Prolog and Epilog. `sweepctl deploy` has the scripts.")
        self._folder = Home.find().root / "slurm"
        self._keeper, self._note = self._folder / f"{self.job}.pid", self._folder / f"{self.job}.note"

    def _made(self, path: Path) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o755)
        return path

    def tell_job(self, text: str) -> None:
        """The task prolog prints this. It may quote the job's comment, so it is made one plain line."""
        line = "".join(letter if letter.isprintable() else " " for letter in text)
        with self._made(self._note).open("a", errors="replace") as note:
            note.write(f"{line}\n")
        self._note.chmod(0o644)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """The lock tells the epilog that the number in the file is still this process's."""
        with self._made(self._keeper).open("w") as file:
            self._keeper.chmod(0o600)
            print(os.getpid(), file=file, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def keeper_pid(self) -> int | None:
        with contextlib.suppress(FileNotFoundError), self._keeper.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read())
        return None

    def remove(self) -> None:
        for path in (self._keeper, self._note):
            path.unlink(missing_ok=True)


def _end_lease(files: JobFiles) -> None:
    if (pid := files.keeper_pid()) is not None:
        deadline_s = time.monotonic() + END_TIMEOUT_S
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            while files.keeper_pid() == pid and time.monotonic() < deadline_s:
                time.sleep(0.02)
            if files.keeper_pid() == pid:
                os.kill(pid, signal.SIGKILL)
    files.remove()


def epilog() -> None:
    """Restoring comes next, and deals with whatever a keeper that had to be killed leaves."""
    files = JobFiles()
    _end_lease(files)
    if Home.find().socket.exists():
        from orchestrator.slurm.closing_line import append_to_output

        append_to_output(files.job)


def prolog() -> None:
    """Return once the job's setting is in force, or once the job has been left a note that it is not."""
    files = JobFiles()
    _end_lease(files)  # a requeued job keeps its number, and its last start may have had no epilog
    comment = os.environ.get("SLURM_JOB_COMMENT", "")
    if auto_word_in(comment) == "tune":
        from orchestrator.spec.policy import load_config

        if load_config(Home.find().config).auto.mode == "off":
            files.tell_job("This node does not tune jobs for their comment. Put `sweepctl tune --` before the command.")
    if COMMENT_PREFIX not in AUTO_WORD.sub("", comment):
        return
    # Slurm kills the prolog's process group at its end, and waits for its output to close.
    nowhere = subprocess.DEVNULL
    command = boot.command("orchestrator.slurm.keeper")
    keeper = subprocess.Popen(
        command, stdin=nowhere, stdout=subprocess.PIPE, stderr=nowhere, cwd="/", start_new_session=True
    )
    assert keeper.stdout
    with keeper.stdout as answer:
        if not (select.select([answer], [], [], START_TIMEOUT_S)[0] and answer.readline()):
            keeper.kill()
            files.tell_job(
                f"{NOT_APPLIED} It could not be set in time; ask the administrator to run `sweepctl doctor`."
            )
