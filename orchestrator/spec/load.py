"""Reading a TOML or JSON document, with errors that name the place."""

import json
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from orchestrator import textfile
from orchestrator.errors import InputError
from orchestrator.records import Json

LARGEST_BYTES = 1 << 20


def read_document(path: Path, decode: Callable[[bytes], str] = textfile.decode) -> Json:
    """A TOML or JSON file; "-" is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `sweepctl init` writes a starter spec.") from None
    if len(raw) > LARGEST_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB. Use ranges in place of long lists.")
    return parse_document(decode(raw), str(path))


def parse_document(text: str, name: str) -> Json:
    form = "JSON" if text.lstrip().startswith("{") else "TOML"
    try:
        data: Json = json.loads(text) if form == "JSON" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Put text in straight quotes, and regular expressions in single ones." if form == "TOML" else ""
        raise InputError(f"{name} is not valid {form}: {error}. {hint}".strip()) from None
    data.pop("$schema", None)
    return data
