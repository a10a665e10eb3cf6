"""What a command or a process is called. Others see that name, so it is never an argument that may be secret."""

import os
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.records import LONGEST_NAME

LONGEST_PROCESS_NAME = 60


class _Options(NamedTuple):
    """An interpreter's own options: letters for the short ones, and patterns for the long ones."""

    with_value: str = ""
    with_code: str = ""
    """After these there is no script."""
    long_plain: str = ""
    long_with_value: str = ""


_INTERPRETERS = {
    r"python[\d.]*": _Options("WXm", "c"),
    r"(ba|da)?sh": _Options("oO", "cs", "login|norc|noprofile|posix|verbose", "rcfile|init-file"),
    "node": _Options("rC", "ep", "no-warnings|enable-source-maps|expose-gc|inspect", "require|import"),
    "julia": _Options("CHJLpt", "eEm", "project|quiet", "threads|procs|sysimage"),
    "Rscript": _Options("g", "e", "vanilla|verbose|no-(save|restore|environ|site-file|init-file)"),
    "torchrun": _Options(
        "rt",
        long_plain="standalone|module|no-python|run-path",
        long_with_value=(
            "nnodes|nproc-per-node|node-rank|master-(addr|port)|local-(addr|ranks-filter)|rdzv-(backend|endpoint|id|conf)"
            "|max-restarts|monitor-interval|start-method|role|log-dir|logs-specs|redirects|tee"
        ),
    ),
    "env": _Options("aCu", "S", "ignore-environment", "chdir|unset"),
}
_LONG_WITH_CODE = ("eval", "print", "run", "module", "split-string")
"""An option that begins one of these may be short for it."""


def printable_name(name: str, longest: int | None = LONGEST_PROCESS_NAME) -> str:
    """A name may hold control codes, or not be UTF-8."""
    return "".join(letter if letter.isprintable() else "?" for letter in name[:longest])


def _options_of(name: str) -> _Options | None:
    return next((options for pattern, options in _INTERPRETERS.items() if re.fullmatch(pattern, name)), None)


def is_interpreter(name: str) -> bool:
    return _options_of(name) is not None


def _can_be_run(word: str, is_module: bool) -> bool:
    return bool(re.fullmatch(r"[\w.]+", word) if is_module else os.path.exists(word) or shutil.which(word))


def script_of(command: Sequence[str], is_running: bool = True) -> str | None:
    """The script or module that an interpreter runs. None for any other program, and where it is in doubt.

    It is in doubt after a long option that is not listed, since the next word may be that option's value. A
    command that is yet to run may be mistyped, so its script must exist.
    """
    name = os.path.basename(command[0])
    if (options := _options_of(name)) is None:
        return None
    words, is_module = iter(command[1:]), False
    for word in words:
        is_module = is_module or (name == "torchrun" and word in ("-m", "--module"))
        if word == "--" or word.startswith("+") or (name == "env" and (word == "-" or re.match(r"[^-].*=", word))):
            continue
        if word.startswith("--"):
            option, has_value, _ = word[2:].replace("_", "-").partition("=")
            if re.fullmatch(options.long_with_value, option) and not has_value:
                next(words, None)
            elif not re.fullmatch(options.long_plain, option) and (
                not has_value or any(whole.startswith(option) for whole in _LONG_WITH_CODE)
            ):
                return None
        elif word.startswith("-"):
            flags = re.split(f"[{options.with_value}]", word)[0]
            if word == "-" or set(flags) & set(options.with_code):
                return None
            if rest := word.removeprefix(flags):
                value = rest[1:] or next(words, None)
                if rest[0] == "m":
                    return value if value and _can_be_run(value, is_module=True) else None
        elif is_running or _can_be_run(word, is_module):
            return script_of([word, *words], is_running) or os.path.basename(word)
        else:
            return None
    return None


def name_of(command: Sequence[str], is_running: bool = True) -> str:
    return printable_name(script_of(command, is_running) or os.path.basename(command[0]), LONGEST_NAME) or "job"
