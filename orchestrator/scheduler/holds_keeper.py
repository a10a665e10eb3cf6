"""Making each GPU agree with the holds on file. Release, expiry, a restart and a reboot take one path."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.errors import DeniedError, InputError, SweepctlError, UnavailableError
from orchestrator.gpu import probe, standing
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.holding import Keeping, KeepReport
from orchestrator.gpu.journal import Journal
from orchestrator.paths import Home
from orchestrator.records import Json, Setting
from orchestrator.scheduler import gate
from orchestrator.scheduler.holds import Hold, HoldFiles, Holdings, HoldState, HoldStatus
from orchestrator.scheduler.site import Site
from orchestrator.scheduler.spool import Spool
from orchestrator.spec.one_setting import in_flags, one_setting
from orchestrator.spec.policy import knob_values
from orchestrator.users import user_name

CLAIM = "holds"
CLAIM_PATIENCE_S = 40.0
"""Longer than a look at a hung GPU takes by default, and shorter than a client waits."""
RETRY_S = 5.0
"""After a failure, as when the driver loads later in the boot than the daemon."""
IN_USE = "a sweep or lease has the GPU"
log = logging.getLogger("sweepctl")


@dataclass(frozen=True)
class Caller:
    uid: int
    gids: list[int]


@dataclass(frozen=True)
class Wish:
    """A hold that is asked for."""

    gpu: int | str
    setting: Json
    """As `one_setting` takes it."""
    sweep: str | None = None


class HoldKeeper:
    """Every method may wait for the driver, except `holdings` and `is_due`."""

    def __init__(self, home: Home, site: Site) -> None:
        self._files, self._spool, self._site = HoldFiles(home), Spool(home), site
        self._source = str(self._files.folder.resolve())
        self._cards: dict[str, GpuInfo] = {}
        """As they are beneath their holds."""
        self._troubles: dict[str, str] = {}
        self._suspended: dict[str, str] = {}
        self._in_use: set[str] = set()
        """GPUs that must change once they are free."""
        self._renewed: set[str] = set()
        self._policy = site.config.policy
        self._due_s = 0.0
        self._next_expiry_at: float | None = None

    def _stands(self, hold: Hold) -> bool:
        now = standing.read_quietly(hold.gpu_uuid)
        return now.source == self._source and now.setting == hold.setting

    def _status(self, hold: Hold) -> HoldStatus:
        uuid = hold.gpu_uuid
        trouble = IN_USE if uuid in self._in_use else self._troubles.get(uuid)
        if hold.over:
            return HoldStatus(hold, HoldState.ENDING, trouble)
        if uuid in self._suspended:
            return HoldStatus(hold, HoldState.SUSPENDED, self._suspended[uuid])
        return HoldStatus(hold, HoldState.HELD if self._stands(hold) and not trouble else HoldState.UNSET, trouble)

    def holdings(self) -> Holdings:
        on_file = self._files.read()
        statuses = [self._status(hold) for hold in sorted(on_file.holds.values(), key=lambda hold: hold.gpu)]
        return Holdings(statuses, list(on_file.damaged.values()))

    def is_due(self) -> bool:
        return (
            time.monotonic() >= self._due_s
            or (self._next_expiry_at is not None and time.time() >= self._next_expiry_at)
            or self._site.config.policy is not self._policy
            or any(not Journal(uuid).is_locked() for uuid in list(self._in_use))
        )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Among the daemon's threads, and any `hold` or `release` that root began while the daemon was away."""
        deadline_s = time.monotonic() + CLAIM_PATIENCE_S
        while (claim := self._spool.claim(CLAIM)) is None:
            if time.monotonic() > deadline_s:
                raise UnavailableError("Another change to the holds still waits for the driver. Try again shortly.")
            time.sleep(0.05)
        with claim:
            yield

    def _check_right(self, caller: Caller, replaced: Hold | None = None) -> None:
        if not self._site.config.policy.may_hold(caller.uid, caller.gids):
            raise DeniedError(
                f"Site policy does not let {user_name(caller.uid)} make or release holds. Use sudo, ask to be in "
                "hold_users or hold_groups, or apply the setting to one job with `sweepctl exec`."
            )
        if replaced is not None and replaced.uid == 0 and caller.uid != 0:
            raise DeniedError(f"{replaced.gpu} is held by root, so only root may change or release its hold.")

    def _admit(self, hold: Hold, card: GpuInfo) -> None:
        # Root's own hold too is the daemon's to set again, so it is judged as the daemon would.
        self._check_right(Caller(hold.uid, hold.gids))
        with in_flags():
            gate.admit(gate.Demand([card], knob_values([hold.setting]), through_daemon=True), self._site.config)

    def _keep(self, settings: Mapping[str, Setting | None]) -> list[KeepReport]:
        config = self._site.config
        if not settings:
            return []
        return probe.keep(settings, self._source, config.policy.return_lock_mhz, config.driver_timeout_s)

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

    def _wanted(self, holds: Mapping[str, Hold]) -> tuple[dict[str, Setting], dict[str, str]]:
        """What should stand on each GPU that can be judged, and why the others cannot."""
        current = {uuid: hold for uuid, hold in holds.items() if not hold.over}
        troubles, wanted, suspended = self._survey(list(current)), {}, {}
        for uuid in current.keys() - troubles.keys():
            try:
                self._admit(current[uuid], self._cards[uuid])
                wanted[uuid] = current[uuid].setting
            except InputError as refusal:
                suspended[uuid] = str(refusal)
                if self._suspended.get(uuid) != suspended[uuid]:
                    log.warning("the hold on %s is suspended: %s", uuid, refusal)
        self._suspended = suspended
        return wanted, troubles

    def _our_standing(self) -> dict[str, Setting]:
        records = {uuid: standing.read_quietly(uuid) for uuid in standing.recorded_uuids()}
        return {uuid: record.setting for uuid, record in records.items() if record.source == self._source}

    def _note(self, reports: Sequence[KeepReport], wanted: Mapping[str, Setting], troubles: dict[str, str]) -> None:
        for report in reports:
            uuid, setting = report.uuid, wanted[report.uuid]
            if report.state == Keeping.FAILED:
                troubles[uuid] = report.message
            elif report.state == Keeping.CHANGED:
                log.info("%s is %s", uuid, "no longer held" if setting.untouched else f"held at {setting}")
            elif report.state == Keeping.RENEWED and uuid not in self._renewed:
                log.warning("%s seemed to have lost its hold of %s, and it was set again", uuid, setting)
        for uuid, trouble in troubles.items():
            if self._troubles.get(uuid) != trouble:
                log.error("the hold on %s cannot be kept: %s", uuid, trouble)
        self._renewed = {report.uuid for report in reports if report.state == Keeping.RENEWED}
        self._troubles = troubles

    def _settle(self) -> None:
        on_file, stands = self._files.read(), self._our_standing()
        self._policy = self._site.config.policy
        wanted, troubles = self._wanted(on_file.holds)
        wanted |= dict.fromkeys(stands.keys() - {*wanted, *troubles, *on_file.damaged}, Setting())
        # Whoever has a GPU in custody keeps its hold in force meanwhile.
        self._note(
            self._keep({uuid: one for uuid, one in wanted.items() if not Journal(uuid).is_locked()}), wanted, troubles
        )
        stands = self._our_standing()
        self._in_use = {uuid for uuid, setting in wanted.items() if setting != stands.get(uuid, Setting())} - {
            *troubles
        }
        expiries_at = []
        for uuid, hold in on_file.holds.items():
            if hold.over and uuid not in stands:
                self._files.remove(uuid)
            elif hold.expires_at is not None and not wanted.get(uuid, Setting()).untouched:
                expiries_at.append(hold.expires_at)
        self._next_expiry_at = min(expiries_at, default=None)
        period_s = self._site.config.hold_check_period_s
        self._due_s = time.monotonic() + (min(period_s, RETRY_S) if troubles else period_s)

    def check(self) -> None:
        self._due_s, self._next_expiry_at = time.monotonic() + RETRY_S, None  # in case this look fails
        with self._alone():
            self._settle()

    def _draft(self, wish: Wish, card: GpuInfo, caller: Caller, duration_s: float | None, told: list[str]) -> Hold:
        setting, now = one_setting(wish.setting, [card], told.append), time.time()
        if setting.untouched:
            raise InputError("A hold needs a setting. Give --clock, --memory, --cap or --best.")
        if card.refusal:
            raise DeniedError(f"{card} cannot be changed: {card.refusal}.")
        if card.persistence is False:
            told.append(
                f"Persistence mode is off on {card}, so the driver drops the setting whenever the GPU is idle, and a "
                "job may start without it. Start nvidia-persistenced."
            )
        expires_at = None if duration_s is None else now + duration_s
        hold = Hold(
            card.uuid, str(card), setting, caller.uid, caller.gids, user_name(caller.uid), now, expires_at, wish.sweep
        )
        self._admit(hold, card)
        return hold

    def _make_stand(self, holds: Sequence[Hold]) -> None:
        """The files are written last, so after a kill the next look puts the earlier holds back."""
        reports = self._keep({hold.gpu_uuid: hold.setting for hold in holds})
        for hold, report in zip(holds, reports, strict=True):
            if report.state == Keeping.BUSY:
                raise InputError(
                    f"{hold.gpu} is busy with a sweep or lease: {report.message}. `sweepctl status` shows which. "
                    "Wait for it, or pause the sweep or cancel the lease, and try again."
                )
            if report.state == Keeping.FAILED:
                raise InputError(report.message)
        for hold in holds:
            self._files.save(hold)
            log.info("%s holds %s at %s", hold.owner, hold.gpu_uuid, hold.setting)

    def place(self, wishes: Sequence[Wish], duration_s: float | None, caller: Caller) -> Holdings:
        """All of them, or none. A hold takes the place of the whole of a GPU's earlier one."""
        self._check_right(caller)
        found = probe.full_survey(self._site.config.driver_timeout_s, [wish.gpu for wish in wishes])
        told: list[str] = []
        with self._alone():
            earlier, holds = self._files.read().holds, {}
            for wish in wishes:
                card = standing.beneath_hold(*found.chosen([wish.gpu]))
                self._check_right(caller, earlier.get(card.uuid))
                holds[card.uuid], self._cards[card.uuid] = self._draft(wish, card, caller, duration_s, told), card
            try:
                self._make_stand(list(holds.values()))
            except SweepctlError:
                self._settle()
                raise
            for uuid in holds:
                self._troubles.pop(uuid, None)
                self._suspended.pop(uuid, None)
                self._in_use.discard(uuid)
            self._due_s = 0.0
        return Holdings([self._status(hold) for hold in holds.values()], told)

    def _named(self, gpus: Sequence[int | str] | None, on_file: set[str]) -> list[str]:
        """A whole UUID needs no driver, so the hold of a card that has been taken out can be released."""
        if gpus is None:
            return sorted(on_file)
        others = [gpu for gpu in gpus if gpu not in on_file]
        present = probe.survey(self._site.config.driver_timeout_s, others) if others else []
        return sorted(on_file & {*gpus, *(gpu.uuid for gpu in present)})

    def release(self, gpus: Sequence[int | str] | None, caller: Caller) -> Holdings:
        """Of these GPUs, or of all. One that is in use is put back as soon as it is free."""
        self._check_right(caller)
        with self._alone():
            on_file = self._files.read()
            uuids = self._named(gpus, {*on_file.holds, *on_file.damaged})
            ended = [replace(on_file.holds[uuid], expires_at=time.time()) for uuid in uuids if uuid in on_file.holds]
            for hold in ended:
                self._check_right(caller, hold)
            for uuid in on_file.damaged.keys() & uuids:
                if caller.uid != 0:
                    raise DeniedError(f"{on_file.damaged[uuid]} It may be root's, so only root may do that.")
                self._files.remove(uuid)
            for hold in ended:
                self._files.save(hold)
                log.info("%s releases %s", user_name(caller.uid), hold.gpu_uuid)
            self._settle()
            left = self._files.read().holds
        statuses = [
            self._status(hold) if hold.gpu_uuid in left else HoldStatus(hold, HoldState.RELEASED) for hold in ended
        ]
        return Holdings(statuses, [])
