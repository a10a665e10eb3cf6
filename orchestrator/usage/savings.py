"""`savings`: what jobs used and saved. Energy is measured and savings are estimated, so they are never added up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.errors import InputError
from orchestrator.leases.leasing import each_recorded
from orchestrator.leases.records import LeaseKind, Selection
from orchestrator.records import Json
from orchestrator.results.listing import end_of, start_of
from orchestrator.textfile import FORMULA
from orchestrator.usage.records import Period
from orchestrator.usage.service import usage_service
from orchestrator.usage.totals import Total, Totals, key_names, text_names

USUAL_GROUPINGS = ("user", "gpu", "name")
ASKED_FOR = ",".join((LeaseKind.EXEC, LeaseKind.PYTHON, LeaseKind.TUNE))
"""A sweep's energy is in its runs, and an adopted job's saving in the account's rows."""
CSV_DECIMALS = 10
"""Less than a millijoule, and too few to show a float's rounding."""
CSV_PAGE = 50_000


@dataclass(frozen=True)
class Savings:
    totals: Totals
    period: Period
    price: float | None
    """Per kWh."""
    co2_g_per_kwh: float | None

    def cost(self, energy_kwh: float) -> float | None:
        return None if self.price is None else energy_kwh * self.price

    def co2_kg(self, energy_kwh: float) -> float | None:
        return None if self.co2_g_per_kwh is None else energy_kwh * self.co2_g_per_kwh / 1000

    def _total_json(self, total: Total) -> Json:
        figures = dict(vars(total))
        del figures["saved_low_kwh"], figures["saved_high_kwh"]
        return figures | {
            "saved_ci_kwh": total.saved_ci_kwh if total.has_saving else None,
            "could_save_kwh": total.could_save_kwh or None,
            "cost": self.cost(total.energy_kwh),
            "saved_cost": self.cost(total.saved_kwh),
            "co2_kg": self.co2_kg(total.energy_kwh),
            "saved_co2_kg": self.co2_kg(total.saved_kwh),
        }

    def _csv_columns(self, by: str, table: pa.Table) -> dict[str, pa.ChunkedArray]:
        """What is not known is empty: see `Total.is_metered` and `Total.has_saving`."""
        is_metered = pc.or_(pc.not_equal(table["watched_kwh"], 0), pc.less(table["unmetered"], table["leases"]))
        has_saving = pc.or_(pc.not_equal(table["estimated"], 0), pc.not_equal(table["saved_kwh"], 0))
        energy_kwh = pc.if_else(is_metered, table["energy_kwh"], None)
        saved = {
            f"saved{end}_kwh": pc.if_else(has_saving, table[f"saved{end}_kwh"], None) for end in ("", "_low", "_high")
        }
        price, co2_kg = (pa.scalar(each, pa.float64()) for each in (self.cost(1.0), self.co2_kg(1.0)))
        figures = {
            "energy_kwh": energy_kwh,
            "cost": pc.multiply(energy_kwh, price),
            "co2_kg": pc.multiply(energy_kwh, co2_kg),
            **saved,
            "saved_cost": pc.multiply(saved["saved_kwh"], price),
            "saved_co2_kg": pc.multiply(saved["saved_kwh"], co2_kg),
        }
        for name in ("watched_kwh", "watched_gpu_hours", "idle_kwh", "shared_kwh", "could_save_kwh", "leases", "hours"):
            figures[name] = table[name]
        figures["could_save_kwh"] = pc.if_else(pc.equal(table["could_save_kwh"], 0), None, table["could_save_kwh"])
        texts = {name: pc.replace_substring_regex(table[name], FORMULA, r"'\0") for name in text_names(by)}
        return texts | {name: pc.round(column, CSV_DECIMALS) for name, column in figures.items()}

    def write_csv(self, file: IO[bytes], by: str) -> None:
        table = self.totals.tables[by]
        file.write(f"{','.join(self._csv_columns(by, table.slice(0, 0)))}\n".encode())
        for first in range(0, len(table), CSV_PAGE):
            page = pa.table(self._csv_columns(by, table.slice(first, CSV_PAGE)))
            pyarrow.csv.write_csv(page, file, pyarrow.csv.WriteOptions(include_header=False))

    def _json_rows(self, by: str) -> list[Json]:
        return [
            dict(zip(key_names(by), key, strict=True)) | job | self._total_json(total)
            for key, total, job in self.totals.largest_first(by)
        ]

    def to_json(self) -> Json:
        groups = {f"by_{by}": self._json_rows(by) for by in self.totals.tables}
        return self._total_json(self.totals.overall) | self.period._asdict() | groups


def _period(since: str | None, until: str | None) -> Period:
    moments = []
    for option, text, moment_of in (("--since", since, start_of), ("--until", until, end_of)):
        try:
            moments.append(None if text is None else moment_of(text))
        except ValueError as error:
            raise InputError(f"{option}: {error}.") from None
    period = Period(*moments)
    if period.since is not None and period.until is not None and period.until <= period.since:
        raise InputError("--until: it is not after --since. Swap them.")
    return period


def savings(
    since: str | None = None,
    price: float | None = None,
    co2_g_per_kwh: float | None = None,
    user: str | None = None,
    name: str | None = None,
    until: str | None = None,
    groupings: Sequence[str] = USUAL_GROUPINGS,
) -> Savings:
    for option, value in (("--price", price), ("--co2", co2_g_per_kwh)):
        if value is not None and not (math.isfinite(value) and 0 <= value <= 1e9):
            raise InputError(f"{option}: give a number from 0 to a billion, for each kWh.")
    period, service = _period(since, until), usage_service()
    asked: Json = period._asdict() | {"owner": user, "name": name}
    query = {key: value for key, value in asked.items() if value is not None}
    watched = {by: service.call("usage-sums", by=by, **query) for by in groupings}
    leases = each_recorded(Selection(name=name, kind=ASKED_FOR, owner=user, since=period.since))
    return Savings(Totals(watched, leases, period), period, price, co2_g_per_kwh)
