"""Reading a sweep's metrics again from its kept output."""

import dataclasses
import time
from typing import cast

from orchestrator.documents import StoredWorkload
from orchestrator.errors import InputError
from orchestrator.flags import Flag
from orchestrator.job.numbers import Units
from orchestrator.records import Origin, Run, RunStatus, State, Sweep, new_id
from orchestrator.results.loaded import Results
from orchestrator.spec.model import WORK_METRICS, Spec
from orchestrator.spec.workload import Workload
from orchestrator.store.archive import own_store
from orchestrator.sweep.measuring import verdict
from orchestrator.sweep.measuring.measurer import run_name
from orchestrator.sweep.measuring.verdict import METRIC_FLAGS, judge_metrics
from orchestrator.sweep.metrics import Output, counted_as, extract, recognised, with_tokens

_CORRECTABLE_KEYS = ("metrics", "work", "rate", "valid_if")


def _judge_again(run: Run, workload: Workload, outputs: list[Output], units: Units) -> list[str]:
    """Returns what went wrong."""
    extracted = extract(workload.metrics, outputs, units)
    run.metrics |= extracted.values
    run.flags = [flag for flag in run.flags if flag not in METRIC_FLAGS]
    earlier_error = run.error
    judge_metrics(run, workload, extracted.unreadable)
    problems = [*extracted.notes, run.error] if run.error else extracted.notes
    if Flag.FOREIGN_PROCESS in run.flags:
        run.error = earlier_error
    run.details.pop("units", None)
    verdict.conclude(run)
    return problems


def extract_again(results: Results, spec: Spec) -> tuple[Sweep, list[str]]:
    """Store a new sweep of the same measurements. Returns it, and warnings."""
    old, workload = results.sweep, spec.workload
    measured_a_command = old.origin == Origin.MEASURED and old.spec.get("workload", {}).get("command")
    if not (measured_a_command and workload and workload.command):
        raise InputError("Only a measured sweep of a command has output to read again, and the spec must have one too.")
    measured_as = old.provenance.get("extracted_from", old.id)
    stale = {*old.spec["workload"].get("metrics", ()), *old.provenance.get("counted", {}).values(), *WORK_METRICS}
    runs = [run for run in results.attempts if run.status == RunStatus.FINISHED]
    units = Units()
    warnings = []
    counted: StoredWorkload = {}
    for run in runs:
        run.metrics = {name: value for name, value in run.metrics.items() if name not in stale}
        outputs = [Output(**output) for output in results.source.output(measured_as, run_name(run))]
        if run is runs[0] and outputs and (counting := recognised(workload, outputs[0].text)):
            workload, counted = with_tokens(workload, counting), counted_as(counting)
        warnings += _judge_again(run, workload, outputs, units)
    record = spec.for_the_record()
    corrections = cast(StoredWorkload, {key: record["workload"].get(key) for key in _CORRECTABLE_KEYS})
    new = dataclasses.replace(
        old,
        id=new_id(),
        state=State.DONE,
        reason=f"metrics read again from {old.id}, which is {old.state}",
        created_at=time.time(),
        ended_at=time.time(),
        runs_done=len(runs),
        spec=old.spec | {"workload": old.spec["workload"] | corrections, "goal": record["goal"]},
        provenance=old.provenance | {"extracted_from": measured_as, "counted": counted},
    )
    own_store().add_whole(new, ((run, results.source.samples(run.id or 0)) for run in runs))
    return new, list(dict.fromkeys([*warnings, *units.conversions.values()]))
