"""One execution of a workload for a profiler: NAME PARAMS_JSON [TIMELINE_FILE]."""

import json
import sys
from pathlib import Path
from typing import Any

from workloads import catalogue
from workloads.base import Workload
from workloads.pipeline import Pipeline
from workloads.worker import explain


def chrome_trace(spans: list[dict[str, Any]]) -> dict[str, Any]:
    streams = sorted({span["stream"] for span in spans})
    names = [{"ph": "M", "name": "thread_name", "pid": 0, "tid": s, "args": {"name": f"stream {s}"}} for s in streams]
    events = [
        {"ph": "X", "name": span["name"], "pid": 0, "tid": span["stream"]}
        | {"ts": span["start_s"] * 1e6, "dur": (span["end_s"] - span["start_s"]) * 1e6}
        for span in spans
    ]
    return {"traceEvents": names + events, "displayTimeUnit": "ms"}


def _spans(workload: Workload) -> list[dict[str, Any]]:
    if isinstance(workload, Pipeline):
        return workload.engine.timeline()
    from workloads import cuda

    # The others use one stream, and report each kernel and copy to their statistics.
    stream = cuda.cupy.cuda.get_current_stream()
    marks = [("", stream.record())]
    workload.stats.observer = lambda name: marks.append((name, stream.record()))
    workload.execute()
    times_s = [cuda.elapsed_s(marks[0][1], event) for _, event in marks]
    return [
        {"name": name, "stream": 0, "start_s": start_s, "end_s": end_s}
        for (name, _), start_s, end_s in zip(marks[1:], times_s, times_s[1:], strict=False)
        if end_s > start_s
    ]


def main() -> None:
    try:
        workload = catalogue.find(sys.argv[1])(json.loads(sys.argv[2]) | {"validate": False, "stats": "summary"})
        workload.prepare()
        workload.execute()
        workload.synchronise()
        if len(sys.argv) > 3:
            Path(sys.argv[3]).write_text(json.dumps(chrome_trace(_spans(workload))))
            return
        from workloads.cuda import runtime

        runtime.profilerStart()
        workload.execute()
        workload.synchronise()
        runtime.profilerStop()
    except Exception as error:
        sys.exit(explain(error))
