import pytest

from paceline.sim.planner import exchanges


@pytest.fixture
def free_messages(monkeypatch):
    for name in ("MESSAGE", "LEASE", "HOP"):
        monkeypatch.setattr(exchanges, name, 0.0)
