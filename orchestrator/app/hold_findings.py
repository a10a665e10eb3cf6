"""What `doctor` says of holds."""

from collections.abc import Iterator

from orchestrator.app import holding
from orchestrator.app.findings import Finding, Level
from orchestrator.errors import SweepctlError
from orchestrator.paths import Home
from orchestrator.scheduler.holds import HoldState

LEVELS = {HoldState.HELD: Level.OK, HoldState.UNSET: Level.FAIL}
REMEDIES = {
    HoldState.UNSET: "The daemon keeps trying while it runs; `sweepctl release` gives the hold up.",
    HoldState.SUSPENDED: "Change the policy back, or release the hold.",
    HoldState.ENDING: "The daemon puts the GPU back as soon as it can; without one, run `sweepctl release`.",
}


def hold_findings(home: Home) -> Iterator[Finding]:
    try:
        found = holding.current(home)
    except SweepctlError as error:
        yield Finding.from_text(Level.WARN, "hold", str(error))
        return
    for status in found.holds:
        yield Finding(LEVELS.get(status.state, Level.WARN), "hold", str(status), REMEDIES.get(status.state, ""))
    for warning in found.warnings:
        yield Finding.from_text(Level.WARN, "hold", warning)
