import asyncio

import pytest

from orchestrator.gpu import quarantine
from orchestrator.gpu.recovery import RestoreReport, RestoreState

BACK = RestoreReport("gpu", RestoreState.RESTORED, "settings put back")
FAILED = RestoreReport("gpu", RestoreState.FAILED, "the reset failed")
ABSENT = RestoreReport("gpu", RestoreState.ABSENT, "not present")
LOCKED = RestoreReport("gpu", RestoreState.BUSY, "process 7 holds its lock", 7, abandoned=True)
IN_USE = RestoreReport("gpu", RestoreState.BUSY, "in use by a running sweep", 7)


@pytest.fixture
def reasons_heard(monkeypatch, tmp_path):
    """What a supervisor is told while the attempts to restore end in these ways. None is the GPU's release."""

    async def hear(*answers):
        left, heard = list(answers), []

        def restore(*_):
            if isinstance(answer := left.pop(0), Exception):
                raise answer
            return answer

        monkeypatch.setattr(quarantine.probe, "restore", restore)
        monkeypatch.setattr(quarantine, "RETRY_S", 0)
        ward = quarantine.Quarantine(lambda: 30.0, lambda uuid: heard.append(ward.reasons.get(uuid)))
        ward.add("gpu", "left changed")
        ward.add("gpu", "left changed")
        async with asyncio.timeout(10):
            while ward.reasons:
                await asyncio.sleep(0.001)
        assert not left
        return heard

    return lambda *answers: asyncio.run(hear(*answers))


def test_it_is_tried_until_it_works_and_each_new_obstacle_is_told_once(reasons_heard):
    heard = reasons_heard(LOCKED, LOCKED, FAILED, ABSENT, ABSENT, BACK)
    assert heard == [LOCKED.message, FAILED.message, ABSENT.message, None]


def test_a_gpu_in_a_live_holder_s_care_is_released(reasons_heard):
    assert reasons_heard(IN_USE) == [None]


def test_an_attempt_that_breaks_is_not_the_last(reasons_heard):
    obstacle, released = reasons_heard(RuntimeError("can't start new thread"), BACK)
    assert "can't start new thread" in obstacle and released is None
