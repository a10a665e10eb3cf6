"""The manual's five tasks, each from the commands of its own page."""

import csv

from tests.conftest import REPOSITORY
from tests.support.auto import become_h100s, is_tuned, plain_job, until_noted
from tests.support.manual import TASKS, blocks
from tests.support.standin import until
from tests.support.tasks import Task


def test_every_page_installs_the_service_as_the_reference_does():
    pages = [*TASKS.glob("*.md"), REPOSITORY / "docs/operating.md"]
    assert len(pages) == 6 and len({blocks(page, "sh")[0] for page in pages}) == 1


def test_an_overnight_study_ends_in_a_figure_and_a_table(machine):
    become_h100s(machine)
    found = machine.controls()
    assert "Best for least energy, at most 10% slower" in Task(machine, "overnight-study", job_s=0.4).follow()
    assert (machine.root / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert "1575" in (machine.root / "table.tex").read_text() and "<svg" in (machine.root / "study.html").read_text()
    assert len(list(csv.DictReader((machine.root / "runs.csv").open()))) >= 7 * 4 and machine.controls() == found


def test_a_training_job_is_tuned_and_its_saving_is_counted(machine):
    become_h100s(machine)
    task = Task(machine, "training-job", job_s=12)
    assert "The limit of 5% was PASSED" not in task.follow()
    assert "train.py" in task.printed[-1] and "2 leases used" in task.printed[-1]
    assert machine.json("show", "train.py")["tuned"] and (machine.root / "tuning.html").exists()


def test_a_server_is_watched_and_then_tuned_to_its_objective(machine):
    become_h100s(machine)
    task = Task(machine, "model-server", job_s=10)
    assert "The metrics page is vLLM's" in task.follow("--dry-run") and machine.calls() == []
    assert "ttft p99 < 500ms" in task.follow()
    assert machine.json("show", "chat")["slo"][0]["requests"] > 30 and (machine.root / "chat.html").exists()


def test_a_shared_node_is_watched_tuned_capped_and_accounted_for(machine):
    become_h100s(machine)
    task = Task(machine, "shared-node", job_s=0)
    plain_job(machine)
    task.follow('"watch"')
    until(lambda: machine.json("savings")["could_save_kwh"])
    assert "might have saved" in task.follow("savings") and machine.calls() == []
    task.follow('"tune"')
    until_noted(machine, "train", "tuned")
    until(lambda: is_tuned(machine))
    assert "of a total of 1000 W" in task.follow()
    rows = {row["name"]: row for row in csv.DictReader((machine.root / "january.csv").open())}
    assert float(rows["train"]["cost"]) > 0


def test_a_card_at_home_is_swept_by_its_tokens_and_held_across_a_restart(machine):
    machine.tool("create", 1)
    machine.become("geforce-3090")
    machine.set(voltage_pct=100, compute_pct=10)
    found_mw = machine.controls()["limit_mw"]
    assert "is held at" in Task(machine, "home-card", job_s=0.5).follow()
    held_mw = machine.controls()["limit_mw"]
    machine.kill(machine.processes())
    machine.set(limit_mw=found_mw)
    machine.daemon()
    until(lambda: machine.controls()["limit_mw"] == held_mw < found_mw)
