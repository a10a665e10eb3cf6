"""What the terminal and the report both say of a tuning."""

from collections.abc import Sequence

from orchestrator.analysis.answer import Estimate
from orchestrator.lease.records import LeaseRecord
from orchestrator.search.tuner.records import PhaseSummary
from orchestrator.search.tuner.signals import TRUST
from orchestrator.tuning.record import Tuning
from orchestrator.units import duration_text, energy_text

MOST_PHASES_TOLD = 6
PHASE_COLUMNS = ("phase", "time", "signal", "setting", "energy saving", "slowdown")


def used_text(lease: LeaseRecord) -> str:
    return "unknown energy" if lease.account.energy_j is None else energy_text(lease.account.energy_j)


def signal_sentence(tuning: Tuning) -> str:
    if tuning.signal_text is None:
        return "No signal of the pace was found."
    uncertainty_pct = tuning.outcome.signal_uncertainty_pct
    if not uncertainty_pct:
        return f"The pace came from {tuning.signal_text}."
    return f"The pace came from {tuning.signal_text}; the intervals allow ±{uncertainty_pct:.2g} points for its error."


def evidence_sentence(tuning: Tuning) -> str:
    outcome = tuning.outcome
    if not outcome.comparisons:
        return "No setting was compared with the baseline, so no saving is claimed."
    comparisons = "1 comparison" if outcome.comparisons == 1 else f"{outcome.comparisons} comparisons"
    text = (
        f"Intervals are 95%, for the whole job, from {comparisons} with its own baseline "
        f"({duration_text(outcome.baseline_s)} in all)."
    )
    lost_energy = outcome.energy_saving_pct is not None and outcome.energy_saving_pct < 0
    if lost_energy and all(phase.setting.untouched for phase in outcome.phases):
        text += " The job ran mostly at the baseline, so the loss is what trying other settings cost."
    return text


def phase_cells(phase: PhaseSummary) -> Sequence[str]:
    signal = TRUST[phase.signal].label if phase.signal else "no signal"
    effect = (str(Estimate(pct)) for pct in (phase.energy_saving_pct, phase.slowdown_pct))
    return str(phase.phase), duration_text(phase.time_s), signal, str(phase.setting), *effect


def _phase_line(phase: PhaseSummary, dry_run: bool) -> str:
    number, time, signal, setting, saving, slowdown = phase_cells(phase)
    if dry_run:
        return f"phase {number}: {time}, {signal}"
    if phase.setting.untouched or phase.energy_saving_pct is None:
        return f"phase {number}: {time}, mostly at {setting}"
    return f"phase {number}: {time}, mostly at {setting}, which saves about {saving} and slows it by about {slowdown}"


def closing_lines(lease: LeaseRecord, tuning: Tuning) -> list[str]:
    title = f"{lease.name} ({lease.id})" if lease.id else lease.name
    lines = [f"{title}: {used_text(lease)} in {duration_text(lease.account.time_s)}"]
    if lease.ended_at is None:
        lines[0] += " so far; it is still running"
    if tuning.outcome.comparisons:
        lines.append(f"  {tuning.effect}")
    if not tuning.dry_run:
        lines.append(f"  {evidence_sentence(tuning)}")
    lines.append(f"  {signal_sentence(tuning)}")
    longest = sorted(tuning.outcome.phases, key=lambda phase: -phase.time_s)[:MOST_PHASES_TOLD]
    lines += [f"  {_phase_line(phase, tuning.dry_run)}" for phase in tuning.outcome.phases if phase in longest]
    return lines + [f"  - {note}" for note in tuning.notes]
