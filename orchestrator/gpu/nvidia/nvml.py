"""Real GPUs. Only this module and `gpm` reach NVML, and `NvmlGpu.write` is the only way to a setter."""

import contextlib
import ctypes
import re
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import pynvml as nv

from orchestrator.errors import InputError
from orchestrator.gpu import journal
from orchestrator.gpu.device import (
    ActivityCounters,
    Controls,
    GpuError,
    GpuLostError,
    GpuProcess,
    GpuState,
    RefusedError,
    Throttle,
    UnsupportedError,
    Writes,
    select_each,
    throttle_of,
)
from orchestrator.gpu.nvidia.gpm import open_gpm
from orchestrator.gpu.nvidia.rights import refusal_for
from orchestrator.gpu.nvidia.spelling import SPELLINGS, call_text
from orchestrator.gpu.rights import NEEDS_ROOT, refusal_to_sweep
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import APPLICATION_CLOCKS, LIMIT, Value

UNREADABLE_NAME = "NVIDIA GPU with an unreadable name"
STRAY_LIMITS = 3
"""A reading of over this many times the card's highest limit is the sensor's mistake. Real peaks stay under two."""
STRAY_WITHOUT_LIMIT_W = 4000.0
# NVML's numbers, which older bindings do not all name.
_UNSUPPORTED = (3, 13, 26)  # not supported, function not found, deprecated
_BAD_VALUE = (2, 24)  # invalid argument, frequency not supported
_NO_PERMISSION = 4
_LOST = 15
_VOLTA = 5
_AMPERE = 7
_HOPPER = 9
_UNKNOWN_ARCHITECTURE = 0xFFFFFFFF
_POWER_INSTANT = 186
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_VALUE_FIELDS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_SAMPLE_FORMATS = ("Qd", "QI4x", "QL", "QQ", "Qq", "Qi4x", "QH6x")
"""A time stamp, and a value of each of those types."""
_WHOLE_UUID = re.compile(r"GPU-[0-9a-f]+(-[0-9a-f]+){3}-[0-9a-f]{12}")
_WITH_CPU = re.compile(r"\bG[HB]\d00\b")
"""The counter of such a module covers its CPU too."""
_LEAST_CONTEXT_BYTES = 100 << 20
_LONGEST_UTILISED_US = 3_000_000
_STAMP_SLACK_S = 0.05
"""A sample from further in the future than this was stamped before the wall clock was set back."""
_POWER_THROTTLES = Throttle.POWER_CAP | Throttle.POWER_SUPPLY


def _number(value_type: int, value: Any) -> float | None:
    return getattr(value, _VALUE_FIELDS[value_type], None) if 0 <= value_type < len(_VALUE_FIELDS) else None


def _watts(milliwatts: float | None) -> float | None:
    """No running board draws nothing or has no limit: a zero is the driver's way of not knowing."""
    return milliwatts / 1000 if milliwatts is not None and milliwatts > 0 else None


class NvmlGpu:
    def __init__(self, handle: Any, index: int, with_clocks: bool = True) -> None:
        self._handle = handle
        self._index = index
        self._uuid: str = nv.nvmlDeviceGetUUID(handle)
        self._last_stamp_us = self._utilised_us = 0
        self._has_instant = any(self._instant_mw() for _ in range(3))
        # A holder journals before it writes and strikes out after it undoes, so one of the two looks sees a change.
        own = journal.own_values(GpuInfo(index, self._uuid, "", ""))
        described = self._describe(with_clocks)
        self.info = journal.without_temporary_changes(described, own | journal.own_values(described))
        limits_w = [w for w in (described.max_limit_w, described.default_limit_w, described.power_limit_w) if w]
        self._most_w = STRAY_LIMITS * max(limits_w) if limits_w else STRAY_WITHOUT_LIMIT_W

    def write(self, control: str, value: Value | None) -> None:
        if reason := refusal_to_sweep(self._uuid):
            raise RefusedError(f"{self.info}: {reason}.")
        spelling = SPELLINGS.get(control)
        function = spelling and (spelling.resetter if value is None else spelling.setter)
        if not function:
            raise UnsupportedError(f"{self.info}: NVML has no such call for {control}.")
        try:
            getattr(nv, function)(self._handle, *(value or ()))
        except nv.NVMLError as error:
            message = f"{self.info}: {call_text(control, value)} answered {error}"
            if error.value == _NO_PERMISSION:
                raise RefusedError(f"{message}: {NEEDS_ROOT}.") from None
            if error.value in _UNSUPPORTED:
                raise UnsupportedError(f"{message}: the card or driver lacks this control; leave it out.") from None
            if error.value in _BAD_VALUE:
                raise RefusedError(f"{message}: see the allowed values in `sweepctl gpus`.") from None
            if error.value == _LOST:
                raise GpuLostError(message) from None
            raise GpuError(message) from None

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

    def _name(self) -> str:
        try:
            return self._get(nv.nvmlDeviceGetName) or "unknown"
        except UnicodeDecodeError:
            # Some drivers on WSL2 answer with bytes that are no name in any encoding.
            return UNREADABLE_NAME

    def _mig_uuids(self) -> list[str]:
        uuids = []
        for number in range(self._get(nv.nvmlDeviceGetMaxMigDeviceCount) or 0):
            with contextlib.suppress(nv.NVMLError):  # an empty place, or an instance that is not ours
                uuids.append(nv.nvmlDeviceGetUUID(nv.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, number)))
        return uuids

    def _describe(self, with_clocks: bool) -> GpuInfo:
        get = self._get
        name = self._name()
        architecture = get(nv.nvmlDeviceGetArchitecture)
        known = architecture not in (None, _UNKNOWN_ARCHITECTURE)
        clocks = {
            memory: sorted(set(graphics))
            for memory in (with_clocks and get(nv.nvmlDeviceGetSupportedMemoryClocks)) or ()
            if (graphics := get(nv.nvmlDeviceGetSupportedGraphicsClocks, memory))
        }
        low_mw, high_mw = get(nv.nvmlDeviceGetPowerManagementLimitConstraints) or (None, None)
        application = self._application_clocks(nv.nvmlDeviceGetApplicationsClock)
        persistence = get(nv.nvmlDeviceGetPersistenceMode)
        mig_modes = get(nv.nvmlDeviceGetMigMode)
        mig = bool(mig_modes[0]) if mig_modes else None
        memory = get(nv.nvmlDeviceGetMemoryInfo)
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
            mig=mig,
            memory_bytes=memory.total if memory else None,
            refusal=refusal_for(self._uuid),
            max_graphics_mhz=get(nv.nvmlDeviceGetMaxClockInfo, nv.NVML_CLOCK_GRAPHICS) or None,
            mig_uuids=self._mig_uuids() if mig else [],
            minor=get(nv.nvmlDeviceGetMinorNumber),
            power_profiles=self._power_profiles(),
        )

    def _power_profiles(self) -> list[int]:
        if not hasattr(nv, "c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t"):
            return []
        current = nv.c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t()
        self._get(nv.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles, ctypes.byref(current))
        words = current.enforcedProfilesMask.mask
        return [number for number in range(32 * len(words)) if words[number // 32] >> number % 32 & 1]

    def controls(self) -> Controls:
        values: Writes = {}
        if limit_mw := self._get(nv.nvmlDeviceGetPowerManagementLimit):
            values[LIMIT.name] = (limit_mw,)
        if application := self._application_clocks(nv.nvmlDeviceGetApplicationsClock):
            values[APPLICATION_CLOCKS.name] = tuple(application)
        return Controls(values, self._get(nv.nvmlDeviceGetEnforcedPowerLimit) or None, self._modes())

    def _modes(self) -> dict[str, str]:
        modes = {}
        if (persistence := self._get(nv.nvmlDeviceGetPersistenceMode)) is not None:
            modes["persistence mode"] = "on" if persistence else "off"
        if (compute := self._get(nv.nvmlDeviceGetComputeMode)) in _COMPUTE_MODES:
            modes["compute mode"] = _COMPUTE_MODES[compute]
        return modes

    def _draw_w(self, milliwatts: float | None) -> float | None:
        power_w = _watts(milliwatts)
        return power_w if power_w is not None and power_w <= self._most_w else None

    def _instant_mw(self) -> float | None:
        fields = self._get(nv.nvmlDeviceGetFieldValues, [_POWER_INSTANT])
        return _number(fields[0].valueType, fields[0].value) if fields and fields[0].nvmlReturn == 0 else None

    def _temperature_c(self) -> int | None:
        # The plain call leaves the library with CUDA 14; older drivers and bindings lack its successor.
        temperature_c = self._get(nv.nvmlDeviceGetTemperature, nv.NVML_TEMPERATURE_GPU)
        if not temperature_c and hasattr(nv, "nvmlDeviceGetTemperatureV"):
            temperature_c = self._get(nv.nvmlDeviceGetTemperatureV, nv.NVML_TEMPERATURE_GPU)
        return temperature_c or None

    def state(self) -> GpuState:
        get = self._get
        rates = get(nv.nvmlDeviceGetUtilizationRates)
        reasons = get(nv.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = get(nv.nvmlDeviceGetCurrentClocksThrottleReasons)
        short_of_power = reasons is not None and throttle_of(reasons) & _POWER_THROTTLES
        return GpuState(
            t_s=time.monotonic(),
            power_w=self._draw_w(self._instant_mw() if self._has_instant else get(nv.nvmlDeviceGetPowerUsage)),
            graphics_mhz=get(nv.nvmlDeviceGetClockInfo, nv.NVML_CLOCK_SM) or None,
            memory_mhz=get(nv.nvmlDeviceGetClockInfo, nv.NVML_CLOCK_MEM) or None,
            temperature_c=self._temperature_c(),
            utilization_pct=rates.gpu if rates else None,
            event_reasons=reasons,
            enforced_limit_mw=(get(nv.nvmlDeviceGetEnforcedPowerLimit) or None) if short_of_power else None,
            memory_utilization_pct=rates.memory if rates else None,
        )

    def drain(self) -> list[tuple[float, float]]:
        now_s, epoch_s = time.monotonic(), time.time()
        if self._last_stamp_us > (epoch_s + 1) * 1e6:
            self._last_stamp_us = 0  # the wall clock, which stamps the samples, was set back
        answer = self._get(nv.nvmlDeviceGetSamples, nv.NVML_TOTAL_POWER_SAMPLES, self._last_stamp_us)
        if not answer:
            return []
        value_type, samples = answer
        if not samples or not 0 <= value_type < len(_SAMPLE_FORMATS):
            return []
        # Reading the fields one by one through the bindings costs several times as much as the call.
        stamped = sorted(struct.iter_unpack(_SAMPLE_FORMATS[value_type], b"".join(samples)))
        self._last_stamp_us, offset_s = stamped[-1][0], now_s - epoch_s
        return [
            (t_s, milliwatts / 1000)
            for stamp_us, milliwatts in stamped
            if 0 < milliwatts <= 1000 * self._most_w and (t_s := stamp_us / 1e6 + offset_s) < now_s + _STAMP_SLACK_S
        ]

    def energy_j(self) -> float | None:
        if _WITH_CPU.search(self.info.name):
            return None
        millijoules = self._get(nv.nvmlDeviceGetTotalEnergyConsumption)
        return millijoules / 1000 if millijoules else None

    def open_counters(self) -> ActivityCounters | None:
        return open_gpm(self._handle)

    def process_utilization(self) -> dict[int, int]:
        now_us, utilised = round(1e6 * time.time()), Counter[int]()
        after_us, self._utilised_us = max(self._utilised_us, now_us - _LONGEST_UTILISED_US), now_us
        for sample in self._get(nv.nvmlDeviceGetProcessUtilization, after_us) or ():
            utilised[sample.pid] += sample.smUtil if sample.smUtil <= 100 else 0
        return utilised

    def has_contexts(self) -> bool:
        memory = self._get(nv.nvmlDeviceGetMemoryInfo, nv.nvmlMemory_v2) or self._get(nv.nvmlDeviceGetMemoryInfo)
        return bool(memory and memory.used > _LEAST_CONTEXT_BYTES)

    def clients(self) -> list[GpuProcess] | None:
        computing = self._get(nv.nvmlDeviceGetComputeRunningProcesses)
        if computing is None:
            return None
        # Under MPS the first list may show only the server.
        computing += self._get(nv.nvmlDeviceGetMPSComputeRunningProcesses) or []
        drawing = self._get(nv.nvmlDeviceGetGraphicsRunningProcesses) or []
        clients = {process.pid: GpuProcess(process.pid, graphics=True) for process in drawing}
        clients |= {process.pid: GpuProcess(process.pid) for process in computing}
        return list(clients.values())


def start() -> int:
    """Start NVML, and count the GPUs."""
    try:
        nv.nvmlInit()
        return int(nv.nvmlDeviceGetCount())
    except nv.NVMLError as error:
        raise InputError(
            f"No NVIDIA GPU can be reached ({error})",
            "Install or load the driver and check `sweepctl doctor`. "
            "Without a GPU, init, plan and run work with `--simulate h100`.",
        ) from None


def _handle_of(uuid: str) -> Any:
    """The driver's own look-up fails for every card once any is lost, and one by index only for that one."""
    try:
        return nv.nvmlDeviceGetHandleByUUID(uuid)
    except nv.NVMLError as error:
        for index in range(nv.nvmlDeviceGetCount() if error.value == _LOST else 0):
            with contextlib.suppress(nv.NVMLError):
                if nv.nvmlDeviceGetUUID(handle := nv.nvmlDeviceGetHandleByIndex(index)) == uuid:
                    return handle
        raise


def can_address(wanted: int | str, count: int) -> bool:
    """Whether the driver can go straight to this GPU. Part of a UUID takes a look at every one."""
    if str(wanted) in map(str, range(count)):
        return True
    if not _WHOLE_UUID.fullmatch(str(wanted)):
        return False
    try:
        _handle_of(str(wanted))
    except nv.NVMLError as error:
        return bool(error.value == _LOST)
    return True


def open_gpu(address: int | str, with_clocks: bool = True) -> NvmlGpu:
    """One GPU, by its index or its whole UUID. Listing its clocks is slow, and has hung a host."""
    try:
        if str(address).isdigit():
            return NvmlGpu(nv.nvmlDeviceGetHandleByIndex(int(address)), int(address), with_clocks)
        handle = _handle_of(str(address))
        return NvmlGpu(handle, nv.nvmlDeviceGetIndex(handle), with_clocks)
    except nv.NVMLError as error:
        raise GpuLostError(f"GPU {address} cannot be reached ({error}). Check the kernel log.") from None


def discover(with_clocks: bool = True) -> list[NvmlGpu]:
    """Every GPU that answers. One that has fallen off the bus does not hide the others."""
    gpus = []
    for index in range(start()):
        with contextlib.suppress(GpuLostError):
            gpus.append(open_gpu(index, with_clocks))
    return gpus


def _pick(present: list[NvmlGpu], wanted: Iterable[int | str]) -> list[NvmlGpu]:
    """The GPUs that these indices or UUIDs name, each once."""
    by_uuid = {gpu.info.uuid: gpu for gpu in present}
    return [by_uuid[info.uuid] for info in select_each([gpu.info for gpu in present], wanted)]


def open_gpus(wanted: Iterable[int | str], with_clocks: bool = True) -> list[NvmlGpu]:
    wanted, count = list(wanted), start()
    if all(can_address(one, count) for one in wanted):
        return _pick([open_gpu(one, with_clocks) for one in wanted], wanted)
    return _pick(discover(with_clocks), wanted)
