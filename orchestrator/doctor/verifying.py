"""What `doctor --verify-control` does: real sweeps of gentle settings, so that it proves the path that sweeps take."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

from orchestrator import __version__
from orchestrator.applying.executing import hold
from orchestrator.doctor.findings import Finding, Severity
from orchestrator.errors import DeniedError, InputError
from orchestrator.flags import Flag
from orchestrator.gpu import probe
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuState
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.reach import remember
from orchestrator.hardware import GpuInfo
from orchestrator.job.neighbours import occupancy
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, Knob, every_control
from orchestrator.paths import Home, write_durably
from orchestrator.records import Json, Run, Setting, without_output
from orchestrator.spec.building import with_usable_gpus
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Policy, load_config
from orchestrator.spec.settings import can_sweep
from orchestrator.sweep.caller import Observer
from orchestrator.sweep.measuring.reach import reachable_mhz
from orchestrator.sweep.measuring.verdict import GRAPHICS_SHORTFALL_MHZ
from orchestrator.sweep.running import run_on_own_rights

LOAD_S = 1.5
"""Longer than the second over which some cards average their utilisation."""
LOAD_START_TIMEOUT_S = 90.0
BURSTS, BURST_S = 3, 0.5
GENTLE_LIMIT = 0.9
_NO_LOAD = [sys.executable, "-I", "-c", "import time; time.sleep(0.5)"]
_PRIVATE = ("index", "minor", "uuid", "mig_uuids", "refusal", "origin", "temporarily_changed", "clocks_mhz")
_RUN_READINGS = ("mechanism", "achieved_mhz", "achieved_memory_mhz", "enforced_limit_w", "power_w", "utilization_pct")


@dataclass
class Trial:
    """One sweep of one knob."""

    runs: list[Run]
    failure: str | None

    def at(self, knob: Knob, value: float) -> Run | None:
        return next((run for run in reversed(self.runs) if run.setting.value(knob) == value), None)


@dataclass
class Verification:
    gpu: GpuInfo
    findings: list[Finding] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        """Whether some control was seen to work, and none to fail."""
        levels = [finding.level for finding in self.findings if finding.topic != "restore"]
        return Severity.OK in levels and all(finding.level != Severity.FAIL for finding in self.findings)

    def conformance_record(self) -> Json:
        """How this kind of card and driver behaved. It names no machine, user, process or individual card."""
        card = {name: value for name, value in asdict(self.gpu).items() if name not in _PRIVATE}
        card["clock_lists"] = [
            {"at_memory_clock_mhz": memory, "count": len(clocks), "lowest_mhz": clocks[0], "highest_mhz": clocks[-1]}
            for memory, clocks in self.gpu.clocks_mhz.items()
        ]
        return {
            "sweepctl": __version__,
            "date": time.strftime("%Y-%m-%d"),
            "architecture": platform.machine(),
            "card": card,
            "checks": [{"topic": finding.topic, "level": finding.level} for finding in self.findings],
            "runs": [
                run.setting.to_json()
                | {name: getattr(run, name) for name in (*_RUN_READINGS, "energy_source", "flags")}
                for run in self.runs
            ],
        }

    def write_record(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, self.conformance_record(), 0o644)
        except OSError as error:
            self.findings.append(Finding(Severity.WARN, "record", f"{path} cannot be written: {error.strerror}"))
        else:
            self.findings.append(
                Finding(Severity.OK, "record", f"{path} says how this card behaved; please send it in")
            )


def _why_no_load(gpu: GpuInfo) -> str | None:
    backend = backend_for()
    command = backend.load_command(0)
    if command is None:
        return "there is no load for this kind of GPU"
    env = os.environ | backend.job_environment([gpu], "uuid", os.environ)
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=LOAD_START_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"the load did not start within {LOAD_START_TIMEOUT_S:g} s"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"the load ended with status {done.returncode}"


def _try(gpu: GpuInfo, knob: Knob, values: list[float], command: list[str]) -> Trial:
    spec = {
        "name": "verify-control",
        "gpus": [gpu.uuid],
        "repeats": 1,
        "sweep": {knob.name: values},
        "workload": {"command": command, "timeout": LOAD_START_TIMEOUT_S},
        "protocol": {"warmup_runs": 0, "min_measure": 0, "retries": 0},
    }
    finished = run_on_own_rights(Spec.model_validate(spec), None, Observer())
    if finished.signal is not None:
        raise KeyboardInterrupt
    (status,) = finished.statuses
    failure = None if finished.done else without_output(status.reason) or str(status.state)
    return Trial(list(finished.source.runs(status.id)), failure)


def _permitted(policy: Policy, gpu: GpuInfo, knob: Knob, values: list[float]) -> list[float]:
    permitted = []
    for value in values:
        try:
            policy.check([gpu], [Setting().with_value(knob, value)])
        except DeniedError:
            continue
        permitted.append(value)
    return permitted


def judge_clock(trial: Trial, wanted_mhz: float, why_no_load: str | None) -> Finding:
    """An idle card sits at a low clock whatever is set, so only a run under load counts."""
    run = trial.at(GRAPHICS_CLOCK, wanted_mhz)
    if run is None or run.achieved_mhz is None:
        why = trial.failure or (run and without_output(run.error)) or "the driver reports no clock"
        return Finding(Severity.FAIL, "control", f"the clock is NOT verified: {why}")
    seen = f"asked for {run.setting} by {run.mechanism}, and it ran at {run.achieved_mhz:g} MHz"
    if Flag.GPU_IDLE in run.flags or (why_no_load is not None and not run.utilization_pct):
        return Finding(
            Severity.FAIL,
            "control",
            f"the clock is NOT verified, because the GPU could not be loaded: {why_no_load or 'it stayed idle'}",
            "Sweep two clocks with a job of your own, and compare achieved_mhz in the export.",
        )
    if Flag.CLOCK_NOT_APPLIED in run.flags or abs(run.achieved_mhz - wanted_mhz) > GRAPHICS_SHORTFALL_MHZ:
        remedy = "Try the other `mechanism` under [sweep], or sweep the power limit."
        return Finding(Severity.FAIL, "control", f"the clock does NOT follow: {seen} under load", remedy)
    free_mhz = max(other.achieved_mhz or 0 for other in trial.runs)
    if not run.usable or free_mhz <= run.achieved_mhz + GRAPHICS_SHORTFALL_MHZ:
        why = f"the run is invalid ({', '.join(run.flags)})" if not run.usable else "it runs no faster when left alone"
        return Finding(Severity.FAIL, "control", f"the clock is NOT verified: {seen}, but {why}")
    return Finding(Severity.OK, "control", f"the clock follows under load: {seen}, against {free_mhz:g} MHz at most")


def judge_limit(trial: Trial, wanted_w: float) -> Finding:
    run = trial.at(POWER_LIMIT, wanted_w)
    if run is None or run.error is not None:
        why = trial.failure or (run and without_output(run.error))
        return Finding(Severity.FAIL, "power limit", f"the limit is NOT verified: {why}")
    enforced = "an unknown limit" if run.enforced_limit_w is None else f"{run.enforced_limit_w:g} W"
    seen = f"asked for {run.setting}, and the driver enforces {enforced}"
    if not run.usable:
        return Finding(Severity.FAIL, "power limit", f"the limit does NOT follow: {seen} ({', '.join(run.flags)})")
    if Flag.CAP_OVERRIDDEN in run.flags:
        return Finding(Severity.WARN, "power limit", seen, "Something else, such as the chassis, limits this card.")
    return Finding(Severity.OK, "power limit", f"{seen}; this was read back, and no load reached it")


def _verify_clock(done: Verification, policy: Policy) -> None:
    gpu = done.gpu
    clocks = _permitted(policy, gpu, GRAPHICS_CLOCK, list(gpu.graphics_clocks()))
    if not clocks:
        done.findings.append(Finding(Severity.FAIL, "control", f"site policy allows no clock on {gpu}"))
        return
    middle_mhz, why_no_load = clocks[len(clocks) // 2], _why_no_load(gpu)
    load = backend_for().load_command(LOAD_S) if why_no_load is None else None
    trial = _try(gpu, GRAPHICS_CLOCK, [middle_mhz, clocks[-1]], load or _NO_LOAD)
    finding = judge_clock(trial, middle_mhz, why_no_load)
    done.runs += trial.runs
    done.findings.append(finding)
    if finding.level == Severity.OK and load and gpu.has_graphics_lock:
        _verify_ceiling(done, middle_mhz)
    if finding.level == Severity.OK and clocks[-1] == gpu.graphics_clocks()[-1]:
        top_mhz = reachable_mhz(replace(gpu, reachable_mhz=None), trial.runs)
        done.gpu = replace(gpu, reachable_mhz=top_mhz)
        remember(Home.find(), gpu, top_mhz)
        if top_mhz is not None:
            message = f'{gpu} lists {clocks[-1]:g} MHz and reaches {top_mhz}; "max" now stops there'
            done.findings.append(Finding(Severity.OK, "highest clock", message))


def judge_ceiling(states: Sequence[GpuState], ceiling_mhz: float) -> Finding:
    """Jobs and holds get a ranged lock, which promises only some clock within the range."""
    clocks_mhz = [state.graphics_mhz for state in states if state.graphics_mhz is not None]
    busy_mhz = [state.graphics_mhz for state in states if state.graphics_mhz and state.utilization_pct]
    seen = f"under a ceiling of {ceiling_mhz:g} MHz"
    if not busy_mhz:
        return Finding(Severity.WARN, "ceiling", f"NOT verified: no load was seen {seen}")
    if max(clocks_mhz) > ceiling_mhz + GRAPHICS_SHORTFALL_MHZ:
        return Finding(
            Severity.FAIL, "ceiling", f"the clock rose to {max(clocks_mhz)} MHz {seen}", "Use a cap instead."
        )
    if (usual_mhz := median(busy_mhz)) < ceiling_mhz - GRAPHICS_SHORTFALL_MHZ:
        remedy = "A job of short bursts may be slower under `exec --clock` than in its sweep. Compare the two."
        return Finding(Severity.WARN, "ceiling", f"bursts of work ran at only {usual_mhz:g} MHz {seen}", remedy)
    return Finding(
        Severity.OK, "ceiling", f"bursts ran at {usual_mhz:g} MHz {seen}, and it fell to {min(clocks_mhz)} MHz"
    )


def _states_under_bursts(gpu: GpuInfo, burst: list[str]) -> list[GpuState]:
    backend, states = backend_for(), []
    (card,) = backend.open([gpu.uuid], with_clocks=False)
    env = os.environ | backend.job_environment([gpu], "uuid", os.environ)
    for _ in range(BURSTS):
        time.sleep(BURST_S)
        states.append(card.state())
        with subprocess.Popen(burst, env=env, stdout=subprocess.DEVNULL) as load:
            deadline_s = time.monotonic() + LOAD_START_TIMEOUT_S
            while load.poll() is None and time.monotonic() < deadline_s:
                time.sleep(BURST_S / 10)
                states.append(card.state())
            load.kill()
    return states


def _verify_ceiling(done: Verification, ceiling_mhz: float) -> None:
    burst = backend_for().load_command(BURST_S)
    assert burst
    with hold(clock=ceiling_mhz, gpus=[done.gpu.uuid], name="verify-control"):
        states = _states_under_bursts(done.gpu, burst)
    done.findings.append(judge_ceiling(states, ceiling_mhz))


def _verify_limit(done: Verification, policy: Policy) -> None:
    gpu = done.gpu
    assert gpu.power_limit_w is not None and gpu.min_limit_w is not None
    wanted_w = max(gpu.min_limit_w, round(GENTLE_LIMIT * gpu.power_limit_w))
    if wanted_w >= gpu.power_limit_w or not _permitted(policy, gpu, POWER_LIMIT, [wanted_w]):
        message = f"the limit is not tried: {gpu} or site policy allows none a little under {gpu.power_limit_w:g} W"
        done.findings.append(Finding(Severity.WARN, "power limit", message))
        return
    trial = _try(gpu, POWER_LIMIT, [wanted_w], _NO_LOAD)
    done.runs += trial.runs
    done.findings.append(judge_limit(trial, wanted_w))


def _judge_restore(before: GpuInfo) -> Finding:
    (after,) = probe.survey(wanted=[before.uuid])
    moved = [control.label for control in every_control() if control.found(after) != control.found(before)]
    entry = Journal(before.uuid).read()
    if moved or (entry is not None and entry.has_changes):
        message = f"{before} is NOT as it was found: {', '.join(moved) or 'its journal remains'}"
        return Finding(Severity.FAIL, "restore", message, "Run `sudo sweepctl restore`.")
    return Finding(Severity.OK, "restore", "all that can be read back is as it was found, and no journal remains")


def verify_control(wanted: int | str | None = None) -> Verification:
    """This CHANGES the GPU for some seconds. It refuses one that is, or may be, in use."""
    if wanted is None:  # the first of those that `run` would take
        wanted = with_usable_gpus(Spec.model_validate({}), probe.survey).gpus[0]
    policy = load_config(Home.find().config).policy
    survey = probe.full_survey(wanted=[wanted], with_clients=True)
    (gpu,) = survey.chosen([wanted])
    if gpu.refusal is not None:
        raise DeniedError(f"{gpu} cannot be changed: {gpu.refusal}.")
    policy.check([gpu], [])
    if not can_sweep(GRAPHICS_CLOCK, [gpu]) and not can_sweep(POWER_LIMIT, [gpu]):
        raise InputError(f"{gpu} has no clock or limit to set.")
    done = Verification(gpu)
    if obstacle := occupancy(gpu, survey.clients[gpu.uuid], policy.ignore_processes).obstacle:
        remedy = "Nothing was changed. Try again when the GPU is free, where its processes can be seen."
        done.findings.append(Finding(Severity.FAIL, "control", f"NOT verified: {obstacle}", remedy))
        return done
    if can_sweep(GRAPHICS_CLOCK, [gpu]):
        _verify_clock(done, policy)
    if can_sweep(POWER_LIMIT, [gpu]):
        _verify_limit(done, policy)
    done.findings.append(_judge_restore(gpu))
    return done
