"""`import` and `analyze`, from the command line to the database."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app
from orchestrator.errors import InputError
from orchestrator.importing.importer import Hints, import_folder, import_table
from orchestrator.results.loaded import load
from orchestrator.store.archive import own_store
from tests.conftest import REPOSITORY
from tests.support.manual import blocks
from tests.unit.importing.test_tables import CASES


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))


def test_each_model_gets_its_own_answer():
    for sweep in import_table(CASES / "table-two-models.csv", Hints()).sweeps:
        best = load(sweep.id).best()
        assert (best["setting"]["graphics_mhz"], round(best["energy_saving_pct"], 1)) == (1100, 23.9)


def test_scores_and_watts_give_an_answer():
    import_table(CASES / "table-score-and-power.csv", Hints(["rate=score"]), name="scores")
    assert load("scores").best()["setting"]["power_limit_w"] == 150


def test_the_cards_of_one_workload_form_a_study(tmp_path):
    rows = "".join(f"{name},V100,GPU-{card},900,2,100\n" for name in "ab" for card in (1, 2))
    (tmp_path / "t.csv").write_text("workload,gpu,gpu_uuid,graphics_mhz,time_s,power_w\n" + rows)
    sweeps = [own_store().sweep(sweep.id) for sweep in import_table(tmp_path / "t.csv", Hints()).sweeps]
    assert [(s.name, s.gpu_name, s.gpu_uuid) for s in sweeps] == [(n, "V100", f"GPU-{c}") for n in "ab" for c in (1, 2)]
    a1, a2, b1, b2 = (sweep.provenance["study"] for sweep in sweeps)
    assert a1 == a2 != b1 == b2


def test_a_folder_of_logs_becomes_a_sweep_with_gflops_and_samples(tmp_path):
    logs, told = tmp_path / "logs", []
    logs.mkdir()
    for mhz, text in ((900, "100\n" * 11), (1380, "250\n" * 11), (600, "")):
        (logs / f"dgemm-fp64-run-250-V100-{mhz}-0").write_text(text)
    pattern = "{app}-fp64-run-{cap}-{arch}-{freq}-{run}"
    stored = import_folder(logs, pattern, Hints(period_s=0.2), gemm_size=1000, progress=lambda *now: told.append(now))
    results = load("dgemm")
    rows = {r["graphics_mhz"]: (r["power_limit_w"], r["energy_j"], r["gflops"], r["baseline"]) for r in results.runs}
    assert rows == {900: (250, pytest.approx(200), 1, False), 1380: (250, pytest.approx(500), 1, True)}
    assert [(row["t_s"], row["power_w"]) for row in results.samples()[:2]] == [(0, 250), (0.2, 250)]
    assert re.fullmatch("A log was left out.*600-0 is empty.", *stored.reading.warnings)
    assert {("Reading", 1), ("Storing", 1)} <= set(told)
    with pytest.raises(InputError, match="names no column"):
        import_folder(logs, pattern, Hints(["power_w=x"]))


def test_a_star_in_a_pattern_is_no_parameter(tmp_path):
    (tmp_path / "logs/gemm").mkdir(parents=True)
    for name in ("clk900_r1_0930_power.csv", "clk900_r2_0931_power.csv"):
        (tmp_path / "logs/gemm" / name).write_text("time,power\n0,100\n1,100\n")
    import_folder(tmp_path / "logs", "{app}/clk{freq}_r{run}_*", Hints())
    assert [(run["graphics_mhz"], run["repeat"]) for run in load("gemm").runs] == [(900, 0), (900, 1)]


def test_the_manual_s_example_of_mapping(tmp_path, monkeypatch):
    page = REPOSITORY / "docs/logs.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results.csv").write_text(*blocks(page, "csv"))
    for line in blocks(page, "sh")[0].splitlines():
        assert CliRunner().invoke(build_app(), shlex.split(line)[1:]).exit_code == 0
    savings = [load(name).best()["energy_saving_pct"] for name in ("resnet", "bert")]
    assert savings == pytest.approx([100 * (1 - 125 / 783 / 0.21), 100 * (1 - 148 / 120 / (240 / 170))])
