"""The search strategies, by their names in a spec."""

from collections.abc import Callable

from orchestrator.search.adaptive import Adaptive
from orchestrator.search.grid import Grid
from orchestrator.search.history import Strategy
from orchestrator.spec.plan import Plan

STRATEGIES: dict[str, Callable[[Plan, int], Strategy]] = {"grid": Grid, "adaptive": Adaptive}
