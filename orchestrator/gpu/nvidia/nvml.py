"""Real GPUs. This is the only module that reaches NVML, and `NvmlGpu.write` is the only way to a setter."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pynvml as nv

from orchestrator.errors import InputError
from orchestrator.gpu.device import (
    Controls,
    GpuError,
    GpuInfo,
    GpuLostError,
    Knob,
    RefusedError,
    State,
    UnsupportedError,
    Value,
    select,
)

CALLS: dict[Knob, tuple[str, str]] = {
    # The limit has no reset call, and its _v2 setter discards errors in many releases of the bindings.
    "power_limit": ("nvmlDeviceSetPowerManagementLimit", ""),
    "application_clocks": ("nvmlDeviceSetApplicationsClocks", "nvmlDeviceResetApplicationsClocks"),
    "memory_lock": ("nvmlDeviceSetMemoryLockedClocks", "nvmlDeviceResetMemoryLockedClocks"),
    "graphics_lock": ("nvmlDeviceSetGpuLockedClocks", "nvmlDeviceResetGpuLockedClocks"),
}
NEEDS_ROOT = "changing clocks or limits needs root (CAP_SYS_ADMIN). Use sudo, or `sweepctl submit` to a root daemon"
_UNSUPPORTED = (3, 13, 26)  # not supported, function not found, deprecated
_INVALID_ARGUMENT, _NO_PERMISSION, _LOST, _FREQUENCY_UNSUPPORTED = 2, 4, 15, 24
_VOLTA, _AMPERE, _HOPPER = 5, 7, 9
_POWER_INSTANT = 186
_CAP_SYS_ADMIN = 21
_VALUE_FIELDS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def forbidden(uuid: str) -> str | None:
    """Why the environment forbids setters on this GPU, if it does."""
    if os.environ.get("SWEEPCTL_READ_ONLY", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return "SWEEPCTL_READ_ONLY is set, so no setting may change. Sweep parameters only, or use --simulate"
    prefix = os.environ.get("SWEEPCTL_SETTER_UUID_PREFIX")
    if prefix is not None and not (prefix and uuid.startswith(prefix)):
        return f"SWEEPCTL_SETTER_UUID_PREFIX allows setters only on UUIDs that start with {prefix!r}"
    return None


def privileged() -> bool:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1)


def _kernel_drives(uuid: str) -> bool:
    try:
        return any(uuid in path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information"))
    except OSError:
        return False


def _number(value_type: int, value: Any) -> float | None:
    return getattr(value, _VALUE_FIELDS[value_type], None) if 0 <= value_type < len(_VALUE_FIELDS) else None


def _watts(milliwatts: float | None) -> float | None:
    # No running board draws nothing or 100 kW: such values are the sensor's stray answers.
    return milliwatts / 1000 if milliwatts and 0 < milliwatts < 1e8 else None


class NvmlGpu:
    def __init__(self, index: int) -> None:
        self._handle = nv.nvmlDeviceGetHandleByIndex(index)
        self._uuid: str = nv.nvmlDeviceGetUUID(self._handle)
        self._index = index
        self._last_stamp_us = 0
        self._has_instant = any(self._instant_mw() for _ in range(3))
        self.info = self._describe()

    def write(self, knob: Knob, value: Value | None) -> None:
        if reason := forbidden(self._uuid):
            raise RefusedError(f"{self.info}: {reason}.")
        name = CALLS[knob][value is None]
        try:
            getattr(nv, name)(self._handle, *(value or ()))
        except nv.NVMLError as error:
            message = f"{self.info}: {name}({', '.join(map(str, value or ()))}) answered {error}"
            if error.value == _NO_PERMISSION:
                raise RefusedError(f"{message}: {NEEDS_ROOT}.") from None
            if error.value in _UNSUPPORTED:
                raise UnsupportedError(f"{message}: the card or driver lacks this control; leave it out.") from None
            if error.value in (_INVALID_ARGUMENT, _FREQUENCY_UNSUPPORTED):
                raise RefusedError(f"{message}: see the allowed values in `sweepctl gpus`.") from None
            raise (GpuLostError if error.value == _LOST else GpuError)(message) from None

    def _get(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """A getter's answer, or None. Only a lost GPU is an error."""
        try:
            return call(self._handle, *arguments)
        except nv.NVMLError as error:
            if error.value == _LOST:
                raise GpuLostError(f"GPU {self._index} ({self._uuid}) has fallen off the bus") from None
            return None

    def _application_clocks(self, call: Callable[..., Any]) -> list[int] | None:
        pair = [self._get(call, kind) for kind in (nv.NVML_CLOCK_MEM, nv.NVML_CLOCK_GRAPHICS)]
        return pair if all(pair) else None

    def _describe(self) -> GpuInfo:
        get = self._get
        name = get(nv.nvmlDeviceGetName) or "unknown"
        architecture = get(nv.nvmlDeviceGetArchitecture)
        known = architecture is not None and architecture < 100
        clocks = {
            memory: sorted(set(graphics))
            for memory in get(nv.nvmlDeviceGetSupportedMemoryClocks) or ()
            if (graphics := get(nv.nvmlDeviceGetSupportedGraphicsClocks, memory))
        }
        low_mw, high_mw = get(nv.nvmlDeviceGetPowerManagementLimitConstraints) or (None, None)
        application = self._application_clocks(nv.nvmlDeviceGetApplicationsClock)
        persistence, mig = get(nv.nvmlDeviceGetPersistenceMode), get(nv.nvmlDeviceGetMigMode)
        memory = get(nv.nvmlDeviceGetMemoryInfo)
        refusal = forbidden(self._uuid)
        if not refusal and not privileged() and _kernel_drives(self._uuid):
            refusal = NEEDS_ROOT
        return GpuInfo(
            index=self._index,
            uuid=self._uuid,
            name=name,
            driver=nv.nvmlSystemGetDriverVersion(),
            clocks_mhz=clocks,
            memory_mhz=application[0] if application else max(clocks, default=None),
            min_limit_w=_watts(low_mw),
            max_limit_w=_watts(high_mw),
            default_limit_w=_watts(get(nv.nvmlDeviceGetPowerManagementDefaultLimit)),
            power_limit_w=_watts(get(nv.nvmlDeviceGetPowerManagementLimit)),
            application_clocks_mhz=application,
            default_application_clocks_mhz=self._application_clocks(nv.nvmlDeviceGetDefaultApplicationsClock),
            has_graphics_lock=not known or architecture >= _VOLTA,
            has_memory_lock=not known or (architecture >= _AMPERE and architecture != _HOPPER),
            power_is_averaged=not self._has_instant and known and architecture >= _AMPERE and "A100" not in name,
            persistence=None if persistence is None else bool(persistence),
            mig=bool(mig[0]) if mig else None,
            memory_bytes=memory.total if memory else None,
            refusal=refusal,
        )

    def controls(self) -> Controls:
        application = self._application_clocks(nv.nvmlDeviceGetApplicationsClock)
        return Controls(
            self._get(nv.nvmlDeviceGetPowerManagementLimit) or None,
            self._get(nv.nvmlDeviceGetEnforcedPowerLimit) or None,
            tuple(application) if application else None,
        )

    def _instant_mw(self) -> float | None:
        fields = self._get(nv.nvmlDeviceGetFieldValues, [_POWER_INSTANT])
        return _number(fields[0].valueType, fields[0].value) if fields and fields[0].nvmlReturn == 0 else None

    def _temperature_c(self) -> int | None:
        # The plain call leaves the library with CUDA 14; older drivers and bindings lack its successor.
        newer = getattr(nv, "nvmlDeviceGetTemperatureV", None)
        return self._get(nv.nvmlDeviceGetTemperature, 0) or (newer and self._get(newer, 0)) or None

    def state(self) -> State:
        get = self._get
        rates = get(nv.nvmlDeviceGetUtilizationRates)
        reasons = get(nv.nvmlDeviceGetCurrentClocksEventReasons)
        return State(
            time.monotonic(),
            _watts(self._instant_mw() if self._has_instant else get(nv.nvmlDeviceGetPowerUsage)),
            get(nv.nvmlDeviceGetClockInfo, nv.NVML_CLOCK_SM) or None,
            get(nv.nvmlDeviceGetClockInfo, nv.NVML_CLOCK_MEM) or None,
            self._temperature_c(),
            rates.gpu if rates else None,
            get(nv.nvmlDeviceGetCurrentClocksThrottleReasons) if reasons is None else reasons,
        )

    def drain(self) -> list[tuple[float, float]]:
        now_s, epoch_s = time.monotonic(), time.time()
        if self._last_stamp_us > (epoch_s + 1) * 1e6:
            self._last_stamp_us = 0  # the wall clock, which stamps the samples, was set back
        answer = self._get(nv.nvmlDeviceGetSamples, nv.NVML_TOTAL_POWER_SAMPLES, self._last_stamp_us)
        if not answer:
            return []
        value_type, samples = answer
        fresh = sorted((s.timeStamp, _watts(_number(value_type, s.sampleValue)) or 0.0) for s in samples)
        self._last_stamp_us = fresh[-1][0] if fresh else self._last_stamp_us
        stamped = ((stamp_us / 1e6 - epoch_s + now_s, power_w) for stamp_us, power_w in fresh if power_w)
        return [sample for sample in stamped if sample[0] < now_s + 0.05]

    def energy_j(self) -> float | None:
        millijoules = self._get(nv.nvmlDeviceGetTotalEnergyConsumption)
        return millijoules / 1000 if millijoules else None

    def processes(self) -> list[int]:
        return [process.pid for process in self._get(nv.nvmlDeviceGetComputeRunningProcesses) or ()]


def discover() -> list[NvmlGpu]:
    """Every GPU that answers. One that has fallen off the bus does not hide the others."""
    try:
        nv.nvmlInit()
        count = nv.nvmlDeviceGetCount()
    except nv.NVMLError as error:
        raise InputError(
            f"No NVIDIA GPU can be reached ({error}). Install or load the driver and check `sweepctl doctor`. "
            "Without a GPU, init, plan and run work with `--simulate h100`."
        ) from None
    gpus = []
    for index in range(count):
        try:
            gpus.append(NvmlGpu(index))
        except (nv.NVMLError, GpuLostError):
            continue
    return gpus


def pick(present: list[NvmlGpu], wanted: Iterable[int | str]) -> list[NvmlGpu]:
    """The GPUs that these indices or UUIDs name, each once."""
    by_uuid, infos = {gpu.info.uuid: gpu for gpu in present}, [gpu.info for gpu in present]
    return [by_uuid[uuid] for uuid in dict.fromkeys(select(infos, one).uuid for one in wanted)]


def open_gpus(wanted: Iterable[int | str]) -> list[NvmlGpu]:
    return pick(discover(), wanted)
