"""What the terminal and the report both say of a tuning."""

import math
from collections.abc import Sequence

from orchestrator.answers.answer import Estimate
from orchestrator.leases.records import LeaseRecord
from orchestrator.tuning.records import Idling, JobKind, PhaseSummary, SloResult, TuningResult
from orchestrator.tuning.signals import LABELS
from orchestrator.tuning.stored import Tuning
from orchestrator.tuning.veto import limit_kept
from orchestrator.units import duration_text, energy_text, number_text

MOST_PHASES_TOLD = 6
LEAST_IDLE_S = 5.0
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


def _slo_sentence(slo: SloResult) -> str:
    if slo.met_pct is None:
        return f"{slo.objective}: no request could be judged."
    counted = f"{math.floor(100 * slo.met_pct) / 100:g}% of {slo.requests:,} were in time"
    if slo.unread_s:
        counted += f", but the metrics page told nothing of {duration_text(slo.unread_s)} of work"
    kept = "was met" if slo.met_pct >= slo.target_pct else "was all but met"
    verdict = {True: kept, False: "was MISSED", None: "cannot be shown to have been met"}[slo.kept]
    return f"{slo.objective} {verdict}: {counted}."


def _idle_sentence(idle: Idling, dry_run: bool) -> str:
    text = f"The GPU was idle for {duration_text(idle.time_s)}, and woke {idle.wakes} time{'s' * (idle.wakes != 1)}."
    if dry_run:
        return text
    if not idle.parked_s:
        return f"{text} It was never parked."
    saved = "" if idle.saved_j is None else f", which saved {energy_text(idle.saved_j)}"
    return f"{text} It was parked for {duration_text(idle.parked_s)}{saved}."


def _node_sentence(outcome: TuningResult) -> str | None:
    if outcome.node_saving_pct is not None:
        rest = f"With {outcome.rest_of_node_w:g} W of the rest of the node for each GPU"
        return f"{rest}, the saving is {outcome.node_saving_pct:.1f}%."
    if outcome.break_even_rest_of_node_w is None:
        return None
    return (
        f"The saving would vanish if the rest of the node drew {outcome.break_even_rest_of_node_w:,.0f} W for each "
        "GPU. --rest-of-node counts that."
    )


def findings(tuning: Tuning) -> list[str]:
    """The sentences that follow the saving and the slowdown."""
    outcome = tuning.outcome
    has_set = not tuning.dry_run and outcome.tuned is not False
    has_paces = bool(outcome.phases) and tuning.max_slowdown_pct is not None
    sentences = [
        not tuning.dry_run and (tuning.max_slowdown_pct is not None or not has_set) and limit_sentence(tuning),
        *map(_slo_sentence, outcome.slos),
        outcome.energy_per_token_j
        and f"Each token took {number_text(outcome.energy_per_token_j)} J, idle time included.",
        outcome.idle and outcome.idle.time_s >= LEAST_IDLE_S and _idle_sentence(outcome.idle, not has_set),
        _node_sentence(outcome),
        has_set and evidence_sentence(tuning),
        has_paces and (tuning.dry_run or has_set) and signal_sentence(tuning),
    ]
    return [sentence for sentence in sentences if isinstance(sentence, str)]


def limit_sentence(tuning: Tuning) -> str:
    outcome, limit_pct = tuning.outcome, tuning.max_slowdown_pct or 0.0
    limit = f"limit of {limit_pct:g}%"
    if outcome.job_kind is JobKind.REQUESTS:
        limit += " on latency"
    if outcome.tuned is False:
        return "Nothing was set, so the job ran as it would alone."
    kept = outcome.limit_kept
    if outcome.slos:  # that verdict covers them too
        kept = outcome.slowdown_ci_pct is None or limit_kept(outcome.slowdown_ci_pct, limit_pct / 100)
    if kept is False:
        return f"The {limit} was PASSED."
    high_pct = outcome.slowdown_ci_pct[1] if outcome.slowdown_ci_pct else None
    if kept is None:
        most = "" if high_pct is None else f": the slowdown may have been up to {high_pct:.1f}%"
        return f"It cannot be shown that the {limit} was kept{most}."
    if high_pct is not None and round(high_pct, 1) > limit_pct:
        return f"The {limit} was kept to within {high_pct - limit_pct:.1f} points."
    return f"The {limit} was kept."


def evidence_sentence(tuning: Tuning) -> str:
    outcome = tuning.outcome
    if not outcome.comparisons:
        if tuning.max_slowdown_pct is None:
            return (
                "No saving is claimed yet: that takes three minutes, with five returns to the baseline in typical work."
            )
        return "No setting was compared with the baseline, so no saving is claimed."
    comparisons = "1 comparison" if outcome.comparisons == 1 else f"{outcome.comparisons} comparisons"
    text = (
        f"Intervals are 95%, for all the time tuned, from {comparisons} with its own baseline "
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
        lines.append(
            f"  {tuning.effect}" if tuning.max_slowdown_pct is not None else f"  energy saving {tuning.effect.saving}"
        )
    lines += [f"  {sentence}" for sentence in findings(tuning)]
    phases = () if tuning.max_slowdown_pct is None else tuning.outcome.phases
    longest = sorted(phases, key=lambda phase: -phase.time_s)[:MOST_PHASES_TOLD]
    lines += [f"  {_phase_line(phase, tuning.dry_run)}" for phase in tuning.outcome.phases if phase in longest]
    return lines + [f"  - {note}" for note in tuning.notes]
