"""Holds, leases, sweeps, policy and other owners in any order, on a card that does at once what it is told."""

import os
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.errors import SweepctlError
from orchestrator.gpu import journal, lock_signs, probe, standing, undoing
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Controls, GpuError, GpuState
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.layers import AsFound, effective
from orchestrator.gpu.recovery import keep_here
from orchestrator.hardware import GpuInfo
from orchestrator.holds import keeper
from orchestrator.holds.keeper import Caller, HoldKeeper
from orchestrator.holds.records import HoldRequest, HoldTerms
from orchestrator.paths import Home
from orchestrator.records import Setting
from orchestrator.spec import gate
from orchestrator.spec.policy import Site, knob_values

UUID = "GPU-0000"
CLOCKS_MHZ = list(range(345, 1981, 15))
CALLER = Caller.this_process()


class Card:
    def __init__(self, **described):
        self.limit_w, self.lock, self.busy, self.reach_mhz = 650, None, True, 1980
        self.raised_to_w = []
        self._described = {"application_clocks_mhz": [2619, 1980], "persistence": True} | described
        self.open()

    def open(self):
        """As a new process finds it."""
        info = GpuInfo(0, UUID, "Model", "580", {2619: CLOCKS_MHZ}, 2619, 200, 700, 700, self.limit_w)
        info = replace(info, **self._described)
        self.info = journal.without_temporary_changes(info, journal.own_values(info))
        return self

    def write(self, control, value):
        if control == "power_limit":
            before_w, self.limit_w = self.limit_w, value[0] / 1000
            self.raised_to_w += [self.limit_w] * (self.limit_w > before_w)
        else:
            self.lock = value

    def controls(self):
        return Controls({"power_limit": (round(1000 * self.limit_w),)}, None)

    def state(self):
        low_mhz, high_mhz = self.lock or (345, 1980)
        clock_mhz = min(high_mhz, self.reach_mhz) if self.busy else low_mhz
        return GpuState(0, 100, clock_mhz, 2619, 50, 100 * self.busy, 0)

    def clients(self):
        return []


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(lock_signs, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(keeper, "FOLLOW_TIMEOUT_S", 0)
    monkeypatch.setattr(undoing, "end_marked", lambda token: None)
    monkeypatch.setattr(os, "fsync", lambda fd: None)


class Node:
    """The product's keeper, gate and custody over one card, beside a plain model of what they should come to."""

    def __init__(self, folder, monkeypatch, rng):
        self.card, self.rng, self.home = Card(), rng, Home.at(folder)
        self.driver_is_late, self.skipped_s = False, 0
        self.custody = self.setting = None
        self.own_w, self.own_lock_mhz = 650, None
        self.standing_w, self.timed_w, self.policy_w = None, [], 700
        self.set_policy()
        self.keeper = HoldKeeper(self.home, self.site)
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + self.skipped_s)
        monkeypatch.setattr(probe, "full_survey", lambda *_: probe.Survey([self.surveyed()]))
        monkeypatch.setattr(probe, "keep", lambda uuids, lock, _: [keep_here(self.opened(), lock)])

    def opened(self):
        if self.driver_is_late:
            raise GpuError("no driver yet")
        return self.card.open()

    def surveyed(self):
        return standing.with_hold(standing.with_found_lock(self.opened()))

    def set_policy(self):
        self.home.config.write_text(f"[policy]\nhold_users = [{CALLER.uid}]\nmax_power_limit_w = {self.policy_w}\n")
        self.site = Site(self.home.config)

    def some_setting(self):
        cap_w, clock_mhz = self.rng.randrange(200, 651, 50), self.rng.randrange(600, 1800, 150)
        return self.rng.choice([Setting(None, None, cap_w), Setting(clock_mhz), Setting(clock_mhz, None, cap_w)])

    def hold(self):
        setting, duration_s = self.some_setting(), self.rng.choice([None, 100, 200])
        self.keeper.place([HoldRequest(UUID, setting.to_json())], HoldTerms(duration_s), CALLER)
        if duration_s is None:
            self.standing_w = setting.power_limit_w
        else:
            self.timed_w.append((time.time() + duration_s, setting.power_limit_w))

    def release(self):
        self.keeper.release(None, CALLER)
        self.standing_w, self.timed_w = None, []

    def let_time_pass(self):
        self.skipped_s += 70

    def lease_or_sweep(self):
        setting, is_sweep = self.some_setting(), self.rng.random() < 0.3
        gate.admit(gate.Demand([self.surveyed()], knob_values([setting]), through_daemon=True), self.site.config)
        if self.custody is None:
            self.journal = Journal(UUID)
            self.custody = Custody(
                self.opened(), self.journal, "a-sweeps-token" if is_sweep else None, ranged=not is_sweep
            )
        self.setting = setting
        self.custody.apply(setting)

    def end(self):
        if self.custody:
            self.custody.restore()
            self.custody.release()
        self.custody = self.setting = None

    def kill_and_restore(self):
        if self.custody:
            if self.rng.random() < 0.5:
                self.lower_limit()
            undoing.recover(self.opened(), self.journal, 0)
            self.journal.unlock()
        self.custody = self.setting = None

    def change_policy(self):
        self.policy_w = self.rng.choice([400, 500, 700])
        self.set_policy()
        self.restart()
        if self.custody:
            self.setting = self.site.config.policy.lowered(self.setting, [self.surveyed()])
            self.custody.apply(self.setting)

    def restart(self):
        self.keeper = HoldKeeper(self.home, self.site)

    def lower_limit(self):
        """To a value that none of ours can be, since a write that changes nothing cannot be seen."""
        self.card.limit_w = self.own_w = self.rng.randrange(210, int(self.own_w) + 1, 50)

    def lock(self):
        """Under any lock of ours, since a busy card shows only its lowest."""
        if (high_mhz := self.card.state().graphics_mhz) > 600:
            self.own_lock_mhz = max(set(range(525, 1800, 150)) & set(range(high_mhz - 70)))
            self.card.lock = (self.own_lock_mhz, self.own_lock_mhz)

    def boot_with_a_late_driver(self):
        self.end()
        for record in journal.journal_folder().iterdir():
            record.unlink()
        self.card.limit_w, self.card.lock, self.own_w, self.own_lock_mhz = 650, None, 650, None
        self.card.raised_to_w.clear()
        self.restart()
        self.driver_is_late = True
        self.keeper.publish()
        self.keeper.check()
        self.driver_is_late = False
        self.lease_or_sweep()

    def settle(self):
        self.keeper.check()
        if self.custody and (self.custody.hold_has_changed or self.custody.is_disturbed()):
            self.custody.apply(self.setting)

    def allowed_w(self):
        held_w = [self.standing_w, *(cap_w for until, cap_w in self.timed_w if until > time.time())]
        ours_w = [cap_w for cap_w in [*held_w, self.setting and self.setting.power_limit_w] if cap_w]
        return min([self.own_w, *ours_w, *([self.policy_w] if ours_w else [])])


STEPS = ["hold", "lease_or_sweep"] * 3 + [
    "release",
    "let_time_pass",
    "end",
    "kill_and_restore",
    "change_policy",
    "restart",
    "lower_limit",
    "lock",
    "boot_with_a_late_driver",
]


@pytest.mark.parametrize("seed", [*range(40), 63, 130, 141])
def test_no_cap_passes_the_layers_and_the_card_ends_as_its_last_owner_left_it(tmp_path, monkeypatch, seed):
    node = Node(tmp_path, monkeypatch, rng := random.Random(seed))
    done = []
    for step in rng.choices(STEPS, k=40):
        done.append(step)
        node.card.raised_to_w.clear()
        try:
            getattr(node, step)()
        except SweepctlError as refusal:
            assert refusal.exit_status == 2, done
        node.settle()
        assert max([node.card.limit_w, *node.card.raised_to_w]) <= node.allowed_w(), done
        assert node.card.state().graphics_mhz <= (node.own_lock_mhz or 1980), done
    node.end()
    node.release()
    assert (node.card.limit_w, node.card.lock and node.card.lock[1]) == (node.own_w, node.own_lock_mhz), done
    assert journal.journalled_uuids() == [] and node.keeper.holdings().holds == []


@pytest.mark.parametrize(
    ("busy", "lock", "seen"),
    [(False, (1200, 1200), (1200, 1200)), (True, (1200, 1200), (345, 1200)), (False, None, None), (True, None, None)],
)
def test_a_lock_shows_on_an_empty_card_and_on_a_busy_one(busy, lock, seen):
    card = Card()
    card.busy, card.lock = busy, lock
    assert lock_signs.lock_seen(card) == seen


@pytest.mark.parametrize("described", [{"application_clocks_mhz": None}, {"name": "NVIDIA RTX A6000"}])
def test_a_card_that_cannot_reach_its_top_is_not_locked(described):
    card = Card(**described)
    card.reach_mhz = 1740
    assert lock_signs.lock_seen(card) is None


class Woken(Card):
    """Empty, and kept at a raised clock for a while after a visit, as an H200 is for 2 s."""

    def __init__(self, monkeypatch, clock_mhz, awake_s):
        super().__init__()
        self.busy, self.clock_mhz, self.awake_s = False, clock_mhz, awake_s
        monkeypatch.setattr(lock_signs, "time", self)

    def sleep(self, seconds):
        self.awake_s -= seconds

    def state(self):
        return super().state()._replace(graphics_mhz=self.clock_mhz) if self.awake_s > 0 else super().state()


@pytest.mark.parametrize("awake_s", [2.1, 10])
def test_a_card_that_a_visit_has_woken_is_left_with_no_lock(monkeypatch, awake_s):
    card, told = Woken(monkeypatch, 870, awake_s), []
    custody = Custody(card, Journal(UUID), None, report=told.append)
    assert bool(told) == (awake_s > lock_signs.EMPTY_SIGN_S)
    card.sleep(awake_s)
    custody.apply(Setting(1500))
    assert card.lock == (1500, 1500)
    custody.restore()
    custody.release()
    assert card.lock is None


def test_a_dead_holder_s_ceiling_that_lingers_on_the_empty_card_is_lifted(monkeypatch):
    card = Woken(monkeypatch, 1200, awake_s=0)
    Custody(card, dead := Journal(UUID), None, ranged=True).apply(Setting(1200))
    card.awake_s = 2.1
    assert undoing.recover(card, dead, 0, lambda: None)
    assert card.lock is None


def test_a_limit_that_is_lowered_and_given_back_during_a_lease_is_followed_both_ways():
    card = Card()
    custody = Custody(card, Journal(UUID), None)
    custody.apply(setting := Setting(power_limit_w=500))
    for outside_w, leased_w in ((250, 250), (600, 500)):
        card.limit_w = outside_w
        assert custody.is_disturbed()
        custody.apply(setting)
        assert card.limit_w == leased_w
    custody.restore()
    custody.release()
    assert card.limit_w == 600


def test_memory_at_its_top_clock_is_not_locked():
    gpu = GpuInfo(0, UUID, "Model", "580", {7001: [210], 14001: [210]})
    locks = [effective(gpu, AsFound({}), {}, {"memory_lock": (7001, mhz)})["memory_lock"] for mhz in (7001, 14001)]
    assert locks == [(7001, 7001), None]
