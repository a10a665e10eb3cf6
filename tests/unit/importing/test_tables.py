"""Sweep tables and Kernel Tuner's cache."""

import json
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.importing.columns import parse_mapping
from orchestrator.importing.roles import all_roles
from orchestrator.importing.table import TableOptions, import_table, one_sweep, read_table

CASES = Path(__file__).parent / "cases/tables"


def imported(path, *columns, by=()):
    return import_table(path, TableOptions(parse_mapping(columns, all_roles()), by))


@pytest.fixture
def table(tmp_path):
    def read(text, *columns, by=()):
        (tmp_path / "t.csv").write_text(text)
        return imported(tmp_path / "t.csv", *columns, by=by)

    return read


def least(found):
    runs = {sweep.workload: min(sweep.runs, key=lambda run: run.energy_j) for sweep in found.sweeps}
    return {name: (str(run.setting), pytest.approx(run.energy_j)) for name, run in runs.items()}


def sizes(found):
    return {sweep.workload: len(sweep.runs) for sweep in found.sweeps}


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("table-two-models.csv", [], [("1100 MHz", 1437.5), ("1100 MHz", 4312.5), ("1100 MHz", 11500)]),
        ("table-label-case.csv", [], [("1100 MHz", 1437.5)]),
        ("table-own-clock-name.csv", [], [("1100 MHz", 1437.5)]),
        ("table-time-per-epoch.csv", ["time_s=time_per_epoch"], [("150 W", 1437.5)]),
        ("table-score-and-power.csv", ["rate=score"], [("150 W", 125 / 783)]),
        ("table-units-row-dash.csv", [], [("1100 MHz", 1437.5)]),
        ("kernel-tuner-cache.json", [], [("1100 MHz", 1.4375)]),
    ],
)
def test_small_cases(name, columns, expected):
    found = imported(CASES / name, *columns)
    assert expected == list(least(found).values()) and set(sizes(found).values()) == {3}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("table-samples-cap-in-mw.csv", "(?s)power_limit_w=PowerCap:mW.*timestamps"),
        ("table-time-per-epoch.csv", "--column time_s=time_per_epoch"),
        ("table-score-and-power.csv", "--column rate=score"),
        ("../logs/smi-two-days.csv", "sweepctl analyze"),
    ],
)
def test_a_refusal_gives_the_flag_to_add(name, message):
    with pytest.raises(InputError, match=message):
        imported(CASES / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clock,time,power,energy\n900,2000,100,200\n", "time_s=time:ms"),
        ("clock,time_s,power,energy\n900,20,100,2\n", "unit: `--column energy_j=energy:kJ` would fit"),
        ("clock,time,power,energy\n900,20,100,200\n", "No other unit fits"),
        ("power_limit,time_s,power_w\n70,12,170\n100,10,240\n", "percentage.*power_limit_w=power_limit:W"),
        ("power_limit,time_s,power_w\n-30,12,170\n10,10,240\n", "line 2: '-30'.*offset"),
        ("clock,time,energy\n900,2000,200\n", "not one GPU's power"),
        ("clock,time,power\n1.2,2,100\n", "graphics_mhz=clock:GHz"),
        ("clock,time,power\n900,2,100000\n", "power_w=power:mW"),
        ("clock,time,power\n900,two,100\n900,2,100\n", "line 2: 'two'"),
        ("clock,time,power\n900,2,100\n900,2,100\n900,2,100,5\n", "more cells.* line 4"),
        ("clock,time,runtime,power\n900,2,3,100\n", "more than one column for time_s"),
        ("cap,time,power\n" + "".join(f"{cap},{t},99\n" for cap in (100, 200) for t in range(5)), "samples"),
        ("cap,duration,power,tokens_per_s\n100,60.0,99,20\n200,60.1,180,30\n", "rate=tokens_per_s"),
    ],
)
def test_what_makes_no_sense_is_refused(table, text, message):
    with pytest.raises(InputError, match=message):
        table(text)


def test_a_rate_replaces_the_time_of_a_fixed_duration(table):
    (sweep,) = table("cap,duration,power,energy,tps\n100,60,100,6000,20\n", "rate=tps").sweeps
    assert [(run.time_s, run.energy_j, run.metrics["units_per_s"]) for run in sweep.runs] == [(0.05, 5, 20)]


def test_units_come_from_the_name_before_the_role(table):
    text = "f,latency_ms,p\n1.2,500,100\n"
    assert least(table(text, "graphics_mhz=f:GHz", "time_s=latency_ms", "power_w=p")) == {"t": ("1200 MHz", 50)}


def test_a_table_without_a_header_is_mapped_by_number(table):
    assert least(table("a,900,2,100\n", "workload=1", "graphics_mhz=2", "time_s=3", "power_w=4")) == {
        "a": ("900 MHz", 200)
    }


GRID = "batch,trial,temp,cap,time_s,power_w\n" + "".join(
    f"{batch},{trial},{60 + trial},{cap},{batch * 100 / cap},{cap - 5}\n"
    for batch in (8, 16)
    for cap in (100, 200)
    for trial in (1, 2)
)


def test_parameters_divide_rows_and_repeats_do_not(table):
    assert sizes(table(GRID)) == sizes(table(GRID, by=["batch"])) == {"batch=8": 4, "batch=16": 4}
    assert len(table(GRID, by=["batch", "trial"]).sweeps) == 4
    pooled = table(GRID, "repeat=batch")
    assert sizes(pooled) == {"t": 8} and "--by" in pooled.warnings[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("precision,cap,time_s,power_w\nfp16,100,1.2,95\nfp16,150,1.1,120\nfp32,200,2,150\n", {"fp16": 2, "fp32": 1}),
        ("threads,cap,time_s,power_w\n1,100,3,99\n1,200,2,150\n2,100,2.5,99\n", {"threads=1": 2, "threads=2": 1}),
        ("w,cap,time_s,power_w\n3,100,3,99\n3,200,2,150\n7,100,6,99\n7,200,4,150\n", {"w=3": 2, "w=7": 2}),
        ("cap,mem_mb,time_s,power_w\n100,900,3,99\n100,901,3,99\n200,900,2,190\n200,901,2,190\n", {"t": 4}),
        ("cap,time_s,power_w\n" + "".join(f"{c},{1000 / c + i / 100},99\n" for c in (100, 200) for i in range(4)), {"t": 8}),
        ("clock_target_mhz,clock_applied_mhz,time_s,power_w\n900,900,3,99\n1400,1395,2,190\n", {"t": 2}),
    ],
)  # fmt: skip
def test_kinds_of_real_tables(table, text, expected):
    assert sizes(table(text)) == expected


def test_words_that_vary_within_a_sweep_are_pointed_out(table):
    text = "job,clock,time_s,power_w\na,900,14,110\na,1400,9,210\nb,1000,140,110\nb,1300,90,210\n"
    (warning,) = table(text).warnings
    assert "'job'" in warning and "--by" in warning
    divided = table(text, by=["job"])
    assert (sizes(divided), divided.warnings) == ({"a": 2, "b": 2}, [])


def test_an_empty_column_is_not_listed_as_used(table):
    found = table("graphics_mhz,memory_mhz,energy_j\n900,,200\n")
    assert [column.role for column in found.columns] == ["graphics_mhz", "energy_j"]


def test_a_table_from_a_readme(table):
    text = "|Power Limit|tok/s|Power|\n|---|---|---|\n| 350W (stock) | 80 | 320W |\n| **250W** | **75** | **240W** |\n"
    assert least(table(text, "rate=tok/s")) == {"t": ("250 W", 3.2)}


def test_sensors_are_kept_and_never_refuse_a_table(table):
    text = "clock,avg_clock_mhz,temperature,gpu_temp,avg_temp_c,time_s,power_w\n900,897,0.7,62°C,60,3,99\n1400,?,0.7,hot,70,2,190\n"
    first, second = table(text).sweeps[0].runs
    assert (first.achieved_mhz, first.temperature_c, first.metrics["gpu_temp"]) == (897, 62, 62)
    assert (second.achieved_mhz, second.temperature_c) == (None, None)


def test_percentages_are_not_watts(table):
    with pytest.raises(InputError, match="is in %, and power_limit_w needs W"):
        table("limit_pct,time_s,power_w\n60,12,150\n100,10,250\n", "power_limit_w=limit_pct")


def test_runs_of_a_fixed_duration_draw_a_warning(table):
    found = table("clock,total_ms,power_w\n900,5000.1,100\n1400,5001.2,200\n", "time_s=total_ms")
    assert "fixed time" in found.warnings[0]


def test_a_clock_that_follows_the_cap_is_not_a_setting(table):
    text = "power_limit,sm_clock,mem_clock,time_s,power_w\n"
    text += "100,900,877,3,99\n100,915,877,3,99\n200,1400,877,2,190\n200,1410,877,2,190\n"
    runs = table(text).sweeps[0].runs
    assert [(str(run.setting), run.repeat, run.achieved_mhz) for run in runs[:2]] == [
        ("100 W", 0, 900),
        ("100 W", 1, 915),
    ]
    grid = "power_limit,sm_clock,time_s,power_w\n100,900,3,99\n100,1400,3,99\n200,900,2,190\n200,1400,2,190\n"
    assert len({run.setting for run in table(grid).sweeps[0].runs}) == 4


def test_rows_that_are_no_runs_are_reported(table):
    found = table(
        "clock,time_s,power_w,status\ndefault,1,200,ok\n900,2,90,ok\n600,0.1,50,OOM\n500,,,ok\nTotal,3,290,\n"
    )
    assert [(run.baseline, run.usable) for run in found.sweeps[0].runs] == [(True, True), (False, True), (False, False)]
    assert [word in text for word, text in zip(("failed", "sum up", "invalid"), found.warnings, strict=True)] == [
        True
    ] * 3


def runs_beside(table, name, cells):
    """The clocks that are kept of three rows with these cells in one more column."""
    rows = (f"{clock},{1400 / clock},{clock / 7},{cell}\n" for clock, cell in zip((1400, 900, 600), cells, strict=True))
    return [run.graphics_mhz for run in table(f"clock,time_s,power_w,{name}\n{''.join(rows)}").sweeps[0].runs]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("exit_code", ["0", "0", "137"]),
        ("Return Code", ["0", "0.0", "-9"]),
        ("status", ["OK", "ok", "segfault"]),
        ("status", ["True", "TRUE", "False"]),
        ("status", ["", "", "killed"]),
        ("run", ["1", "1", "Mean"]),
        ("trial", ["1", "1", "StDev"]),
    ],
)
def test_a_failed_run_or_a_summary_is_known_as_people_mark_it(table, name, cells):
    assert runs_beside(table, name, cells) == [1400, 900]


def test_a_status_that_could_mean_either_is_refused(table):
    with pytest.raises(InputError, match="not clear which of them mark a failed run"):
        runs_beside(table, "status", ["0", "0", "1"])


def test_an_export_keeps_its_parameters_and_active_values(table):
    text = (
        "sweep,gpu_uuid,graphics_mhz,memory_mhz,power_limit_w,model,repeat,time_s,energy_j,verdict,rate,active_time_s,active_energy_j\n"
        's1,GPU-a,900,,,"\'=a,\nb",0,2,200,suspect,7,1.5,170\n'
    )
    (run,) = table(text).sweeps[0].runs
    assert (run.params, run.metrics, run.verdict) == ({"model": "=a,\nb"}, {"rate": 7}, "suspect")
    assert (run.time_s, run.active_time_s, run.active_energy_j) == (2, 1.5, 170)


def test_one_card_of_several_can_be_replayed(table):
    sweeps = table("gpu,gpu_uuid,clock,time_s,power_w\nV100,GPU-a,900,2,100\nV100,GPU-b,900,3,100\n").sweeps
    assert [run.time_s for run in one_sweep(sweeps, "GPU-b t", Path("t.csv")).runs] == [3]


def test_an_interrupted_kernel_tuner_cache_with_a_failure(table):
    cache = {
        "1,150": {"x": 1, "nvml_pwr_limit": 150, "time": 2.0, "nvml_energy": 0.25, "GFLOP/s": 9},
        "2,150": {"x": 2, "nvml_pwr_limit": 150, "time": "RuntimeFailedConfig"},
    }
    found = table(json.dumps({"kernel_name": "k", "tune_params": {"x": [1, 2]}, "cache": cache})[:-2] + ",")
    assert least(found) == {"k": ("150 W", 0.25)} and "failed: 1" in found.warnings[0]
    assert (found.sweeps[0].runs[0].params, found.sweeps[0].runs[0].metrics) == ({"x": 1}, {"GFLOP/s": 9})


def test_public_sweeps_have_their_published_workloads(recordings):
    counts = {"a40-zeus": 53, "gtxtitanx-ulisboa": 25, "rtx4090-club3090": 2, "v100-ttu": 24}
    assert {name: len(read_table(recordings / f"sweeps/{name}.csv")) for name in counts} == counts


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
