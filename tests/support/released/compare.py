"""What has gone missing since a release. Each function returns a list of complaints; additions are never one."""

import re
from collections import defaultdict

JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
KNOB_OF_A_SETTING = re.compile(r"\.setting\.\w+$")
"""Null there has always meant "leave it as found", so a corrected answer may give null where it gave a number."""


def _types_by_path(value):
    found = defaultdict(set)

    def visit(value, path):
        types = found[path]
        if value is not None:
            types.add(JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for key, inner in value.items():
                visit(inner, f"{path}.{key}")
        elif isinstance(value, list):
            for inner in value:
                visit(inner, f"{path}[]")

    visit(value, "")
    return found


def lost_keys(then, now):
    """For computed answers, whose numbers and prose may be corrected: every key is there, with its type."""
    types_now, complaints = _types_by_path(now), []
    for path, types in _types_by_path(then).items():
        if path not in types_now:
            if not (path.endswith("[]") and types == {"string"}):  # a list of notes may have become empty
                complaints.append(f"{path} is gone")
        elif not types_now[path] and KNOB_OF_A_SETTING.search(path):
            continue
        elif types and types_now[path] != types:
            complaints.append(f"{path} was {sorted(types)} and is {sorted(types_now[path]) or 'null'}")
    return complaints


def changed_values(then, now, path=""):
    """For what was stored: every value is the same."""
    if isinstance(then, dict) and isinstance(now, dict):
        gone = [f"{path}.{key} is gone" for key in then if key not in now]
        return gone + [
            one for key in then if key in now for one in changed_values(then[key], now[key], f"{path}.{key}")
        ]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [one for index, item in enumerate(then) for one in changed_values(item, now[index], f"{path}[{index}]")]
    if then == now and isinstance(then, bool) == isinstance(now, bool):
        return []
    return [f"{path} was {then!r:.200} and is {now!r:.200}"]


def lost_names(then, now):
    """For lists of names under headings, such as each command's flags."""
    gone = [f"{heading} is gone" for heading in then if heading not in now]
    return gone + [
        f"{heading}: {name} is gone"
        for heading in then
        if heading in now
        for name in then[heading]
        if name not in now[heading]
    ]


def broken_calls(then, now):
    """For the Python names: each is there, and takes every call that it took. See `interface.python_names`."""
    complaints = []
    for name, parameters in then.items():
        if name not in now:
            complaints.append(f"{name} is gone")
        elif parameters is not None and not _takes_the_same_calls(parameters, now[name]):
            complaints.append(f"{name} took {parameters} and takes {now[name]}")
    return complaints


def _takes_the_same_calls(then, now):
    if now is None:
        return False
    by_name = {parameter["name"]: parameter for parameter in now}
    for position, old in enumerate(then):
        new = by_name.pop(old["name"], None)
        if new is None or (old["optional"] and not new["optional"]):
            return False
        if old["positional"] and not (new["positional"] and now.index(new) == position):
            return False
    return all(added["optional"] for added in by_name.values())
