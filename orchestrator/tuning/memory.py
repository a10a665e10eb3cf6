"""What a tuning leaves for the next job of its name. It is a head start, and is measured again before it is claimed."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from orchestrator.records import Json
from orchestrator.tuning.ladder import BASELINE, Ladder
from orchestrator.tuning.learner import Learner
from orchestrator.tuning.phases import MOST_PHASES, Fingerprint, Phase

DOUBT = 0.01
"""How far the next job's log time and log power may be from this one's."""

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LogRatio = Annotated[float, Field(ge=-3, le=3)]


class Remembered(BaseModel, defer_build=True):
    rates: tuple[Amount, Amount, Amount, Amount, Amount, Amount]
    shapes: tuple[Amount, Amount]
    clock_mhz: Positive
    is_clock: bool
    is_rhythm: bool = False
    value: Positive
    log_time: LogRatio
    log_power: LogRatio

    def distance(self, mark: Fingerprint) -> float:
        return mark.distance(Fingerprint(self.rates, self.shapes, self.clock_mhz))


class Memory(BaseModel, defer_build=True):
    phases: list[Remembered] = Field([], max_length=MOST_PHASES)


def read(stored: Json | None) -> list[Remembered]:
    """Nothing, if it cannot be read: the job is then tuned from the prior."""
    try:
        return Memory.model_validate(stored).phases if stored else []
    except ValidationError:
        return []


def write(ladder: Ladder, phases: Iterable[tuple[Phase, Learner]]) -> Json:
    kept = [
        {
            "rates": list(phase.mark.rates),
            "shapes": list(phase.mark.shapes),
            "clock_mhz": phase.mark.clock_mhz,
            "is_clock": ladder.is_clock,
            "is_rhythm": phase.is_rhythm,
            "value": ladder.values[level],
            "log_time": float(learner.belief.time.mean[level]),
            "log_power": float(learner.belief.power.mean[level]),
        }
        for phase, learner in phases
        if learner.belief and learner.account.trusted and (level := learner.usual_level) != BASELINE
    ]
    return {"phases": kept}


def recall(remembered: Iterable[Remembered], now: Phase, ladder: Ladder, learner: Learner) -> bool:
    """Start the learner's belief from the stored phase that is like this one, if there is one."""
    usable = [phase for phase in remembered if (phase.is_clock, phase.is_rhythm) == (ladder.is_clock, now.is_rhythm)]
    phase = min(usable, key=lambda phase: phase.distance(now.mark), default=None)
    # The first seconds of a rhythm say little of its mix.
    if phase is None or learner.belief is None or (phase.distance(now.mark) > now.tolerance and not now.is_rhythm):
        return False
    level = min(range(len(ladder.values)), key=lambda level: abs(ladder.values[level] - phase.value))
    learner.belief.time.tell(level, phase.log_time, DOUBT**2)
    learner.belief.power.tell(level, phase.log_power, DOUBT**2)
    learner.deepest_measured = float(learner.belief.depths[level])
    return True
