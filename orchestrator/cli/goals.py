"""The options that change a goal, in the order of `GoalChanges`' fields."""

from typing import Annotated

import typer

Minimize = Annotated[str | None, typer.Option(metavar="WHAT", help="energy, edp, ed2p, time, power or a metric.")]
Maximize = Annotated[str | None, typer.Option(metavar="METRIC", help="A metric to maximise instead.")]
MaxSlowdown = Annotated[str | None, typer.Option(metavar="5%", help="The most slowdown allowed, or none.")]
MaxPower = Annotated[str | None, typer.Option(metavar="WATTS", help="The most mean power allowed, or none.")]
Require = Annotated[list[str] | None, typer.Option(metavar="RULE", help="A limit such as 'p99_ms < 200'.")]
