"""One user's mistake stays theirs: it neither stops the daemon nor harms another's sweep."""

import contextlib
import resource
import time

import psutil
import pytest

from orchestrator.daemon.connections import MOST_PER_USER
from orchestrator.errors import DeniedError, InputError
from orchestrator.processes import alive
from orchestrator.sweep.scheduling.hook import MOST_AT_ONCE
from tests.conftest import needs_root
from tests.support.node import BOTH, FIRST, GATED, LATER, OPEN_TO_USERS, SECOND, User, clock_time, go
from tests.support.standin import until

PAST_A_LIMIT = {
    "closes as it opens": {"schedule": {"window": "24:00-00:00"}},
    "after the year 2200": {"schedule": {"start_at": "9999-12-31 23:59", "timezone": "America/New_York"}},
    "limit of 128 KiB": {"workload": {"params": {"text": "x" * 1_500_000}}},
    "limit of 32 MiB": {"workload": {"params": {"text": "x" * 5000}}, "sweep": {"params": {"n": {"from": 1, "to": 99_999}}}},
    "100,000": {"sweep": {"params": {name: {"from": 1, "to": 1000} for name in "abc"}}},
    "limit of 4 MiB": {"workload": {"env": {f"N{n}": "\x01" * 100_000 for n in range(3)}}, "sweep": {"params": {name: {"from": 1e15, "to": 1e15 + 90_000} for name in "ab"}}},
    "limit of 2 MiB": {"workload": {"env": {"TEXT": "x" * (2 << 20)}}},
    "384 MiB": {"workload": {"metrics": {f"m{n}": {"regex": f"((a{{999}}){{999}}{n})"} for n in range(200)}}},
    "schedule.priority": {"schedule": {"priority": 101}},
}  # fmt: skip


def test_what_is_past_a_limit_is_refused_and_what_is_just_within_it_runs(machine):
    daemon = machine.daemon()
    for limit, keys in PAST_A_LIMIT.items():
        with pytest.raises(InputError, match=limit):
            machine.submit(machine.spec(**keys))
    assert machine.client().call("sweeps") == []
    longest = {f"text{n}": "x" * 131_000 for n in range(12)}
    machine.submit(
        machine.spec(["sh", "-c", "echo ${#0} > length; sleep 0.1", "{text0}"], workload={"params": longest})
    )
    machine.reach("done")
    assert (machine.root / "length").read_text() == "131000\n" and daemon.poll() is None


def test_values_that_postgres_refuses_are_no_outage(machine, postgres_server):
    machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    machine.daemon()
    incompressible = "".join(f"{number * 2654435761 % 2**32:x}" for number in range(600))
    workload = {"metrics": {"rate": {"regex": r"rate=(\S+)", "take": "sum"}}}
    job = ["sh", "-c", "echo rate=1e308; echo rate=1e308; sleep 0.1"]
    texts = [incompressible + ending for ending in "ab"]
    machine.submit(machine.spec(job, "infinite", workload, gpus=[1]))
    machine.submit(machine.spec(name="long", sweep={"params": {"text": texts}}))
    machine.reach("done", "long")
    machine.reach("failed", "infinite", reason="rate")
    assert sorted(row["text"] for row in machine.rows("long")) == texts
    assert machine.client().call("ping")["database_problem"] is None


@needs_root
def test_idle_connections_cost_only_their_owner(machine):
    machine.configure(OPEN_TO_USERS)
    daemon = machine.daemon()
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (256, 256))
    careless, careful = User(machine, FIRST), User(machine, SECOND)
    with contextlib.ExitStack() as stack:
        kept = stack.enter_context(careful.connect())
        idle = []
        for number in range(1050):
            idle.append(stack.enter_context(careless.connect()))
            if len(idle) > MOST_PER_USER:
                with idle.pop(0) as oldest:
                    assert oldest.recv(1) == b"", number
        machine.reach("done", careful.submit(machine.spec(sweep=BOTH)))
        kept.sendall(b"GET /v1/ping HTTP/1.0\r\n\r\n")
        assert b" 200 " in kept.recv(100) and careless.call("ping")["pid"] == daemon.pid


@needs_root
def test_each_user_s_queue_is_bounded_in_bytes_and_in_priority(machine):
    machine.configure(f"{OPEN_TO_USERS}[policy]\nmax_priority = 0")
    machine.daemon()
    greedy, modest = User(machine, FIRST), User(machine, SECOND)
    machine.submit(machine.spec(GATED))
    until(machine.workloads)
    first = modest.submit(machine.spec())
    answer = greedy.call("sweeps", body=greedy.body(machine.spec(schedule={"priority": 100})))
    assert "allows at most 0" in answer["warnings"][0]
    large = greedy.body(machine.spec(gpus=[0, 1], schedule=LATER)) | {"env": {"TEXT": "x" * 2_000_000}}
    for _ in range(16):
        greedy.call("sweeps", body=large)
    with pytest.raises(DeniedError, match="limit of 64 MiB"):
        greedy.call("sweeps", body=large)
    modest.submit(machine.spec(schedule=LATER))
    go(machine)
    assert machine.reach("done", first)["ended_at"] < machine.reach("done", answer["sweeps"][0]["id"])["ended_at"]


def test_end_commands_take_turns_and_leave_nothing_behind(machine):
    machine.daemon("--simulate", "h100")
    script = "setsid env -i sleep 600 & echo $! >> children; until test -e go; do sleep 0.05; done"
    spec = machine.spec(schedule=LATER | {"on_end": ["sh", "-c", script]})
    sweeps = [machine.submit(spec) for _ in range(MOST_AT_ONCE + 1)]
    for sweep in sweeps:
        machine.client().call("sweeps", sweep, "cancel", body={})
    children = machine.root / "children"
    until(lambda: children.exists() and len(children.read_text().split()) >= MOST_AT_ONCE)
    assert len(machine.processes("orchestrator.sweep.scheduling.hook")) == MOST_AT_ONCE
    go(machine)
    for sweep in sweeps:
        until(lambda id=sweep: "on_end ended with status 0" in machine.client().call("sweeps", id, "log")["text"])
    living = {process.pid for process in psutil.process_iter() if alive(process)}
    assert living.isdisjoint(map(int, children.read_text().split()))


def test_a_run_longer_than_its_window_is_reported_and_then_given_up(machine):
    machine.daemon()
    machine.submit(machine.spec(name="first", schedule=LATER))  # a daemon's first submission takes longest
    opens = int(time.time()) + 2
    windows = [
        f"{clock_time(opens + start - time.time())}-{clock_time(opens + start + 4 - time.time())}" for start in (0, 5)
    ]
    machine.submit(machine.spec(GATED, sweep=BOTH, schedule={"window": windows, "timezone": "UTC"}))
    assert "thrown away" in until(lambda: machine.status()["warnings"])[0]
    machine.reach("failed", reason="Widen schedule.window")
    assert machine.restored()
