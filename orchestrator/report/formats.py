"""A recommended setting as the text that puts it to use: for a shell, Slurm or systemd."""

from collections.abc import Callable

from orchestrator.answers.answer import Recommendation, Winner
from orchestrator.answers.usage import comment_for, hold_line
from orchestrator.errors import InputError


def _nvidia_smi(recommendation: Recommendation, winner: Winner) -> list[str]:
    return [*winner.apply, *(f"# to undo: {line}" for line in winner.undo)]


def _slurm(recommendation: Recommendation, winner: Winner) -> list[str]:
    return [f"#SBATCH --comment={comment_for(winner.point.setting)}"]


def _unit_line(key: str, line: str) -> str:
    """`+` runs it as root whoever the service's user is, and in a unit % and $ are systemd's own."""
    return f"{key}=+{line.removeprefix('sudo ').replace('%', '%%').replace('$', '$$')}"


def _systemd(recommendation: Recommendation, winner: Winner) -> list[str]:
    if len({sweep.host for sweep in recommendation.sweeps}) > 1:
        raise InputError("A drop-in names the cards of one node, and this study spans several. Use --format hold.")
    return [
        "# A drop-in for the service that runs the job: sudo systemctl edit NAME",
        "[Service]",
        *(_unit_line("ExecStartPre", line) for line in winner.apply),
        # With `-`, one that fails does not keep the others from running.
        *(_unit_line("ExecStopPost", line).replace("=+", "=-+", 1) for line in winner.undo),
    ]


FORMATS: dict[str, Callable[[Recommendation, Winner], list[str]]] = {
    "exec": lambda recommendation, _: list(filter(None, [recommendation.exec_line])),
    "hold": lambda _, winner: list(filter(None, [hold_line(winner.point.setting)])),
    "nvidia-smi": _nvidia_smi,
    "slurm": _slurm,
    "systemd": _systemd,
}


def only_winner(recommendation: Recommendation, option: str) -> Winner:
    if recommendation.overall.winner is None:
        raise InputError(f"{option} takes one answer. {recommendation.overall.notes[0]}")
    return recommendation.overall.winner


def formatted(recommendation: Recommendation, form: str) -> str:
    """Anything that is not the setting itself is a comment, in all of these formats."""
    winner = only_winner(recommendation, "--format")
    lines = ["# Simulated: this says nothing about a real GPU."] if recommendation.sweep.simulated else []
    if winner.point.setting.untouched or not winner.beats_baseline:
        return "\n".join([*lines, "# Nothing beats the baseline: leave the GPU as it is."])
    return "\n".join([*lines, *FORMATS[form](recommendation, winner)])
