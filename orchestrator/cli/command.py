"""What all commands share: help without Python's types, and a true answer when a lease is named for a sweep."""

import re
from typing import Any

from typer.core import TyperCommand

from orchestrator.errors import NotFoundError
from orchestrator.leases.finding import check_is_no_lease

PYTHON_TYPE = re.compile(r" <(?:list\[)?(\w+)[^>]*>$")
"""As newer releases of Typer end a parameter's heading: `<int>` or `<list[Path]>`."""
VALUE_WORDS = {"int": "N", "float": "N", "path": "PATH"}


def _value_word(python_type: re.Match[str]) -> str:
    return " " + VALUE_WORDS.get(python_type[1].lower(), "TEXT")


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub(r"[{}]", "", piece).replace("......", "...") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for param in self.get_params(ctx):
            if (record := param.get_help_record(ctx)) is None:
                continue
            heading, text = record
            if param.param_type_name == "option":
                sections["Options"].append((PYTHON_TYPE.sub(_value_word, heading), text))
            elif getattr(param, "help", None):
                sections["Arguments"].append((PYTHON_TYPE.sub("", heading), text))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except NotFoundError:
            for reference in filter(None, [ctx.params.get("sweep"), *(ctx.params.get("sweeps") or ())]):
                check_is_no_lease(reference)
            raise
