import pytest


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    monkeypatch.setenv("DARKNET_HARNESS_ENGINE", "native")
