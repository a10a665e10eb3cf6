import os

import pytest

from orchestrator.slurm.keeper import leave_the_jobs_cgroups


@pytest.mark.parametrize(
    ("listing", "moved"),
    [
        ("0::/system.slice/slurmstepd.scope/job_7/step_extern/user/task_special", ["."]),
        (
            "7:freezer:/slurm/uid_5/job_7/step_extern\n3:devices:/slurm/uid_5/job_7/step_extern/task_0\n1:cpu:/",
            ["devices", "freezer"],
        ),
        ("0::/system.slice/slurmd.service", []),
    ],
    ids=["cgroup v2", "cgroup v1", "an ordinary prolog"],
)
def test_the_keeper_leaves_a_job_s_step_and_no_other_group(tmp_path, listing, moved):
    for name in ("freezer", "devices", "cpu"):
        (tmp_path / name).mkdir()
    (tmp_path / "listing").write_text(listing)
    leave_the_jobs_cgroups(tmp_path / "listing", tmp_path)
    written = {str(path.parent.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("cgroup.procs")}
    assert written == dict.fromkeys(moved, str(os.getpid()))
