"""What the NVIDIA back end says without a driver, and that printed lines are custody's own writes."""

from dataclasses import asdict, replace

import pytest

from orchestrator.answers.usage import instructions_for
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.hardware import GpuInfo
from orchestrator.records import Setting, Sweep
from tests.unit.gpu.test_custody import RecordingGpu

NVIDIA = backend_for()
PRESENT = [
    GpuInfo(0, "GPU-aaaa1111", "A100", "580"),
    GpuInfo(1, "GPU-bbbb2222", "A100", "580", mig=True, mig_uuids=["MIG-cccc", "MIG-dddd"]),
    GpuInfo(2, "GPU-bbbb3333", "T4", "580"),
]


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        ("2, 0", [2, 0]),
        ("", []),
        ("0,-1,2", [0]),
        ("NoDevFiles", []),
        ("GPU-aaaa,GPU-bbbb", [0]),
        ("MIG-dddd,MIG-cccc", [1]),
        ("MIG-GPU-bbbb2222/1/0", [1]),
    ],
)
def test_visible_gpus_are_those_that_cuda_would_see(value, indices):
    env = {"CUDA_VISIBLE_DEVICES": value, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert [gpu.index for gpu in NVIDIA.visible(PRESENT, env)] == indices
    assert NVIDIA.visible(PRESENT, {}) is None


@pytest.mark.parametrize(
    ("index", "form", "inherited", "added"),
    [
        (2, "uuid", "0", {"CUDA_VISIBLE_DEVICES": "GPU-bbbb3333"}),
        (2, "index", "0", {"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        (2, "inherit", "0", {}),
        (1, "uuid", "MIG-dddd", {"CUDA_VISIBLE_DEVICES": "MIG-dddd"}),
        (1, "uuid", "", {"CUDA_VISIBLE_DEVICES": "MIG-cccc"}),
    ],
)
def test_a_jobs_environment_names_the_card_that_is_measured(index, form, inherited, added):
    assert NVIDIA.job_environment([PRESENT[index]], form, {"CUDA_VISIBLE_DEVICES": inherited}) == added


def sweep_on(info, **provenance):
    return Sweep("id", "name", provenance={"gpus": [asdict(info)], **provenance})


@pytest.mark.parametrize("return_lock_mhz", [None, [345, 1410]])
@pytest.mark.parametrize("found_clocks", [[2619, 1980], [2619, 1500]])
@pytest.mark.parametrize("mechanism", ["auto", "application"])
@pytest.mark.parametrize("setting", [Setting(900), Setting(None, 1593), Setting(900, 1593, 312.5)], ids=str)
def test_the_printed_lines_are_the_calls_that_custody_makes(setting, mechanism, found_clocks, return_lock_mhz):
    gpu = RecordingGpu()
    gpu.meddle("application_clocks", tuple(found_clocks))
    gpu.meddle("power_limit", (650_000,))
    gpu.info = replace(gpu.info, application_clocks_mhz=found_clocks, power_limit_w=650, origin="measured")
    gpu.info.clocks_mhz[1593] = [345, 900]
    custody = Custody(gpu, None, None, mechanism, return_lock_mhz, ranged=True)
    written = custody.apply(setting)
    custody.restore()
    lines = instructions_for(sweep_on(gpu.info, return_lock_mhz=return_lock_mhz), setting, "+".join(written))
    assert lines.apply + lines.undo[::-1] == [NVIDIA.command_text(gpu.info, *call) for call in gpu.calls]


def test_lines_return_to_the_sites_lock_and_warn_that_they_may_not_last():
    info = replace(PRESENT[0], power_limit_w=250, persistence=False)
    lines = instructions_for(
        sweep_on(info, return_lock_mhz=[210, 1200]), Setting(900, None, 187.5), "power_limit+graphics_lock"
    )
    smi = "sudo nvidia-smi -i GPU-aaaa1111"
    assert lines.apply == [f"{smi} -pl 187.5", f"{smi} -lgc 900,900"]
    assert lines.undo == [f"{smi} -pl 250", f"{smi} -lgc 210,1200"]
    assert len(lines.caveats) == 1 and f"{smi} -pm 1" in lines.caveats[0]
    assert instructions_for(sweep_on(info), Setting(), None).caveats == []


def test_what_an_import_does_not_know_is_a_placeholder():
    lines = instructions_for(Sweep("id", "name", origin="imported"), Setting(None, 877, 200), None)
    assert [line.removeprefix("sudo nvidia-smi -i 0 ") for line in lines.apply + lines.undo] == [
        "-pl 200",
        "-ac 877,GRAPHICS_MHZ",
        "-pl PREVIOUS_LIMIT_W",
        "-rac",
    ]
