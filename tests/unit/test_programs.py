"""What a command is called."""

import shlex

import pytest

from orchestrator.job.programs import name_of

NAMES = {
    "./train --key s3cret": "train",
    "python3.12 -u 'my model.py' --token s3cret": "my model.py",
    "python 'runs/train (1).py' s3cret.py": "train (1).py",
    "python lr=0.1.py s3cret": "lr=0.1.py",
    "python 'caf\udce9\n.py' s3cret": "caf??.py",
    "python -X importtime -Wignore::DeprecationWarning train s3cret": "train",
    "python -um vllm.entrypoints s3cret": "vllm.entrypoints",
    "python -mcProfile s3cret": "cProfile",
    "python -c print s3cret": "python",
    "python -uc print s3cret": "python",
    "python - s3cret": "python",
    "bash -x job s3cret": "job",
    "bash -eo pipefail job s3cret": "job",
    "bash -lc train s3cret": "bash",
    "bash --norc job s3cret.sh": "job",
    "bash --rcfile s3cret.sh job": "job",
    "bash --unheard-of job s3cret.sh": "bash",
    "bash -mc train s3cret": "bash",
    "node --eval=run s3cret": "node",
    "node --max-old-space-size=4096 app.js s3cret": "app.js",
    "julia --project -t 8 model.jl s3cret": "model.jl",
    "julia -mModel s3cret": "julia",
    "env --split=train s3cret": "env",
    "env - TOKEN=s3cret ./train s3cret": "train",
    "torchrun --config s3cret.py train.py": "torchrun",
    "torchrun --standalone job -m s3cret": "job",
    "torchrun -m --nproc_per_node 8 --rdzv_id s3cret train s3cret": "train",
    "sh -s s3cret": "sh",
    "node -e run s3cret": "node",
    "torchrun --standalone --rdzv-id s3cret --nproc-per-node 8 train.py s3cret": "train.py",
    "torchrun --nproc-per-node=8 -m train s3cret": "train",
    "env -u HOME TOKEN=s3cret python train.py s3cret": "train.py",
    "env TOKEN=s3cret python -c print": "python",
    "bash +x job s3cret": "job",
    "python": "python",
}


@pytest.mark.parametrize("command", NAMES, ids=range(len(NAMES)))
def test_a_job_is_named_for_its_program_or_script_and_never_for_an_argument(command):
    assert name_of(shlex.split(command)) == NAMES[command]


MISTYPED = {
    "python train.py s3cret": "train.py",
    "env TOKEN=s3cret sh train.py": "train.py",
    "torchrun -m models.train s3cret": "models.train",
    "bash -l 'TOKEN=s3cret python train.py'": "bash",
    "python 'train.py --token s3cret'": "python",
    "python -m 'train --token s3cret'": "python",
    "env TOKEN= s3cret python train.py": "env",
    "julia -O 3 train.py": "julia",
}


@pytest.mark.parametrize("command", MISTYPED, ids=range(len(MISTYPED)))
def test_a_command_that_is_yet_to_run_is_named_only_for_a_script_that_exists(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert name_of(shlex.split(command), is_running=False) == MISTYPED[command]
