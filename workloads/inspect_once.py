"""One execution of a workload for a profiler: NAME PARAMS_JSON [TIMELINE_FILE]."""

import json
import sys
from pathlib import Path

from workloads import catalogue
from workloads.base import Span
from workloads.prerequisites import explain


def chrome_trace(spans: list[Span]) -> dict[str, object]:
    streams = sorted({span.stream for span in spans})
    names = [{"ph": "M", "name": "thread_name", "pid": 0, "tid": s, "args": {"name": f"stream {s}"}} for s in streams]
    events = [
        {"ph": "X", "name": name, "pid": 0, "tid": stream, "ts": start_s * 1e6, "dur": (end_s - start_s) * 1e6}
        for name, stream, start_s, end_s in spans
    ]
    return {"traceEvents": names + events, "displayTimeUnit": "ms"}


def main() -> None:
    try:
        workload = catalogue.find(sys.argv[1])(json.loads(sys.argv[2]) | {"validate": False, "stats": "summary"})
        workload.prepare()
        workload.execute()
        workload.synchronise()
        if len(sys.argv) > 3:
            Path(sys.argv[3]).write_text(json.dumps(chrome_trace(workload.timeline())))
            return
        from workloads.cuda import runtime

        runtime.profilerStart()
        workload.execute()
        workload.synchronise()
        runtime.profilerStop()
    except Exception as error:
        sys.exit(explain(error))
