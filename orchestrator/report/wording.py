"""The sentences of an answer that the terminal and the report both show."""

from orchestrator.analysis.answer import Answer, Basis, Winner
from orchestrator.units import some_of

TIES_SHOWN = 6


def headlines(winner: Winner) -> list[str]:
    if not winner.beats_baseline:
        return [f"{winner.point} (leave the GPU untouched)"]
    if winner.windows is None:
        return [f"{winner.point}: {winner.effect}"]
    return [f"{winner.point}", f"whole run:     {winner.windows.whole}", f"active window: {winner.windows.active}"]


def basis(winner: Winner) -> str:
    """What the winner's figures rest on."""
    if winner.basis == Basis.CARDS:
        return f"{winner.runs} runs and the spread between {winner.cards} cards"
    if winner.basis == Basis.CURVE:
        return f"{winner.runs} runs and their neighbours on the curve"
    if winner.confirmed:
        return f"{winner.runs} fresh runs"
    return "1 run" if winner.runs == 1 else f"{winner.runs} runs"


def _ties(winner: Winner) -> str:
    texts = [str(tie.setting if tie.params == winner.point.params else tie) for tie in winner.ties]
    return f"Cannot be told apart from it: {some_of(texts, TIES_SHOWN)}."


def notes(answer: Answer) -> list[str]:
    ties = [_ties(answer.winner)] if answer.winner and answer.winner.ties else []
    bound = [answer.bottleneck.text] if answer.bottleneck else []
    return [*ties, *bound, *answer.notes]
