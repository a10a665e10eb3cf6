"""Making each GPU agree with the holds on file. Release, expiry, a restart and a reboot take one path."""

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from orchestrator.errors import DeniedError, InputError, SweepctlError, UnavailableError
from orchestrator.gpu import probe, standing
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.layers import stacked
from orchestrator.gpu.recovery import KeepReport, KeepState
from orchestrator.hardware import GpuInfo
from orchestrator.holds.records import (
    Hold,
    HoldFiles,
    Holdings,
    HoldRequest,
    HoldState,
    HoldStatus,
    HoldTerms,
    OnFile,
    uuid_in,
)
from orchestrator.holds.totals import Card, Draws, levelled, next_caps_w
from orchestrator.knobs import GRAPHICS_LOCK, POWER_LIMIT
from orchestrator.paths import Home
from orchestrator.records import Setting
from orchestrator.spec import gate
from orchestrator.spec.nights import next_opening, weekly_hours
from orchestrator.spec.policy import Site, knob_values
from orchestrator.spec.settings import in_flags, one_setting
from orchestrator.store.spool import Spool
from orchestrator.users import Caller, user_name

CLAIM = "holds"
CLAIM_TIMEOUT_S = 40.0
"""Longer than a look at a hung GPU takes by default, and shorter than a client waits."""
RETRY_S = 5.0
"""After a failure, as when the driver loads later in the boot than the daemon."""
FOLLOW_TIMEOUT_S = 10.0
"""How long `hold` and `release` wait for a lease to follow them, or for a sweep to give way."""
SHARE_PERIOD_S = 4.0
"""How often a total's shares are looked at."""
LOWERING_S = 3.5
"""A lower cap is given this long to be set and enforced, before its watts go to another card."""
USUAL_NIGHT_HOURS = 16
"""A longer window that runs past midnight may have its ends the wrong way round."""
log = logging.getLogger("sweepctl")


def _surprises(hold: Hold, replaced: Hold | None, card: GpuInfo) -> Iterator[str]:
    """Where the card is not simply at the hold that was just made."""
    cap_w, clock_mhz = hold.setting.power_limit_w, hold.setting.graphics_mhz
    if cap_w and card.ceiling_w and card.ceiling_w < cap_w:
        yield f"{card} stays at {card.ceiling_w:g} W while a lower limit is in force."
    if clock_mhz and (now_mhz := card.held.get(GRAPHICS_LOCK.name, [clock_mhz])[-1]) != clock_mhz:
        yield f"{card} stays at {now_mhz} MHz while a timed hold, or someone else's lock, is in force."
    if cap_w is None and replaced and replaced.setting.power_limit_w:
        yield f"The hold that this replaces had a cap of {replaced.setting.power_limit_w:g} W. Add --cap to keep it."


def _doubts_about(terms: HoldTerms) -> Iterator[str]:
    """It raises for a hold that would never be in force."""
    now = time.time()
    if terms.windows and terms.duration_s and next_opening(terms.windows, now, None)[0] >= now + terms.duration_s:
        raise InputError("--for: the hold would end before its window opens. Give a longer time, or leave it out.")
    for text in terms.windows:
        _, opens, closes = weekly_hours([text])[0]
        if closes > timedelta(days=1) and (hours := (closes - opens) / timedelta(hours=1)) > USUAL_NIGHT_HOURS:
            yield f"The window {text} runs past midnight, and lasts {hours:g} hours."


class HoldKeeper:
    """Every method may wait for the driver, except `holdings` and `is_due`."""

    def __init__(self, home: Home, site: Site) -> None:
        self._files, self._spool, self._site = HoldFiles(home), Spool(home), site
        self._source = str(self._files.folder.resolve())
        self._cards: dict[str, GpuInfo] = {}
        """As they are beneath their holds."""
        self._troubles: dict[str, str] = {}
        self._suspended: dict[str, str] = {}
        """Why, by the names of the holds' files."""
        self._in_use: set[str] = set()
        """GPUs that must change, and that someone else has in custody."""
        self._renewed: set[str] = set()
        self._policy = site.config.policy
        self._due_s = 0.0
        self._next_expiry_at: float | None = None
        """Or the next opening or closing of a window."""
        self.draws = Draws()
        self.has_total = False
        """Whether a total is in force, for which `draws` should be kept up."""
        self._share_due_s = 0.0
        self._lowered_s = -math.inf

    def _stands(self, uuid: str) -> bool:
        """Whether what is wanted on the GPU is set."""
        wanted, now = standing.wanted(uuid), standing.read_quietly(uuid)
        return wanted is None or wanted.setting == now.setting

    def _is_kept(self, hold: Hold) -> bool:
        """While a total's watts move, what is wanted is not yet set, and yet no hold is passed."""
        uuid = hold.gpu_uuid
        wanted, now = standing.wanted(uuid), standing.read_quietly(uuid).setting
        if wanted is None or wanted.setting == now:
            return True
        if wanted.even_w is None or wanted.setting != now.with_value(POWER_LIMIT, wanted.setting.power_limit_w):
            return False
        sharers = self._files.read().with_totals([hold]).values() if hold.total_w else [hold]
        caps_w = [standing.read_quietly(one.gpu_uuid).setting.power_limit_w or math.inf for one in sharers]
        return sum(caps_w) <= (hold.total_w or hold.setting.power_limit_w or math.inf)

    def _status(self, name: str, hold: Hold) -> HoldStatus:
        uuid = hold.gpu_uuid
        trouble, is_kept = self._troubles.get(uuid), not hold.over and self._is_kept(hold)
        if uuid in self._in_use and not (is_kept or self._stands(uuid)):
            trouble = f"{Journal(uuid).holder() or 'another process'} has the GPU, and has not given way"
        if hold.over:
            return HoldStatus(hold, HoldState.ENDING, trouble)
        if name in self._suspended:
            return HoldStatus(hold, HoldState.SUSPENDED, self._suspended[name])
        if not hold.is_due:
            return HoldStatus(hold, HoldState.SCHEDULED)
        now = standing.read_quietly(uuid)
        if hold.total_w and now.setting.power_limit_w and not trouble:
            hold = replace(hold, setting=Setting(power_limit_w=now.setting.power_limit_w))
        if trouble or now.source != self._source or not is_kept:
            return HoldStatus(hold, HoldState.UNSET, trouble)
        return HoldStatus(hold, HoldState.HELD)

    def holdings(self) -> Holdings:
        on_file = self._files.read()
        statuses = [self._status(name, hold) for name, hold in on_file.holds.items()]
        return Holdings(sorted(statuses, key=lambda status: status.hold.gpu), list(on_file.damaged.values()))

    def are_shares_due(self) -> bool:
        return self.has_total and time.monotonic() >= self._share_due_s

    def is_due(self) -> bool:
        return (
            time.monotonic() >= self._due_s
            or (self._next_expiry_at is not None and time.time() >= self._next_expiry_at)
            or self._site.config.policy is not self._policy
            or any(self._stands(uuid) or not Journal(uuid).is_locked() for uuid in list(self._in_use))
        )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Among the daemon's threads, and any `hold` or `release` that root began while the daemon was away."""
        deadline_s = time.monotonic() + CLAIM_TIMEOUT_S
        while (claim := self._spool.claim(CLAIM)) is None:
            if time.monotonic() > deadline_s:
                raise UnavailableError("Another change to the holds still waits for the driver. Try again shortly.")
            time.sleep(0.05)
        with claim:
            yield

    def _check_right(self, caller: Caller | Hold, replaced: Hold | None = None) -> None:
        if not self._site.config.policy.may_hold(caller.uid, caller.gids):
            raise DeniedError(
                f"Site policy does not let {user_name(caller.uid)} make or release holds. Use sudo, ask to be in "
                "hold_users or hold_groups, or apply the setting to one job with `sweepctl exec`."
            )
        if replaced is not None and replaced.uid == 0 and caller.uid != 0:
            raise DeniedError(f"{replaced.gpu} is held by root, so only root may change or release its hold.")

    def _admit(self, setting: Setting, card: GpuInfo) -> None:
        # Root's own hold too is the daemon's to set again, so it is judged as the daemon would.
        with in_flags():
            demand = gate.Demand([card], knob_values([setting]), through_daemon=True, is_hold=True)
            gate.admit(demand, self._site.config)

    def _keep(self, uuids: Collection[str]) -> list[KeepReport]:
        """Whoever has a GPU in custody follows its holds meanwhile."""
        config, free = self._site.config, [uuid for uuid in uuids if not Journal(uuid).is_locked()]
        return probe.keep(free, config.policy.return_lock_mhz, config.driver_timeout_s) if free else []

    def _survey(self, uuids: Sequence[str]) -> dict[str, str]:
        """Describe the cards that are new to us. Returns why any could not be."""
        if not (unknown := [uuid for uuid in uuids if uuid not in self._cards]):
            return {}
        try:
            found = probe.full_survey(self._site.config.driver_timeout_s, unknown)
        except SweepctlError as error:
            return dict.fromkeys(unknown, str(error))
        self._cards |= {gpu.uuid: standing.beneath_hold(gpu) for gpu in found.gpus}
        absent = "The GPU is not present. Release the hold if it is gone for good."
        return {uuid: found.problems.get(uuid, absent) for uuid in unknown if uuid not in self._cards}

    def _allowed(self, name: str, hold: Hold) -> Setting:
        """What policy leaves of a hold. One whose card has not answered yet counts as it was made."""
        card = self._cards.get(hold.gpu_uuid)
        try:
            self._check_right(hold)
            setting = hold.setting
            if card is not None:
                card = standing.beneath_hold(card)  # someone else may have moved its own limit since
                setting = self._site.config.policy.lowered(setting, [card])
                self._admit(setting, card)
        except InputError as refusal:
            if self._suspended.get(name) != str(refusal):
                log.warning("the hold on %s is suspended: %s", hold.gpu_uuid, refusal)
            self._suspended[name] = str(refusal)
            return Setting()
        self._suspended.pop(name, None)
        return setting

    def _range_w(self, card: GpuInfo) -> tuple[float, float]:
        """The caps that a card's share of a total may take."""
        policy = self._site.config.policy
        if card.min_limit_w is None or card.power_limit_w is None:
            raise InputError(f"--total: {card} has no power limit that can be set. Name the others with --gpus.")
        low_w = max(card.min_limit_w, policy.min_power_limit_w or 0.0)
        return low_w, max(low_w, min(card.power_limit_w, policy.max_power_limit_w or math.inf))

    def _sharer(self, hold: Hold, is_allowed: bool, others: Setting) -> Card:
        """One that has not answered yet keeps to its even share."""
        uuid, even_w = hold.gpu_uuid, hold.setting.power_limit_w or 0.0
        card = self._cards.get(uuid) and standing.beneath_hold(self._cards[uuid])
        stands, wanted = standing.read_quietly(uuid), standing.wanted(uuid)
        unheld_w = (card.power_limit_w if card else None) or even_w
        in_force_w = max(setting.power_limit_w or unheld_w for setting in (stands.setting, (wanted or stands).setting))
        low_w, high_w = self._range_w(card) if card and uuid not in self.draws.swept else (even_w, even_w)
        high_w = min(high_w, others.power_limit_w or math.inf)
        need_w = self.draws.need_w(uuid, in_force_w, time.monotonic())
        return Card(min(low_w, high_w), high_w, in_force_w, need_w, uuid in self._troubles or not is_allowed)

    def _layers(self, on_file: OnFile) -> tuple[dict[str, list[Setting]], dict[str, list[Setting]]]:
        """By UUID, the holds in force: with each total's next step, and for a total's cards also with even shares."""
        layers: dict[str, list[Setting]] = defaultdict(list)
        totals: dict[tuple[float, float], list[tuple[Hold, bool]]] = defaultdict(list)
        for name, hold in on_file.holds.items():
            if hold.is_due and hold.total_w:
                totals[hold.total_w, hold.created_at].append((hold, not self._allowed(name, hold).untouched))
            elif hold.is_due:
                layers[hold.gpu_uuid].append(self._allowed(name, hold))
        now_s, self.has_total, even = time.monotonic(), bool(totals), dict[str, list[Setting]]()
        for (total_w, _), holds in sorted(totals.items()):
            cards = {
                hold.gpu_uuid: self._sharer(hold, is_allowed, stacked(layers[hold.gpu_uuid]))
                for hold, is_allowed in holds
            }
            caps_w = next_caps_w(total_w, cards, may_raise=now_s - self._lowered_s > LOWERING_S)
            if any(caps_w[uuid] < card.in_force_w and not card.is_stuck for uuid, card in cards.items()):
                self._lowered_s = now_s
            for hold in (hold for hold, is_allowed in holds if is_allowed):
                even.setdefault(hold.gpu_uuid, list(layers[hold.gpu_uuid])).append(hold.setting)
                layers[hold.gpu_uuid].append(Setting(power_limit_w=float(caps_w[hold.gpu_uuid])))
        self._share_due_s = now_s + SHARE_PERIOD_S
        return layers, even

    def _publish(self, on_file: OnFile) -> tuple[dict[str, Setting], dict[str, str]]:
        """Put on record what should stand on each GPU. Returns that, and why it cannot be for the others."""
        records = {uuid: standing.wanted(uuid) or standing.read_quietly(uuid) for uuid in standing.recorded_uuids()}
        uuids = {uuid for uuid, record in records.items() if record.source == self._source}
        uuids |= {hold.gpu_uuid for hold in on_file.holds.values()}
        wanted, troubles, (layers, even) = {}, {}, self._layers(on_file)
        for uuid in uuids - {*map(uuid_in, on_file.damaged)}:
            setting = stacked(layers[uuid])
            try:
                standing.want(uuid, standing.Wanted(self._source, setting, stacked(even.get(uuid, ())).power_limit_w))
                wanted[uuid] = setting
            except (SweepctlError, OSError) as error:
                troubles[uuid] = str(error)
        return wanted, troubles

    def publish(self) -> None:
        """With no call to the driver, see that whoever takes a GPU from now on sets its holds first."""
        on_file = self._files.read()
        if any(standing.wanted(hold.gpu_uuid) is None for hold in on_file.holds.values()):
            self._publish(on_file)

    def _note(self, reports: Sequence[KeepReport], wanted: Mapping[str, Setting], troubles: dict[str, str]) -> None:
        for report in reports:
            uuid, setting = report.uuid, wanted[report.uuid]
            if report.state == KeepState.FAILED:
                troubles[uuid] = report.message
            elif report.state == KeepState.CHANGED:
                log.info("%s is %s", uuid, "no longer held" if setting.untouched else f"held at {setting}")
            elif report.state == KeepState.RENEWED and uuid not in self._renewed:
                log.warning("%s seemed to have lost its hold of %s, and it was set again", uuid, setting)
        for uuid, trouble in troubles.items():
            if self._troubles.get(uuid) != trouble:
                log.error("the hold on %s cannot be kept: %s", uuid, trouble)
        self._renewed = {report.uuid for report in reports if report.state == KeepState.RENEWED}
        self._troubles = troubles

    def _settle(self) -> None:
        on_file, self._policy, began_at = self._files.read(), self._site.config.policy, time.time()
        absences = self._survey(sorted({hold.gpu_uuid for hold in on_file.holds.values() if not hold.over}))
        wanted, troubles = self._publish(on_file)
        due = [uuid for uuid, setting in wanted.items() if not setting.untouched or not self._stands(uuid)]
        self._note(self._keep({*due} - {*absences}), wanted, absences | troubles)
        self._in_use = {uuid for uuid in wanted if not self._stands(uuid)} - {*self._troubles}
        expiries_at = []
        for name, hold in on_file.holds.items():
            expiries_at += [edge for edge in hold.hours(began_at) if began_at < edge < math.inf]
            if hold.expires_at is not None and hold.expires_at > began_at:
                expiries_at.append(hold.expires_at)
            elif hold.over and self._stands(hold.gpu_uuid):
                self._files.remove(name)
        self._next_expiry_at = min(expiries_at, default=None)
        period_s = self._site.config.hold_check_period_s
        self._due_s = time.monotonic() + (min(period_s, RETRY_S) if self._troubles else period_s)

    def _settle_and_wait(self) -> None:
        self._settle()
        deadline_s = time.monotonic() + FOLLOW_TIMEOUT_S
        while self._in_use and time.monotonic() < deadline_s:
            time.sleep(0.05)
            if self.is_due():
                self._settle()

    def move_shares(self) -> None:
        """Shares seldom move, so the cards are looked at only if they have: that starts a process."""
        self._share_due_s = time.monotonic() + SHARE_PERIOD_S
        with self._alone():
            wanted, _ = self._publish(self._files.read())
            if not all(map(self._stands, wanted.keys() - self._troubles.keys())):
                self._settle()

    def check(self) -> None:
        self._due_s, self._next_expiry_at = time.monotonic() + RETRY_S, None  # in case this look fails
        with self._alone():
            self._settle()

    def _draft(
        self, asked_hold: HoldRequest, card: GpuInfo, caller: Caller, terms: HoldTerms, now: float, told: list[str]
    ) -> Hold:
        setting = one_setting(asked_hold.setting, [card], told.append)
        if setting.untouched:
            raise InputError("A hold needs a setting. Give --clock, --memory, --cap or --best.")
        if card.refusal:
            raise DeniedError(f"{card} cannot be changed: {card.refusal}.")
        if card.persistence is False:
            told.append(
                f"Persistence mode is off on {card}, so the driver drops the setting whenever the GPU is idle, and a "
                "job may start without it. Start nvidia-persistenced."
            )
        expires_at = None if terms.duration_s is None else now + terms.duration_s
        self._admit(setting, card)
        return Hold(
            card.uuid,
            str(card),
            setting,
            caller.uid,
            caller.gids,
            user_name(caller.uid),
            now,
            expires_at,
            asked_hold.sweep,
            list(terms.windows),
            terms.total_w,
        )

    def _even_shares(self, total_w: float, cards: Sequence[GpuInfo], told: list[str]) -> list[HoldRequest]:
        ranges_w = list(map(self._range_w, cards))
        if total_w < (least_w := sum(low_w for low_w, _ in ranges_w)):
            raise InputError(
                f"--total: {total_w:g} W is less than these {len(cards)} GPUs can be capped at. "
                f"The least that is possible is {least_w:g} W."
            )
        if total_w >= (most_w := sum(high_w for _, high_w in ranges_w)):
            told.append(f"These {len(cards)} GPUs' limits add up to {most_w:g} W, so this total holds nothing back.")
        shares_w = levelled(total_w, ranges_w)
        return [HoldRequest(card.uuid, {POWER_LIMIT.name: cap_w}) for card, cap_w in zip(cards, shares_w, strict=True)]

    def _make_stand(self, holds: Sequence[Hold], earlier: OnFile) -> None:
        try:
            for hold in holds:
                self._files.save(hold.file_name, hold)
            self._settle_and_wait()
            if failure := next(filter(None, (self._troubles.get(hold.gpu_uuid) for hold in holds)), None):
                raise InputError(failure)
        except SweepctlError:
            for name in (hold.file_name for hold in holds):
                if name in earlier.holds:
                    self._files.save(name, earlier.holds[name])
                else:
                    self._files.remove(name)
            self._settle_and_wait()
            raise
        for hold in holds:
            log.info("%s holds %s at %s", hold.owner, hold.gpu_uuid, hold.setting)

    def place(self, requests: Sequence[HoldRequest], terms: HoldTerms, caller: Caller) -> Holdings:
        """All of them, or none. A plain hold takes the standing one's place, and any other lies over that."""
        self._check_right(caller)
        found = probe.full_survey(self._site.config.driver_timeout_s, [asked_hold.gpu for asked_hold in requests])
        told = list(_doubts_about(terms))
        with self._alone():
            earlier, holds, now = self._files.read(), {}, time.time()
            self._keep([gpu.uuid for gpu in found.gpus if earlier.of(gpu.uuid)])  # to learn what others have set
            if terms.total_w:
                cards = found.chosen([asked_hold.gpu for asked_hold in requests])
                requests = self._even_shares(terms.total_w, list(map(standing.beneath_hold, cards)), told)
            for asked_hold in requests:
                card = standing.beneath_hold(*found.chosen([asked_hold.gpu]))
                for other in earlier.of(card.uuid).values():
                    self._check_right(caller, other)
                holds[card.uuid], self._cards[card.uuid] = self._draft(asked_hold, card, caller, terms, now, told), card
            replaced = [earlier.holds[hold.file_name] for hold in holds.values() if hold.file_name in earlier.holds]
            sharers = earlier.with_totals(hold for hold in replaced if not hold.over).values()
            if left_out := next((hold for hold in sharers if hold.gpu_uuid not in holds), None):
                raise InputError(
                    f"--total: this would end the total of {left_out.total_w:g} W, and leave {left_out.gpu} with none. "
                    "Name that GPU too, or first run `sweepctl release --total`."
                )
            self._make_stand(list(holds.values()), earlier)
        for uuid, hold in holds.items():
            if hold.is_due and not hold.total_w:
                told += _surprises(hold, earlier.holds.get(hold.file_name), standing.with_hold(self._cards[uuid]))
        return Holdings([self._status(hold.file_name, hold) for hold in holds.values()], told)

    def _named(self, gpus: Sequence[int | str] | None, on_file: set[str]) -> list[str]:
        """A whole UUID needs no driver, so the hold of a card that has been taken out can be released."""
        if gpus is None:
            return sorted(on_file)
        others = [gpu for gpu in gpus if gpu not in on_file]
        present = probe.survey(self._site.config.driver_timeout_s, others) if others else []
        return sorted(on_file & {*gpus, *(gpu.uuid for gpu in present)})

    def release(
        self, gpus: Sequence[int | str] | None, caller: Caller, windows: Sequence[str] = (), only_totals: bool = False
    ) -> Holdings:
        """The holds of these GPUs, or of all. With `windows`, only those for just these hours."""
        self._check_right(caller)
        with self._alone():
            on_file = self._files.read()
            uuids = self._named(gpus, {*map(uuid_in, [*on_file.holds, *on_file.damaged])})
            ended = {name: hold for uuid in uuids for name, hold in on_file.of(uuid).items()}
            if windows:
                other_windows = sorted({", ".join(hold.windows) for hold in ended.values() if hold.windows})
                ended = {name: one for name, one in ended.items() if weekly_hours(one.windows) == weekly_hours(windows)}
                if other_windows and not ended:
                    raise InputError(f"--window: no hold has just these hours. There are: {'; '.join(other_windows)}.")
            if only_totals:
                ended = {name: hold for name, hold in ended.items() if hold.total_w}
            ended |= on_file.with_totals(ended.values())
            for hold in ended.values():
                self._check_right(caller, hold)
            for name in (name for name in on_file.damaged if uuid_in(name) in uuids and not (windows or only_totals)):
                if caller.uid != 0:
                    raise DeniedError(f"{on_file.damaged[name]} It may be root's, so only root may do that.")
                self._files.remove(name)
            for name, hold in ended.items():
                ended[name] = replace(hold, expires_at=time.time())
                self._files.save(name, ended[name])
                log.info("%s releases %s", user_name(caller.uid), hold.gpu_uuid)
            self._settle_and_wait()
            left = self._files.read().holds
        statuses = [
            self._status(name, hold) if name in left else HoldStatus(hold, HoldState.RELEASED)
            for name, hold in ended.items()
        ]
        return Holdings(statuses, [])
