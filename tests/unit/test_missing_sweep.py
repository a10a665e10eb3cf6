import pytest

import orchestrator
from orchestrator import paths, transport
from orchestrator.errors import NotFoundError


@pytest.mark.parametrize("root_has_a_home", [True, False])
def test_a_user_who_misses_a_sweep_is_told_of_root_s(monkeypatch, tmp_path, root_has_a_home):
    monkeypatch.delenv("SWEEPCTL_HOME", raising=False)
    monkeypatch.setattr(paths, "SYSTEM_SOCKET", tmp_path / "socket")
    monkeypatch.setattr(transport, "SYSTEM_ROOT", tmp_path / "system")
    monkeypatch.setattr(paths.Home, "find", lambda: paths.Home.at(tmp_path / "mine"))
    if root_has_a_home:
        transport.SYSTEM_ROOT.mkdir()
    with pytest.raises(NotFoundError) as caught:
        orchestrator.load("missing")
    assert ("with sudo" in str(caught.value)) == root_has_a_home
