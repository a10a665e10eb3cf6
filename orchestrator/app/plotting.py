"""What `plot` does."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.analysis.answer import Recommendation
from orchestrator.app.reading import fleet_in
from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.report.charts import Chart
from orchestrator.report.gallery import Gallery
from orchestrator.results.loaded import Results


def chosen_charts(results: Results, recommendation: Recommendation, names: Sequence[str]) -> list[Chart]:
    """The charts with these names, or with none given, all."""
    drawn = {chart.name: chart for chart in Gallery(results, recommendation, fleet_in(results)).draw()}
    if unknown := set(names) - set(drawn):
        raise InputError(f"--chart: this sweep has no chart {min(unknown)!r}. {suggest(min(unknown), drawn)}")
    if not drawn:
        raise SweepctlError("This sweep has one point and no samples, so there is nothing to draw.")
    return [drawn[name] for name in dict.fromkeys(names or drawn)]


def files_in(folder: Path, charts: Sequence[Chart], form: str) -> dict[Path, Chart]:
    """A file for each chart, in a folder that is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another path.") from None
    return {folder / f"{chart.name}.{form}": chart for chart in charts}
