"""A simulated tuning, from the command line to the database and back."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from orchestrator.cli import build_app, watching
from orchestrator.errors import DeniedError, InputError, NotFoundError
from orchestrator.leases.finding import find
from orchestrator.leases.records import LeaseKind
from orchestrator.leases.service import check_tuning_deletable
from orchestrator.records import Setting
from orchestrator.tuning import modelled
from orchestrator.tuning.text import closing_lines, evidence_sentence
from orchestrator.tuning.tunings import tuning_of
from orchestrator.users import user_name

NAME = "<b>job</b>"
HEAD_START = "It started from an earlier tuning; the figures are this job's own."


@pytest.fixture(autouse=True)
def short_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(modelled.ModelledJob.__init__, "__defaults__", (0, [modelled.TRAINING._replace(time_s=90)]))


def sweepctl(*words):
    done = CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def tune(*words, model="h100"):
    sweepctl("tune", "--simulate", model, "--name", NAME, "--summary", "summary.json", *words)
    with open("summary.json") as file:
        return json.load(file)


def test_a_stored_tuning_is_shown_and_reported_as_it_was_at_its_end(tmp_path):
    figures = tune("--report", "first.html")
    assert json.loads(sweepctl("show", NAME, "--json")) == figures
    assert f"energy saving {figures['energy_saving_pct']:.1f}%" in sweepctl("show", figures["id"])
    assert "at {graphics_mhz} MHz".format(**figures["setting"]) in sweepctl("status", NAME)
    assert json.loads(sweepctl("report", NAME, "-o", "again.html", "--json"))["tuning"] == figures
    page = (tmp_path / "again.html").read_text()
    assert page == (tmp_path / "first.html").read_text()
    assert "Simulated" in page and page.count("<figure") == 4 and NAME not in page
    assert json.loads(sweepctl("savings", "--json"))["saved_kwh"] == 0, "a model saves nothing"


def test_the_next_job_of_that_name_on_that_card_starts_from_it():
    jobs = (tune(), tune(), tune("--fresh"), tune(model="a100"))
    assert [HEAD_START in job["notes"] for job in jobs] == [False, True, False, False]
    assert jobs[1]["energy_saving_pct"] > jobs[0]["energy_saving_pct"]


def test_status_lists_the_latest_tunings_that_have_ended(monkeypatch):
    monkeypatch.setattr(watching, "RECENT_TUNINGS", 1)
    first, second = tune()["id"], tune()["id"]
    listed = sweepctl("status")
    assert second in listed and first not in listed and "No sweeps" not in listed
    assert first in sweepctl("status", "--all")
    assert second not in sweepctl("status", "--name", "other")


@pytest.mark.parametrize(("option", "name"), [("--report", "a.pdf"), ("--trace", "a.json"), ("--summary", "a.csv")])
def test_a_file_named_for_another_format_is_refused_before_the_job(option, name, tmp_path):
    with pytest.raises(InputError, match=f"{option} writes"):
        sweepctl("tune", "--simulate", "h100", option, name)
    assert not list(tmp_path.iterdir())


def test_a_loss_at_the_baseline_is_explained():
    stored = tuning_of(find(tune()["id"])).tuning
    phases = tuple(replace(phase, setting=Setting()) for phase in stored.outcome.phases)
    lost = replace(stored, outcome=replace(stored.outcome, comparisons=1, energy_saving_pct=-0.5, phases=phases))
    assert "1 comparison with" in evidence_sentence(lost) and "the loss is" in evidence_sentence(lost)
    assert "the loss is" not in evidence_sentence(stored)


def test_a_tuning_that_still_runs_says_so():
    stored = tuning_of(find(tune()["id"]))
    assert "still running" not in closing_lines(stored.lease, stored.tuning)[0]
    assert "still running" in closing_lines(replace(stored.lease, ended_at=None), stored.tuning)[0]


def test_what_only_a_sweep_can_answer_is_refused_with_the_reason():
    tune()
    with pytest.raises(InputError, match="answers only its own goal"):
        sweepctl("report", NAME, "--max-slowdown", "10%")
    for words in (["best"], ["export"], ["wait"], ["logs"], ["fleet"], ["compare", NAME], ["plot"]):
        with pytest.raises(InputError, match=r"is a tuning\. `sweepctl show l"):
            sweepctl(*words, NAME)
    with pytest.raises(InputError, match="has no runs"):
        sweepctl("show", NAME, "--run", "1")
    with pytest.raises(NotFoundError, match="There is no sweep 'other'"):
        sweepctl("report", "other")


def test_a_tuning_is_deleted_once_that_is_agreed_and_then_starts_no_job():
    first, second = tune()["id"], tune()["id"]
    declined = CliRunner().invoke(build_app(), ["delete", NAME], input="n\n")
    assert declined.exit_code == 1 and second in declined.stderr
    assert json.loads(sweepctl("delete", NAME, "--yes", "--json")) == {"deleted": [second]}
    assert json.loads(sweepctl("show", NAME, "--json"))["id"] == first
    sweepctl("delete", first[:7], "--yes")
    with pytest.raises(NotFoundError):
        sweepctl("delete", NAME, "--yes")
    assert HEAD_START not in tune()["notes"]


def test_only_its_owner_or_root_deletes_a_tuning_and_no_other_lease_is_deleted():
    lease = replace(tuning_of(find(tune()["id"])).lease, owner=user_name(4242))
    for uid in (0, 4242):
        check_tuning_deletable(lease, uid)
    with pytest.raises(DeniedError, match="belongs to"):
        check_tuning_deletable(lease, 4243)
    with pytest.raises(InputError, match="is no tuning"):
        check_tuning_deletable(replace(lease, kind=LeaseKind.EXEC), 0)
