"""Where a process belongs, and which jobs may be tuned."""

import pytest

from orchestrator.auto.choosing import TOO_YOUNG, choose
from orchestrator.auto.identity import JobProcess, Place, _Facts, _works_for, place_in
from orchestrator.processes import ProcessId
from orchestrator.spec.policy import Auto
from orchestrator.usage.records import NodeJob

ID = "0123456789ab" + "c" * 52
POD = "12345678-1234-1234-1234-123456789abc"
USERS = "0::/user.slice/user-7.slice/user@7.service"


@pytest.mark.parametrize(
    ("cgroups", "place"),
    [
        ("0::/system.slice/slurmstepd.scope/job_12/step_0/user/task_0", Place("Slurm job 12", None, "12")),
        (
            "4:devices:/slurm/uid_7/job_12/step_batch\n0::/system.slice/slurmd.service",
            Place("Slurm job 12", None, "12"),
        ),
        ("0::/system.slice/slurmstepd.scope/sFNDM35NQ39R00/step_0", Place("Slurm job 99", None, "99")),
        (f"0::/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice/cri-{ID}.scope", Place(*[f"pod {POD}"] * 2)),
        (f"0::/system.slice/docker-{ID}.scope", Place(*["container 0123456789ab"] * 2)),
        (f"{USERS}/user.slice/libpod-{ID}.scope", Place(*["container 0123456789ab"] * 2)),
        ("0::/system.slice/ollama.service", Place("unit ollama.service")),
        (f"{USERS}/slurmstepd.scope/job_12/step_0", Place("unit user@7.service")),
        ("0::/", Place()),
    ],
)
def test_a_place_is_read_only_from_what_its_user_cannot_name(cgroups, place):
    found = place_in(cgroups + "\n", {"SLURM_JOB_ID": "99"}, under_slurm=False)
    assert (found.label, found.container or None, found.slurm_job or None) == place


@pytest.mark.parametrize("told", ["12; reboot", "9" * 50, "", "١٢"])
def test_only_a_number_is_taken_for_a_slurm_job(told):
    assert not place_in("0::/\n", {"SLURM_JOB_ID": told}, under_slurm=True).slurm_job


def facts(line, uid=7, **env):
    return _Facts(None, uid, line.split()[0][:15], line.split(), env)


@pytest.mark.parametrize(
    ("child", "parent", "is_worker"),
    [
        (facts("python -u train.py", RANK="0"), facts("python torchrun train.py"), True),
        (facts("python train.py"), facts("python train.py"), True),
        (facts("python -c spawn --multiprocessing-fork"), facts("python train.py"), True),
        (facts("VLLM::EngineCore"), facts("python vllm serve"), True),
        (facts("ollama runner"), facts("ollama serve"), True),
        (facts("python a.py"), facts("python run_all.py"), False),
        (facts("python a.py", RANK="1"), facts("bash"), False),
        (facts("python a.py", SLURM_PROCID="0"), facts("slurmstepd", uid=0), False),
        (facts("python -m ipykernel_launcher"), facts("python jupyter-lab"), False),
    ],
)
def test_a_worker_belongs_to_its_parents_job(child, parent, is_worker):
    assert _works_for(child, parent) == is_worker


def process(pid, uid=7, **more):
    return JobProcess(NodeJob(f"j{pid}", str(uid), f"p{pid}"), ProcessId(pid, 0), uid, names=[f"p{pid}"])._replace(
        **more
    )


def chosen(present, young=(), refusals=None, **keys):
    roots = {one.root for processes in present.values() for one in processes if one.root}
    ages_s = {root: 1 if root.pid in young else 1000 - root.pid for root in roots}
    candidates, reasons = choose(present, ages_s, Auto.model_validate(keys), refusals or {})
    return {root.pid: (one.uuids, one.is_alone) for root, one in candidates.items()}, reasons


def test_a_job_is_tuned_on_all_its_cards_once_it_is_old_enough():
    present = {"A": [process(1)], "B": [process(1), process(1)], "C": [process(2)]}
    assert chosen(present, young=[2]) == ({1: (("A", "B"), True)}, {"j2": TOO_YOUNG})


def test_of_one_owners_jobs_on_a_card_the_oldest_is_tuned_and_is_not_alone():
    candidates, reasons = chosen({"A": [process(2), process(1)]})
    assert candidates == {1: (("A",), False)} and "its owner's p1" in reasons["j2"]


@pytest.mark.parametrize(
    ("neighbour", "keys"),
    [
        (process(2, uid=8), {}),
        (process(2, container="container 1"), {}),
        (process(2, objection="it runs under a profiler"), {}),
        (process(2, root=None, uid=None, objection="unseen"), {}),
        (process(2), {"except_processes": ["P2"]}),
        (process(1, objection="one of its workers opts out"), {}),
    ],
)
def test_a_neighbour_on_any_of_its_cards_keeps_a_job_from_being_tuned(neighbour, keys):
    candidates, reasons = chosen({"A": [process(1)], "B": [process(1), neighbour]}, young=[2], **keys)
    assert not candidates and reasons["j1"]


def test_a_card_that_cannot_be_set_and_an_excepted_user_are_named_as_reasons():
    present = {"A": [process(1)], "B": [process(2, uid=8)]}
    reasons = {"j1": "MIG", "j2": "the site excepts its user"}
    assert chosen(present, refusals={"A": "MIG"}, except_users=[8]) == ({}, reasons)
