"""What a command or a process is called. Others see that name, so it is never an argument that may be secret."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_NAME = 60
LONGEST_COMMAND_NAME = 200


class _Options(NamedTuple):
    """The letters of an interpreter's short options."""

    with_value: str = ""
    with_code: str = ""
    """After these there is no script."""


_INTERPRETERS = {
    r"python[\d.]*": _Options("WX", "c"),
    r"(ba|da)?sh": _Options("oO", "cs"),
    "node": _Options("rC", "ep"),
    "julia": _Options("CJLpt", "eE"),
    "Rscript": _Options("", "e"),
    "torchrun": _Options("rt"),
    "env": _Options("Cu", "S"),
}
_SCRIPT_ENDINGS = (".py", ".sh", ".js", ".mjs", ".jl", ".R")


def printable_name(name: str, longest: int | None = LONGEST_NAME) -> str:
    """A name may hold control codes, or not be UTF-8."""
    return "".join(letter if letter.isprintable() else "?" for letter in name[:longest])


def _options_of(name: str) -> _Options | None:
    return next((options for pattern, options in _INTERPRETERS.items() if re.fullmatch(pattern, name)), None)


def is_interpreter(name: str) -> bool:
    return _options_of(name) is not None


def script_of(command: Sequence[str]) -> str | None:
    """The script or module that an interpreter runs. None for any other program, and where it is in doubt.

    Nobody knows whether a long option takes a value, so after one only a file that ends as scripts do can be it.
    """
    name = os.path.basename(command[0])
    if (options := _options_of(name)) is None:
        return None
    words, in_doubt = iter(command[1:]), False
    for word in words:
        if word.startswith("--") and word != "--":
            in_doubt = in_doubt or "=" not in word
        elif word.startswith("-"):
            flags = re.split(f"[{options.with_value}m]", word)[0]
            rest = word.removeprefix(flags)
            if (word == "-" and name != "env") or set(flags) & set(options.with_code):
                return None
            if rest.startswith("m") and name.startswith(("python", "torchrun")):
                return rest[1:] or next(words, None)
            if len(rest) == 1 and rest in options.with_value:
                next(words, None)
        elif name == "env" and "=" in word:
            continue
        elif not in_doubt or word.endswith(_SCRIPT_ENDINGS):
            return script_of([word, *words]) or os.path.basename(word)
    return None


def name_of(command: Sequence[str]) -> str:
    return printable_name(script_of(command) or os.path.basename(command[0]), LONGEST_COMMAND_NAME) or "job"
