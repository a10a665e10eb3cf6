"""An unprivileged user who reads the stand-in GPUs from processes of their own."""

import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY
from tests.support.node import as_user


def borrower(machine, uid, **groups):
    """The options that start a process as this user, with a home."""
    options = as_user(machine, uid, **groups)
    probe = [sys.executable, "-c", f"import typer; open({str(REPOSITORY / 'README.md')!r})"]
    try:
        subprocess.run(probe, check=True, capture_output=True, **options)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("other users cannot read this interpreter or checkout")
    (machine.root / "gpus").chmod(0o666)
    (machine.root / "custody").mkdir(exist_ok=True)
    (machine.root / "custody").chmod(0o1777)  # as /run/lock is
    return options | {"env": {"XDG_DATA_HOME": str(options["cwd"] / "data")}}
