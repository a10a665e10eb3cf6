"""What `doctor` reports."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Severity(StrEnum):
    OK = auto()
    WARN = auto()
    FAIL = auto()


@dataclass(frozen=True)
class Finding:
    level: Severity
    topic: str
    message: str
    remedy: str = ""

    @classmethod
    def from_text(cls, level: Severity, topic: str, text: str) -> "Finding":
        """From one of our messages, which give the cause in their first sentence and then the remedy."""
        message, _, remedy = text.partition(". ")
        return cls(level, topic, message, remedy)
