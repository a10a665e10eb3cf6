"""Nothing that a release offered has gone, and the home that it made opens whole. Additions are fine."""

import json

import pytest

from orchestrator.errors import InputError
from tests.support.released import answers, interface
from tests.support.released.compare import broken_calls, changed_values, lost_keys, lost_names
from tests.support.released.home import RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=str)


@pytest.fixture
def root(release, tmp_path):
    release.unpack(tmp_path)
    return tmp_path


def test_both_releases_are_pinned():
    assert {"release-595d221", "release-d17dcfd"} <= set(map(str, RELEASES))


@pytest.mark.parametrize("release", [release for release in RELEASES if release.has_leases], ids=str)
def test_its_leases_and_tunings_read_the_same(release, root):
    assert changed_values(release.read_json("stored-leases.json", root), answers.stored_leases(root)) == []
    assert lost_keys(release.read_json("computed-since.json", root), answers.computed_since_leases(root)) == []


@each_release
def test_every_command_keeps_its_flags(release):
    assert lost_names(release.read_json("flags.json"), interface.flags()) == []


@each_release
def test_every_spec_key_and_choice_is_still_known(release, root):
    schema = json.loads(answers.invoke(root, "init --schema"))
    assert lost_names(release.read_json("spec-keys.json"), interface.spec_keys(schema)) == []


@each_release
def test_its_example_specs_still_plan(release, root):
    for name, text in release.read_json("specs.json").items():
        (root / name).write_text(text)
        card = name.removesuffix(".toml")[-4:] if name.endswith("100.toml") else "h100"
        assert json.loads(answers.invoke(root, f"plan {root / name} --simulate {card} --json"))["runs"] > 0


@each_release
def test_every_configuration_key_is_still_accepted(release, root):
    every_key = release.read("config.toml", root)
    plan = "plan --simulate h100 --builtin gemm --json"
    (root / "home/config.toml").write_text(every_key)
    assert json.loads(answers.invoke(root, plan))["runs"] > 0
    (root / "home/config.toml").write_text("never_released = 1\n" + every_key)
    with pytest.raises(InputError, match="never_released"):  # so the file is indeed read
        answers.invoke(root, plan)


@each_release
def test_python_names_take_the_same_calls(release, root):
    assert broken_calls(release.read_json("python.json"), interface.python_names(answers.load(root, "finished"))) == []
    names = interface.constants() | interface.errors() | interface.header_functions()
    assert lost_names(release.read_json("names.json"), names) == []


@each_release
def test_what_it_stored_reads_the_same(release, root):
    assert changed_values(release.read_json("stored.json", root), answers.stored(root)) == []


@each_release
def test_exported_columns_keep_their_order(release, root):
    """Scripts cut a CSV file by position."""
    line = "export finished --format csv"
    columns = list(release.read_json("stored.json")[line][0])
    assert answers.invoke(root, line).splitlines()[0].split(",")[: len(columns)] == columns


@each_release
def test_computed_answers_keep_their_keys_and_types(release, root):
    assert lost_keys(release.read_json("computed.json", root), answers.computed(root)) == []


@each_release
def test_unfinished_sweeps_show_as_they_were_left(release, root):
    states = {status["name"]: status["state"] for status in json.loads(answers.invoke(root, "status --all --json"))}
    assert states.keys() == {*answers.FINISHED, *answers.UNFINISHED}
    assert {states[name] for name in answers.FINISHED} == {"done"}
    assert {states[name] for name in ("paused", "unsaved")} == {"paused"}
    assert {states[name] for name in ("killed", "queued", "later")} <= {"queued", "waiting"}


def test_the_comparisons_see_losses_and_allow_additions():
    then = {"runs": [{"time_s": 1.5, "error": None}], "notes": ["a note"]}
    grown = {"runs": [{"time_s": 1.5, "error": None, "new": 1}], "notes": ["a note"], "more": 1}
    assert lost_keys(then, grown) == changed_values(then, grown) == []
    assert lost_keys(then, {"runs": [{"time_s": 2, "error": "x"}], "notes": []}) == []
    for runs in ([], [{"time_s": 1.5}], [{"time_s": "1.5", "error": None}], [{"time_s": None, "error": None}]):
        assert lost_keys(then, then | {"runs": runs}) and changed_values(then, then | {"runs": runs})
    capped = {"setting": {"power_limit_w": 400}}
    assert lost_keys(capped, {"setting": {"power_limit_w": None}}) == []
    assert lost_keys(capped, {"setting": {}}) and lost_keys(capped, {"setting": {"power_limit_w": "400"}})
    assert lost_names({"run": ["-p"], "db": []}, {"run": ["--param"]}) == ["db is gone", "run: -p is gone"]
    a, b = ({"name": name, "positional": True, "optional": False} for name in "ab")
    assert broken_calls({"f": [a]}, {"f": [a, b | {"optional": True}]}) == []
    for now in ({}, {"f": None}, {"f": [b]}, {"f": [a, b]}, {"f": [b | {"optional": True}, a]}):
        assert broken_calls({"f": [a]}, now)
