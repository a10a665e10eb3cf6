"""What the terminal and the report both say of a tuning."""

from collections.abc import Sequence

from orchestrator.answers.answer import Estimate
from orchestrator.leases.records import LeaseRecord
from orchestrator.tuning.records import JobKind, PhaseSummary
from orchestrator.tuning.signals import LABELS
from orchestrator.tuning.stored import Tuning
from orchestrator.units import duration_text, energy_text

MOST_PHASES_TOLD = 6
PHASE_COLUMNS = ("phase", "time", "signal", "setting", "energy saving", "slowdown")


def used_text(lease: LeaseRecord) -> str:
    return "unknown energy" if lease.account.energy_j is None else energy_text(lease.account.energy_j)


def signal_sentence(tuning: Tuning) -> str:
    if tuning.signal_text is None:
        if tuning.dry_run:
            return "No signal of the pace could be trusted, so a tuning would keep to what the clock's ratio allows."
        return "No signal of the pace could be trusted, so the time lost is put at the most that the clock can cost."
    uncertainty_pct = tuning.outcome.signal_uncertainty_pct
    if not uncertainty_pct:
        return f"The pace came from {tuning.signal_text}."
    return f"The pace came from {tuning.signal_text}; the intervals allow ±{uncertainty_pct:.2g} points for its error."


def limit_sentence(tuning: Tuning) -> str:
    outcome, limit = tuning.outcome, f"limit of {tuning.max_slowdown_pct:g}%"
    if outcome.job_kind is JobKind.REQUESTS:
        limit += " on latency"
    if outcome.tuned is False:
        return "Nothing was set, so the job ran as it would alone."
    if outcome.limit_kept is False:
        return f"The {limit} was PASSED."
    high_pct = outcome.slowdown_ci_pct[1] if outcome.slowdown_ci_pct else None
    if outcome.limit_kept is None:
        most = "" if high_pct is None else f": the slowdown may have been up to {high_pct:.1f}%"
        return f"It cannot be shown that the {limit} was kept{most}."
    if high_pct is not None and round(high_pct, 1) > tuning.max_slowdown_pct:
        return f"The {limit} was kept to within {high_pct - tuning.max_slowdown_pct:.1f} points."
    return f"The {limit} was kept."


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
    signal = LABELS[phase.signal] if phase.signal else "no signal"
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
        lines.append(f"  {limit_sentence(tuning)}")
    if not tuning.dry_run and tuning.outcome.tuned is not False:
        lines.append(f"  {evidence_sentence(tuning)}")
    if tuning.outcome.phases and (tuning.dry_run or tuning.outcome.tuned is not False):
        lines.append(f"  {signal_sentence(tuning)}")
    longest = sorted(tuning.outcome.phases, key=lambda phase: -phase.time_s)[:MOST_PHASES_TOLD]
    lines += [f"  {_phase_line(phase, tuning.dry_run)}" for phase in tuning.outcome.phases if phase in longest]
    return lines + [f"  - {note}" for note in tuning.notes]
