"""JSON and printed Python dictionaries, wherever they stand in a job's output."""

import ast
import json
import time
import warnings
from collections.abc import Iterator

import regex

TIMEOUT_S = 5.0
LONGEST_PYTHON = 100_000
"""Python's parser takes a hundred times the memory of its input."""

# Balanced brackets, with strings skipped. A line that begins with a letter or digit is a log's next line, so a
# document that was cut short fails there and not at the end of the output.
_DOCUMENT = regex.compile(
    r"""(?= \{\s*["'] | \[\s*\{ )
    ( [\[{] (?: [^\[\]{}"'\n]++ | \n(?!\w) | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' | (?1) )*+ [\]}] )""",
    regex.VERBOSE,
)
_UNPARSABLE = (ValueError, SyntaxError, RecursionError, MemoryError)
_ABSENT = object()


def _python_value(node: ast.expr) -> object:
    """What a repr stands for. Nothing is executed, and whatever is not plain data becomes None."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("nan" | "inf" as word):
            return float(word)
        case ast.UnaryOp(ast.USub(), operand):
            positive = _python_value(operand)
            return -positive if isinstance(positive, int | float) else None
        case ast.Call(args=[wrapped]):  # np.float64(0.4), tensor(0.4, device='cuda:0')
            return _python_value(wrapped)
        case ast.List(items) | ast.Tuple(items):
            return [_python_value(item) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(key.value): _python_value(value) for key, value in pairs if isinstance(key, ast.Constant)}
    return None


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except _UNPARSABLE:
        if len(text) > LONGEST_PYTHON:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes in strings
            return _python_value(ast.parse(text, mode="eval").body)
    except _UNPARSABLE:
        return None


def documents(text: str) -> Iterator[object]:
    """The text's one JSON value, or else each object or list of objects in it. Raises TimeoutError."""
    try:
        yield json.loads(text.lstrip("\ufeff"))
        return
    except _UNPARSABLE:
        position = 0
    deadline_s = time.monotonic() + TIMEOUT_S
    while found := _DOCUMENT.search(text, position, timeout=TIMEOUT_S):
        if time.monotonic() > deadline_s:
            raise TimeoutError
        document = _parse(found[0])
        if document is None:
            position = found.start() + 1
        else:
            position = found.end()
            yield document


def _at(document: object, key: str) -> object:
    if isinstance(document, dict) and key in document:
        return document[key]
    for part in key.split("."):
        if isinstance(document, dict):
            document = document.get(part, _ABSENT)
        elif isinstance(document, list) and regex.fullmatch(r"-?[0-9]{1,9}", part):
            document = document[int(part)] if -len(document) <= int(part) < len(document) else _ABSENT
        else:
            return _ABSENT
    return document


def values_at(document: object, key: str) -> list[object]:
    """What a dotted key leads to, null too. In a list of records, as llama-bench prints, it is looked up in each."""
    found = [_at(document, key)]
    if found == [_ABSENT] and isinstance(document, list):
        found = [_at(record, key) for record in document]
    return [value for value in found if value is not _ABSENT and not isinstance(value, dict | list)]
