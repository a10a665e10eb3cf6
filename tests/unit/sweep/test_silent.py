from orchestrator.meter.pace.activity import WorkSignal
from orchestrator.records import Run
from orchestrator.sweep.jobs.silent import signal_of


def test_a_resumed_sweep_follows_the_counter_of_its_first_run():
    failed, measured = Run(), Run(details={"progress": {"signal": "cycles"}})
    assert (signal_of([failed]), signal_of([failed, measured])) == (None, WorkSignal.CYCLES)
