"""The forms of `exec` that skip Typer mean what Typer would take them for."""

import shlex

import pytest
import typer

from orchestrator.cli import build_app
from orchestrator.cli.leasing import plain_exec_options


@pytest.mark.parametrize(
    "line",
    [
        "-- true",
        "--clock 900 --cap 70% --memory max --gpus 0,1 -- python a.py --cap 3 -- x",
        "--best a --best b --name 'my job' --summary out/s.json -- -odd",
    ],
)
def test_a_plain_form_gives_typer_s_values(line):
    words = shlex.split(line)
    command = typer.main.get_command(build_app("exec")).commands["exec"]
    parsed = {name: value for name, value in command.make_context("exec", list(words)).params.items() if value}
    plain = plain_exec_options(words)
    assert plain.pop("command") == list(parsed.pop("command"))
    assert {name: str(value) for name, value in plain.items()} == {name: str(value) for name, value in parsed.items()}


@pytest.mark.parametrize(
    "line", ["true", "--cap -- true", "--wait -- true", "--cap=3 -- a", "--cap -h -- a", "a b -- c"]
)
def test_any_other_form_is_left_to_typer(line):
    assert plain_exec_options(shlex.split(line)) is None
