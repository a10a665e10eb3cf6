"""The tools whose logs we know by their signature, whether we read them or not."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.importing.delimited import Delimited

SIGNATURE_CHARACTERS = 1 << 15
REPORT_MARK = "=NVSMI LOG="
SMI_ADVICE = "Log with `nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 100`."


class Format(NamedTuple):
    name: str
    signature: tuple[str, ...] = ()
    """Patterns that are all found in the header's line or among its names, in any letter case."""
    power: tuple[str, ...] = ()
    """Patterns for the name of the power column, the best first. Columns that match the same one are several GPUs."""
    units: tuple[str, ...] = ("W",)
    """Those that the tool writes without saying so."""
    one_row_a_sample: bool = False
    """Whether all GPUs share a row, so that a repeated time never means another GPU."""


OTHER = Format("table", units=())
SMI_REPORT = Format("nvidia-smi -q", power=("power_draw",))
SMI_QUERY = Format("nvidia-smi query", (r"power\.draw",), ("power_draw", "power_draw_instant", "power_draw_average"))
_WANDB = (r"(.*_)?gpu_\d+_power(watts)?", r"(.*_)?gpu_process_\d+_power(watts)?")
_GPUZ = ("board_power_draw", "power_consumption(_w)?", "gpu_power", "gpu_(chip|only)_power_draw")
_HWINFO = ("total_board_power(_tbp)?|gpu_power(_total)?", "total_graphics_power(_tgp)?", "gpu_asic_power", "gpu_ppt")
_EXPORTED = "dcgm_fi_dev_power_usage|power_draw_watts"
_READ = (
    Format("dcgmi dmon", ("^entity$",), ("power", "powinst"), ("W", "mJ")),
    Format("nvidia-smi dmon", ("^gpu$", "^pwr$", "^(gtemp|sm)$"), ("pwr",)),
    SMI_QUERY,
    Format("rocm-smi", ("graphics.package.power",), ("(average|current_socket)_graphics_package_power",)),
    Format("amd-smi", ("^gpu$", "socket.power"), (r"(\w+_)?socket_power",), ("W", "J")),
    Format("amd-smi", ("^gpu$", "^power.usage$", "hotspot"), ("power_usage",)),
    Format("wandb", (r"gpu.(process.)?\d+.power.?watts",), _WANDB, ("W", "s"), one_row_a_sample=True),
    Format("HWiNFO", ("^date$", "^time$", r"\[w\]$"), _HWINFO, one_row_a_sample=True),
    Format("GPU-Z", ("^date$", r"^gpu (core )?clock \[mhz\]"), _GPUZ, one_row_a_sample=True),
    Format("Grafana", ("^time$", _EXPORTED), (f".*({_EXPORTED}).*",)),
    # Its series are named as the user pleases, but it quotes every name, and writes units beside the numbers.
    Format("Grafana", ('^"time","',), ("(?!total|sum|mean|average).*",), units=(), one_row_a_sample=True),
)
_AS_CSV = "Write its times and one power reading as CSV under one header."
_REFUSED = {
    "a CodeCarbon file": (r"emissions.*energy_consumed", "Its rows are whole runs: add up gpu_energy (kWh)."),
    "a tegrastats log": (r"ram \d+/\d+mb.*gr3d", f"Its rails differ by board. {_AS_CSV}"),
    "an nvidia-smi pmon log": (r"gpu +pid +type +sm", f"It holds no power. {SMI_ADVICE}"),
    "nvidia-smi's screen output": (r"pwr:usage/cap", SMI_ADVICE),
    "a filtered nvidia-smi report": (r"\Atimestamp +: ", f"It no longer says which GPU a line is of. {SMI_ADVICE}"),
    "nvidia-smi's XML": (r"<nvidia_smi_log>", SMI_ADVICE),
    "an nvidia-smi stats log": (r", pwrdraw *,", SMI_ADVICE),
    "rocm-smi's screen output": (r"rocm system management interface", "Log with `rocm-smi --showpower --csv`."),
    "a powermetrics report": (r"\*\*\* sampled system activity", _AS_CSV),
    "an MSI Afterburner log": (r"hardware monitoring log v", _AS_CSV),
    "an nvprof report": (r"==\d+== nvprof is profiling", SMI_ADVICE),
    "Prometheus's text format": (r"# type dcgm_fi", "It holds one moment. Export the power over time from Grafana."),
    "a Kernel Tuner cache": (r'"tune_params(_keys)?":', "Its entries are runs, not samples: use `sweepctl import`."),
    "one JSON object": (r'\A\s*\{\s*"', "Write its records as an array or one to a line, as with `jq -c`."),
}


def refuse_unread(path: Path, text: str) -> None:
    """Refuse by name a file that starts with `text`, if we know its format and do not read it."""
    top = text[:SIGNATURE_CHARACTERS].lower()
    for name, (signature, remedy) in _REFUSED.items():
        if re.search(signature, top):
            raise InputError(f"{path} is {name}, which cannot be read here. {remedy}")


def recognise(text: str, table: Delimited) -> Format:
    """The format of a file that starts with `text`."""
    if REPORT_MARK in text:
        return SMI_REPORT
    names = "\n".join([*table.heading, *table.header]).lower()
    return next((one for one in _READ if all(re.search(part, names, re.MULTILINE) for part in one.signature)), OTHER)


def report_as_csv(blocks: Iterable[str]) -> Iterator[str]:
    """`nvidia-smi -q`, line for line. A GPU's first reading counts; those of its module and its memory come later."""
    header, stamp, gpu, draws = "timestamp,gpu,power.draw [W]", "", "", False
    for block in blocks:
        rows = []
        for line in block.splitlines():
            key, _, value = (part.strip() for part in line.partition(" : "))
            row = ""
            if key == "Timestamp":
                stamp = value.replace(",", " ")
            elif re.fullmatch(r"GPU [0-9A-Fa-f:.]+", key):
                gpu, draws = key[4:], True
            elif key.endswith("Power Readings"):
                draws = draws and key in ("Power Readings", "GPU Power Readings")
            elif draws and re.fullmatch("(Average |Instantaneous )?Power Draw", key) and value.endswith("W"):
                row, draws = f"{stamp},{gpu},{value}", False
            rows.append(row)
        yield header + "\n".join(rows) + "\n"
        header = ""
