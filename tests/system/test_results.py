"""Results as people take them away: reports, plots, comparisons, exports and replays."""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app
from orchestrator.store.archive import own_store
from tests.conftest import reachable_folder
from tests.support import standin
from tests.support.runs import repeats, sweep_of

NAME = "</script><img src=x onerror=alert(1)>&"
TEXTS = ["=1+1", "<b>|\r</b>"]


@pytest.fixture(scope="module")
def swept(library):
    machine = standin.Machine(reachable_folder(), library)
    sweep = {"graphics_mhz": "900:1800:300", "power_limit_w": [300, 600], "params": {"text": TEXTS}}
    machine.cli("run", machine.spec(["x", "{text}"], name=NAME, repeats=2, sweep=sweep), "--simulate", "h100")
    machine.cli("run", "--simulate", "h100", "--builtin", "stream", "--clocks", "900:1800:300", "--memory", "all")
    yield machine
    machine.close()
    shutil.rmtree(machine.root)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("command", [("report", NAME), ("compare", NAME, "stream")], ids=["report", "compare"])
def test_in_a_browser_with_no_network_charts_are_drawn_and_names_stay_text(swept, tmp_path, command):
    swept.cli(*command, "-o", tmp_path / "page.html")
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    options = [*quiet.split(), f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    options += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        "--virtual-time-budget=20000",
        "--dump-dom",
    ]
    done = subprocess.run(
        ["chromium", *options, f"file://{tmp_path}/page.html"], capture_output=True, text=True, timeout=120
    )
    if "No usable sandbox" in done.stderr:
        pytest.skip("Chromium has no sandbox for this user")
    page = done.stdout
    assert page.count("<figure") == page.count('class="tips"') >= 4 and "<script" not in page
    assert [line for line in done.stderr.splitlines() if "CONSOLE" in line] == []
    text = re.sub(r'="[^"]*"', "", page)
    assert "<img" not in text and "&lt;/script&gt;&lt;img src=x" in text and "simulated" in text


def test_plot_writes_every_chart_in_every_format(swept):
    names = {name.split("/")[1] for sweep in (NAME, "stream") for name in swept.json("plot", sweep)["files"]}
    wanted = "energy-vs-graphics_mhz time-vs-power_limit_w power-vs-text gflops-vs-graphics_mhz pareto heat-clock-cap heat-core-memory achieved-clock trace-best variation"
    assert {f"{name}.svg" for name in wanted.split()} <= names
    for form, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        swept.cli("plot", "stream", "--chart", "pareto", "-o", f"one.{form}")
        assert (swept.root / f"one.{form}").read_bytes().startswith(magic)


def test_exports_agree_and_text_stays_text(swept):
    rows = swept.json("export", NAME)
    swept.cli("export", NAME, "-o", "runs.csv")
    cells = list(csv.DictReader(io.StringIO((swept.root / "runs.csv").read_bytes().decode(), newline="")))
    assert {row["text"] for row in rows} == set(TEXTS) and {row["text"] for row in cells} == {"'=1+1", TEXTS[1]}
    assert len(cells) == 36 and {row["simulated"] for row in cells} == {"true"}
    assert "<b>" not in swept.cli("export", NAME, "--format", "markdown", "--what", "points").stdout
    for what in ("runs", "samples"):
        swept.cli("export", "stream", "--what", what, "-o", "data.parquet")
        assert pyarrow.parquet.read_table(swept.root / "data.parquet").to_pylist() == swept.json(
            "export", "stream", "--what", what
        )


def test_load_gives_notebooks_the_same_answer(swept):
    code = "import json; from orchestrator import load; r = load('stream'); print(json.dumps([r.runs, r.best(max_slowdown='2%')]))"
    assert swept.python(code) == [swept.json("export", "stream"), swept.json("best", "stream", "--max-slowdown", "2%")]


def test_an_export_replays_and_imports_to_the_same_answer(swept):
    swept.cli("export", "stream", "-o", "stream.csv")
    original = swept.json("best", "stream")
    replayed = swept.json("run", "--simulate", "stream.csv", "--name", "again")["best"]
    swept.cli("import", "stream.csv", "--name", "imported")
    for answer in (replayed, swept.json("best", "imported")):
        assert (answer["setting"], answer["simulated"]) == (original["setting"], True)
        assert answer["energy_saving_ci_pct"] == pytest.approx(original["energy_saving_ci_pct"])


def test_a_replayed_table_has_its_top_setting_as_baseline_and_no_false_interval(machine):
    rows = [
        f"G,{name},{mhz},,,{1000 / mhz},,{50 + (mhz - 800) ** 2 / 4000}"
        for name in "ab"
        for mhz in range(500, 1201, 50)
    ]
    (machine.root / "t.csv").write_text(
        "\n".join(["gpu,workload,graphics_mhz,memory_mhz,power_limit_w,time_s,power_w,energy_j", *rows])
    )
    assert "holds 2 workloads" in machine.cli("run", "--simulate", "t.csv", status=2).stderr
    answer = machine.json("run", "--simulate", "t.csv:b", "--clocks", "all", "--set", "search.strategy=adaptive")[
        "best"
    ]
    assert (answer["energy_saving_ci_pct"], answer["confirmed"]) == (None, False)
    mhz = answer["setting"]["graphics_mhz"]
    assert 750 <= mhz <= 850
    assert answer["energy_saving_pct"] == pytest.approx(100 * (40 - (mhz - 800) ** 2 / 4000) / 90)
    assert answer["slowdown_pct"] == pytest.approx(100 * (1200 / mhz - 1))


def test_a_stored_sweep_with_the_largest_numbers_reads_in_every_way(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    runs = []
    for mhz, value in ((None, 1e308), (900, 1.7e308), (1200, 5e-324)):
        runs += repeats(mhz, [mhz or 2000] * 3, metrics={"score": value, "overflowed": math.inf})
    sweep = sweep_of(spec={"workload": {"metrics": {"score": {}}}, "goal": {"maximize": "score"}})
    own_store().add_whole(sweep, ((run, ()) for run in runs))

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def invoke(line):
        done = CliRunner().invoke(build_app(), line.split(), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    lines = ["best name", "show name", "show name --run 1", "export name", "export name --what points"]
    lines += ["report name", "compare name name -o both.html", "plot name --chart pareto"]
    for line in lines:
        json.loads(invoke(f"{line} --json"), parse_constant=refuse)
        assert not re.search(r"\b(inf|nan)\b", invoke(line))
    assert json.loads(invoke("best name --json"))["objective_value"] == pytest.approx(1.7e308)


def test_a_real_job_that_loads_beside_a_stranger_gets_both_windows_and_a_caveat(machine):
    machine.set(busy=0)
    machine.add_client(os.getpid(), "compute")
    command = ["sh", "-c", "sleep 1.5; standin work 0 0.8"]
    machine.cli("run", machine.spec(command, sweep={"graphics_mhz": [900]}, protocol={"when_busy": "measure"}))
    answer = machine.json("best", "test")
    assert answer["idle_pct"] > 30 and answer["active_window"]["slowdown_pct"] is not None
    assert f"shared with process {os.getpid()} (" in " ".join(answer["notes"])
    assert all(0 < row["active_time_s"] < row["time_s"] - 1 for row in machine.json("export", "test"))
