"""Building the stand-in NVML library, and a machine that runs the real command line against it."""

import contextlib
import csv
import gc
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import psutil

from orchestrator import boot
from orchestrator.cli import output, run_command
from orchestrator.errors import UnavailableError
from orchestrator.transport import Client
from tests.support.standin.profiles import PROFILES

HERE = Path(__file__).parent
UUID_PREFIX = "GPU-57a2d100-"
HANG, CRASH, IGNORE, STALL = -1, -2, -3, -4
NOT_SUPPORTED, NO_PERMISSION, UNKNOWN = 3, 4, 999
QUICK = {"settle": 0.25, "warmup_runs": 0, "min_measure": 0, "steady_timeout": 0}
"""With less settling, a setting's step in power lies so near a short window that the run may rightly be suspect."""
NEED_A_PROCESS = {"exec", "tune", "measure", "profile", "daemon", "ui", "slurm", "slurm-job"}
"""These load the driver themselves, take over their process, or end it as their job ended."""
CONTROLS = ("limit_mw", "lock_mhz", "memory_lock_mhz", "app_memory_mhz", "app_graphics_mhz")


def _compiler():
    return [os.environ.get("CC", "cc"), "-O1", "-pthread"]


def build(folder, *defines):
    folder.mkdir(exist_ok=True)
    compiler = [*_compiler(), *defines]
    subprocess.run([*compiler, "-shared", "-fPIC", HERE / "nvml.c", "-o", folder / "libnvidia-ml.so.1"], check=True)
    subprocess.run([*compiler, HERE / "tool.c", "-o", folder / "standin"], check=True)
    subprocess.run([*compiler, HERE / "dcgmi.c", "-o", folder / "dcgmi"], check=True)
    subprocess.run([*compiler, HERE / "introspect.c", "-o", folder / "introspect"], check=True)
    return folder


def job_command(*words):
    """One of the programs in jobs.py."""
    return [sys.executable, str(HERE / "jobs.py"), *map(str, words)]


def until(condition, timeout_s=40, what="the condition"):
    """It looks less often as time passes, since looking takes the cores from what it waits for."""
    began_s = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, f"{what} did not hold within {timeout_s} s"
        time.sleep(min(0.1, 0.02 + waited_s / 10))
    return value


def _checked(done, status):
    assert "Traceback" not in (done.stderr or ""), done.stderr
    assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


@contextlib.contextmanager
def _redirected(fd, name):
    """One of our standard streams into a file, for our children too."""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        saved = os.dup(fd)
        os.dup2(file.fileno(), fd)
        try:
            with mock.patch.object(sys, name, file):
                yield file
        finally:
            os.dup2(saved, fd)
            os.close(saved)


def run_here(words, env, folder):
    """The command line within this process. A new one would spend most of a second loading what this one has."""
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.multiple(sys, argv=["sweepctl", *words], stdin=io.StringIO()),
        mock.patch.object(output, "emitted", False),
        contextlib.chdir(folder),
        warnings.catch_warnings(),
        _redirected(1, "stdout") as stdout,
        _redirected(2, "stderr") as stderr,
    ):
        status = 0
        try:
            run_command()
        except SystemExit as exited:
            status = exited.code or 0
        gc.collect()  # closes its database connections
        texts = [stream.seek(0) or stream.read() for stream in (stdout, stderr)]
    return subprocess.CompletedProcess(words, status, *texts)


class Machine:
    """A folder with its own stand-in GPUs, home and locks."""

    def __init__(self, root, library, gpus=2):
        self.root, self.home, self.library = root, root / "home", library
        self.started = []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SWEEPCTL_", "SUDO_", "SLURM_", "CUDA_"))}
        self.env = inherited | {
            "LD_LIBRARY_PATH": str(library),
            "PATH": f"{library}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "STANDIN_STATE": str(root / "gpus"),
            "SWEEPCTL_HOME": str(self.home),
            "SWEEPCTL_CUSTODY_DIR": str(root / "custody"),
            "SWEEPCTL_SETTER_UUID_PREFIX": UUID_PREFIX,
            "SWEEPCTL_RAPL_DIR": str(root / "rapl"),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand processes compiles the package again
        (root / "gpus").touch()
        self.tool("create", gpus)
        self.set(limit_mw=650_000)  # not the factory default, so that a mere reset would show
        self.found = self.controls()

    def tool(self, *words):
        argv = [self.library / "standin", *map(str, words)]
        return subprocess.run(argv, env=self.env, check=True, capture_output=True, text=True).stdout

    def set(self, gpu=0, **fields):
        self.tool("set", gpu, *itertools.chain.from_iterable(fields.items()))

    def become(self, name, gpu=0):
        """Make a GPU one of the named cards. It is idle until a job runs `standin work`."""
        self.set(gpu, **PROFILES[name].fields)
        for call, code in PROFILES[name].errors.items():
            self.fault(call, code, gpu=gpu)
        self.found = self.controls()

    def fault(self, call, action, times=-1, gpu=0):
        """`call` lacks its "nvmlDevice", and "*" is every call."""
        self.tool("fault", gpu, call, action, times)

    def stall(self, call, seconds, times=1, gpu=0):
        self.tool("fault", gpu, call, STALL, times, round(1000 * seconds))

    def add_client(self, pid, kind="compute", gpu=0):
        """List a process until it ends. The kinds are compute, graphics, mps, and working, which also loads the GPU."""
        self.tool("client", gpu, pid, kind)

    def install_cuda(self):
        """Let the load generator find a libcuda that loads the stand-in."""
        folder = self.root / "cuda"
        folder.mkdir()
        subprocess.run([*_compiler(), "-shared", "-fPIC", HERE / "cuda.c", "-o", folder / "libcuda.so.1"], check=True)
        self.env["LD_LIBRARY_PATH"] += f":{folder}"

    def shown(self, gpu=0):
        return json.loads(self.tool("show", gpu))

    def controls(self, gpu=0):
        shown = self.shown(gpu)
        return {name: shown[name] for name in CONTROLS}

    def restored(self):
        return self.controls() == self.found

    def wait_until_changed(self):
        """Until a workload runs under the 900 MHz lock that the tests sweep."""
        until(lambda: self.controls()["lock_mhz"] == 900 and self.workloads(), what="the first run")

    def calls(self, gpu=0):
        path = self.root / "gpus.calls"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split(" ", 1)[1] for line in lines if line.startswith(f"{gpu} ")]

    def journals(self):
        return list((self.root / "custody").glob("*/*.json"))

    def spec(self, command=("sleep", "0.15"), name="test", workload=None, protocol=None, **keys):
        """Write a spec that takes as little time as it can, and return its path."""
        work = ({"command": list(command)} if command else {}) | (workload or {})
        data = {"name": name, "repeats": 1, "workload": work, "protocol": QUICK | (protocol or {}), **keys}
        path = self.root / f"spec-{len(list(self.root.glob('spec-*')))}.json"
        path.write_text(json.dumps(data))
        return path

    def configure(self, text):
        self.home.mkdir(exist_ok=True)
        (self.home / "config.toml").write_text(text)

    def start(self, *words, env=None, **options):
        argv = boot.command("orchestrator.cli", *map(str, words))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.root} | options
        self.started.append(subprocess.Popen(argv, env=self.env | (env or {}), text=True, errors="replace", **options))
        return self.started[-1]

    def finish(self, process, status=0, timeout_s=120):
        stdout, stderr = process.communicate(timeout=timeout_s)
        return _checked(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), status)

    def cli(self, *words, status=0, **options):
        """A command, run to its end. It gets a process of its own only if it may need one: see `NEED_A_PROCESS`."""
        env = self.env | options.get("env", {})
        is_plain = words and words[0] not in NEED_A_PROCESS and "--verify-control" not in words
        has_own_code = env.get("PYTHONPATH") != os.environ.get("PYTHONPATH")
        in_thread = threading.current_thread() is not threading.main_thread()
        if not is_plain or has_own_code or in_thread or options.keys() - {"env"}:
            return self.finish(self.start(*words, **options), status)
        done = run_here(list(map(str, words)), env, self.root)
        return _checked(done, status)

    def read(self, *words):
        return self.cli(*words).stdout

    def json(self, command, *words, **options):
        return json.loads(self.cli(command, "--json", *words, **options).stdout)

    def python(self, code):
        """Run a program against the stand-in, and return the JSON that it prints."""
        env = self.env | {"PYTHONPATH": f"{boot.ROOT}:{self.root}"}  # this checkout, whichever one is installed
        done = subprocess.run([sys.executable, "-c", code], env=env, cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def rows(self, sweep="test", *more):
        return list(csv.DictReader(io.StringIO(self.read("export", sweep, "--format", "csv", *more))))

    def client(self):
        return Client(self.home / "sweepctl.sock")

    def daemon(self, *words, **options):
        with (self.root / "daemon.log").open("a") as log:
            process = self.start("daemon", *words, stdout=log, stderr=log, **options)

        def answers():
            assert process.poll() is None, (self.root / "daemon.log").read_text()
            try:
                return self.client().call("ping")
            except UnavailableError:
                return False

        until(answers, what="the daemon's start")
        return process

    def submit(self, spec):
        """Straight through the API, which is quicker than a process. Returns the first sweep's id."""
        body = {"spec": json.loads(spec.read_text()), "cwd": str(self.root), "env": self.env}
        return self.client().call("sweeps", body=body)["sweeps"][0]["id"]

    def status(self, sweep="test"):
        return self.client().call("sweeps", sweep)

    def reach(self, state, sweep="test", reason="", timeout_s=60):
        def there():
            status = self.status(sweep)
            return status if status["state"] == state and reason in (status["reason"] or "") else None

        try:
            return until(there, timeout_s)
        except AssertionError:
            raise AssertionError(f"never {state} ({reason}): {self.status(sweep)}") from None

    def processes(self, containing=""):
        """Every live process that was started on this machine."""
        found = []
        for process in psutil.process_iter():
            try:
                ours = process.environ().get("STANDIN_STATE") == self.env["STANDIN_STATE"]
                if ours and process.status() != "zombie" and containing in " ".join(process.cmdline()):
                    found.append(process)
            except (psutil.Error, OSError):
                continue
        return found

    def descendants(self, process):
        return psutil.Process(process.pid).children(recursive=True)

    def workloads(self):
        return [process for process in self.processes() if _is_workload(process)]

    def kill(self, processes):
        """As good as all at once: none gets to react to another's death."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                try:
                    process.send_signal(number)
                except psutil.Error:
                    continue

    def close(self):
        self.kill(self.processes())
        for process in self.started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdout, process.stderr)):
                stream.close()


def _is_workload(process):
    try:
        return "SWEEPCTL_JOB" in process.environ()
    except (psutil.Error, OSError):
        return False
