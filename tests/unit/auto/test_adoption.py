"""What the adopter makes of a Slurm job's comment."""

import os
import time

from orchestrator.auto import adoption
from orchestrator.auto.adoption import Adopter
from orchestrator.auto.identity import JobProcess
from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.spec.policy import Auto
from orchestrator.usage.records import CardReading, NodeJob, Share

JOB = NodeJob("slurm-7", "ann", "train")


def test_a_new_step_goes_by_its_jobs_comment_until_slurm_has_answered(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(adoption, "start_thread", lambda name, work: asked.append(work))
    monkeypatch.setattr(adoption, "run_slurm", lambda *words: f"{os.geteuid()} sweepctl:off")
    adopter, auto_ = Adopter(Home.at(tmp_path)), Auto.model_validate({"mode": "tune", "min_job_time": "1s"})
    first, second = (JobProcess(JOB, ProcessId.of(pid), os.geteuid(), slurm_job="7") for pid in (os.getpid(), 1))

    def note_at(now_s, *steps):
        monkeypatch.setattr(time, "monotonic", lambda: now_s)
        adopter.step({"G0": steps}, {}, auto_)
        return adopter.annotated(CardReading("G0", 0, 1, 100, shares=[Share(JOB)])).shares[0].note

    note_at(0, first)
    assert note_at(2, first) == "not tuned: its Slurm comment cannot be read"
    asked.pop()()
    assert note_at(3, first) == note_at(4, first, second) == "not tuned: its comment says sweepctl:off"
