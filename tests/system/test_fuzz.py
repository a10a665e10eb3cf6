"""Whatever one user sends to a daemon with little memory, another user's sweep finishes untouched."""

import contextlib
import http.client
import json
import re
import resource

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.conftest import needs_root
from tests.support.fuzz import other_requests, submissions
from tests.support.node import BOTH, FIRST, GATED, OPEN_TO_USERS, SECOND, User
from tests.support.standin import until

MEMORY_CAP_BYTES = 400 << 20
"""For the daemon, and for each process that it starts."""
ANSWERS = (200, 400, 403, 404, 405, 413)
LONGEST_TARGET = 8190
CONFIG = f"{OPEN_TO_USERS}requests_per_s = 10000\n[policy]\nmax_run_dir_mb = 10\n"


def answer_to(user, request):
    with contextlib.closing(http.client.HTTPConnection("sweepctl")) as connection:
        connection.sock = user.connect()
        with contextlib.suppress(BrokenPipeError):  # a refusal can come before all is sent
            connection.request(*request)
        response = connection.getresponse()
        return response.status, response.read()


@needs_root
def test_generated_specs_and_requests_harm_nobody_else(machine):
    machine.configure(CONFIG)
    daemon = machine.daemon()
    resource.prlimit(daemon.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    careless, careful = User(machine, FIRST), User(machine, SECOND)
    job = ["sh", "-c", f"echo >> count; {GATED[2]}"]
    theirs = careful.submit(machine.spec(job, sweep=BOTH, repeats=2))
    machine.wait_until_changed()
    machine.configure(f'{CONFIG}max_run_time = "2s"')  # from now on, no run keeps the other GPU for long
    env = {name: machine.env[name] for name in ("PATH", "STANDIN_STATE")}
    accepted, statuses = [], set()

    @settings(phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.data())
    def send(data):
        recent = [theirs, *(accepted[-3:] + [theirs] * 3)[:3]]
        for strategy in (submissions(careless.folder, env), other_requests(recent)):
            request = data.draw(strategy)
            status, text = answer_to(careless, request)
            statuses.add(status)
            assert status in ANSWERS, text
            if len(request.target) > LONGEST_TARGET:  # the HTTP library answers this itself, in plain text
                assert status == 400
                continue
            answer = json.loads(text)
            assert status == 200 or 0 < len(answer["error"]) < 20_000
            if status == 200 and request[:2] == ("POST", "/v1/sweeps"):
                accepted.extend(sweep["id"] for sweep in answer["sweeps"])
        while len(accepted) > 6:  # so that each gets near the GPU
            answer_to(careless, ("POST", f"/v1/sweeps/{accepted.pop(0)}/cancel", b"{}"))

    send()
    assert {200, 400, 403, 404} <= statuses and accepted
    for sweep in machine.client().call("sweeps"):
        if sweep["id"] != theirs:
            answer_to(careless, ("POST", f"/v1/sweeps/{sweep['id']}/cancel", b"{}"))
    (careful.folder / "go").touch()
    done = machine.reach("done", theirs)
    assert (done["reason"], done["warnings"], (careful.folder / "count").read_text()) == (None, [], "\n" * 4)
    assert [row["verdict"] for row in machine.rows(theirs, "--all")] == ["valid"] * 4
    until(lambda: not machine.journals() and not machine.workloads())
    ping = machine.client().call("ping")
    assert (ping["pid"], ping["problems"], ping["database_problem"], ping["quarantine"]) == (daemon.pid, [], None, {})
    assert machine.restored() and machine.controls(1)["lock_mhz"] == 0
    assert not re.search(r'File ".*/orchestrator/', (machine.root / "daemon.log").read_text())  # no traceback of ours
