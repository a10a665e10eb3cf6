from orchestrator.meter.activity import Signal
from orchestrator.records import Run
from orchestrator.sweep.jobs.continuous import signal_of


def test_a_resumed_sweep_follows_the_counter_of_its_first_run():
    failed, measured = Run(), Run(details={"progress": {"signal": "cycles"}})
    assert (signal_of([failed]), signal_of([failed, measured])) == (None, Signal.CYCLES)
