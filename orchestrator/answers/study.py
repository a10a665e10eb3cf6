"""From a study's cards to one recommendation for them all, and one for each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from orchestrator.answers import best, caveats, effects
from orchestrator.answers.answer import Answer, CardAnswer, Doubt, Effect, Recommendation, Winner
from orchestrator.answers.best import Question
from orchestrator.answers.curve import Estimated, filled_in
from orchestrator.answers.drift import drift
from orchestrator.answers.goal import limits_of, objective_key
from orchestrator.answers.intervals import Ratio
from orchestrator.answers.points import points_of
from orchestrator.answers.pooled import Pool, Pooled, on_most_cards
from orchestrator.answers.quantities import ENERGY, TIME, counted_by_rate, mean_quantities
from orchestrator.answers.sittings import shifts
from orchestrator.answers.summary import Places, Summary
from orchestrator.answers.tally import Tally
from orchestrator.answers.usage import instructions_for
from orchestrator.knobs import every_knob
from orchestrator.records import Run, State, Sweep
from orchestrator.units import percent_text, some_of


def card_of(sweep: Sweep) -> str:
    """What tells a card from the others, in any study. Simulated cards have the same UUIDs on every host."""
    if sweep.gpu_uuid is None:
        return sweep.id
    return f"{sweep.host}/{sweep.gpu_uuid}" if sweep.simulated else sweep.gpu_uuid


def card_names(sweeps: Sequence[Sweep]) -> list[str]:
    """For people: the UUID, after the host where there are several."""
    with_host = len({sweep.host for sweep in sweeps}) > 1
    return [" ".join(filter(None, (s.host if with_host else None, s.gpu_uuid or s.id))) for s in sweeps]


def is_adaptive(sweep: Sweep) -> bool:
    search = sweep.spec.get("search", {})
    return search.get("strategy") == "adaptive" or bool(search.get("within"))


def _has_shares(sweep: Sweep) -> bool:
    """A share such as "80%" is of each card's own limit, and so comes to other watts where those differ."""
    axes = sweep.spec.get("sweep", {})
    return any("%" in str(axes.get(knob.name)) for knob in every_knob() if knob.takes_shares)


class Digest:
    """What is kept of a study whose cards were read one at a time. With a question, each card also answers it."""

    def __init__(self, cards: Iterable[tuple[Sweep, Sequence[Run]]], question: Question | None = None) -> None:
        self.sweeps: list[Sweep] = []
        self.tally = Tally()
        self._question = question
        self._limits = limits_of(question.goal) if question else []
        self._answers: list[Recommendation] = []
        self._shifted: list[Sweep] = []
        objective = objective_key(question.goal) if question else ENERGY
        self._pool = Pool(objective)
        self._estimated: set[str] = set()
        places: Places = {}
        with_own_settings = []
        for sweep, runs in cards:
            summaries = points_of(runs, objective, places, counted_by_rate(sweep))
            self._take(sweep, runs, summaries)
            if is_adaptive(sweep) or _has_shares(sweep):
                with_own_settings.append((sweep, summaries))
            else:
                self._add_to_pool(sweep, summaries)
        for sweep, summaries in with_own_settings:
            self._add_to_pool(sweep, filled_in(summaries, list(places.values())))
        self.points = self._pool.every_point()
        for point in self.points:  # a card on which it never finished has no part in its means
            point.failures = self.tally.failures[point.point.key]

    def _take(self, sweep: Sweep, runs: Sequence[Run], summaries: list[Summary]) -> None:
        self.sweeps.append(sweep)
        tally = Tally.of(runs, summaries)
        self.tally.add(tally)
        moved = drift(summaries)
        if (moved and moved.significant) or any(shift.significant for shift in shifts(runs)):
            self._shifted.append(sweep)
        if self._question is None:
            return
        if not summaries:
            nothing = Answer(None, ["No run is valid."])
            self._answers.append(Recommendation(sweep, self._question.goal, nothing, True, None, []))
            return
        question = replace(self._question, with_trade_off=False)
        self._answers.append(best.answer_sweep(sweep, runs, summaries, tally, question))

    def _add_to_pool(self, sweep: Sweep, summaries: list[Summary]) -> None:
        card = card_of(sweep)
        for summary in summaries:
            means = summary.each[0] if summary.count == 1 else mean_quantities(summary.each)
            if isinstance(summary, Estimated):
                self._estimated.add(summary.point.key)
                self._pool.point(summary).add(card, summary, means)
                continue
            self._pool.point(summary).add(card, summary, means, effects.check_limits(self._limits, summary))

    def _named(self, sweeps: Sequence[Sweep]) -> str:
        names = dict(zip((sweep.id for sweep in self.sweeps), card_names(self.sweeps), strict=True))
        return f"{len(sweeps)} of {len(self.sweeps)} cards ({some_of([names[sweep.id] for sweep in sweeps])})"

    def _effects(self, chosen: Pooled) -> list[Effect | None]:
        energy, time = (chosen.ratios(chosen.reference, name) for name in (ENERGY, TIME))
        return [
            Effect(effects.estimate(Ratio(energy[card], None), -1), effects.estimate(Ratio(time[card], None)))
            if card in energy and card in time
            else None
            for card in map(card_of, self.sweeps)
        ]

    def _on_the_winner(self, winner: Winner, each: Sequence[Effect | None], limit_pct: float | None) -> list[str]:
        known = [
            (sweep, effect.saving.pct, effect.slowdown.pct)
            for sweep, effect in zip(self.sweeps, each, strict=True)
            if effect and effect.saving.pct is not None and effect.slowdown.pct is not None
        ]
        if not winner.beats_baseline or not known:
            return []
        _, savings, slowdowns = zip(*known, strict=True)
        saving, slowdown = (f"{percent_text(min(pcts))} to {percent_text(max(pcts))}%" for pcts in (savings, slowdowns))
        notes = [f"From card to card, this setting saves {saving} and slows by {slowdown}."]
        if limit_pct is not None and (slow := [sweep for sweep, _, pct in known if pct > limit_pct]):
            notes.append(Doubt(f"The {limit_pct:g}% limit holds for the mean, but not on {self._named(slow)}."))
        if missing := [sweep for sweep, effect in zip(self.sweeps, each, strict=True) if effect is None]:
            notes.append(Doubt(f"This setting or the study's baseline has no result on {self._named(missing)}."))
        if winner.measured.key in self._estimated:
            notes.append("A card that did not measure this setting has it read from between its two nearest.")
        return notes

    def notes_on_runs(self) -> list[str]:
        notes = caveats.on_tally(self.tally, self.points) + caveats.on_origin(self.sweeps[-1])
        if unfinished := [sweep for sweep in self.sweeps if sweep.state != State.DONE]:
            states = ", ".join(sorted({sweep.state for sweep in unfinished}))
            notes.append(
                Doubt(f"The sweep is {states} on {self._named(unfinished)}, so this rests on part of the study.")
            )
        if self._shifted:
            notes.append(Doubt(f"The baseline moved while it was measured on {self._named(self._shifted)}."))
        return notes

    def _for_every_card(self, winner: Winner, mechanism: str | None) -> tuple[Winner, list[str]]:
        """With the lines for all cards, and their caveats."""
        every = [instructions_for(sweep, winner.point.setting, mechanism) for sweep in self.sweeps]
        apply = list({line: None for lines in every for line in lines.apply})
        undo = list({line: None for lines in every for line in lines.undo})
        others = [text for lines in every if lines.caveats != every[-1].caveats for text in lines.caveats]
        return replace(winner, apply=apply, undo=undo), others[:1]

    def _why_none_overall(self, competing: Sequence[Summary]) -> str | None:
        if len({sweep.gpu_name for sweep in self.sweeps}) > 1:
            return "The cards are of several models, so there is a best for each and none overall."
        if len(competing) < len(self.points) and all(point.baseline for point in competing):
            why = "No setting was measured on over half of the cards, so there is a best for each and none overall."
            if any(map(_has_shares, self.sweeps)):
                return f"{why} A share comes to other watts on a card with another limit: for one answer, sweep watts."
            return why
        return None

    def _on_those_left_out(self, competing: Sequence[Summary]) -> list[str]:
        left_out = [str(point.point) for point in self.points if point not in competing]
        if not left_out or any(map(is_adaptive, self.sweeps)):
            return []
        return [f"Measured on too few of the cards to compete: {some_of(left_out)}."]

    def recommendation(self) -> Recommendation:
        question, last = self._question, self.sweeps[-1]
        assert question is not None
        if not self.points:
            raise best.NothingValidError(last)
        best.check_names(question, self.points)
        each: list[Effect | None] = [None] * len(self.sweeps)
        notes: list[str] = []
        competing = on_most_cards(self.points)
        if why := self._why_none_overall(competing):
            one_workload = all(answer.one_workload for answer in self._answers)
            whole = Recommendation(
                last, question.goal, Answer(None, [why]), one_workload, None, [], cards_comparable=False
            )
        else:
            whole = best.answer_points(last, competing, question)
            notes = self._on_those_left_out(competing)
        if winner := whole.overall.winner:
            chosen = next(point for point in self.points if point.point.key == winner.measured.key)
            winner, on_lines = self._for_every_card(winner, chosen.runs[0].mechanism)
            whole = replace(whole, overall=replace(whole.overall, winner=winner))
            each = self._effects(chosen)
            notes = self._on_the_winner(winner, each, question.goal.max_slowdown_pct) + on_lines + notes
        whole = replace(whole, cards=list(map(CardAnswer, self._answers, each)))
        return best.concluded(whole, question, last.name, notes + self.notes_on_runs())
