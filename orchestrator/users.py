"""Who is calling. It loads nothing heavy, because `status` asks."""

import os
import pwd


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def caller_uid() -> int:
    """This process's user, or under sudo the user who called it."""
    behind_sudo = os.environ.get("SUDO_UID", "")
    if os.geteuid() == 0 and behind_sudo.isdigit():
        return int(behind_sudo)
    return os.geteuid()


def caller_name() -> str:
    return user_name(caller_uid())
