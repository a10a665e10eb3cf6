"""Which GPUs a caller gets, inside a Slurm job and under CUDA_VISIBLE_DEVICES."""

from dataclasses import replace

import pytest

from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.allocation import allocated
from orchestrator.hardware import GpuInfo
from orchestrator.spec.building import with_usable_gpus
from orchestrator.spec.model import Spec

NODE = [GpuInfo(index, f"GPU-{index}{index}{index}", "card", "580") for index in range(4)]
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}


def chosen(env, present=NODE, **keys):
    return with_usable_gpus(Spec.model_validate(keys), lambda: present, env).gpus


@pytest.mark.parametrize(
    ("env", "keys", "gpus"),
    [
        ({}, {}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, {}, ["GPU-333", "GPU-111"]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, {"gpus": [0]}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, {"gpus": "all"}, ["GPU-333"]),
        (JOB, {}, ["GPU-222", "GPU-333"]),
        (JOB, {"gpus": "all"}, ["GPU-222", "GPU-333"]),
        (JOB, {"gpus": [3]}, ["GPU-333"]),
        (JOB | {"SLURM_STEP_GPUS": "3", "CUDA_VISIBLE_DEVICES": "3"}, {}, ["GPU-333"]),
    ],
)
def test_the_default_is_what_the_caller_can_see(env, keys, gpus):
    assert chosen(env, **keys) == gpus


def test_where_a_control_group_hides_the_other_cards_slurms_numbers_mean_nothing():
    assert chosen(JOB | {"CUDA_VISIBLE_DEVICES": "0,1"}, NODE[:2]) == ["GPU-000", "GPU-111"]


@pytest.mark.parametrize(("env", "keys"), [(JOB, {"gpus": [0]}), (JOB | {"CUDA_VISIBLE_DEVICES": "0"}, {})])
def test_a_card_outside_the_allocation_is_refused(env, keys):
    with pytest.raises(DeniedError, match=r"allocated to this job \(2, 3\)"):
        chosen(env, **keys)


@pytest.mark.parametrize("visible", ["", "-1", "9"])
def test_with_every_card_hidden_none_is_guessed(visible):
    with pytest.raises(InputError, match="names no GPU"):
        chosen({"CUDA_VISIBLE_DEVICES": visible})


@pytest.mark.parametrize(
    ("cards", "env"),
    [
        ({0: {"mig": True}}, {}),
        ({}, {"SLURM_SHARDS_ON_NODE": "1"}),
        ({1: {"minor": 2}, 2: {"minor": 1}}, {}),
        ({}, {"CUDA_VISIBLE_DEVICES": "GPU-333"}),
    ],
    ids=["mig", "shards", "device files", "another uuid"],
)
def test_slurms_number_is_refused_where_it_may_mean_another_card(cards, env):
    node = [replace(gpu, **cards.get(gpu.index, {})) for gpu in NODE]
    with pytest.raises(InputError, match="do not say which GPU"):
        allocated(node, {"SLURM_JOB_GPUS": "1"} | env)


def test_under_mig_the_instances_uuid_names_the_card():
    node = [replace(NODE[0], mig=True, mig_uuids=["MIG-aaa", "MIG-bbb"]), NODE[1]]
    assert allocated(node, {"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "MIG-aaa,MIG-bbb"}) == node[:1]
