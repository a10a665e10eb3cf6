"""What `doctor` looks at. Only verifying control ever leads to a setter."""

import contextlib
import importlib.metadata
import os
import pwd
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.doctor.findings import Finding, Severity
from orchestrator.errors import SweepctlError
from orchestrator.gpu import device, probe, rights
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuError
from orchestrator.gpu.journal import Journal
from orchestrator.hardware import GpuInfo
from orchestrator.holds import holding
from orchestrator.holds.records import HoldState
from orchestrator.job.neighbours import occupancy
from orchestrator.paths import Home
from orchestrator.records import Json
from orchestrator.spec.policy import load_config
from orchestrator.spec.workload import DEFAULT_RESIDENTS
from orchestrator.store.archive import Archive
from orchestrator.transport import Client

LEVELS = {HoldState.HELD: Severity.OK, HoldState.SCHEDULED: Severity.OK, HoldState.UNSET: Severity.FAIL}
REMEDIES = {
    HoldState.UNSET: "The daemon keeps trying while it runs; `sweepctl release` gives the hold up.",
    HoldState.SUSPENDED: "Change the policy back, or release the hold.",
    HoldState.ENDING: "The daemon puts the GPU back as soon as it can; without one, run `sweepctl release`.",
}
VERIFIED = "verified.txt"
"""The models of card whose control has been verified on this node."""
SLOW_START_S = 3.0
PING_TIMEOUT_S = 5.0


def _holds() -> Iterator[Finding]:
    try:
        found = holding.current()
    except SweepctlError as error:
        yield Finding.from_text(Severity.WARN, "hold", str(error))
        return
    for status in found.holds:
        yield Finding(LEVELS.get(status.state, Severity.WARN), "hold", str(status), REMEDIES.get(status.state, ""))
    for warning in found.warnings:
        yield Finding.from_text(Severity.WARN, "hold", warning)


@dataclass
class Checkup:
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != Severity.FAIL for finding in self.findings)

    def to_json(self) -> Json:
        return {"ok": self.ok, "checks": [asdict(finding) for finding in self.findings]}


def _daemon_lends(home: Home) -> bool:
    from orchestrator.sweep.borrowing import find_lender

    try:
        lender = find_lender(home)
    except SweepctlError:
        return False  # the daemon's own check says why
    return lender is not None and lender.allows_leases


def _permissions(gpu: GpuInfo, daemon_lends: bool) -> Finding:
    why = backend_for().lacking_rights(gpu)
    if why is None:
        return Finding(Severity.OK, "permissions", f"{gpu} can be changed by this process")
    if daemon_lends and rights.forbidden(gpu.uuid) is None:
        return Finding(Severity.OK, "permissions", f"the daemon sets {gpu} for you, within site policy")
    remedy = "Measuring works; for settings use sudo or the daemon."
    return Finding(Severity.WARN, "permissions", f"{gpu} is read-only here: {why}", remedy)


def _persistence(gpu: GpuInfo) -> Finding:
    if gpu.persistence is False:
        message = f"off on {gpu}, so settings revert when its last client exits"
        remedy = "Start nvidia-persistenced, or a recommended setting will not outlast your job."
        return Finding(Severity.WARN, "persistence mode", message, remedy)
    return Finding(Severity.OK, "persistence mode", f"{'on' if gpu.persistence else 'not reported'} on {gpu}")


def _mig(gpu: GpuInfo) -> Finding:
    if gpu.mig:
        message = f"on for {gpu}: clocks, caps and energy cover every instance"
        return Finding(Severity.WARN, "MIG", message, "Sweep a GPU with MIG off.")
    return Finding(Severity.OK, "MIG", f"off on {gpu}")


def _processes(gpu: GpuInfo, clients: list[device.GpuProcess] | None, ignore_patterns: list[str]) -> Iterator[Finding]:
    found = occupancy(gpu, clients, ignore_patterns)
    if clients is None:
        remedy = 'Ask as root, outside any container. If you know it to be free, sweep with when_busy = "measure".'
        yield Finding(Severity.WARN, "processes", str(found.obstacle), remedy)
    elif found.obstacle is not None:
        remedy = (
            "A sweep waits for them. Name your job's own in workload.attach, and idle ones in policy.ignore_processes."
        )
        yield Finding(Severity.WARN, "processes", found.obstacle, remedy)
    elif not clients:
        yield Finding(Severity.OK, "processes", f"none on {gpu}")
    for note in found.notes:
        yield Finding(Severity.OK, "processes", note)


def _journal(gpu: GpuInfo) -> Iterator[Finding]:
    try:
        journal = Journal(gpu.uuid)
        entry = journal.read()
        changed = journal.left_by_root() or (entry is not None and entry.has_changes)
    except SweepctlError as error:
        yield Finding.from_text(Severity.FAIL, "journal", str(error))
        return
    if changed:
        if holder := journal.holder():
            yield Finding(Severity.OK, "journal", f"{gpu} is changed by {holder}, which will put it back")
        else:
            remedy = "If no sweep is running: sudo sweepctl restore"
            yield Finding(Severity.WARN, "journal", f"{gpu} has changed settings on record", remedy)


def _ignore_patterns(home: Home) -> list[str]:
    try:
        return load_config(home.config).policy.ignore_processes
    except SweepctlError:
        return DEFAULT_RESIDENTS  # the database check reports the broken file


def _driver(home: Home, found: list[GpuInfo]) -> Iterator[Finding]:
    """The GPUs are added to `found`."""
    install = "Install or load the NVIDIA driver; in a container, pass the GPUs in. --simulate needs none."
    try:
        survey = probe.full_survey(with_clients=True)
    except GpuError as error:  # there is a driver, and it hangs or crashes
        yield Finding.from_text(Severity.FAIL, "driver", str(error))
        return
    except SweepctlError as error:
        yield Finding(Severity.FAIL, "driver", error.cause, install)
        return
    found += survey.gpus
    if survey.gpus:
        count = len(survey.gpus)
        yield Finding(Severity.OK, "driver", f"{survey.gpus[0].driver}, with {count} {'GPU' if count == 1 else 'GPUs'}")
    elif not survey.problems:
        yield Finding(Severity.FAIL, "driver", "the driver reports no GPU", install)
    for problem in survey.problems.values():
        yield Finding.from_text(Severity.FAIL, "driver", problem)
    if survey.start_s > SLOW_START_S:
        message = f"it took {survey.start_s:.0f} s to start, and every command will wait as long"
        yield Finding(Severity.WARN, "driver", message, "Start nvidia-persistenced, which keeps it started.")
    ignore_patterns, daemon_lends = _ignore_patterns(home), _daemon_lends(home)
    for gpu in survey.gpus:
        yield from (_permissions(gpu, daemon_lends), _persistence(gpu), _mig(gpu))
        yield from _processes(gpu, survey.clients[gpu.uuid], ignore_patterns)
        yield from _journal(gpu)


def _cupy() -> Finding:
    installed = importlib.metadata.distributions()
    found = sorted({f"{one.name} {one.version}" for one in installed if (one.name or "").lower().startswith("cupy")})
    if len(found) == 1:
        return Finding(Severity.OK, "CuPy", found[0])
    message = f"conflicting: {', '.join(found)}" if found else "missing; only built-in workloads need it"
    remedy = "Install one of 'sweepctl[cuda13]' and 'sweepctl[cuda12]'; a P100 or V100 needs the latter."
    return Finding(Severity.WARN, "CuPy", message, remedy)


def _database(home: Home) -> Iterator[Finding]:
    local = Archive(home)
    try:
        load_config(home.config)
    except SweepctlError as error:
        yield Finding(Severity.FAIL, "configuration", str(error), "A running daemon keeps its last valid one.")
        return
    try:
        database = local.store.database
        if warning := database.warning():
            yield Finding.from_text(Severity.WARN, "database", warning)
        if local.has_database and database.revision():
            database.prepare()
            yield Finding(Severity.OK, "database", f"{database}, schema {database.revision()}")
        elif not local.has_database and os.path.exists(home.database):
            yield Finding(Severity.OK, "database", f"{database} is another user's, and is read through the daemon")
        else:
            yield Finding(Severity.OK, "database", f"{database} will be created on first use")
    except SweepctlError as error:
        yield Finding(Severity.FAIL, "database", str(error), f"Check SWEEPCTL_DATABASE_URL and {home.config}.")


def _daemon(home: Home) -> Iterator[Finding]:
    try:
        health = Client.require(home).ping(PING_TIMEOUT_S)
    except SweepctlError as error:
        yield Finding.from_text(Severity.WARN, "daemon", str(error))
        return
    yield Finding(Severity.OK, "daemon", f"version {health.version}, process {health.pid}")
    for problem in health.problems:
        yield Finding.from_text(Severity.WARN, "daemon", problem)
    for uuid, why in health.quarantine.items():
        remedy = "The daemon keeps retrying. A reboot clears every setting."
        yield Finding(Severity.FAIL, "quarantine", f"{uuid}: {why}", remedy)


def _verified_models(home: Home) -> list[str]:
    try:
        return (home.root / VERIFIED).read_text().splitlines()
    except (OSError, ValueError):
        return []


def _note_verified(home: Home, gpu: GpuInfo) -> None:
    with contextlib.suppress(OSError):
        home.root.mkdir(parents=True, exist_ok=True)
        (home.root / VERIFIED).write_text("".join(f"{name}\n" for name in sorted({*_verified_models(home), gpu.name})))


def _auto(home: Home, gpus: Sequence[GpuInfo]) -> Iterator[Finding]:
    try:
        auto = load_config(home.config).auto
    except SweepctlError:
        return  # the database check reports the broken file
    if auto.mode == "watch":
        yield Finding(Severity.OK, "auto", "every job is accounted for, and nothing is set")
    elif auto.mode == "tune":
        yield Finding(Severity.OK, "auto", f"jobs are tuned unasked, at most {auto.max_slowdown_pct:g}% slower")
        for gpu in {gpu.name: gpu for gpu in reversed(gpus) if gpu.name not in _verified_models(home)}.values():
            remedy = f"While one is free, run: sudo sweepctl doctor --verify-control --gpu {gpu.index}"
            yield Finding(Severity.WARN, "auto", f"control has never been verified here on a {gpu.name}", remedy)
        for name in (one for one in auto.except_users if isinstance(one, str)):
            try:
                pwd.getpwnam(name)
            except (KeyError, ValueError):
                yield Finding(Severity.WARN, "auto", f"except_users: there is no user {name!r}", "Check its spelling.")


def examine(verify: bool = False, gpu: int | str | None = None, record: Path | None = None) -> Checkup:
    """With `verify`, the GPU is CHANGED for some seconds, and a conformance record is written."""
    home = Home.find()
    gpus: list[GpuInfo] = []
    findings = [*_driver(home, gpus), _cupy(), *_database(home), *_daemon(home), *_holds()]
    if verify:
        from orchestrator.doctor.verifying import verify_control

        verification = verify_control(gpu)
        if verification.has_passed:
            _note_verified(home, verification.gpu)
        verification.write_record(record or home.root / "conformance.json")
        findings += verification.findings
    return Checkup([*findings, *_auto(home, gpus)])
