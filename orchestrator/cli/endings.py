"""A file's ending chooses its format, or is refused."""

import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.cli import output
from orchestrator.errors import InputError

IMAGES = ("svg", "png", "pdf")
TABLES = ("csv", "json", "markdown", "latex")
DATA = (*TABLES, "parquet")
PAGES = ("html",)
SHORT_FORMS = {"md": "markdown", "tex": "latex", "htm": "html"}
ENDINGS = {"markdown": "md", "latex": "tex"}
WRITTEN_BY = {"plot": IMAGES, "export": DATA, "report": PAGES}


def implied_by(path: Path | None) -> str | None:
    """What the ending names. The `.2` of `run-1.2` is no ending."""
    ending = path.suffix[1:].lower() if path else ""
    return SHORT_FORMS.get(ending, ending) if re.fullmatch(r"[a-z]+\d?", ending) and ending[1:2].isalpha() else None


def format_for(path: Path | None, formats: Sequence[str], asked: str | None = None) -> str:
    """One of `formats`, by default the first. With --format, a file may have any ending that is not another's."""
    if asked:
        asked = output.one_of("--format", SHORT_FORMS.get(asked.lower(), asked), formats)
    implied = implied_by(path)
    writer = next((command for command, own in WRITTEN_BY.items() if implied in own), None)
    if asked and implied in formats and implied != asked:
        raise InputError(f"--format {asked} does not go with the name {path}. Change one, or leave out --format.")
    if implied and implied in formats:
        return implied
    if implied is None or (asked and writer is None):
        return asked or formats[0]
    endings = ", ".join(f".{ENDINGS.get(form, form)}" for form in formats)
    other = f", or use `sweepctl {writer}`" if writer else ""
    raise InputError(f"-o {path}: this command cannot write that format. End the name in {endings}{other}.")


def check_named_for(option: str, path: Path | None, form: str) -> None:
    """For an option that writes one format. Any name will do but one that promises another."""
    implied = implied_by(path)
    if implied != form and implied in (*IMAGES, *DATA, *PAGES):
        raise InputError(f"{option} writes {form.upper()}, which {path} does not suggest. End the name in .{form}.")
