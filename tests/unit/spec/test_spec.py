import codecs
import json
from dataclasses import replace

import jsonschema
import pytest

from orchestrator import units
from orchestrator.errors import InputError
from orchestrator.gpu.simulated import cards
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT
from orchestrator.spec.load import parse_document, read_document
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import make_plan
from orchestrator.spec.rules import Rule
from orchestrator.spec.starter import json_schema, starter
from orchestrator.validation import validate
from tests.conftest import REPOSITORY
from tests.support.simulated import plan_of


@pytest.mark.parametrize(
    ("axis", "clocks"),
    [
        ([900, 905, "1.2GHz", "1200 mhz"], [900, 1200]),
        ({"from": 1700, "to": "max", "step": 105}, [1695, 1800, 1905]),
        ("max:1900:40", [1905, 1935, 1980]),
        ({"from": 1950}, [1950, 1965, 1980]),
        ("min,MAX", [345, 1980]),
        ("all", list(range(345, 1981, 15))),
    ],
)
def test_clocks_snap_and_duplicates_go(axis, clocks):
    assert [setting.graphics_mhz for setting in plan_of("h100", sweep={"graphics_mhz": axis}).settings] == clocks


def test_clocks_snap_at_each_memory_clock_and_together_uses_the_common_range():
    first, second = cards.survey("h100")[:2]
    first.clocks_mhz[1593], second.max_limit_w = [345, 900], 500
    spec = Spec.model_validate(
        {"sweep": {"graphics_mhz": [1500], "memory_mhz": "all", "power_limit_w": "max"}, "workload": {"command": ["x"]}}
    )
    assert make_plan(spec, [first, second]).settings == [(900, 1593, 500), (1500, 2619, 500)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"graphic_mhz": [900]}}, "sweep.graphic_mhz: unknown key. Did you mean 'graphics_mhz'"),
        ({"settle": "1s"}, r"belongs under \[protocol\]"),
        ({"sweep": {"graphics_mhz": [2500]}}, "2500 is outside the 135 to 1380"),
        ({"sweep": {"power_limit_w": [100]}}, "100 is outside the 125 to 250"),
        ({"sweep": {"power_limit_w": "10%"}}, r"10% \(25\) is outside the 125 to 250"),
        ({"sweep": {"graphics_mhz": "70%"}}, "is not a clock"),
        ({"sweep": {"power_limit_w": "125:250:1e-9"}}, "more than 100,000"),
        ({"sweep": {"graphics_mhz": "all", "params": {"n": {"from": 1, "to": 1000}}}}, "167,000 points"),
        ({"sweep": {"params": {"precison": ["fp32"]}}}, "Did you mean 'precision'"),
        ({"sweep": {"params": {"precision": ["fp8"]}}}, "one of fp64"),
        ({"sweep": {"params": {"n": [100_000]}}}, "needs 223.5 GiB"),
        ({"sweep": {"params": {"energy_j": [1]}}}, "already a column"),
        ({"goal": {"max_slowdown": 0.05}}, "with its sign"),
        ({"goal": {"maximize": "gflop"}}, "Did you mean 'gflops'"),
        ({"workload": {"command": ["x", "{bacth}"], "params": {"batch": 1}}}, "Did you mean 'batch'"),
        ({"workload": {"command": "a | b"}}, "no shell runs this"),
        ({"workload": {"command": ["x"], "valid_if": ["__import__('os').getpid() > 0"]}}, "not a plain comparison"),
        ({"workload": {"command": ["x"], "metrics": {"a": {"regex": r"\d+"}}}}, "needs a group"),
        ({"repeats": 0}, "repeats: give a whole number"),
        ({"schedule": {"window": "funday 1:00-2:00"}}, "not a day"),
        ({"schedule": {"timezone": "Berlin"}}, "not a time zone"),
    ],
)
def test_refusals_name_the_key_and_the_remedy(keys, message):
    with pytest.raises(InputError, match=message):
        plan_of(**keys)


@pytest.mark.parametrize(
    ("axis", "limits_w"), [("70%", [490]), ("50%:100%:25%", [350, 525, 700]), (["min", "99.5%"], [200, 696.5])]
)
def test_a_cap_may_be_a_share_of_the_limit_found(axis, limits_w):
    plan = plan_of("h100", sweep={"power_limit_w": axis})
    assert plan.values(POWER_LIMIT) == limits_w
    assert validate(Spec, plan.spec.to_json()) == plan.spec


def test_max_stops_at_the_highest_reachable_clock_and_a_number_may_pass_it():
    gpu = replace(cards.survey("h100")[0], reachable_mhz=1730)

    def plan(axis):
        return make_plan(Spec.model_validate({"sweep": {"graphics_mhz": axis}, "workload": {"command": ["x"]}}), [gpu])

    assert plan({"from": 1710}).values(GRAPHICS_CLOCK) == [1710, 1725, 1740] and not plan("all").warnings[1:]
    assert plan([1980]).values(GRAPHICS_CLOCK) == [1980] and "has not passed 1740 MHz" in plan([1980]).warnings[0]


def test_an_unsupported_mechanism_is_refused():
    with pytest.raises(InputError, match="cannot lock"):
        plan_of("p100", sweep={"graphics_mhz": "all", "mechanism": "lock"})


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h 30m", 5400), ("2 Minutes", 120), ("20ms", 0.02), (3, 3), ("1e-3s", 0.001)]
)
def test_durations(text, seconds):
    assert units.seconds(text) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("rule", "holds"),
    [("0 < a / b <= 0.5", True), ("not a > 0 or b == 2", True), ("a / (b - 2) > 0", False), ("gone < 1", False)],
)
def test_rules(rule, holds):
    assert Rule(rule).holds({"a": 1, "b": 2, "gone": None}) is holds


@pytest.mark.parametrize(
    "saved",
    [
        lambda t: codecs.BOM_UTF8 + t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-16"),
        lambda t: t.encode("cp1252"),
    ],
)
def test_a_spec_as_windows_saves_it(tmp_path, saved):
    (tmp_path / "a.toml").write_bytes(saved('name = "für"\nrepeats = 2\n'))
    assert read_document(tmp_path / "a.toml") == {"name": "für", "repeats": 2}


@pytest.fixture(scope="module")
def validator():
    schema = json_schema()
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


@pytest.mark.parametrize("path", sorted((REPOSITORY / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_examples_fit_the_schema_and_survive_the_trip_through_json(path, validator):
    data = read_document(path)
    validator.validate(data)
    spec = validate(Spec, data)
    assert validate(Spec, json.loads(json.dumps(spec.to_json()))) == spec


def test_the_published_schema_is_current():
    """By its keys, since releases of pydantic word the rest differently."""

    def keys(schema):
        return {section["title"]: sorted(section["properties"]) for section in (schema, *schema["$defs"].values())}

    assert keys(json.loads((REPOSITORY / "docs/spec.schema.json").read_text())) == keys(json_schema())


@pytest.mark.parametrize("model", cards.CARDS)
def test_the_starter_spec_plans(model):
    assert plan_of(model, **parse_document(starter(cards.survey(model)[0]), "starter")).adaptive


def test_a_command_too_long_to_split_quickly_is_refused():
    with pytest.raises(InputError, match="over the limit of 128 KiB"):
        plan_of(workload={"command": "x" * 1_500_000})
