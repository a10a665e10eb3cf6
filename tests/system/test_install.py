"""`deploy --install`, into a folder that stands for the system's, with programs that only note their arguments."""

import os
import subprocess

import pytest

from orchestrator.doctor import installing
from orchestrator.errors import InputError, SweepctlError
from orchestrator.spec.policy import load_config
from tests.conftest import needs_root

pytestmark = needs_root


@pytest.fixture
def system(tmp_path, monkeypatch):
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    for name in ("groupadd", "usermod", "systemctl"):
        script = f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/calls\ntest ! -e {tmp_path}/fail-{name}\n'
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("SUDO_USER", "ann")
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))
    return tmp_path


def install(system):
    told = []
    installing.install(told.append, told.append, system)
    return "\n".join(told)


def test_it_installs_all_and_a_second_time_keeps_the_configuration(system):
    config, unit = system / "etc/sweepctl/config.toml", system / "etc/systemd/system/sweepctl.service"
    assert "ann is in the group" in install(system)
    assert load_config(config).auto.mode == "off" and config.stat().st_mode & 0o777 == 0o600
    program = os.readlink(system / "usr/local/bin/sweepctl")
    assert f"ExecStart={program} daemon" in unit.read_text() and subprocess.run([program, "--version"]).returncode == 0
    assert (system / "calls").read_text().splitlines()[-2:] == [
        "systemctl enable sweepctl.service",
        "systemctl restart sweepctl.service",
    ]
    config.write_text(config.read_text().replace('mode = "off"', 'mode = "tune"'))
    unit.write_text("edited")
    assert "Kept" in install(system) and load_config(config).auto.mode == "tune"
    assert unit.with_suffix(".service.old").read_text() == "edited" and "ExecStart" in unit.read_text()


def test_it_names_the_step_that_fails(system):
    (system / "fail-systemctl").touch()
    with pytest.raises(SweepctlError, match="`systemctl daemon-reload` failed"):
        install(system)
    (system / "run/systemd/system").rmdir()
    with pytest.raises(InputError, match="does not run systemd"):
        install(system)
