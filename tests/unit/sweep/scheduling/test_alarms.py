import asyncio
import time

from orchestrator.sweep.timetable import Alarms


def test_stopping_just_as_an_alarm_is_due_logs_no_error(caplog):
    async def set_and_stop():
        alarms = Alarms()
        alarms.start()
        alarms.at(time.time() - 1, "due", lambda: None)
        alarms.stop()
        await asyncio.sleep(0.01)

    asyncio.run(set_and_stop())
    assert caplog.records == []
