"""Importing a folder, which takes several processes."""

import re

import pytest


def test_a_large_folder_keeps_each_log_with_its_name(machine):
    (machine.root / "logs").mkdir()
    for mhz in range(600, 1400, 20):
        (machine.root / f"logs/gemm-{mhz}").write_text("n,draw\n" + f"7,{mhz * 100}\n" * 3)
    options = ("--pattern", "{app}-{freq}", "--period", "1s", "--column", "power_w=draw:mW")
    assert "power_w from 'draw' (mW)" in machine.cli("import", "logs", *options).stdout
    found = {int(row["graphics_mhz"]): float(row["energy_j"]) for row in machine.rows("gemm")}
    assert found == {mhz: pytest.approx(mhz / 5) for mhz in range(600, 1400, 20)}


def test_a_public_study_imports_with_its_published_energies(machine, recordings):
    machine.cli("import", recordings / "logs/a100-study", "--pattern", "{arch}-{app}-{freq}-{run}")
    found = {
        (app, row["graphics_mhz"], row["repeat"]): float(row["energy_j"])
        for app in ("cutcp", "lbm")
        for row in machine.rows(app)
    }
    listed = re.findall(
        r"`GA100-(\w+)-(\d+)-(\d)` \| \d+ \| [\d.]+ \| ([\d.]+)", (recordings / "README.md").read_text()
    )
    assert found == {(app, mhz, run): pytest.approx(float(energy_j), abs=0.06) for app, mhz, run, energy_j in listed}
    assert machine.json("best", "cutcp")["setting"]["graphics_mhz"] == 1110
