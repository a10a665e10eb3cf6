import pytest


@pytest.fixture(autouse=True)
def private_journals(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_CUSTODY_DIR", str(tmp_path / "custody"))
