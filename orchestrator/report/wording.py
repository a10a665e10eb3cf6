"""The sentences of an answer that the terminal and the report both show."""

from orchestrator.analysis.answer import Answer, Winner
from orchestrator.units import some_of

TIES_SHOWN = 6


def headlines(winner: Winner) -> list[str]:
    if not winner.beats_baseline:
        return [f"{winner.point} (leave the GPU untouched)"]
    if winner.windows is None:
        return [f"{winner.point}: {winner.effect}"]
    return [f"{winner.point}", f"whole run:     {winner.windows.whole}", f"active window: {winner.windows.active}"]


def _ties(winner: Winner) -> str:
    texts = [str(tie.setting if tie.params == winner.point.params else tie) for tie in winner.ties]
    return f"Cannot be told apart from it: {some_of(texts, TIES_SHOWN)}."


def notes(answer: Answer) -> list[str]:
    if answer.winner and answer.winner.ties:
        return [_ties(answer.winner), *answer.notes]
    return answer.notes
