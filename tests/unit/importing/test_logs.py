"""Other tools' logs and tables, and the phases found in them."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from orchestrator.analysis.phases import find_bursts
from orchestrator.errors import InputError
from orchestrator.importing.logs import describe, read_log
from orchestrator.importing.table import read_table

FIXTURES = Path(__file__).parents[2] / "fixtures"
CLEAN = "time,pwr\n0.0,100.5\n0.5,200.5\n1.0,300.5\n"
SMI = "2027/01/01 23:59:59.500, {0}, 100.50 W, [N/A]\n2027/01/02 00:00:00.000, {0}, 200.50 W, [N/A]\n2027/01/02 00:00:00.500, {0}, 300.50 W, [N/A]\n"
SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
    "title": "Power of node 7, 2027\n\n" + CLEAN.upper(),
    "german": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'time,pwr\n"0,0","100,5"\n"0,5","200,5"\n"1,0","300,5"\n',
    "colours in a broken cell": 'time,note,pwr\n0.0,a,100.5\n0.5,"b\nc",\x1b[31m200.5\x1b[0m\n1.0,d,300.5\n',
    "no time in the first row": CLEAN.replace("pwr\n", "pwr\nn/a,50.5\n"),
    "colours and trailing separators": "\x1b[1mtime,pwr,\x1b[0m\n0.0,100.5,\n0.5,２００．５,\n1.0,300.5,\n",
    "a line break in a cell": 'time,note,pwr\n0.0,"a\nb",100.5\n0.5,c,200.5\n1.0,d,300.5\n',
    "four columns": "9\t0\t0.0e+00\t100,500\t\n9\t5\t5.0e+02\t200,500\t\n10\t0\t1.0e+03\t300,500\t\n",
    "spaces": CLEAN.replace(",", "   "),
    "no header": CLEAN.partition("\n")[2].replace(",", "\t"),
    "units": "Time (ms),Power (mW)\n0,100500\n500,200500\n1000,300500\n",
    "smi over midnight": SMI.format(0),
    "errors": "timestamp, power.draw [W]\n10:00:00.0, 100.5 W\n10:00:00.2, [Unknown Error]\n10:00:00.5, 200.5\n10:00:01.0, 300.5\n10:00",
}


def described(tmp_path, text, **options):
    (tmp_path / "log").write_text(text, newline="")
    log = read_log(tmp_path / "log", **options)
    return [describe(series) for series in log.series], " ".join(log.warnings)


@pytest.mark.parametrize("form", SAME)
def test_one_log_however_it_was_saved(tmp_path, form):
    (gpu,), _ = described(tmp_path, SAME[form])
    assert (gpu["samples"], gpu["mean_power_w"], gpu["energy_j"]) == (3, pytest.approx(200.5), pytest.approx(200.5))


def test_several_gpus_interleaved_or_in_columns(tmp_path):
    rows = "".join(a + b for a, b in zip(*(SMI.format(n).splitlines(True) for n in (0, 1)), strict=True))
    for text in ("timestamp, index, power.draw [W], fan.speed [%]\n" + rows, rows):
        assert [(gpu["gpu"], gpu["samples"]) for gpu in described(tmp_path, text)[0]] == [("0", 3), ("1", 3)]
    for text in ("GPU0,GPU1\n100.0,50.0\n90.0,60.0\n", "100.0 50.0\n90.0 60.0\n"):
        assert [gpu["mean_power_w"] for gpu in described(tmp_path, text)[0]] == [95, 55]


def test_without_timestamps_only_what_can_be_known(tmp_path):
    text = "50\n" * 20 + "250\n" * 20 + "50\n" * 20
    (gpu,), warning = described(tmp_path, text)
    assert "--period" in warning and gpu["energy_j"] is None
    assert [(burst["start_s"], burst["energy_j"], burst["stable_power_w"]) for burst in gpu["active"]] == [
        (None, None, 250)
    ]
    assert described(tmp_path, text, period_s=0.1)[0][0]["active"][0]["energy_j"] == pytest.approx(500)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timestamp, power.limit [W], temperature.gpu\n10:00:00, 300, 40\n10:00:01, 300, 41\n", "no power column"),
        ("timestamp, power.draw [W]\n10:00:00, [N/A]\n", "no power reading"),
        ("10:00:00, 50.5, 60.5\n10:00:01, 51.5, 62.5\n", "could each be the power"),
        ("\n\n", "empty"),
    ],
)
def test_unreadable_logs_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        described(tmp_path, text)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="2 GiB"):
        read_log(tmp_path / "log")


def test_real_nvidia_smi_output():
    dmon, query = (describe(read_log(FIXTURES / name).series[0]) for name in ("smi-dmon.txt", "smi-query.csv"))
    assert len(dmon["active"]) == 1 and dmon["active"][0]["stable_power_w"] == pytest.approx(700, rel=0.05)
    assert (query["samples"], query["mean_power_w"]) == (5, pytest.approx(124.3, abs=0.1))


@pytest.mark.parametrize(("idle_w", "load_w"), [(25, 33), (120, 700)])
def test_phases_need_no_threshold(idle_w, load_w):
    t_s = np.arange(0, 20, 0.02)
    shape = np.interp(t_s % 10, [2, 3, 7, 8], [0, 1, 1, 0])
    power_w = (idle_w + (load_w - idle_w) * shape) * np.random.default_rng(0).normal(1, 0.004, len(t_s))
    bursts = find_bursts(t_s, power_w)
    assert [(round(b.stable_start_s), round(b.stable_end_s)) for b in bursts] == [(3, 7), (13, 17)]
    assert all(
        b.start_s < b.stable_start_s - 0.4 and b.stable_power_w == pytest.approx(load_w, rel=0.01) for b in bursts
    )
    assert find_bursts(t_s, power_w, threshold_w=2 * load_w) == []


def check_bursts(trace, marks):
    found = describe(read_log(trace).series[0])["active"]
    origin_s, good = float(trace.read_text().split("\n")[1].split(",")[0]), []
    for mark in csv.DictReader(marks.open()):
        start_s, end_s = float(mark["start_s"]) - origin_s, float(mark["end_s"]) - origin_s
        if end_s - start_s >= 0.249:
            (burst,) = [b for b in found if b["start_s"] < end_s and b["end_s"] > start_s]
            sharp = max(abs(burst["start_s"] - start_s), abs(burst["end_s"] - end_s)) <= 0.06
            good.append(sharp and burst["energy_j"] == pytest.approx(float(mark["reference_j"]), rel=0.03))
    assert good and sum(good) >= 0.95 * len(good)


def test_bursts_in_an_h100_trace():
    check_bursts(FIXTURES / "h100-buffered.csv", FIXTURES / "h100-marks.csv")


def test_bursts_in_the_whole_h100_recording(recordings):
    check_bursts(recordings / "h100/buffered.csv", recordings / "h100/marks.csv")


def test_public_logs_give_their_published_means(recordings):
    listed = re.findall(
        r"^\| `([\w.-]+\.(?:csv|txt))` \| https.*\| 1 \| (\d+) \| ([\d.]+) \|",
        (recordings / "README.md").read_text(),
        re.M,
    )
    assert len(listed) == 9
    for name, rows, mean_w in listed:
        log = read_log(recordings / "logs" / name)
        assert (len(log.series[0].power_w), log.series[0].power_w.mean()) == (
            int(rows),
            pytest.approx(float(mean_w), abs=6e-4),
        )
        warned = " ".join(log.warnings)
        assert ("stuck" in warned, "milliwatts" in warned) == ("unknown-error" in name, "milliwatts" in name)


def test_a_public_study_imports_with_its_published_energies(machine, recordings):
    machine.cli("import", recordings / "logs/a100-study", "--pattern", "{arch}-{app}-{freq}-{run}")
    found = {
        (app, row["graphics_mhz"], row["repeat"]): float(row["energy_j"])
        for app in ("cutcp", "lbm")
        for row in machine.rows(app)
    }
    listed = re.findall(
        r"`GA100-(\w+)-(\d+)-(\d)` \| \d+ \| [\d.]+ \| ([\d.]+)", (recordings / "README.md").read_text()
    )
    assert found == {(app, mhz, run): pytest.approx(float(energy_j), abs=0.06) for app, mhz, run, energy_j in listed}
    assert machine.json("best", "cutcp")["setting"]["graphics_mhz"] == 1110


def test_a_folder_of_logs_becomes_a_sweep_with_gflops(machine):
    (machine.root / "logs").mkdir()
    for mhz, watts in ((900, 100), (1380, 250)):
        (machine.root / f"logs/dgemm-fp64-run-250-V100-{mhz}-0").write_text(f"{watts}\n" * 11)
    machine.cli(
        "import",
        "logs",
        "--pattern",
        "{app}-fp64-run-{cap}-{arch}-{freq}-{run}",
        "--period",
        "200ms",
        "--gemm-size",
        1000,
    )
    rows = {
        row["graphics_mhz"]: (row["power_limit_w"], row["energy_j"], row["gflops"], row["baseline"])
        for row in machine.rows("dgemm")
    }
    assert rows == {"900": ("250", "200", "1", "false"), "1380": ("250", "500", "1", "true")}


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "t.csv").write_text(
        "My study\nWorkload;Clock (GHz);Time [ms];Power (W)\n;;;\na;1,2;1.500,5;100\na;0,9;2.000,0;60\n"
    )
    runs = read_table(tmp_path / "t.csv")[0].runs
    assert [(run.graphics_mhz, run.energy_j, run.baseline) for run in runs] == [
        (1200, pytest.approx(150.05), True),
        (900, 120, False),
    ]


def test_a_table_with_a_row_of_units(tmp_path):
    (tmp_path / "t.csv").write_text("clock,time,power\nMHz,[ms],W\n900,500,100\n")
    assert [run.energy_j for run in read_table(tmp_path / "t.csv")[0].runs] == [50]
