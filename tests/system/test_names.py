"""A name means the caller's own newest study, and commands act on all of it."""

import json

from orchestrator.records import Sweep
from orchestrator.store.store import Store
from tests.conftest import needs_root
from tests.support.node import FIRST, LATER, OPEN_TO_USERS, SECOND, User


@needs_root
def test_a_name_is_one_s_own_and_someone_else_s_is_said_to_be_theirs(machine):
    machine.configure(OPEN_TO_USERS)
    machine.daemon("--simulate", "h100")
    for uid, clock_mhz in ((FIRST, 900), (SECOND, 1200)):
        user = User(machine, uid)
        machine.reach("done", user.submit(machine.spec(name="train", sweep={"graphics_mhz": [clock_mhz]})))
        assert user.call("sweeps", "train")["owner"] == str(uid)
    assert User(machine, FIRST).call("sweeps", "train")["owner"] == str(FIRST)

    def best_for(uid):
        return machine.cli("best", "train", "--minimize", "power", "--json", env={"SUDO_UID": str(uid)})

    own, borrowed = best_for(FIRST), best_for(SECOND + 1)
    assert json.loads(own.stdout)["setting"]["graphics_mhz"] == 900 and str(SECOND) not in own.stderr
    assert json.loads(borrowed.stdout)["setting"]["graphics_mhz"] == 1200 and f"{SECOND}'s" in borrowed.stderr


def test_a_name_stops_every_card_of_its_study_and_an_id_only_one(machine):
    machine.tool("create", 3)
    machine.daemon()
    older = machine.submit(machine.spec(name="night", schedule=LATER))
    first = machine.submit(machine.spec(name="night", gpus=[0, 1, 2], schedule=LATER))

    def states():
        return [status["state"] for status in machine.client().call("sweeps", "night", "study")]

    assert older not in machine.cli("pause", first[:-1]).stderr
    assert states() == ["paused", "waiting", "waiting"]
    assert f"go on: {older}." in machine.cli("cancel", "night").stderr
    assert states() == ["cancelled"] * 3 and machine.status(older)["state"] == "waiting"


def test_status_shows_an_unfinished_sweep_behind_any_number_of_newer_ones(machine):
    daemon = machine.daemon("--simulate", "h100")
    waiting = machine.submit(machine.spec(schedule=LATER))
    store = Store(f"sqlite:///{machine.home}/sweepctl.db")
    store.add_sweeps([Sweep(f"s{number:010x}", "newer", "done", created_at=4e9 + number) for number in range(300)])
    store.database.close()
    assert waiting in machine.read("status")
    daemon.terminate()
    daemon.wait()
    assert waiting in machine.read("status")
