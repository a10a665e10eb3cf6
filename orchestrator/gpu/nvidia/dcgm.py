"""The activity counters of cards before Hopper, from a DCGM host engine that the site already runs.

Only `dcgmi discovery` and `dcgmi dmon` are used. They read, and their watches end with the connection.
"""

import os
import re
import shutil
import subprocess
from statistics import fmean

from orchestrator.gpu.device import Activity
from orchestrator.units import finite

FIELD_IDS = {"graphics_pct": 1001, "sm_pct": 1002, "tensor_pct": 1004, "dram_pct": 1005}
DELAY_MS = 100
"""The shortest period at which DCGM refreshes these fields."""
DISCOVERY_TIMEOUT_S = 5.0
_PIPE_BYTES = 1 << 16
_LISTED = re.compile(r"^\s*\|\s*(\d+)\s*\|.*\n(?:\s*\|\s+\|.*\n)*?\s*\|\s+\|\s*Device UUID: (\S+)", re.MULTILINE)
_ROW = re.compile(r"\s*GPU \d+\s+(.*)")


def listed_ids(discovery: str) -> dict[str, int]:
    """DCGM's number for each UUID. It counts the whole node's cards, where NVML may see only a job's."""
    return {uuid: int(number) for number, uuid in _LISTED.findall(discovery)}


def activity_in(lines: list[str]) -> Activity | None:
    """The mean of dmon's rows. It prints shares of 1, "N/A" until a field has a value, and its header now and then."""
    rows = [found[1].split() for line in lines if (found := _ROW.match(line))]
    columns = zip(*(row for row in rows if len(row) == len(FIELD_IDS)), strict=True)
    means_pct = {}
    for name, cells in zip(FIELD_IDS, columns, strict=False):
        if shares := [share for share in map(finite, cells) if share is not None and 0 <= share <= 1]:
            means_pct[name] = 100 * fmean(shares)
    return Activity(**means_pct) if means_pct else None


class DcgmCounters:
    name = "DCGM"

    def __init__(self, program: str, dcgm_id: int) -> None:
        self.failure: str | None = None
        self._unfinished = ""
        self._last_line = ""
        fields = ",".join(map(str, FIELD_IDS.values()))
        reading_fd, writing_fd = os.pipe()
        # Ctrl-C is for the job, hence the session. If we are killed, its next row meets a closed pipe and ends it.
        self._process = subprocess.Popen(
            [program, "dmon", "-i", str(dcgm_id), "-e", fields, "-d", str(DELAY_MS)],
            stdin=subprocess.DEVNULL,
            stdout=writing_fd,
            stderr=writing_fd,
            start_new_session=True,
        )
        os.close(writing_fd)
        os.set_blocking(reading_fd, False)
        self._output = open(reading_fd, "rb", buffering=0)  # noqa: SIM115

    def read(self) -> Activity | None:
        arrived = self._output.read(_PIPE_BYTES) or b""
        *lines, self._unfinished = (self._unfinished + arrived.decode(errors="replace")).split("\n")
        self._last_line = next((line.strip() for line in reversed(lines) if line.strip()), self._last_line)
        if self._process.poll() is not None:
            self.failure = f"dcgmi dmon ended with {self._last_line[:200]!r}"
            return None
        return activity_in(lines)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()


def open_dcgm(uuid: str) -> DcgmCounters | None:
    """None unless DCGM is installed, answers, and knows this card."""
    if not (program := shutil.which("dcgmi")):
        return None
    try:
        listing = subprocess.run(
            [program, "discovery", "-l"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DISCOVERY_TIMEOUT_S,
            check=False,  # it can print a whole table and still fail
        )
        dcgm_id = listed_ids(listing.stdout.decode(errors="replace")).get(uuid)
        return None if dcgm_id is None else DcgmCounters(program, dcgm_id)
    except (OSError, subprocess.SubprocessError):
        return None
