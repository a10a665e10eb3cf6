"""Named cards for the stand-in. The H100 follows a recording; the others follow manuals and users' reports."""

from dataclasses import dataclass, field

NOT_SUPPORTED, NO_PERMISSION, DEPRECATED = 3, 4, 26

APPLICATION_CLOCKS = (
    "GetApplicationsClock",
    "GetDefaultApplicationsClock",
    "SetApplicationsClocks",
    "ResetApplicationsClocks",
)
CLOCK_TABLE = ("GetSupportedMemoryClocks", "GetSupportedGraphicsClocks")
PROCESS_LISTS = ("GetComputeRunningProcesses_v3", "GetGraphicsRunningProcesses_v3", "GetMPSComputeRunningProcesses_v3")
SETTERS = ("SetPowerManagementLimit", "SetApplicationsClocks", "SetGpuLockedClocks", "SetMemoryLockedClocks")


@dataclass
class Profile:
    fields: dict[str, int]
    """The numbers of state.h."""
    errors: dict[str, int] = field(default_factory=dict)
    """The calls that always fail, with their codes."""


def _card(architecture, clocks_mhz, steps, idle_mhz, memory_mhz, limits_w, idle_w, busy_w, **habits):
    lowest_mhz, top_mhz = clocks_mhz
    return {
        "architecture": architecture,
        "lowest_mhz": lowest_mhz,
        "top_mhz": top_mhz,
        "clock_steps": steps,
        "idle_mhz": idle_mhz,
        "app_graphics_mhz": top_mhz,
        "top_memory_mhz": memory_mhz[0],
        "low_memory_mhz": memory_mhz[1] if len(memory_mhz) > 1 else 0,
        "app_memory_mhz": memory_mhz[0],
        "min_limit_mw": 1000 * limits_w[0],
        "max_limit_mw": 1000 * limits_w[1],
        "limit_mw": 1000 * limits_w[1],
        "idle_mw": 1000 * idle_w,
        "demand_mw": 1000 * (busy_w - idle_w),
        "busy": 0,
    } | habits


def _fail(code, *calls):
    return dict.fromkeys(calls, code)


_H100 = _card(9, (345, 1980), 109, 345, (2619, 1593), (200, 700), 72, 600)
_A100 = _card(7, (210, 1410), 80, 210, (1215,), (100, 250), 35, 230)
_NO_APPLICATION_CLOCKS = _fail(NOT_SUPPORTED, *APPLICATION_CLOCKS)

PROFILES = {
    "p100": Profile(
        _card(4, (544, 1328), 62, 405, (715,), (125, 250), 26, 200),
        _fail(NOT_SUPPORTED, "GetTotalEnergyConsumption", "GetMigMode"),
    ),
    "v100": Profile(_card(5, (135, 1380), 166, 135, (877,), (100, 250), 25, 230), _fail(NOT_SUPPORTED, "GetMigMode")),
    "a100": Profile(_A100),
    "h100": Profile(_H100),
    "geforce-3090": Profile(
        _card(7, (210, 2100), 126, 210, (9751, 5001), (100, 350), 20, 330)
        | {"ceiling_mhz": 1905, "memory_shortfall_mhz": 250, "persistence": 0},
        _NO_APPLICATION_CLOCKS,
    ),
    "geforce-5090": Profile(
        _card(10, (180, 3105), 390, 180, (14001, 7001), (400, 600), 25, 590)
        | {"ceiling_mhz": 2730, "shortfall_mhz": 23, "memory_shortfall_mhz": 200, "persistence": 0},
        _NO_APPLICATION_CLOCKS,
    ),
    # It can lock its clock and lists none, and it has a range of limits and refuses each.
    "laptop": Profile(
        _card(8, (210, 3105), 193, 210, (8001,), (5, 115), 4, 100, ceiling_mhz=2490, persistence=0, garbled_name=1),
        _NO_APPLICATION_CLOCKS | _fail(NOT_SUPPORTED, *CLOCK_TABLE, "SetPowerManagementLimit", "GetSamples"),
    ),
    "container": Profile(_A100, _fail(NO_PERMISSION, *SETTERS, *PROCESS_LISTS)),
    "mig": Profile(_A100 | {"mig": 1}, _fail(NOT_SUPPORTED, "GetUtilizationRates")),
    "no-application-clocks": Profile(_H100 | {"driver": 615}, _fail(DEPRECATED, *APPLICATION_CLOCKS)),
}
