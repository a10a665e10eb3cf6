import json

import pytest

from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.records import State
from orchestrator.store.spool import DAEMON, DAEMON_AWAY, DamagedError, Spool
from orchestrator.store.tickets import StateChange
from tests.support.tickets import tickets_of


def file_of(ticket, tmp_path):
    return tmp_path / "spool" / f"{ticket.id}.json"


def test_a_ticket_comes_back_as_it_was_saved_and_only_its_owner_can_read_it(spool, new_ticket, tmp_path):
    ticket = new_ticket(sweep={"graphics_mhz": [900]}, schedule={"window": "22:00-07:00", "on_end": ["true"]})
    ticket.wanted, ticket.tied_to = StateChange(State.PAUSED, "why"), ProcessId(7, 1.5)
    spool.save(ticket)
    loaded = spool.load(ticket.id)
    assert json.dumps(loaded.to_json()) == json.dumps(ticket.to_json())
    assert (loaded.wanted.state, loaded.tied_to.pid, loaded.timing) == (State.PAUSED, 7, ticket.timing)
    assert file_of(ticket, tmp_path).stat().st_mode & 0o077 == 0


def test_a_foreground_sweep_s_environment_is_not_written(spool, new_ticket):
    ticket = new_ticket(foreground=True)
    spool.save(ticket)
    assert spool.load(ticket.id).identity.env == {} and ticket.identity.env == {"TOKEN": "hunter2"}


def test_a_file_that_is_cut_short_or_lacks_a_part_is_named_and_spoils_no_other(spool, new_ticket, tmp_path):
    whole, ticket = new_ticket(), new_ticket()
    spool.save(whole)
    spool.save(ticket)
    path = file_of(ticket, tmp_path)
    text, data = path.read_bytes(), json.loads(path.read_text())
    wrong = [{"gpus": []}, {"spec": {}}, {"state": "odd"}, {"identity": None}, {"provenance": 1}]
    cut = [text[:length] for length in range(0, len(text), 499)]
    for content in [*cut, b"\0" * len(text), b"\xff", b"[]", *(json.dumps(data | part).encode() for part in wrong)]:
        path.write_bytes(content)
        with pytest.raises(DamagedError, match=f"{path} is damaged"):
            spool.load(ticket.id)
    assert [readable.id for readable in spool.readable()] == [whole.id]


def test_a_reference_is_never_a_path(spool, new_ticket):
    ticket = new_ticket()
    spool.save(ticket)
    assert spool.load(f"../spool/{ticket.id}") is None


def test_a_running_sweep_is_running_only_while_its_supervisor_lives(spool, new_ticket):
    queued, attended = new_ticket(), new_ticket(foreground=True)
    queued.state = attended.state = State.RUNNING
    with spool.claim(DAEMON), spool.claim(attended.id):
        assert spool.claim(DAEMON) is None
        assert [spool.status_from_outside(ticket).state for ticket in (queued, attended)] == [State.RUNNING] * 2
    assert spool.status_from_outside(queued).reason == DAEMON_AWAY
    assert spool.status_from_outside(attended).state == State.PAUSED


def test_not_restored_is_corrected_once_the_journal_is_gone(spool, new_ticket):
    ticket = new_ticket()
    ticket.state, ticket.cause, ticket.unrestored = State.FAILED, "The runner died.", {"gpu": "it is NOT restored"}
    status = spool.status_from_outside(ticket)
    assert status.reason == "The runner died. Its GPU could not be put back at once, and has been since."
    assert status.quarantined == []


def test_a_key_gives_the_same_id_on_one_node_and_another_on_the_next(spool, tmp_path):
    elsewhere = Spool(Home.at(tmp_path / "other"))
    first, again, other = (tickets_of(where, key="nightly")[0].id for where in (spool, spool, elsewhere))
    assert first == again != other
