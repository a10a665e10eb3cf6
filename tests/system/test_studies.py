"""Whole studies, with real processes: a time limit, extending, names and housekeeping."""

import json
import shlex
import subprocess
import time
import tomllib
from collections import Counter

import pytest
import sqlalchemy as sa

from tests.conftest import REPOSITORY, needs_root
from tests.support.manual import blocks
from tests.support.node import FIRST, GATED, SECOND, as_user, go
from tests.support.standin import until
from tests.system.test_users import node  # noqa: F401

GPU_IS_LOST = 15
CLOCK = {"graphics_mhz": [900]}


def stored(machine, query):
    engine = sa.create_engine(machine.env.get("SWEEPCTL_DATABASE_URL", f"sqlite:///{machine.home}/sweepctl.db"))
    with engine.connect() as connection:
        rows = connection.execute(sa.text(query)).all()
    engine.dispose()
    return rows


def test_the_manual_s_dgemm_study_gains_two_repeats_and_three_clocks(machine):
    (machine.root / "examples").symlink_to(REPOSITORY / "examples")
    (block,) = [block for block in blocks(REPOSITORY / "docs/sweeps.md", "console") if "extend" in block]
    run, extend, _ = (shlex.split(line)[2:] for line in block.splitlines())
    machine.cli(*run)
    before = machine.rows("dgemm")
    assert "Extension 1 found the baseline's energy" in machine.cli(*extend).stdout
    after = machine.rows("dgemm")
    assert len(before) == 15 and after[:15] == before
    clocks = ("600", "802", "900", "997", "1102", "1200", "1297")
    assert Counter(row["graphics_mhz"] for row in after) == dict.fromkeys(clocks, 5) | {"": 8}
    ((spec, provenance),) = (map(json.loads, row) for row in stored(machine, "SELECT spec, provenance FROM sweeps"))
    (entry,) = provenance["history"]
    assert (entry["spec_before"]["repeats"]["min"], spec["repeats"]["min"], entry["added"]["more_repeats"]) == (3, 5, 2)
    assert "has all of that already" in machine.cli("extend", "dgemm", "--repeats", 5, "--clocks", 900).stderr


def example(machine, word):
    """Runs the block of docs/studies.md that has this word, all but its last line, whose words it returns."""
    (block,) = [block for block in blocks(REPOSITORY / "docs/studies.md", "console") if word in block]
    *first, last = (shlex.split(line)[2:] for line in block.splitlines())
    for words in first:
        machine.cli(*words)
    return last


def test_the_manual_s_node_gets_one_report_with_its_worst_card_named(machine):
    fleet = machine.json(*example(machine, "fleet"))
    assert fleet["cards"] == 8 and fleet["spread_pct"] > 5 * fleet["repeat_spread_pct"]
    assert [(card["gpu_uuid"], card["cause"]) for card in fleet["outliers"]] == [("SIM-h100-5", "power")]
    page = (machine.root / "node.html").read_text()
    assert "The worst card is SIM-h100-5" in page and all(card["gpu_uuid"] in page for card in fleet["each"])


def test_the_manual_s_five_applications_get_one_default_and_a_4_kw_plan(machine):
    advice = machine.json(*example(machine, "advise"))
    assert [one["weight"] for one in advice["applications"]] == pytest.approx([1 / 7, 1 / 7, 3 / 7, 1 / 7, 1 / 7])
    assert advice["hold"] == f"sweepctl hold --cap {advice['setting']['power_limit_w']:g}"
    assert advice["energy_saving_pct"] > 0 < advice["slowdown_pct"] <= 5
    assert "dense" in [one["name"] for one in advice["exceptions"]]
    plan = advice["budget"]
    assert sum(part["gpus"] * part["setting"]["power_limit_w"] for part in plan["caps"]) == plan["power_w"] <= 4000
    assert plan["work"] > plan["untouched"]["gpus"] == 5


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_fleet_and_best_read_the_cards_of_several_nodes_through_the_daemon(machine, database_url):
    machine.env["SWEEPCTL_DATABASE_URL"] = database_url
    for name, gpus in (("here", "0,1,2"), ("there", "0,5")):
        machine.cli("run", "--simulate", "h100", "--builtin", "gemm", "--name", name, "--gpus", gpus, "--clocks", 1380)
    engine = sa.create_engine(database_url)
    with engine.begin() as connection:
        connection.execute(sa.text("UPDATE sweeps SET host = 'node2' WHERE name = 'there'"))
    engine.dispose()
    machine.daemon()
    fleet = machine.json("fleet", "here", "there")
    assert fleet["cards"] == 5
    assert [(card["host"], card["gpu_uuid"]) for card in fleet["outliers"]] == [("node2", "SIM-h100-5")]
    assert len(machine.json("best", "here")["cards"]) == 3


def test_the_daemon_extends_every_card_under_today_s_policy_and_reports_a_shift(machine):
    machine.daemon()
    (machine.root / "pause").write_text("0.1")
    job = ["sh", "-c", "echo $TOKEN >> tokens; sleep $(cat pause)"]
    spec = machine.spec(job, gpus="all", sweep=CLOCK, repeats=3, workload={"env": {"TOKEN": "secret"}, "setup": GATED})
    machine.submit(spec)
    assert "once it is done" in machine.cli("extend", "test", "--caps", 400, status=2).stderr
    go(machine)
    first = machine.json("wait", "test")["sweeps"]
    assert sorted(sweep["gpu_indices"] for sweep in first) == [[0], [1]]

    assert "--env TOKEN=" in machine.cli("extend", "test", "--clocks", 1200, status=2).stderr
    machine.configure("[policy]\nmin_graphics_mhz = 800\n")
    assert "policy" in machine.cli("extend", "test", "--clocks", 600, "--env", "TOKEN=secret", status=2).stderr
    assert [sweep["state"] for sweep in machine.client().call("sweeps")] == ["done", "done"]

    (machine.root / "pause").write_text("0.6")
    machine.cli("extend", "test", "--clocks", 1200, "--env", "TOKEN", env={"TOKEN": "secret"})
    for was, now in zip(first, machine.json("wait", "test")["sweeps"], strict=True):
        assert (now["id"], now["gpu_uuid"], now["runs_done"]) == (was["id"], was["gpu_uuid"], 12)
        assert any("The sittings differ" in warning for warning in now["warnings"])
    assert (machine.root / "tokens").read_text().split() == ["secret"] * 24
    assert "secret" not in str(stored(machine, "SELECT spec, provenance FROM sweeps"))
    assert machine.restored() and not any("600, 600" in call for call in machine.calls())


def test_in_the_foreground_a_refused_extension_leaves_the_sweep_done(machine):
    machine.cli("run", machine.spec(sweep=CLOCK))
    extend = ("extend", "test", "--caps", "70%")
    assert "SWEEPCTL_READ_ONLY" in machine.cli(*extend, env={"SWEEPCTL_READ_ONLY": "1"}, status=2).stderr
    machine.set(driver=595)
    assert "--accept-changes" in machine.cli(*extend, status=2).stderr
    assert stored(machine, "SELECT state, runs_done FROM sweeps") == [("done", 2)]
    machine.cli(*extend, "--accept-changes")
    assert sorted(float(row["power_limit_w"] or 0) for row in machine.rows()[2:]) == [0, 0, 455] and machine.restored()


def test_a_run_that_outlasts_the_time_limit_is_given_up(machine):
    began_s = time.monotonic()
    said = machine.cli("run", machine.spec(["sleep", "600"]), "--within", "4s", status=1).stderr
    assert "sweepctl tune" in said and time.monotonic() - began_s < 100
    assert machine.restored() and not machine.workloads()


def test_a_name_controls_all_of_the_newest_study_and_an_id_one_sweep(machine):
    machine.daemon("--simulate", "h100")
    spec = machine.spec(name="night", gpus=[0, 1, 2], schedule={"start_at": "2099-01-01 23:00"})
    older, newer = (machine.cli("submit", spec).stdout.split() for _ in range(2))

    def states(ids):
        return [machine.status(sweep_id)["state"] for sweep_id in ids]

    machine.cli("pause", "night")
    machine.cli("resume", newer[0][:8])
    until(lambda: states(newer) == ["waiting", "paused", "paused"])
    assert "cancel" in machine.cli("delete", "night", "--yes", status=2).stderr
    machine.cli("tag", "night", "trial")
    machine.cli("cancel", "night")
    assert [sweep["state"] for sweep in machine.json("wait", "night", status=1)["sweeps"]] == ["cancelled"] * 3
    assert states(older) == ["waiting"] * 3
    assert {sweep["id"] for sweep in machine.json("status", "--tag", "trial")} == set(newer)


@pytest.mark.parametrize(
    ("database_url", "with_daemon"), [("sqlite", False), ("postgres", True)], indirect=["database_url"]
)
def test_tag_rename_and_delete(machine, database_url, with_daemon):
    machine.env["SWEEPCTL_DATABASE_URL"] = database_url
    job = {"metrics": {"n": {"regex": r"(\d+)"}}}
    kept = machine.json("run", machine.spec(name="kept"))["id"]
    ids = [
        sweep["id"] for sweep in machine.json("run", machine.spec(["echo", "1"], workload=job, gpus="all"))["sweeps"]
    ]
    if with_daemon:
        machine.daemon()

    def files():
        return [path for path in machine.home.rglob("*") if any(sweep_id in str(path) for sweep_id in ids)]

    machine.cli("tag", "test", "paper", "it's")
    assert "is no tag" in machine.cli("tag", "test", "two words", status=2).stderr
    machine.cli("rename", "test", "'; drop")
    assert [sweep["tags"] for sweep in machine.json("status", "'; drop")["sweeps"]] == [["it's", "paper"]] * 2
    assert [sweep["id"] for sweep in machine.json("status", "--tag", "paper", "--gpu", 1)] == ids[1:]

    asked = machine.start("delete", "'; drop", stdin=subprocess.PIPE)
    assert ids[1] in asked.communicate("n\n")[1] and asked.returncode == 1
    assert "--yes" in machine.cli("delete", "'; drop", stdin=subprocess.DEVNULL, status=2).stderr
    assert {path.parent.name for path in files()} >= {"logs", "spool", *ids}
    asked = machine.start("delete", "'; drop", stdin=subprocess.PIPE)
    assert asked.communicate("y\n")[0].count("Deleted") == 2
    assert files() == [] and stored(machine, "SELECT id FROM sweeps") == [(kept,)]
    assert stored(machine, "SELECT DISTINCT sweep_id FROM runs JOIN samples ON run_id = runs.id") == [(kept,)]


@needs_root
def test_only_the_owner_extends_and_only_they_or_root_keep_house(node):  # noqa: F811
    first, second = as_user(node, FIRST), as_user(node, SECOND)
    node.cli("submit", node.spec(["sh", "-c", "id -u >> who; sleep 0.1"]), **first)
    node.cli("wait", "test", **first)
    for words in (["extend", "test", "--repeats", 2], ["rename", "test", "mine"], ["delete", "test", "--yes"]):
        assert "belongs to" in node.cli(*words, status=2, **second).stderr
    assert "only they can extend" in node.cli("extend", "test", "--repeats", 2, status=2).stderr
    node.cli("extend", "test", "--repeats", 2, **first)
    node.cli("wait", "test", **first)
    assert (first["cwd"] / "who").read_text().split() == [str(FIRST)] * 3
    node.cli("delete", "test", "--yes")
    assert node.client().call("sweeps") == []


@pytest.mark.parametrize("command", ["run", "submit"])
def test_all_names_the_cards_that_it_leaves_out(machine, command):
    machine.tool("create", 3)
    machine.fault("*", GPU_IS_LOST, gpu=2)
    machine.configure("[policy]\ngpus = [1, 2]\n")
    if command == "submit":
        machine.daemon()
    done = machine.cli(command, machine.spec(gpus="all"), "--json")
    assert [sweep["gpu_indices"] for sweep in json.loads(done.stdout)["sweeps"]] == [[1]]
    assert "leaves out GPU 0" in done.stderr and "leaves out GPU 2" in done.stderr


def test_a_starter_spec_leaves_the_card_to_the_environment_unless_one_is_named(machine):
    visible = machine.cli("init", "-", env={"CUDA_VISIBLE_DEVICES": "1"}).stdout
    assert "for GPU 1" in visible and "gpus" not in tomllib.loads(visible)
    assert tomllib.loads(machine.cli("init", "-", "--gpu", 1).stdout)["gpus"] == [1]
