"""Other tools' power logs."""

import gzip
import re
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.importing import source
from orchestrator.importing.importer import Hints, analyze
from orchestrator.importing.logs import read_log

FIXTURES = Path(__file__).parents[2] / "fixtures"
CASES = Path(__file__).parent / "cases/logs"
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
    "decimal commas among spaces": "0,0 100,5\n0,5 200,5\n1,0 300,5\n",
    "spaces": CLEAN.replace(",", "   "),
    "no header": CLEAN.partition("\n")[2].replace(",", "\t"),
    "units": "Time (ms),Power (mW)\n0,100500\n500,200500\n1000,300500\n",
    "smi over midnight": SMI.format(0),
    "errors": "timestamp, power.draw [W]\n10:00:00.0, 100.5 W\n10:00:00.2, [Unknown Error]\n10:00:00.5, 200.5\n10:00:01.0, 300.5\n10:00",
}


def described(tmp_path, text, *columns, **hints):
    (tmp_path / "log").write_text(text, newline="")
    found = analyze(tmp_path / "log", Hints(columns, **hints)).to_json()
    return found["gpus"], " ".join(found["warnings"])


def energies(gpus):
    return {gpu["gpu"]: pytest.approx(gpu["energy_j"]) for gpu in gpus}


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
        ("10:00:00, 50.5, 60.5\n10:00:01, 51.5, 62.5\n", "Likely for power_w: '2', '3'.*--column power_w=2"),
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
    dmon, query = (analyze(FIXTURES / name, Hints()).to_json()["gpus"][0] for name in ("smi-dmon.txt", "smi-query.csv"))
    assert len(dmon["active"]) == 1 and dmon["active"][0]["stable_power_w"] == pytest.approx(700, rel=0.05)
    assert (query["samples"], query["mean_power_w"]) == (5, pytest.approx(124.3, abs=0.1))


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


USUAL = (11, 10, 1440)


@pytest.mark.parametrize(
    ("name", "expected", "warning"),
    [
        ("smi-two-gpus-no-index.csv", [(11, 10, 3005), (11, 10, 305)], "2 GPUs"),
        ("smi-two-days.csv", [(22, 20, 2880)], "^Gaps"),
        ("cpu-and-gpu-watts.csv", [USUAL], "^$"),
        ("wandb-export.csv", [USUAL], "^$"),
        ("hwinfo-unpadded-time.csv", [(11, 14, 2240)], "^$"),
        ("dmon-date-time.log", [USUAL], "^$"),
        ("gpuz-board-power.txt", [USUAL], "^$"),
        ("amd-smi-metric.csv", [USUAL, (11, 10, 2440)], "^$"),
        ("smi-q-power.log", [(4, 3, 460)], "^$"),
    ],
)
@pytest.mark.parametrize("block", [700, source.BLOCK_CHARACTERS])
def test_known_formats(monkeypatch, name, expected, warning, block):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", block)
    found = analyze(CASES / name, Hints())
    assert [(gpu.samples, gpu.duration_s, gpu.energy_j) for gpu in found.gpus] == [pytest.approx(e) for e in expected]
    assert re.search(warning, " ".join(found.reading.warnings))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("smi-default-loop.log", "is nvidia-smi's screen output"),
        ("tegrastats.log", "is a tegrastats log"),
        ("codecarbon-emissions.csv", "whole runs"),
        ("table-not-a-log.csv", "sweepctl import"),
        *((path, "sweepctl import") for path in sorted(CASES.parent.glob("tables/*")) if "samples" not in path.name),
    ],
)
def test_what_is_no_trace_is_refused(path, message):
    with pytest.raises(InputError, match=message):
        read_log(CASES / path)


def rows(template, count=3):
    """Rows one second apart, at 100 W and 50 W."""
    return "".join(template.format(s=second, epoch=1898845200 + second) + "\n" for second in range(count))


HWINFO = 'Date,Time,"GPU ASIC Power [W]","GPU Power [W]","GPU Power [% of TDP]",\n'
GPUZ = "     Date     , GPU Clock [MHz] , Power Consumption (%) [% TDP] , Power Consumption (W) [W] ,\n"
REPORT = """
==============NVSMI LOG==============
Timestamp          : Mon Mar  4 09:00:0{s} 2030
GPU 00000000:01:00.0
    GPU Power Readings
        Average Power Draw         : N/A
        Instantaneous Power Draw   : 100.00 W
    GPU Memory Power Readings
        Average Power Draw         : 9.00 W
GPU 00000000:02:00.0
    GPU Power Readings
        Power Draw                 : N/A
    Module Power Readings
        Power Draw                 : 500.00 W"""
ONE, TWO = {"0": 200}, {"0": 200, "1": 100}
KINDS = {
    "rocm-smi with a time in front": ("WARNING: low power state\n" + rows("time,device,Current Socket Graphics Package Power (W),GPU use (%)\n{epoch},card0,100.0,9\n{epoch},card1,50.0,9\n"), TWO),
    "amd-smi monitor": ("timestamp,gpu,power_usage,max_power,hotspot_temperature\n" + rows("{epoch},0,100,750,40"), ONE),
    "amd-smi, cards side by side": ("Timestamp,gpu,socket_power,gpu,socket_power,\n" + rows("{epoch},0,100,1,50,"), TWO),
    "grafana": ('"Time","GPU 0","GPU 1"\n' + rows("2030-03-04 09:00:0{s},0.1 kW,50 W"), TWO),
    "grafana, raw": ('"Time","DCGM_FI_DEV_POWER_USAGE{gpu=""0""}","DCGM_FI_DEV_POWER_USAGE{gpu=""1""}"\n' + rows("{epoch}000,100,50"), TWO),
    "grafana, in rows": ("sep=;\nSeries;Time;Value\n" + rows('"0";2030-03-04T09:00:0{s}+01:00;100 W\n"1";2030-03-04T09:00:0{s}+01:00;50 W'), TWO),
    "wandb, two runs": ('"Relative Time (Process)","a - system/gpu.0.powerWatts","b - system/gpu.0.powerWatts"\n' + rows('"{s}.1","100",""\n"{s}.6","","50"'), {"a - system/gpu.0.powerWatts": 200, "b - system/gpu.0.powerWatts": 100}),
    "wandb's API": (",system.gpu.0.powerWatts,system.gpu.0.powerPercent,system.gpu.0.enforcedPowerLimitWatts,system.gpu.process.0.powerWatts,_runtime\n" + rows("{s},100,33,300,100,{s}"), ONE),
    "hwinfo with its footer": (HWINFO + rows("4.3.2030,9:1:{s}.5,7,100,40,") + HWINFO + ',,"GPU [#0]: iGPU","GPU [#1]: RTX","GPU [#1]: RTX",\n', ONE),
    "gpu-z": (GPUZ + rows("2030-03-04 09:00:0{s} ,  1800.0  ,  40.0  ,  100.0  ,"), ONE),
    "dcgmi behind a time": ("1898845199 #Entity  POWER  TMPTR\n1898845199 ID  W  C\n" + rows("{epoch} GPU 0  100.0  40\n{epoch} GPU 1  50.0  N/A"), TWO),
    "dmon with the time of day": ("#Time  gpu  pwr  gtemp\n#HH:MM:SS  Idx  W  C\n" + rows(" 09:00:0{s}  0  100  -"), ONE),
    "a report with other power domains": (rows(REPORT), {"00000000:01:00.0": 200}),
    "only the instant power is supported": ("timestamp, power.draw [W], power.draw.instant [W]\n" + rows("2030/03/04 09:00:0{s}.1, [N/A], 100 W"), ONE),
    "milliwatts spelt out, beside a load": ("Time,GPU0_POWER (mWatts),GPU0_USAGE\n" + rows("{epoch}000,100000,50"), ONE),
    "grafana with a total": ('"Time","GPU 0","GPU 1","Total"\n' + rows("2030-03-04 09:00:0{s},100 W,50 W,150 W"), TWO),
    "grafana from nvidia-smi's exporter": ('"Time","nvidia_smi_power_draw_watts{uuid=""ab""}"\n' + rows("{epoch}000,100"), ONE),
    "amd-smi saved by a spreadsheet": ("Socket Power;GPU;Timestamp\n" + rows("100,0;0;{epoch}"), ONE),
    "cards told apart by name": ("timestamp, name, power.draw [W]\n" + rows("09:00:0{s}, A, 100 W\n09:00:0{s}, B, 50 W"), {"A": 200, "B": 100}),
    "times as in file names": ("timestamp,power\n" + rows("20300304_09000{s},100"), ONE),
    "times as fourteen digits": ("timestamp,power\n20300304090059,100\n20300304090100,100\n20300304090101,100\n", ONE),
    "GPUs' numbers under another name": ("timestamp,rank,power\n" + rows("{epoch}.1,0,100\n{epoch}.6,1,50"), TWO),
    "two samples a day": ("timestamp,power\n" + "".join(f"{1898845200 + day * 86400 + s},100\n" for day in range(5) for s in (0, 1)), {"0": 500}),
    "a gap before the third and last sample": ("timestamp,power\n1898845200,100\n1898845201,100\n1898945200,100\n", {"0": 100}),
    "a cell that is no GPU's number": ("time,gpu,power\n0,n/a,70\n" + rows("{s},0,100"), ONE),
    "a counter whose unit the power shows": ("time_s,power_w,energy\n0,100,5000\n1,100,104000\n2,100,203000\n", {"0": 198}),
    "two hosts": ("timestamp,host,index,power.draw\n" + rows("{epoch},a,0,100\n{epoch},b,0,50"), {"a 0": 200, "b 0": 100}),
    "a column gpu that holds the load": ("time,gpu,power\n0,97,100\n1,98,100\n2,97,100\n", ONE),
    "the GPU's power beside the node's": ("time,power,gpu_power_w\n" + rows("{s},900,100"), ONE),
    "whole seconds for two GPUs": ("timestamp,power\n" + rows("{epoch},100\n{epoch},50"), TWO),
    "times as a spreadsheet leaves them": ("timestamp,power.draw\n59:59.0,100\n00:00.0,100\n00:01.0,100\n", ONE),
    "American dates": ("timestamp,power\n3/4/2030 11:59:59 PM,100\n3/5/2030 12:00:00 AM,100\n3/5/2030 12:00:01 AM,100\n", ONE),
    "the output of date": ("timestamp,power\n" + rows("Mon Mar  4 09:00:0{s} UTC 2030,100"), ONE),
    "reversed": ("time,power\n2,100\n1,100\n0,100\n", ONE),
    "shuffled": ("time,power\n1,100\n0,100\n3,100\n2,100\n", {"0": 300}),
    "joined logs": ("time,power\n" + rows("{s},100", 5) * 2, {"0": 800}),
    "a slower rate is no gap": ("time_s,power\n" + "".join(f"{t},100\n" for t in [*range(10), 39, 69, 99, 129]), {"0": 12900}),
    "a counter across a gap": ("time_s,power_w,energy_j\n0,100,5\n1,100,105\n2,100,205\n900,100,9000\n901,100,9100\n", {"0": 300}),
    "energy for each row is no counter": ("time_s,power_w,energy_j\n0,100,101\n1,100,99\n2,100,100\n", ONE),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_real_logs(tmp_path, kind):
    text, expected = KINDS[kind]
    assert expected == energies(described(tmp_path, text)[0])


def test_dates_between_the_rows_are_no_samples(tmp_path):
    text = rows("Mon Mar  4 09:00:0{s} UTC 2030\ndevice,Average Graphics Package Power (W)\ncard0,100.0\n", 9)
    assert [(gpu["samples"], gpu["mean_power_w"]) for gpu in described(tmp_path, text)[0]] == [(9, 100)]


def test_gpus_in_turn_keep_their_places_when_a_reading_is_missing(tmp_path):
    text = "timestamp, power.draw [W]\n" + rows("2030/03/04 09:00:0{s}.100, 100 W\n2030/03/04 09:00:0{s}.102, 50 W", 9)
    text = text.replace("04.100, 100 W", "04.100, [Unknown Error]")
    assert energies(described(tmp_path, text)[0]) == {"0": 800, "1": 400}
    assert len(described(tmp_path, text, "gpu=")[0]) == 1


@pytest.mark.parametrize("lost", ["03.100, 100 W", "03.102, 50 W"])
def test_a_turn_that_lacks_a_row_is_left_out(tmp_path, lost):
    text = "timestamp, power.draw [W]\n" + rows("09:00:0{s}.100, 100 W\n09:00:0{s}.102, 50 W", 10)
    gpus, warning = described(tmp_path, text.replace(f"09:00:{lost}\n", ""))
    assert energies(gpus) == {"0": 900, "1": 450} and "their GPU is unknown: 1." in warning


def test_partitions_without_power_are_no_further_gpus(tmp_path):
    text = "timestamp,gpu,xcp,socket_power\n" + rows("{epoch},0,0,100\n{epoch},0,1,N/A", 9)
    gpus, warning = described(tmp_path, text)
    assert energies(gpus) == {"0": 800} and "GPUs" not in warning


def test_gpus_in_turn_without_times(tmp_path):
    gpus, warning = described(tmp_path, "power.draw [W]\n" + "100 W\n50 W\n" * 5, period_s=1)
    assert energies(gpus) == {"0": 400, "1": 200} and "2 GPUs" in warning


def test_one_gpu_twice_a_second_is_not_two(tmp_path):
    text = "timestamp,power\n" + "".join(f"09:00:0{n // 2},{100 + 10 * n}\n" for n in range(9))
    assert energies(described(tmp_path, text)[0]) == {"0": 560}


def stamped_to_the_minute(first_s, count):
    return "timestamp,power\n" + "".join(f"09:{(first_s + n) // 60:02},300\n" for n in range(count))


@pytest.mark.parametrize("first_s", [0, 30, 50, 59])
def test_a_log_that_begins_within_a_coarse_stamp_keeps_its_length(tmp_path, first_s):
    assert energies(described(tmp_path, stamped_to_the_minute(first_s, 151))[0]) == {"0": 150 * 300}


def test_stamps_that_span_no_whole_minute_give_no_energy(tmp_path):
    (gpu,), warning = described(tmp_path, stamped_to_the_minute(50, 60))
    assert gpu["energy_j"] is None and "--period" in warning


def test_each_dropped_row_has_its_true_cause(tmp_path):
    text = (
        "time, power.draw [W]\n"
        + rows("{s}, 100.00 W", 5)
        + "\n5, [N/A]\nx, 100.00 W\n7, 0.00 W\n8, 1, 2\n9, 4294967.29 W\n10, 10"
    )
    (gpu,), warning = described(tmp_path, text)
    assert (gpu["samples"], gpu["energy_j"]) == (5, 400)
    for cause in ("no power reading.{,30}line 8", "time cannot be read.{,30}line 9", "not above 0.{,30}line 10", "more cells.{,40}line 11", "over 2500 W: 1", "mid-row.{,30}line 13"):  # fmt: skip
        assert re.search(cause, warning)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,power,temp\n" + rows("{s},100,40", 9) + "time,temp,power\n9,40,100\n", "line 11: a header with other"),
        ("time,power\n" + rows("{s},100", 9) + "time,temp,power\n" + rows("{s},40,100", 20), "line 11: a header with"),
        ("time,power\n" + rows("{s},0,100"), "2 names and the rows have 3"),
        ('time,note,power\n0,a,100\n1,"b,100\n' + rows("2{s},c,100", 20), "line 3: a quotation mark"),
        ("time,power_w\n" + rows("{s},100000"), "not one GPU's power"),
        ("time,n1_watts,n2_watts\n" + rows("{s},900,800"), "--column power_w=n1_watts"),
        ("timestamp,duration,gpu_power,energy\n10:00:00,9,100,900\n11:00:00,5,100,500\n", "whole runs"),
        ("Benchmark,Size_MB,Avg_Power_W\nld,1,30.5\nst,1,70.5\n", "whole runs"),
        ("epoch,time,power\n" + "".join(f"{n},{30 + 2 * n % 5},100\n" for n in range(12)), "whole runs"),
        ("timestamp,model,power\n" + rows("{epoch},m{s},100", 5), "whole runs"),
        ("Series;Time;Value\n" + rows("a;09:00:0{s};100"), "--column power_w=Value"),
        ("time,power\n", "has no rows"),
        ("# gpu   pid  type    sm\n 0 12 C 99\n", "pmon"),
    ],
)
def test_doubtful_logs_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        described(tmp_path, text)


def test_steps_that_are_hardly_seconds_give_no_energy(tmp_path):
    text = "time,power\n0,100\n500,100\n1000,100\n"
    (gpu,), warning = described(tmp_path, text)
    assert gpu["energy_j"] is None and "--column time_s=time:ms" in warning
    assert energies(described(tmp_path, text, "time_s=time:ms")[0]) == {"0": 100}


@pytest.mark.parametrize(
    ("columns", "hints"),
    [
        (["power_w=ch 1:mW", "time_s=tick_ms"], {}),
        (["power_mw=2", "time=Tick (ms)"], {}),
        ([], {"power_column": "CH 1", "power_unit": "mw", "period_s": 0.5}),
    ],
)
def test_mapping(tmp_path, columns, hints):
    text = "tick_ms,ch 1,ch 2\n0,1500,7\n500,1500,7\n1000,1500,7\n"
    assert energies(described(tmp_path, text, *columns, **hints)[0]) == {"0": 1.5}


@pytest.mark.parametrize(("column", "message"), [("power", "ROLE=NAME"), ("watts_w=pwr", "not a role"), ("power_w=x", "'time', 'pwr'")])  # fmt: skip
def test_a_wrong_mapping_is_explained(tmp_path, column, message):
    with pytest.raises(InputError, match=message):
        described(tmp_path, CLEAN, column)


def test_a_log_of_many_blocks_keeps_its_rows_and_its_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 100)
    text = "time,power,temp\n" + rows("{s},100,40", 200)
    assert energies(described(tmp_path, text)[0]) == {"0": 19900}
    with pytest.raises(InputError, match="line 202: a header with other"):
        described(tmp_path, text + "time,temp,power\n200,40,100\n")


def test_a_result_says_what_it_used():
    found = analyze(CASES / "gpuz-board-power.txt", Hints()).to_json()
    power = {"role": "power_w", "column": "Board Power Draw [W]", "unit": "W", "unit_from": "file"}
    assert (found["format"], found["columns"][0]) == ("GPU-Z", power)


@pytest.mark.parametrize(("period_s", "roles"), [(None, ["power_w", "time_s"]), (1, ["power_w"])])
def test_columns_that_were_set_aside_are_not_listed(tmp_path, period_s, roles):
    (tmp_path / "log").write_text("time_s,power_w,energy_j\n" + rows("{s},100,7"))
    assert [column.role for column in analyze(tmp_path / "log", Hints(period_s=period_s)).reading.columns] == roles


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_gzip(tmp_path, encoding):
    text = "time,temperature [°C],power [µW]\r\n" + rows("{s},40,100000000\r")
    (tmp_path / "log.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert analyze(tmp_path / "log.gz", Hints()).gpus[0].energy_j == pytest.approx(200)
