"""Which rows of a table are repeats of one another, and which are different workloads."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence

from orchestrator.importing.cells import is_missing, is_value, quantity
from orchestrator.importing.columns import column_name

_OF_THE_WORK = re.compile(
    r"(app|application|benchmark|bench|model|network|net|kernel|program|dataset|task|precision|dtype)(_?name)?"
    r"|((batch|problem|matrix|input)_?)?size|batch|(num_)?(threads|streams|workers|gpus)|concurrency"
)
_REPEAT = re.compile(
    r"(run|trial|rep|repeat|repetition|replicate|iter|iteration|seed|round|pass|attempt|epoch|sample|step)"
    r"(_(id|idx|index|no|num|number))?|id|index|date|time_?stamp|(start|end)(ed)?_(time|at)|notes?|comments?"
)
_OBSERVED = re.compile(
    r"(^|_)(temp|temperature|util|utilization|fan|avg|mean|std|peak|used|mi?b|samples|throttl\w*|pstate)(_|$)"
)
OTHER_COST = 1.1
FULL_GRID = 0.7
"""A parameter's values come at most settings. Readings that happen to recur fill far less of that grid."""


def label_key(text: str) -> str:
    """The same for labels that differ only in how they were typed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def _costs_differ(cells: Sequence[str], places: Sequence[Hashable], costs: Sequence[float | None]) -> bool:
    """Whether rows of one point mostly differ by more than repeats do, where they differ in this column."""
    found: dict[Hashable, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell, place, cost in zip(cells, places, costs, strict=True):
        found[place][cell] += [cost] if cost else []
    means = ([statistics.fmean(some) for some in by_value.values() if some] for by_value in found.values())
    ratios = [max(some) / min(some) for some in means if len(some) > 1]
    return bool(ratios) and statistics.median(ratios) > OTHER_COST


def _tells_apart(
    name: str,
    cells: Sequence[str],
    groups: Sequence[Hashable],
    points: Sequence[Hashable],
    costs: Sequence[float | None],
) -> bool:
    """A column that names the work does so if it varies. Another must form curves that share their settings."""
    seen: dict[Hashable, dict[str, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
    for cell, group, point in zip(cells, groups, points, strict=True):
        seen[group][cell].add(point)
    if _OF_THE_WORK.fullmatch(name):
        return any(len(by_value) > 1 for by_value in seen.values())
    filled = possible = curves = 0
    for by_value in seen.values():
        count, all_points = sum(map(len, by_value.values())), len(set().union(*by_value.values()))
        if count > all_points:
            filled += count
            possible += all_points * len(by_value)
            curves = max(curves, sum(len(at) > 1 for at in by_value.values()))
    is_text = any(cell and quantity(cell)[0] is None for cell in set(cells))
    if curves > 1 and (is_text or filled >= FULL_GRID * possible):
        return True
    recurs = curves > 0 and 2 * len(set(zip(groups, cells, strict=True))) <= len(cells)
    return recurs and _costs_differ(cells, list(zip(groups, points, strict=True)), costs)


def pooled_labels(candidates: dict[int, tuple[str, list[str]]], groups: Sequence[Hashable]) -> list[int]:
    """Columns of recurring words that vary within a group. They may name different work, or only describe a run."""
    found = []
    for index, (name, cells) in candidates.items():
        words = {cell: label_key(cell) for cell in set(cells) if cell and not is_missing(cell) and not is_value(cell)}
        kinds = {(group, words[cell]) for group, cell in zip(groups, cells, strict=True) if cell in words}
        if len({group for group, _ in kinds}) < len(kinds) <= len(cells) / 2 and _may_divide(column_name(name)[0]):
            found.append(index)
    return found


def _may_divide(name: str) -> bool:
    return not _REPEAT.fullmatch(name) and not _OBSERVED.search(name)


def dividing_columns(
    candidates: dict[int, tuple[str, list[str]]],
    groups: Sequence[Hashable],
    points: Sequence[Hashable],
    costs: Sequence[float | None],
) -> list[int]:
    """The fewest of these named columns that leave only true repeats at each point of each group."""
    names = {i: column_name(name)[0] for i, (name, _) in candidates.items()}
    usable = [i for i, name in names.items() if _may_divide(name)]
    usable.sort(key=lambda i: not _OF_THE_WORK.fullmatch(names[i]))
    found: list[int] = []
    # A column may form a full grid only within the groups that a later one makes.
    for index in usable * 2:
        has_repeats = len(set(zip(groups, points, strict=True))) < len(points)
        if not has_repeats and not _OF_THE_WORK.fullmatch(names[index]):
            break
        keys = {cell: label_key(cell) for cell in set(candidates[index][1])}
        cells = [keys[cell] for cell in candidates[index][1]]
        if _tells_apart(names[index], cells, groups, points, costs):
            found.append(index)
            groups = list(zip(groups, cells, strict=True))
    return sorted(found)
