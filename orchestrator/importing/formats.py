"""The tools whose logs we know by their signature, whether we read them or not."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError

SIGNATURE_CHARACTERS = 1 << 15
SMI_ADVICE = "Log with `nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 100`."
_SMI_POWER = ("power_draw", "power_draw_instant", "power_draw_average")


@dataclass(frozen=True)
class Format:
    name: str
    signature: str
    """A pattern that is found near the top of the file, in any letter case."""
    power: tuple[str, ...] = ()
    """Patterns for the name of the power column, the best first. Columns that match the same one are several GPUs."""
    power_unit: str = ""
    energy_unit: str = ""
    time_unit: str = ""
    one_row_a_sample: bool = False
    """Whether all GPUs share a row, so that a repeated time never means another GPU."""
    to_csv: Callable[[Iterable[str]], Iterator[str]] | None = None


def _report_rows(blocks: Iterable[str]) -> Iterator[str]:
    """`nvidia-smi -q` as CSV. A GPU's first reading counts; those of its module and its memory come later."""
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


def _screen_rows(blocks: Iterable[str]) -> Iterator[str]:
    """The boxed table of `nvidia-smi -l` as CSV."""
    header, stamp, gpu = "timestamp,gpu,power.draw [W]\n", "", ""
    for block in blocks:
        rows = []
        for line in block.splitlines():
            row = ""
            if re.fullmatch(r"\w{3} \w{3} +\d+ [\d:]{8} \d{4} *", line):
                stamp = line.strip()
            elif found := re.match(r"\| +(\d+) +[A-Za-z].*\|.*:.*\|", line):
                gpu = found[1]
            elif found := re.match(r"\|[^|]* P\d+ +(\S+) +/ +\S+ +\|", line):
                row = f"{stamp},{gpu},{found[1]}"
            rows.append(row)
        # The header takes the place of the first line, so that line numbers stay those of the file.
        yield header + "\n".join(rows[1:] if header else rows) + "\n"
        header = ""


READ = (
    Format("nvidia-smi -q", r"=nvsmi log=", _SMI_POWER, to_csv=_report_rows),
    Format("nvidia-smi -l", r"pwr:usage/cap", _SMI_POWER, to_csv=_screen_rows),
    Format("dcgmi dmon", r"# ?entity\s", ("power", "powinst"), "W", "mJ"),
    Format("nvidia-smi dmon", r"gpu +pwr\s", ("pwr",), "W"),
    Format("nvidia-smi query", r"power\.draw", _SMI_POWER, "W"),
    Format("rocm-smi", r"graphics package power \(w\)", (r"(average|current_socket)_graphics_package_power",)),
    Format("amd-smi", r"gpu,.*(socket_power|power_usage,.*hotspot)", (r"(\w+_)?socket_power", "power_usage"), "W"),
    Format(
        "wandb",
        r"gpu\.(process\.)?\d+\.powerwatts",
        (r"(.*_)?gpu_\d+_power", r"(.*_)?gpu_process_\d+_power"),
        time_unit="s",
        one_row_a_sample=True,
    ),
    Format(
        "GPU-Z",
        r"date +, .*gpu (core )?clock \[mhz\]",
        ("board_power_draw", "power_consumption(_w)?", "gpu_power", "gpu_chip_power_draw", "gpu_only_power_draw"),
        one_row_a_sample=True,
    ),
    Format(
        "HWiNFO",
        r'date"?[,;]"?time"?[,;].*\[w\]',
        (r"total_board_power(_tbp)?|gpu_power(_total)?", r"total_graphics_power(_tgp)?", "gpu_asic_power", "gpu_ppt"),
        one_row_a_sample=True,
    ),
    Format("Grafana", r"time.*dcgm_fi_dev_power_usage", (r".*dcgm_fi_dev_power_usage.*",), "W"),
    Format("Grafana", r'"time","[^\n]*\n[^\n]*\d k?w\b', one_row_a_sample=True),
)
OTHER = Format("table", "")

_REFUSED = (
    (
        "a CodeCarbon file",
        r"emissions.*energy_consumed",
        "Its rows are whole runs, not samples: add up gpu_energy (kWh).",
    ),
    (
        "a tegrastats log",
        r"ram \d+/\d+mb.*gr3d",
        "Its rails differ by board. Write the time and one rail's power as CSV.",
    ),
    ("an nvidia-smi pmon log", r"gpu +pid +type +sm", f"It holds no power. {SMI_ADVICE}"),
    ("nvidia-smi's XML", r"<nvidia_smi_log>", SMI_ADVICE),
    ("an nvidia-smi stats log", r", pwrdraw *,", SMI_ADVICE),
    ("rocm-smi's screen output", r"rocm system management interface", "Log with `rocm-smi --showpower --csv`."),
    ("a powermetrics report", r"\*\*\* sampled system activity", "Write its times and GPU power as CSV."),
    ("an MSI Afterburner log", r"hardware monitoring log v", "Save its times and power as CSV under one header."),
    ("an nvprof report", r"==\d+== nvprof is profiling", SMI_ADVICE),
    ("Prometheus's text format", r"# type dcgm_fi", "It holds one moment. Export the power over time from Grafana."),
    ("a Kernel Tuner cache", r'"tune_params(_keys)?":', "Its entries are runs, not samples: use `sweepctl import`."),
    ("JSON", r'\A\s*(\[\s*)?\{\s*"', "Write it as CSV, for example with `jq` and `@csv`."),
)


def recognise(path: Path, text: str) -> Format:
    """The format of a file that starts with `text`. One that we know and do not read is refused."""
    top = text[:SIGNATURE_CHARACTERS].lower()
    for name, signature, remedy in _REFUSED:
        if re.search(signature, top):
            raise InputError(f"{path} is {name}, which cannot be read here. {remedy}")
    return next((known for known in READ if re.search(known.signature, top)), OTHER)
