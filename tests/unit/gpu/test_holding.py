"""What stands on a GPU, and how custody returns to it, on a simulated card."""

import contextlib

import pytest

from orchestrator.errors import DeniedError
from orchestrator.gpu import journal as journals
from orchestrator.gpu import standing
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import GpuError
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.recovery import KeepState, keep_here
from orchestrator.gpu.undoing import recover
from orchestrator.gpu.writes import undo_for
from orchestrator.records import Setting
from tests.unit.gpu.test_custody import RecordingGpu

SOURCE = "/holds"
HELD = Setting(graphics_mhz=1200, power_limit_w=400)
FOUND_MW = (650_000,)


class Killed(BaseException):
    pass


class Card(RecordingGpu):
    """It remembers its lock, which no real card tells."""

    lock = None

    def write(self, control, value):
        super().write(control, value)
        if control == "graphics_lock":
            self.lock = value

    @property
    def now(self):
        return self.controls().values["power_limit"], self.lock


@pytest.fixture
def gpu():
    gpu = Card()
    gpu.meddle("power_limit", FOUND_MW)
    return gpu


def keep(gpu, setting, source=SOURCE):
    standing.want(gpu.info.uuid, standing.Wanted(source, setting))
    return keep_here(gpu, None)


def test_a_hold_stays_without_a_journal_and_its_release_returns_to_what_was_first_found(gpu):
    assert keep(gpu, HELD).state == KeepState.CHANGED
    assert gpu.now == ((400_000,), (345, 1200)) and journals.journalled_uuids() == []
    keep(gpu, Setting(power_limit_w=500))
    assert gpu.now == ((500_000,), None)
    keep(gpu, Setting())
    assert gpu.now == (FOUND_MW, None) and standing.read(gpu.info.uuid) == standing.HeldSetting()


@pytest.mark.parametrize("dies", [False, True])
def test_custody_returns_to_the_hold_and_so_does_a_restore_after_its_death(gpu, dies):
    keep(gpu, HELD)
    journal = Journal(gpu.info.uuid)
    custody = Custody(gpu, journal, None)
    custody.apply(Setting(graphics_mhz=900, power_limit_w=300))
    if dies:
        recover(gpu, journal, 0)
        journal.unlock()
    else:
        custody.apply(Setting())
        custody.release()
    assert gpu.now == ((400_000,), (345, 1200)) and journals.journalled_uuids() == []


def test_a_held_cap_is_the_ceiling_and_the_printed_way_back_leads_to_the_hold(gpu):
    keep(gpu, HELD)
    custody = Custody(gpu, Journal(gpu.info.uuid), None)
    custody.apply(Setting(power_limit_w=401))
    assert gpu.now[0] == (400_000,) and custody.is_overruled
    custody.release()
    described = standing.with_hold(gpu.info)
    assert described.ceiling_w == 400 and standing.beneath_hold(described).power_limit_w == 650
    assert undo_for(described, ["graphics_lock"]) == {"graphics_lock": (345, 1200)}


def test_a_hold_is_set_again_only_when_it_was_lost(gpu):
    keep(gpu, HELD)
    gpu.calls.clear()
    assert keep(gpu, HELD).state == KeepState.UNCHANGED and gpu.calls == []
    gpu.write("power_limit", (700_000,))
    gpu.write("graphics_lock", None)
    assert keep(gpu, HELD).state == KeepState.RENEWED and gpu.now == ((400_000,), (345, 1200))


def test_a_gpu_in_custody_or_held_by_another_installation_is_left_alone(gpu):
    keep(gpu, HELD)
    with pytest.raises(DeniedError, match="another installation"):
        keep(gpu, Setting(), source="/other")
    custody = Custody(gpu, Journal(gpu.info.uuid), None)
    assert keep(gpu, Setting()).state == KeepState.BUSY
    custody.release()
    assert gpu.now == ((400_000,), (345, 1200))


def test_a_change_that_fails_half_way_leaves_the_earlier_hold(gpu, monkeypatch):
    keep(gpu, HELD)
    write = gpu.write

    def no_other_lock(control, value):
        if value == (345, 900):
            raise GpuError("no")
        write(control, value)

    monkeypatch.setattr(gpu, "write", no_other_lock)
    assert keep(gpu, Setting(graphics_mhz=900, power_limit_w=300)).state == KeepState.FAILED
    assert gpu.now == ((400_000,), (345, 1200)) and standing.read(gpu.info.uuid).setting == HELD


@pytest.mark.parametrize("new", [Setting(graphics_mhz=900), Setting(power_limit_w=300), Setting()])
@pytest.mark.parametrize("step", range(9))
def test_after_a_kill_at_any_write_the_card_agrees_with_the_record(gpu, monkeypatch, new, step):
    keep(gpu, HELD)
    steps = iter(range(step))

    def until_killed(action):
        def act(*arguments):
            if next(steps, None) is None:
                raise Killed
            return action(*arguments)

        return act

    with monkeypatch.context() as patch:
        for owner, name in ((gpu, "write"), (standing, "write"), (Journal, "write"), (Journal, "remove")):
            patch.setattr(owner, name, until_killed(getattr(owner, name)))
        with contextlib.suppress(Killed):
            keep(gpu, new)
    recover(gpu, Journal(gpu.info.uuid), 0)
    record = standing.read(gpu.info.uuid)
    assert record.setting in (HELD, new)
    assert gpu.now == (record.writes.get("power_limit", FOUND_MW), record.writes.get("graphics_lock"))


def test_a_limit_that_an_update_has_put_out_of_range_returns_to_the_highest_left(gpu):
    keep(gpu, HELD)
    gpu.info.max_limit_w = 600
    assert keep(gpu, Setting()).state == KeepState.CHANGED and gpu.now == ((600_000,), None)
