"""A job under `exec` or `tune` runs exactly as it would alone."""

import contextlib
import ctypes
import fcntl
import json
import os
import random
import resource
import select
import shutil
import signal
import subprocess
import sys
import termios
import time
from typing import NamedTuple

import psutil
import pytest

from orchestrator import boot
from tests.conftest import REPOSITORY, needs_root
from tests.support.node import FIRST, OPEN_TO_USERS, as_user
from tests.support.standin import until

SEEDS = int(os.environ.get("WRAPPER_SEEDS", 16))
WRAPPERS = {
    "exec": ("exec", "--cap", "300", "--"),
    "tune": ("tune", "--"),
    "tune --progress": ("tune", "--progress", r"^1 +(\d+)", "--"),
}
DOCUMENTED_VARIABLES = ("env SWEEPCTL_MARKS=", "env PYTHONUNBUFFERED=")
SIGNALS = [
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    *(signal.SIGXCPU, signal.SIGURG, signal.SIGWINCH, signal.SIGVTALRM, signal.SIGPWR, signal.SIGIO, signal.SIGABRT),
    *(signal.SIGPIPE, signal.SIGRTMIN, signal.SIGRTMIN + 7, signal.SIGRTMAX),
]
MEGABYTE = 1 << 20


class Case(NamedTuple):
    streams: str
    unset: list[str]
    address_limit_mb: int | None
    open_files: int
    umask: int
    ignored: list[int]
    blocked: list[int]
    in_deleted_folder: bool
    printed_bytes: int
    signals: list[tuple[int, str]]
    end: int


def generated(seed):
    rng = random.Random(seed)
    return Case(
        streams=("pipes", "terminal", "file", "closed")[seed % 4],
        unset=rng.sample(["LANG", "HOME", "TERM"], rng.randint(0, 3)),
        address_limit_mb=rng.choice([None, None, 150, 250, 400]),
        open_files=rng.choice([64, 1024]),
        umask=rng.choice([0o022, 0o077]),
        ignored=rng.sample([signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGUSR2], rng.randint(0, 2)),
        blocked=rng.sample([signal.SIGUSR1, signal.SIGTERM, signal.SIGCHLD], rng.randint(0, 1)),
        in_deleted_folder=rng.random() < 0.3,
        printed_bytes=rng.choice([0, 100, 30_000]),
        signals=[(number, rng.choice(["process", "group", "all", "queued"])) for number in rng.sample(SIGNALS, 4)],
        end=rng.choice([0, 1, 2, 42, 255, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT, -signal.SIGRTMIN]),
    )


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def read_available(fd):
    data = b""
    with contextlib.suppress(OSError):
        while select.select([fd], [], [], 0)[0] and (more := os.read(fd, MEGABYTE)):
            data += more
    return data


def cats_of(machine, process):
    found = set()
    for one in machine.descendants(process):
        with contextlib.suppress(psutil.Error):
            found |= {one} if one.name() == "cat" else set()
    return found


def send(machine, process, number, target):
    if target == "process":
        process.send_signal(number)
    elif target == "group":
        os.killpg(process.pid, number)
    elif target == "queued":
        ctypes.CDLL(None).sigqueue(process.pid, number, ctypes.c_void_p(77))
    else:  # as systemd and Slurm do
        for one in [*machine.processes(), *cats_of(machine, process)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(one.pid, number)


def experience(machine, case, prefix):
    """All that the job saw, and all that was seen of it."""
    folder = machine.root / "job"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "cwd").mkdir(parents=True)
    report = folder / "report"

    def prepare():
        os.umask(case.umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, (case.open_files, 4096))
        if case.address_limit_mb:
            resource.setrlimit(resource.RLIMIT_AS, (case.address_limit_mb * MEGABYTE,) * 2)
        for number in case.ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, case.blocked)
        if case.in_deleted_folder:
            os.rmdir(folder / "cwd")
        if case.streams == "terminal":
            take_terminal()
        elif case.streams == "closed":
            os.closerange(0, 3)

    if case.streams == "terminal":
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (33, 211))
        typing_fd, input_fd = ours, theirs
    else:
        ours, theirs = os.pipe()
        input_fd, typing_fd = os.pipe()
        if case.streams == "file":
            os.close(theirs)
            theirs = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    env = {"LANG": "C.UTF-8", "HOME": str(machine.root), "TERM": "xterm"}
    env |= {
        name: value for name, value in machine.env.items() if name.startswith(("SWEEPCTL", "STANDIN", "LD_", "PATH"))
    }
    process = subprocess.Popen(
        [*prefix, "introspect", str(folder), str(case.printed_bytes), str(case.end)],
        env={name: value for name, value in env.items() if name not in case.unset},
        cwd=folder / "cwd",
        stdin=input_fd,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=prepare,
    )
    machine.started.append(process)
    output = bytearray()

    def has_noted(text):
        output.extend(read_available(ours))
        assert process.poll() is None, output
        return report.exists() and text in report.read_text()

    until(lambda: has_noted("ready\n"), what="the job's start")
    os.write(typing_fd, b"typed\n")
    for number, target in case.signals:
        witnesses = cats_of(machine, process)
        send(machine, process, number, target)
        until(lambda: has_noted(f"signal {number},"), 10, f"signal {number} to {target}")  # noqa: B023
        if prefix and target in ("group", "all"):  # or the next would go by a list that lacks the new witness
            until(lambda: cats_of(machine, process) - witnesses, what="a new witness")  # noqa: B023
        time.sleep(0.15 if prefix else 0)  # a second delivery would come by then
    (folder / "go").touch()
    until(lambda: output.extend(read_available(ours)) or process.poll() is not None, what="the end")
    output += (folder / "output").read_bytes() if case.streams == "file" else read_available(ours)
    for fd in {ours, theirs, input_fd, typing_fd}:
        os.close(fd)
    return {
        "status": process.returncode,
        "saw": [line for line in report.read_text().splitlines() if not line.startswith(DOCUMENTED_VARIABLES)],
        "printed": [
            line for line in bytes(output).replace(b"typed\r\n", b"").split(b"\n") if line[:2] in (b"1 ", b"2 ")
        ],
    }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_generated_job_finds_no_difference(machine, seed):
    case = generated(seed)
    alone = experience(machine, case, ())
    assert alone["status"] == case.end and len(alone["printed"]) == (case.streams != "closed") * case.printed_bytes // 5
    for name, words in WRAPPERS.items():
        assert experience(machine, case, boot.command("orchestrator.cli", *words)) == alone, (name, case)
    until(lambda: machine.restored() and not machine.journals())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_job_starts_with_too_little_memory_for_numpy(machine, wrapper):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (100 * MEGABYTE,) * 2)

    assert machine.cli(*WRAPPERS[wrapper], "sh", "-c", "echo ran; exit 3", status=3, preexec_fn=limit).stdout == "ran\n"


def on_terminal(machine, *words):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = machine.start(*words, **streams, start_new_session=True, preexec_fn=take_terminal, env={"TERM": "xterm"})
    until((machine.root / "started").exists, what="the job's start")
    return process, ours, theirs


READING = "touch started; read line; echo $line >typed; while :; do sleep 0.05; done"


@pytest.mark.parametrize("wrapper", ["exec", "tune"])
@pytest.mark.parametrize("how", ["Ctrl-C", "TERM to the group"])
def test_a_job_under_timeout_keeps_its_terminal_and_its_signals(machine, wrapper, how):
    script = f"trap 'exit 5' INT; trap 'exit 6' TERM; {READING}"
    process, ours, theirs = on_terminal(machine, *WRAPPERS[wrapper], "timeout", 100, "sh", "-c", script)
    os.write(ours, b"hello\n")
    until(lambda: (machine.root / "typed").exists() and (machine.root / "typed").read_text() == "hello\n")
    if how == "Ctrl-C":
        os.write(ours, b"\x03")
    else:
        os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == (5 if how == "Ctrl-C" else 6)
    os.close(ours)
    os.close(theirs)


CURSES = """
import curses
def main(screen):
    open("started", "w").close()
    return screen.getch()
raise SystemExit(curses.wrapper(main))
"""


def test_a_curses_job_whose_output_is_read_gets_its_keys_and_leaves_the_terminal_as_it_was(machine):
    process, ours, theirs = on_terminal(machine, *WRAPPERS["tune --progress"], sys.executable, "-c", CURSES)
    until(lambda: not termios.tcgetattr(theirs)[3] & (termios.ICANON | termios.ECHO), what="the job's modes")
    os.write(ours, b"q")
    until(lambda: read_available(ours) is None or process.poll() is not None)
    assert process.returncode == ord("q")
    assert termios.tcgetattr(theirs)[3] & termios.ICANON and termios.tcgetattr(theirs)[3] & termios.ECHO
    os.close(ours)
    os.close(theirs)


PRINTING = "touch started; until test -e go; do echo 1 2; sleep 0.02; done; echo last; exit 7"


@pytest.mark.parametrize("full", ["device", "file"])
def test_a_job_whose_output_cannot_be_written_runs_on(machine, full):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MEGABYTE, MEGABYTE))

    with open("/dev/full" if full == "device" else machine.root / "out", "a") as out:
        if full == "file":
            out.truncate(MEGABYTE)
        script = f"trap '' XFSZ; {PRINTING}"
        process = machine.start(*WRAPPERS["tune --progress"], "sh", "-c", script, stdout=out, preexec_fn=limit)
    until((machine.root / "started").exists)
    time.sleep(0.3)
    (machine.root / "go").touch()
    machine.finish(process, status=7)


def test_a_job_prints_on_when_its_relay_is_killed(machine):
    process = machine.start(*WRAPPERS["tune --progress"], "sh", "-c", PRINTING)
    until((machine.root / "started").exists)
    machine.kill(machine.processes("job.relay"))
    time.sleep(0.3)
    (machine.root / "go").touch()
    assert machine.finish(process, status=7).stdout.endswith("last\n")


def test_a_job_learns_that_its_reader_has_gone(machine):
    process = machine.start(*WRAPPERS["tune --progress"], "yes", stderr=subprocess.DEVNULL)
    process.stdout.read(10)
    process.stdout.close()
    assert process.wait(60) == -signal.SIGPIPE


@pytest.mark.parametrize("wrapper", ["exec", "tune"])
def test_a_signal_to_every_process_costs_no_figure(machine, wrapper):
    command, *words = WRAPPERS[wrapper]
    script = "trap : USR1; touch started; until test -e go; do sleep 0.05; done"
    process = machine.start(command, "--gpus", 0, "--summary", "s.json", *words, "sh", "-c", script)
    until((machine.root / "started").exists)
    send(machine, process, signal.SIGUSR1, "all")
    time.sleep(0.5)
    (machine.root / "go").touch()
    assert "runs on" not in machine.finish(process).stderr
    assert json.loads((machine.root / "s.json").read_text())["energy_j"] > 0


@pytest.mark.parametrize("wrapper", ["exec", "tune"])
def test_the_status_and_the_figures_outlast_the_package(machine, wrapper):
    machine.daemon()
    site = machine.root / "site"
    for package in ("orchestrator", "workloads"):
        shutil.copytree(REPOSITORY / package, site / package)
    command, *words = WRAPPERS[wrapper]
    script = f"rm -r {site}; standin job 0 1 4000; exit 7"
    argv = [sys.executable, "-P", site / "orchestrator/boot.py", command, "--gpus", "0", "--summary", "s.json", *words]
    argv.insert(3, "orchestrator.cli")
    done = subprocess.run(
        [*argv, "sh", "-c", script], env=machine.env, cwd=machine.root, capture_output=True, text=True
    )
    assert done.returncode == 7 and "Traceback" not in done.stderr, done.stderr
    assert json.loads((machine.root / "s.json").read_text())["energy_j"] > 0
    assert machine.restored()


@needs_root
@pytest.mark.parametrize("wrapper", ["exec", "tune"])
def test_a_user_with_no_home_and_no_name_is_served(machine, wrapper):
    machine.env.pop("HOME", None)
    machine.env.pop("SWEEPCTL_HOME")
    (machine.root / "gpus").chmod(0o666)
    machine.configure(OPEN_TO_USERS)
    try:
        done = machine.cli(wrapper, "--gpus", 0, "--", "sh", "-c", "exit 7", status=7, **as_user(machine, FIRST))
    except PermissionError:
        pytest.skip("other users cannot read this interpreter or checkout")
    assert " J in " in done.stderr
