"""What `hold` and `release` do: choose the settings, and ask the holds service."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict

from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu import rights
from orchestrator.holds.records import HoldFiles, Holdings, HoldRequest, HoldTerms
from orchestrator.paths import SYSTEM_ROOT, Home
from orchestrator.records import Json
from orchestrator.transport import Client, InProcess, Transport, closed_socket

Wanted = list[int | str] | None
Warn = Callable[[str], None]


def _own_service(home: Home) -> Transport:
    from orchestrator.holds.keeper import HoldKeeper
    from orchestrator.holds.service import HoldsService
    from orchestrator.spec.policy import Site

    return InProcess(HoldsService(HoldKeeper(home, Site(home.config)), is_kept=bool(closed_socket(home))).routes())


def _ask(*parts: str, body: Json | None = None) -> Holdings:
    """With no daemon, root can change the holds directly, and anyone can read the system's."""
    home = Home.find()
    if (service := Client.find(home)) is None and body is None:
        if not os.environ.get("SWEEPCTL_HOME") and os.access(SYSTEM_ROOT / "holds", os.R_OK):
            home = Home.at(SYSTEM_ROOT)
        if not HoldFiles(home).paths():  # `status` asks, and the service takes longer to load than all the rest
            return Holdings([], [])
    return Holdings.from_json((service or _own_service(home)).call("holds", *parts, body=body))


def _refuse_if_read_only(uuids: Iterable[str]) -> None:
    """The caller's environment binds what the daemon does for them, too."""
    if reason := next(filter(None, map(rights.forbidden, uuids)), None):
        raise DeniedError(f"{reason}.")


def current() -> Holdings:
    return _ask()


def requests_for(
    written: Mapping[str, str | None], best: str | None, goal: GoalChanges, gpus: Wanted, warn: Warn
) -> list[HoldRequest]:
    """For each of these GPUs, or of those that the caller can see, the setting as written or else the study's best."""
    from orchestrator.gpu import probe
    from orchestrator.gpu.allocation import usable
    from orchestrator.results.recommending import best_for

    given = {name: value for name, value in written.items() if value is not None}
    if best is not None and given:
        raise InputError("Give either --best, or --clock, --memory and --cap.")
    if best is None and goal.given():
        raise InputError(f"{goal.flags()[0]} goes with --best.")
    if best is None and not given:
        raise InputError("A hold needs a setting. Give --clock, --memory, --cap, --total or --best.")
    cards = usable(probe.survey(), gpus)
    if best is None:
        return [HoldRequest(card.uuid, given) for card in cards]
    answers = best_for(best, goal, cards, warn)
    for card, answer in zip(cards, answers, strict=True):
        if answer.setting.untouched:
            warn(f"Nothing in {answer.sweep.name} beats the baseline on {card}, so it is left as it is.")
    return [
        HoldRequest(card.uuid, answer.setting.to_json(), answer.sweep.id)
        for card, answer in zip(cards, answers, strict=True)
        if not answer.setting.untouched
    ]


def requests_for_total(gpus: Wanted) -> list[HoldRequest]:
    """A total is the node's, so it covers every GPU unless some are named."""
    from orchestrator.gpu import probe
    from orchestrator.gpu.allocation import usable

    present = probe.survey()
    return [HoldRequest(card.uuid, {}) for card in (present if gpus is None else usable(present, gpus))]


def _check_windows(windows: Iterable[str]) -> None:
    from orchestrator.spec.nights import Window

    for text in windows:
        try:
            Window.parse(text)
        except ValueError as error:
            raise InputError(f"--window: {error}.") from None


def place(requests: list[HoldRequest], terms: HoldTerms) -> Holdings:
    _check_windows(terms.windows)
    if terms.total_w == 0:
        raise InputError("--total: give a power above 0, such as 4kW.")
    if terms.duration_s == 0:
        raise InputError("--for: give a time above 0, or leave it out to hold until `sweepctl release`.")
    if not requests:
        return Holdings([], [])
    _refuse_if_read_only(str(asked_hold.gpu) for asked_hold in requests)
    body: Json = {"holds": [asdict(asked_hold) for asked_hold in requests]} | asdict(terms)
    body["windows"] = list(terms.windows)
    return _ask(body=body)


def release(gpus: Wanted, windows: Sequence[str] = (), only_totals: bool = False) -> Holdings:
    """Of these GPUs, or of all."""
    from orchestrator.gpu.allocation import means_all

    _check_windows(windows)
    if means_all(gpus):
        gpus = None
    _refuse_if_read_only(status.hold.gpu_uuid for status in current().holds)
    return _ask("release", body={"gpus": gpus, "windows": list(windows), "only_totals": only_totals})
