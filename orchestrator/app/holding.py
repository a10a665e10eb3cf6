"""What `hold` and `release` do: through the daemon if one answers, and otherwise, for root, directly."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.daemon.client import Client
from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu import rights
from orchestrator.paths import SYSTEM_ROOT, Home
from orchestrator.scheduler.holds import HoldFiles, Holdings, HoldState

if TYPE_CHECKING:  # `status` loads this module, and must stay quick
    from orchestrator.scheduler.holds_keeper import Caller, HoldKeeper, Wish

Wanted = list[int | str] | None
Warn = Callable[[str], None]
DAEMON_AWAY = "No daemon is running. Until one is, a hold does not expire, and is not set again if it is lost."


def _keeper(home: Home) -> "HoldKeeper":
    from orchestrator.scheduler.holds_keeper import HoldKeeper
    from orchestrator.scheduler.site import Site

    return HoldKeeper(home, Site(home.config))


def _caller() -> "Caller":
    from orchestrator.scheduler.holds_keeper import Caller

    return Caller(os.geteuid(), sorted({os.getegid(), *os.getgroups()}))


def _refuse_if_read_only(uuids: Iterable[str]) -> None:
    """The caller's environment binds what the daemon does for them, too."""
    if reason := next(filter(None, map(rights.forbidden, uuids)), None):
        raise DeniedError(f"{reason.partition('. ')[0]}.")


def _ask(client: Client, *parts: str, body: object) -> Holdings:
    return Holdings.from_json(client.call("holds", *parts, body=body))


def current(home: Home | None = None) -> Holdings:
    """The node's holds. Those who cannot reach the daemon read its files."""
    home = home or Home.find()
    if client := Client.find(home):
        return Holdings.from_json(client.call("holds"))
    if not os.environ.get("SWEEPCTL_HOME") and os.access(SYSTEM_ROOT / "holds", os.R_OK):
        home = Home.at(SYSTEM_ROOT)
    on_file = HoldFiles(home).read()
    if not (on_file.holds or on_file.damaged):
        return Holdings([], [])
    found = _keeper(home).holdings()
    out_of_reach = any(os.path.exists(path) and not os.access(path, os.W_OK) for path in home.sockets())
    return found if out_of_reach else replace(found, warnings=[*found.warnings, DAEMON_AWAY])


def wishes_for(
    written: Mapping[str, str | None], best: str | None, goal: GoalChanges, gpus: Wanted, warn: Warn
) -> "list[Wish]":
    """For each of these GPUs, or of those that the caller can see, the setting as written or else the study's best."""
    from orchestrator.app.allocation import usable
    from orchestrator.app.best_settings import best_for
    from orchestrator.gpu import probe
    from orchestrator.scheduler.holds_keeper import Wish

    given = {name: value for name, value in written.items() if value is not None}
    if best is not None and given:
        raise InputError("Give either --best, or --clock, --memory and --cap.")
    if best is None and goal.given():
        raise InputError(f"{goal.flags()[0]} goes with --best.")
    if best is None and not given:
        raise InputError("A hold needs a setting. Give --clock, --memory, --cap or --best.")
    cards = usable(probe.survey(), gpus)
    if best is None:
        return [Wish(card.uuid, given) for card in cards]
    answers = best_for(best, goal, cards, warn)
    for card, answer in zip(cards, answers, strict=True):
        if answer.setting.untouched:
            warn(f"Nothing in {answer.sweep.name} beats the baseline on {card}, so it is left as it is.")
    return [
        Wish(card.uuid, answer.setting.to_json(), answer.sweep.id)
        for card, answer in zip(cards, answers, strict=True)
        if not answer.setting.untouched
    ]


def place(wishes: "list[Wish]", duration_s: float | None) -> Holdings:
    home = Home.find()
    if duration_s == 0:
        raise InputError("--for: give a time above 0, or leave it out to hold until `sweepctl release`.")
    if not wishes:
        return Holdings([], [])
    _refuse_if_read_only(str(wish.gpu) for wish in wishes)
    if client := Client.find(home):
        return _ask(client, body={"holds": [asdict(wish) for wish in wishes], "duration_s": duration_s})
    if duration_s is not None:
        raise InputError("--for needs the daemon, which ends the hold. Start it: systemctl start sweepctl")
    placed = _keeper(home).place(wishes, None, _caller())
    return replace(placed, warnings=[*placed.warnings, DAEMON_AWAY])


def release(gpus: Wanted) -> Holdings:
    """Of these GPUs, or of all."""
    from orchestrator.app.allocation import means_all

    home = Home.find()
    if means_all(gpus):
        gpus = None
    _refuse_if_read_only(status.hold.gpu_uuid for status in current(home).holds)
    if client := Client.find(home):
        return _ask(client, "release", body={"gpus": gpus})
    released = _keeper(home).release(gpus, _caller())
    if any(status.state == HoldState.ENDING for status in released.holds):
        return replace(released, warnings=["No daemon is running to finish this. Run `sweepctl release` again later."])
    return released
