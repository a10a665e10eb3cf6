"""Specs and requests, valid and not, for a daemon on the stand-in.

Values come from fixed lists, so that whatever is accepted runs a harmless command, in its own folder. Keys that name a
port, a URL or another process are left out.
"""

import copy
import json
from typing import NamedTuple
from urllib.parse import quote

from hypothesis import strategies as st

from tests.support.standin import QUICK

LONG, HUGE = "x" * 5000, "x" * 1_500_000
ODD_TEXTS = ["", " ", "\0", "\ud800", "ü\n'\"%s{", "{missing}", "-1", "1e999", "nan", "9" * 400, LONG, HUGE]
ODD_NUMBERS = [0, -1, 1e-320, 1e308, float("inf"), float("nan"), 2**31, 2**63, 10**400]
ODD_SHAPES = [None, True, [], {}, [[]], [None], {"": {}}, [1] * 100_000, json.loads("[" * 200 + "]" * 200)]
ODD = [*ODD_TEXTS, *ODD_NUMBERS, *ODD_SHAPES]
JOBS = [
    ["sleep", "0.1"],
    ["false"],
    ["no-such-program"],
    ["yes"],
    ["sh", "-c", "setsid sleep 600 & echo rate=1e999; sleep 0.1"],
    ["sh", "-c", "head -c 30000000 /dev/zero > {run_dir}/filler"],
]
LIKELY = {
    "name": ["night", "s0", "../x", "a/b?c#d", "x" * 200],
    "gpus": [[1], [0, 1], [1, 1], 7, "all", ["GPU-"], list(range(64))],
    "together": [True],
    "seed": [1],
    "repeats": [2, 10_000, {"min": 2, "max": 3, "precision": "0%"}],
    "sweep.graphics_mhz": [[900], "min:max:15", "600:1800:1e-9", "max"],
    "sweep.memory_mhz": [[1593], "all"],
    "sweep.power_limit_w": [[400], "70%", "200:650:0.01", [700]],
    "sweep.mechanism": ["application", "lock"],
    "sweep.params.n": [[1, "ü"], {"from": 1, "to": 99_999}, {"from": 0, "to": 1e17}, [LONG, LONG + "y"]],
    "sweep.params.m": [{"from": 1, "to": 300}],
    "workload.command": JOBS,
    "workload.setup": JOBS,
    "workload.after_run": JOBS,
    "workload.params.fixed": [LONG, "x" * 131_000],
    "workload.env.VALUE": ["{n}", LONG],
    "workload.cwd": ["missing"],
    "workload.timeout": ["1ms", "1000d"],
    "workload.window": ["active", {"start": "a", "end": "b"}],
    "workload.metrics.rate": [{"regex": r"rate=(\S+)"}, {"regex": "(y+\n?)+$x"}, {"regex": "(a{999}){999}"}, {"json": "a"}],
    "workload.progress": [{"regex": "y"}],
    "workload.valid_if": ["time_s < 1", "1 / 0"],
    "workload.output_limit_mb": [16],
    "protocol.settle": ["1000d"],
    "protocol.sample_period": ["5ms"],
    "protocol.when_busy": ["measure"],
    "goal.minimize": ["edp", "rate"],
    "goal.max_slowdown": ["5%"],
    "search.strategy": ["adaptive"],
    "search.budget": [1, 100],
    "search.within": ["1s", "1000d"],
    "sensors.own": [{"command": ["echo", "1e999"], "period": "50ms"}, {}],
    "schedule.window": ["24:00-00:00", "00:00-00:00:01", "mon-sun", ["23:59-00:01"] * 50],
    "schedule.timezone": ["America/New_York", "Pacific/Kiritimati", "America", "zone.tab"],
    "schedule.start_at": ["9999-12-31 23:59", "0001-01-01 00:00", "2200-12-31 23:59", "24:00"],
    "schedule.stop_by": ["9999-12-31 23:59", "0001-01-01 00:00", "00:00"],
    "schedule.cron": ["* * * * *", "0 0 30 2 *", "@yearly", "*/0 * * * *"],
    "schedule.priority": [100, -100],
    "schedule.on_end": JOBS[:3],
}  # fmt: skip
BESIDE_THE_SPEC = (
    "cwd",
    "env",
    "env.NAME",
    "umask",
    "key",
    "study",
    "tied",
    "accept_changes",
    "run_as",
    "spec",
    "other",
)
ACTIONS = ("pause", "resume", "cancel", "extend", "delete")
VIEWS = ("", "/study", "/record", "/runs", "/log", "/outputs/0-0-0", "/outputs/..%2F..%2Fspool")
QUERY_NAMES = ("limit", "after", "offset", "gpu", "t_us", "user")
NOT_JSON = [b"", b"{", b"\xff\xfe", b"[" * 100_000, b"9" * 100_000, b'{"spec": NaN}', b" " * (3 << 20)]


class Request(NamedTuple):
    method: str
    target: str
    body: bytes = b""

    def __repr__(self):
        return f"{self.method} {self.target[:200]} {self.body[:600]}"


def _put(document, path, value):
    *parents, last = path.split(".")
    for name in parents:
        document = document.setdefault(name, {})
        if not isinstance(document, dict):
            return
    document[last] = copy.deepcopy(value)


def _pick(values):
    """By position, because Hypothesis would hash and print the values themselves."""
    return st.integers(0, len(values) - 1).map(values.__getitem__)


@st.composite
def submissions(draw, folder, env):
    spec = {"gpus": [1], "repeats": 1, "workload": {"command": JOBS[0]}, "protocol": dict(QUICK)}
    body = {"spec": spec, "cwd": str(folder), "env": dict(env)}
    for key in draw(st.lists(st.sampled_from(list(LIKELY)), min_size=1, max_size=4)):
        _put(spec, key, draw(_pick(LIKELY[key])))
    if draw(st.booleans()):
        keys = [*(f"spec.{key}" for key in LIKELY), *BESIDE_THE_SPEC]
        _put(body, draw(st.sampled_from(keys)), draw(_pick(ODD)))
    return Request("POST", "/v1/sweeps", json.dumps(body).encode())


@st.composite
def other_requests(draw, known_ids):
    words = [*known_ids, "sweep", "night", "s", "0", "9" * 30, "²", *ODD_TEXTS[:-1]]
    word = _pick([quote(word, safe="", errors="surrogatepass") for word in words])
    reference, query = draw(word), f"?{draw(st.sampled_from(QUERY_NAMES))}={draw(word)}"
    reads = ["/v1/sweeps", f"/v1/runs/{reference}/samples", f"/v1/{reference}"]
    reads += [f"/v1/sweeps/{reference}{view}" for view in VIEWS]
    if draw(st.booleans()):
        return Request(draw(st.sampled_from(["GET", "GET", "GET", "PUT"])), draw(_pick(reads)) + query)
    writes = ["/v1/sweeps", *(f"/v1/sweeps/{reference}/{action}" for action in ACTIONS)]
    odd_body = json.dumps({draw(st.sampled_from(BESIDE_THE_SPEC)): draw(_pick(ODD))}).encode()
    return Request("POST", draw(_pick(writes)), draw(_pick([b"{}", b"{}", odd_body, odd_body, *NOT_JSON])))
