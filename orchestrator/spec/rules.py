"""Rules such as "rate > 0 and errors / requests < 0.01". They are parsed into a tree and never executed."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_STRUCTURE = (ast.BoolOp, ast.And, ast.Or, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Name, ast.Load, ast.Constant)
LONGEST = 300


class Rule:
    def __init__(self, text: str) -> None:
        remedy = 'compare names and numbers with < <= > >= == !=, + - * /, and, or, not; for example "rate > 0"'
        if len(text) > LONGEST:
            raise ValueError(f"a rule has at most {LONGEST} characters; split it into several")
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise ValueError(f"cannot read the rule {text!r}; {remedy}") from None
        nodes = list(ast.walk(self._tree))
        allowed = all(isinstance(node, (*_STRUCTURE, *_OPERATORS)) for node in nodes)
        plain = all(isinstance(node.value, int | float | str) for node in nodes if isinstance(node, ast.Constant))
        if not allowed or not plain or not any(isinstance(node, ast.Compare) for node in nodes):
            raise ValueError(f"the rule {text!r} is not a plain comparison; {remedy}")
        self.text = text
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)}

    def holds(self, values: Mapping[str, Any]) -> bool:
        """False too when a value that the rule needs is missing."""
        try:
            return bool(_value(self._tree, values))
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return False


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if values[name] is not None:
            return values[name]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, values))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](float(_value(left, values)), float(_value(right, values)))
        case ast.BoolOp(op, parts):
            return (all if isinstance(op, ast.And) else any)(_value(part, values) for part in parts)
        case ast.Compare(left, ops, rights):
            sides = [_value(side, values) for side in (left, *rights)]
            return all(_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False))
    raise KeyError(node)
