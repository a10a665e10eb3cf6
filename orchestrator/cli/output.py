"""What commands share: options, and printing in which users' text stays text."""

import contextlib
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from orchestrator.errors import InputError, suggest
from orchestrator.paths import drafted
from orchestrator.units import cell_text

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
SweepName = Annotated[
    str, typer.Argument(metavar="SWEEP", help="An id or its start, or a name for your newest study of that name.")
]
Simulate = Annotated[
    str | None, typer.Option(metavar="MODEL", help="h100, a100, v100, p100, or TABLE.csv[:WORKLOAD] to replay.")
]
LONG_TABLE_ROWS = 200
emitted = False
Minimize = Annotated[str | None, typer.Option(metavar="WHAT", help="energy, edp, ed2p, time, power or a metric.")]
Maximize = Annotated[str | None, typer.Option(metavar="METRIC", help="A metric to maximise instead.")]
MaxSlowdown = Annotated[str | None, typer.Option(metavar="5%", help="The most slowdown allowed, or none.")]
MaxPower = Annotated[str | None, typer.Option(metavar="WATTS", help="The most mean power allowed, or none.")]
Require = Annotated[list[str] | None, typer.Option(metavar="RULE", help="A limit such as 'p99_ms < 200'.")]
RestOfNode = Annotated[str | None, typer.Option(metavar="WATTS", help="What the rest of the node draws, for each GPU.")]


def printable(text: str) -> str:
    """Without the control characters through which text could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def folded(text: str, width: int) -> str:
    """Broken between words, except inside `commands`, which must stay fit to copy."""
    lines = []
    for line in text.split("\n"):
        indent = " " * (len(line) - len(line.lstrip(" -→")))
        glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), line)
        lines.append(
            textwrap.fill(glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        )
    return "\n".join(lines).replace("\0", " ")


def _write(text: str, stream: IO[str], fold: bool) -> None:
    width = os.get_terminal_size(stream.fileno()).columns if fold and stream.isatty() else 0
    print(folded(printable(text), width) if width else printable(text), file=stream)


def say(text: str = "", fold: bool = True) -> None:
    _write(text, sys.stdout, fold)


def warn(message: str, kind: str = "warning") -> None:
    _write(f"{kind}: {message}" if kind else message, sys.stderr, fold=True)


def emit(value: Any) -> None:
    global emitted
    emitted = True
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def tell(as_json: bool, value: Any, text: str) -> None:
    if as_json:
        emit(value)
    else:
        say(text)


def console(stderr: bool = False) -> Any:
    from rich.console import Console

    # In a pipe nothing is wrapped or cut, so that grep finds whole rows.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 100_000
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def grid(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell_text(cell))) for cell in row))
    return table


def _in_plain_columns(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str] | None:
    """The lines of a long table that needs no wrapping. Rich would take a second for each thousand rows."""
    from rich.cells import cell_len

    if len(rows) < LONG_TABLE_ROWS:
        return None
    cells = [[printable(cell_text(cell)) for cell in row] for row in (columns, *rows)]
    letters = set("".join(cell for row in cells for cell in row))
    if not all(letter.isprintable() and cell_len(letter) == 1 for letter in letters):
        return None
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table, or in a terminal too narrow for it, one paragraph for each row."""
    if not rows:
        return
    if title:
        say(f"\n{title}")
    if lines := _in_plain_columns(columns, rows):
        print("\n".join(lines))
        return
    screen = console()
    words = [
        max(len(w) for cell in column for w in [*cell_text(cell).split(), ""])
        for column in zip(columns, *rows, strict=True)
    ]
    if sum(words) + 2 * len(columns) > screen.width:
        for first, *rest in rows:
            pairs = (
                f"{name} {cell_text(cell)}"
                for name, cell in zip(columns[1:], rest, strict=True)
                if cell not in (None, "")
            )
            screen.print(printable(f"{cell_text(first).strip()}: {', '.join(pairs)}"))
        return
    with screen.capture() as captured:
        screen.print(grid(columns, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def parsed(option: str, parse: Callable[[Any], float], text: str | None) -> float | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None


def pairs(option: str, texts: list[str] | None) -> list[tuple[str, str]]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{option} {text}: write it as NAME=VALUE.")
    return [(name.strip(), value) for name, _, value in (text.partition("=") for text in texts or ())]


def one_of(option: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        raise InputError(f"{option}: {value!r} is not known. {suggest(value, choices)}")
    return value.lower()


@contextlib.contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Write a file whole or not at all."""
    special = path.is_symlink() or (path.exists() and not path.is_file())
    encoding, errors = (None, None) if "b" in mode else ("utf-8", "replace")
    try:
        with (
            contextlib.nullcontext(path) if special else drafted(path) as draft,
            draft.open(mode, encoding=encoding, errors=errors) as file,
        ):
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
