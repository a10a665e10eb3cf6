"""Reading a sweep's metrics again from its kept output."""

import dataclasses
import time

from orchestrator.errors import InputError
from orchestrator.records import Sweep, new_id
from orchestrator.results.derived import own_store
from orchestrator.results.loaded import Results
from orchestrator.spec.model import WORK_METRICS, Spec
from orchestrator.sweep import verdict
from orchestrator.sweep.extract import Output, extract
from orchestrator.sweep.measurer import run_name
from orchestrator.sweep.metric_rules import judge_metrics


def extract_again(results: Results, spec: Spec) -> tuple[Sweep, list[str]]:
    old, workload = results.sweep, spec.workload
    if not (workload and workload.command and old.spec.get("workload", {}).get("command") and old.origin == "measured"):
        raise InputError("Only a measured sweep of a command has output to read again, and the spec must have one too.")
    measured_as = old.provenance.get("extracted_from", old.id)
    stale = {*old.spec["workload"].get("metrics", ()), *WORK_METRICS}
    runs, warnings = [run for run in results.attempts if run.status == "finished"], []
    for run in runs:
        outputs = [Output(**output) for output in results.source.output(measured_as, run_name(run))]
        found, notes = extract(workload.metrics, outputs)
        run.metrics = {name: value for name, value in run.metrics.items() if name not in stale} | found
        run.flags = [flag for flag in run.flags if flag not in ("metric_missing", "rule_failed")]
        judge_metrics(run, workload)
        verdict.conclude(run)
        warnings += [*notes, *([run.error] if run.error else [])]
    record = spec.for_the_record()
    reading = {key: record["workload"].get(key) for key in ("metrics", "work", "valid_if")}
    corrected = old.spec | {"workload": old.spec["workload"] | reading, "goal": record["goal"]}
    new = dataclasses.replace(old, id=new_id(), created_at=time.time(), spec=corrected, runs_done=len(runs))
    new.provenance = old.provenance | {"extracted_from": measured_as}
    new.state, new.reason, new.ended_at = "done", f"metrics read again from {old.id}, which is {old.state}", time.time()
    own_store().add_whole(new, ((run, results.source.samples(run.id or 0)) for run in runs))
    return new, list(dict.fromkeys(warnings))
