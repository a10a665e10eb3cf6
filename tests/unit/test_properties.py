"""Whatever our parsers are given, they answer or refuse clearly. EXAMPLES=20000 makes this a fuzzing run."""

import contextlib
import json

from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator import units
from orchestrator.daemon.queueing import Submission
from orchestrator.errors import InputError, RunFailure
from orchestrator.importing.logs import read_log
from orchestrator.importing.series import summarise
from orchestrator.importing.table import read_table
from orchestrator.spec import model
from orchestrator.spec.rules import LONGEST, Rule
from orchestrator.sweep.jobs.builtin import parse_reply
from orchestrator.validation import validate
from tests.support.simulated import plan_of


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


WORDS = joined(
    "all",
    "max",
    "900",
    "0",
    "1e9",
    ":",
    ",",
    "%",
    "s",
    "h",
    "W",
    "-",
    "{",
    "}",
    "(",
    "*",
    " ",
    "mon",
    "22:00",
    "gemm",
    "\0",
    "²",
)
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), WORDS)
KEYS = st.sampled_from(["from", "to", "step", "min", "n", "regex", "json", "command", "ready", "port", "uid"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)
SECTIONS = {
    "sweep": model.Axes,
    "workload": model.Workload,
    "protocol": model.Protocol,
    "goal": model.Goal,
    "schedule": model.Schedule,
}
PLACES = [
    (section, field.alias or name) for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
]
CELLS = (
    "1",
    "0",
    "250.5",
    "1e308",
    "-3",
    "nan",
    "[N/A]",
    "10:00:01",
    "2027/02/30 ",
    " W",
    ",",
    ",",
    ";",
    "\t",
    '"',
    "\n",
    "\n",
    " ",
    "GPU 0",
)
HEADERS = (
    "",
    "time,pwr\n",
    "index,power.draw [W],energy_mj\n",
    "#Entity POWER TOTEC\n",
    "gpu0;gpu1\n",
    "graphics_mhz,time_s,power_w,n\n",
)
READINGS = st.sampled_from([0.0, 1.0, 2.0, -2.5]) | st.floats(-1e6, 1e6)


def spaced(*parts):
    return st.tuples(*parts).map(" ".join)


def grouped(text):
    return text | text.map("({})".format)


OPERANDS = st.sampled_from(["a", "b", "-a", "0", "1", "2", "0.5"])
COMPARISONS = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
SUMS = st.recursive(
    OPERANDS | st.sampled_from(["a", "b", "unread"]),
    lambda inner: grouped(spaced(inner, st.sampled_from("+-*/"), inner)),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    spaced(SUMS, COMPARISONS, SUMS) | spaced(OPERANDS, COMPARISONS, OPERANDS, COMPARISONS, OPERANDS),
    lambda inner: grouped(spaced(inner, st.sampled_from(["and", "or"]), inner) | inner.map("not {}".format)),
    max_leaves=3,
)


@given(st.sampled_from(PLACES), VALUES)
def test_specs(place, value):
    with contextlib.suppress(InputError):
        spec = plan_of(**{place[0]: ({"command": ["x"]} if place[0] == "workload" else {}) | {place[1]: value}}).spec
        assert validate(model.Spec, json.loads(json.dumps(spec.to_json()))) == spec


@given(SCALARS)
def test_durations(value):
    with contextlib.suppress(ValueError):
        assert 0 <= units.seconds(value) <= units.LONGEST_S


@given(
    joined(
        "a",
        "b",
        "0",
        "9" * 30,
        "'x'",
        "<",
        "==",
        "*",
        "**",
        "/",
        "-",
        " not ",
        " and ",
        "(",
        ")",
        ".",
        "[",
        "\0",
        most=12,
    )
)
def test_any_text_is_a_plain_rule_or_is_refused(text):
    try:
        rule = Rule(text)
    except ValueError:
        return
    assert "[" not in text and "**" not in text
    rule.holds({"a": 1.5, "b": "text"})  # whatever the types, it does not raise


@given(CONDITIONS, READINGS, READINGS)
def test_a_rule_holds_when_python_says_so(text, a, b):
    assume(len(text) <= LONGEST)
    values = {"a": a, "b": b}
    try:
        expected = eval(text, {"__builtins__": {}}, values)
    except (NameError, ZeroDivisionError):
        expected = False
    assert Rule(text).holds(values | {"unread": None}) is expected


@given(st.sampled_from(HEADERS), joined(*CELLS, most=40))
def test_logs_and_tables(tmp_path_factory, header, body):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text(header + body)
    with contextlib.suppress(InputError):
        assert json.dumps([summarise(series).to_json() for series in read_log(path).series], allow_nan=False)
    with contextlib.suppress(InputError):
        assert json.dumps([vars(run) for sweep in read_table(path) for run in sweep.runs], allow_nan=False)


@given(
    st.sampled_from(["ended", "result", "error"]),
    st.dictionaries(st.sampled_from(["start_s", "end_s", "executions", "metrics", "v"]), VALUES),
)
def test_worker_replies(event, fields):
    with contextlib.suppress(RunFailure):
        assert json.dumps(parse_reply(json.dumps({"v": 1, "event": event} | fields).encode()), allow_nan=False)


@given(st.sampled_from(list(Submission.model_fields)), VALUES)
def test_api_requests(key, value):
    with contextlib.suppress(InputError):
        submission = validate(Submission, {"spec": {}, key: value})
        assert submission.cwd.startswith("/") and "\0" not in "".join([submission.cwd, *submission.env.values()])
