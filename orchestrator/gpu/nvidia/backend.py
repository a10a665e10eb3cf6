"""The back end for real NVIDIA GPUs. It loads NVML only to open one."""

import contextlib
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence

from orchestrator import boot
from orchestrator.gpu.device import DRIVER_TIMEOUT_S, ActivityCounters, Gpu, UnknownOrderError, counters_of, matching
from orchestrator.gpu.nvidia import spelling
from orchestrator.gpu.nvidia.rights import privileged
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import APPLICATION_CLOCKS, Value

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
BUS_ORDER = "PCI_BUS_ID"
FIRST_DRIVER_WITHOUT_AC = 595


def _visible_ids(env: Mapping[str, str]) -> list[str]:
    return [word.strip() for word in env.get(VISIBLE, "").split(",") if word.strip()]


def _cuda_id(gpu: GpuInfo, form: str, inherited: Sequence[str]) -> str:
    # CUDA runs on an instance of a MIG card, never on the whole, and an index would not say which.
    for word in inherited:
        if word.upper().startswith("MIG-") and matching([gpu], word):
            return word
    if gpu.mig and gpu.mig_uuids:
        return gpu.mig_uuids[0]
    return str(gpu.index) if form == "index" else gpu.uuid


def _seen_by_cuda(env: Mapping[str, str]) -> list[str]:
    """The UUIDs of the devices that CUDA gives a program with this environment, or none if it cannot be asked."""
    command = boot.command("orchestrator.gpu.nvidia.load", "uuids")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, capture_output=True, timeout=DRIVER_TIMEOUT_S
        )
        return done.stdout.decode().split()
    return []


class NvidiaBackend:
    def survey(self, timeout_s: float = DRIVER_TIMEOUT_S, wanted: Sequence[int | str] | None = None) -> list[GpuInfo]:
        from orchestrator.gpu import probe

        return probe.survey(timeout_s, wanted)

    def start(self, wanted: Sequence[int | str] | None = None) -> tuple[list[str], bool]:
        from orchestrator.gpu.nvidia import nvml

        count = nvml.start()
        if wanted is not None and all(nvml.can_address(one, count) for one in wanted):
            return list(dict.fromkeys(map(str, wanted))), True
        return list(map(str, range(count))), False

    def open(self, wanted: Sequence[int | str] | None = None, with_clocks: bool = True) -> Sequence[Gpu]:
        from orchestrator.gpu.nvidia import nvml

        return nvml.discover(with_clocks) if wanted is None else nvml.open_gpus(wanted, with_clocks)

    def counters(self, gpu: Gpu) -> ActivityCounters | None:
        from orchestrator.gpu.nvidia.dcgm import open_dcgm

        return counters_of(gpu) or open_dcgm(gpu.info.uuid)

    def visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> list[GpuInfo] | None:
        if VISIBLE not in env:
            return None
        named = {}
        for word in _visible_ids(env):
            found = matching(present, word)
            if len(found) != 1:
                break  # as CUDA does: it sees the devices before the first id that it does not know
            named[found[0].uuid] = found[0]
        if not (0 < len(named) < len(present) and self.doubt_about_visible(present, env)):
            return list(named.values())
        by_uuid = {gpu.uuid: gpu for gpu in present}
        if not (uuids := _seen_by_cuda(env)) or not by_uuid.keys() >= {*uuids}:
            raise UnknownOrderError(
                f"The GPUs here differ, so {VISIBLE}={env[VISIBLE]} need not mean the driver's GPU of that number. "
                f"Give UUIDs from `sweepctl gpus`, or set {ORDER}={BUS_ORDER}."
            )
        return [by_uuid[uuid] for uuid in uuids]

    def doubt_about_visible(self, present: Sequence[GpuInfo], env: Mapping[str, str]) -> str | None:
        # NVML counts along the bus and CUDA puts the fastest card first, so they agree only among cards of one kind.
        first = next(iter(_visible_ids(env)), "0")
        if first.isdigit() and env.get(ORDER) != BUS_ORDER and len({gpu.name for gpu in present}) > 1:
            return f"the GPUs here differ, so CUDA's device {first} may not be GPU {first}"
        return None

    def job_environment(self, gpus: Sequence[GpuInfo], form: str, inherited_env: Mapping[str, str]) -> dict[str, str]:
        if form == "inherit":
            return {}
        inherited = _visible_ids(inherited_env)
        env = {VISIBLE: ",".join(_cuda_id(gpu, form, inherited) for gpu in gpus)}
        if form == "index":
            env[ORDER] = BUS_ORDER
        return env

    def unchecked_environment(self, wanted: Sequence[str]) -> dict[str, str]:
        words = [word.strip() for word in wanted]
        return {} if "all" in map(str.lower, words) else {VISIBLE: ",".join(words), ORDER: BUS_ORDER}

    def load_command(self, duration_s: float) -> list[str] | None:
        return boot.command("orchestrator.gpu.nvidia.load", str(duration_s))

    def lacking_rights(self, gpu: GpuInfo) -> str | None:
        if gpu.refusal is None and not privileged():
            return "this process lacks CAP_SYS_ADMIN"
        return gpu.refusal

    def call_text(self, control: str, value: Value | None) -> str:
        return spelling.call_text(control, value)

    def command_text(self, gpu: GpuInfo, control: str, value: Value | None) -> str:
        return spelling.command_text(gpu, control, value)

    def command_caveats(self, gpu: GpuInfo, controls: Collection[str]) -> list[str]:
        caveats = []
        if controls and gpu.persistence is False:
            caveats.append(
                f"Persistence mode is off on {gpu}, so a setting may be gone as soon as nvidia-smi exits. "
                f"First start nvidia-persistenced, or run `{spelling.smi_line(gpu, '-pm 1')}`."
            )
        major = gpu.driver.partition(".")[0]
        if APPLICATION_CLOCKS.name in controls and major.isdigit() and int(major) >= FIRST_DRIVER_WITHOUT_AC:
            caveats.append(
                "This driver's nvidia-smi may refuse -ac, and still exit 0. Check the clocks after applying them."
            )
        return caveats
