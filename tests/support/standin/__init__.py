"""Building the stand-in NVML library, and a machine that runs the real command line against it."""

import csv
import gc
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from typer.testing import CliRunner

from orchestrator import boot
from orchestrator.cli import build_app
from orchestrator.errors import UnavailableError
from orchestrator.transport import Client
from tests.support.standin.profiles import PROFILES

HERE = Path(__file__).parent
UUID_PREFIX = "GPU-57a2d100-"
HANG, CRASH, IGNORE, STALL = -1, -2, -3, -4
NOT_SUPPORTED, NO_PERMISSION, UNKNOWN = 3, 4, 999
QUICK = {"settle": 0.25, "warmup_runs": 0, "min_measure": 0, "steady_timeout": 0}
"""With less settling, a setting's step in power lies so near a short window that the run may rightly be suspect."""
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
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"{what} did not hold within {timeout_s} s"
        time.sleep(0.02)
    return value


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

    def controls(self, gpu=0):
        shown = json.loads(self.tool("show", gpu))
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
        assert "Traceback" not in (stderr or ""), stderr
        assert status is None or process.returncode == status, f"exit {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def cli(self, *words, status=0, **options):
        return self.finish(self.start(*words, **options), status)

    def read(self, *words):
        """A command that only reads results, run in this process: a new one would take most of a second to start."""
        only_ours = dict.fromkeys(os.environ) | self.env
        result = CliRunner().invoke(build_app(words[0]), list(map(str, words)), env=only_ours, catch_exceptions=False)
        gc.collect()  # closes its database connections
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, command, *words, **options):
        if command in ("export", "best", "show") and not options:
            return json.loads(self.read(command, "--json", *words))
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
