"""Every command that shows or applies an answer gives the same one, and it keeps its limit."""

import html
import json

import pytest
from typer.testing import CliRunner

from orchestrator.answers.best import recommend
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.applying.choosing import AskedSetting, choose
from orchestrator.cli import build_app
from orchestrator.errors import InputError
from orchestrator.hardware import GpuInfo
from orchestrator.report.html import report_page
from orchestrator.results.loaded import load
from orchestrator.results.recommending import best_for
from orchestrator.store.archive import own_store
from orchestrator.ui import previews
from tests.support.campaigns import campaign

GPU = GpuInfo(0, "GPU-0", "H100", "580")
FIGURES = ("energy_saving_pct", "slowdown_pct", "energy_j", "time_s")


def cli(*words):
    return CliRunner().invoke(build_app(words[0]), list(map(str, words)), catch_exceptions=False)


def printed(*words):
    return json.loads(cli(*words, "--json").stdout)


def same(row, best, names=FIGURES):
    return [row[name] for name in names] == pytest.approx([best[name] for name in names])


@pytest.mark.parametrize("seed", range(30))
def test_every_command_agrees_on_the_setting_the_figures_and_the_warnings(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path))
    night = campaign(seed)
    name = night.sweep.name
    own_store().add_whole(night.sweep, ((run, ()) for run in night.runs))
    best = printed("best", name)
    warnings, mhz = best["warnings"], best["setting"]["graphics_mhz"]

    shown, compared = printed("show", name), printed("compare", name, name)
    assert shown["best"] == best and all(
        best.get(key) == value for key, value in compared["sweeps"][0].items() if key in best
    )
    (exported,) = printed("export", name, "--what", "best")
    assert exported["warnings"] == " ".join(warnings) and exported["found"] == best["found"]
    results = load(name)
    page = html.unescape(report_page(results, results.recommend(), []))
    for text in (page, " ".join(compared["notes"]), " ".join(previews.of_sweep(night.sweep.id, False).notes)):
        assert all(warning in text for warning in warnings)

    if not best["found"]:
        for apply in (
            lambda: choose(AskedSetting(best=name), [GPU]),
            lambda: best_for(name, GoalChanges(), [GPU], print),
        ):
            with pytest.raises(InputError, match="No setting of"):
                apply()
        return
    assert exported["graphics_mhz"] == mhz and same(exported, best)
    for points in (shown["points"], printed("export", name, "--what", "points")):
        assert same(next(point for point in points if point["graphics_mhz"] == mhz), best)
    advice = printed("advise", name, "--max-slowdown", f"{night.limit_pct}%")
    assert advice["setting"] == best["setting"] and same(advice, best, FIGURES[:2])
    held_warnings = []
    (held,) = best_for(name, GoalChanges(), [GPU], held_warnings.append)
    choice = choose(AskedSetting(best=name), [GPU])
    assert held.setting.graphics_mhz == choice.setting.get("graphics_mhz") == mhz
    assert mhz is None or choice.expected.saving_pct == best["energy_saving_pct"]
    for passed_on in (advice["warnings"], held_warnings, choice.warnings):
        assert {f"{name}: {warning}" for warning in warnings} <= set(passed_on)


def test_an_applied_setting_truly_keeps_its_limit_and_still_saves():
    applied, past, saved_pct, possible_pct = 0, 0, 0.0, 0.0
    for night in (campaign(seed, adaptive_share=0.05) for seed in range(1000, 1300)):
        winner = recommend(night.sweep, night.runs).overall.winner
        mhz = winner and winner.point.setting.graphics_mhz
        assert not any(run.job_failed for run in night.runs if mhz and run.graphics_mhz == mhz)
        applied += mhz is not None
        past += night.job.slowdown_pct(mhz) > night.limit_pct + 1
        if night.job.counted or not night.job.length_spread:
            saved_pct, possible_pct = saved_pct + night.job.saving_pct(mhz), possible_pct + night.best_saving_pct()
    assert past < 0.05 * applied and saved_pct > 0.75 * possible_pct
