"""The daemon's socket."""

import os

import pytest

from orchestrator.daemon import main
from orchestrator.errors import InputError
from orchestrator.paths import Home


def test_a_group_that_the_daemon_may_not_give_its_socket_to_is_named_with_the_remedy(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)  # root is never refused
    home = Home.at(tmp_path)
    with pytest.raises(InputError, match=r"only root or a member of '61000'.*remove socket_group"):
        main._listen(home, "61000")
    assert not home.socket.exists()
