"""`deploy`: the files that a site installs, and installing the service. Each step can be repeated."""

import os
import stat
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from orchestrator import __version__
from orchestrator.errors import DeniedError, InputError, SweepctlError
from orchestrator.paths import SYSTEM_CONFIG, Home, drafted, shipped
from orchestrator.transport import Client

GROUP = "sweepctl"
UNIT = "sweepctl.service"
USUAL_PROGRAM = "/opt/sweepctl/bin/sweepctl"
UNIT_PATH = Path("/etc/systemd/system", UNIT)
LINK_PATH = Path("/usr/local/bin/sweepctl")
RUNNING_SYSTEMD = Path("/run/systemd/system")


def file_names() -> list[str]:
    return sorted(path.name for path in shipped("deploy").iterdir() if path.is_file())


def _program() -> Path:
    return Path(sys.executable).with_name("sweepctl")


def file_text(name: str) -> str:
    """With the path of this installation."""
    text = (shipped("deploy") / name).read_text()
    return text.replace(USUAL_PROGRAM, str(_program())) if _program().exists() else text


def _run(*argv: str, check: bool = True) -> bool:
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SweepctlError(f"{argv[0]} cannot be run: {error.strerror}. Put it on root's PATH.") from None
    if check and done.returncode:
        raise SweepctlError(f"`{' '.join(argv)}` failed: {done.stderr.strip()} Mend that, and install again.")
    return not done.returncode


def _write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafted(path) as draft:
        draft.touch(mode)
        draft.chmod(mode)
        draft.write_text(text)


def _doubts_about(program: Path) -> list[str]:
    """Root runs these files, and so do the users."""
    paths = {path for one in (program, Path(sys.executable), shipped("deploy")) for path in one.resolve().parents}
    closed = sorted(path for path in paths if not path.stat().st_mode & stat.S_IXOTH)
    foreign = sorted(path for path in paths if path.stat().st_uid != 0)
    remedy = "Install the package as root in /opt/sweepctl, and run this again from there."
    return [
        *(f"Other users cannot enter {path}, so they cannot run sweepctl. {remedy}" for path in closed[:1]),
        *(f"{path} is not root's, so its owner can change what root runs. {remedy}" for path in foreign[:1]),
    ]


def _answers_as_this_release() -> bool:
    try:
        return Client.require(Home.find()).ping().version == __version__
    except SweepctlError:
        return False


def install(tell: Callable[[str], None], warn: Callable[[str], None], root: Path = Path("/")) -> None:
    """`root` is where the system's folders are."""
    config, unit, link, systemd = (
        root / path.relative_to("/") for path in (SYSTEM_CONFIG, UNIT_PATH, LINK_PATH, RUNNING_SYSTEMD)
    )
    if os.geteuid() != 0:
        raise DeniedError(f"Installing the service needs root. Run: sudo {_program()} deploy --install")
    if not systemd.is_dir():
        raise InputError("This machine does not run systemd. Have its own init start `sweepctl daemon` as root.")
    if not _program().exists():
        raise InputError(f"{_program()} is missing. Install the package in a virtual environment of its own.")
    for doubt in _doubts_about(_program()):
        warn(doubt)
    _run("groupadd", "--system", "--force", GROUP)
    user = os.environ.get("SUDO_USER", "root")
    if user != "root" and _run("usermod", "--append", "--groups", GROUP, "--", user, check=False):
        tell(f"{user} is in the group {GROUP}, from their next login.")
    tell(f"Let others use the service with: usermod -aG {GROUP} NAME")
    try:
        if not os.path.lexists(link) or (link.is_symlink() and link.resolve() != _program().resolve()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(_program())
        if is_new := not os.path.lexists(config):
            _write(config, file_text("config.toml"), 0o600)
        tell(f"{'Wrote' if is_new else 'Kept'} {config}.")
        earlier = unit.read_text(errors="replace") if unit.exists() else None
        if has_changed := earlier != file_text(UNIT):
            if earlier is not None:
                _write(unit.with_suffix(".service.old"), earlier, 0o644)
            _write(unit, file_text(UNIT), 0o644)
            tell(f"Wrote {unit}." + ("" if earlier is None else f" The earlier one is {unit}.old."))
    except OSError as error:
        raise SweepctlError(f"{error.filename} cannot be written: {error.strerror}.") from None
    _run("systemctl", "daemon-reload")
    _run("systemctl", "enable", UNIT)
    _run("systemctl", "start" if not has_changed and _answers_as_this_release() else "restart", UNIT)
    tell("The service is running, and starts at boot.")
