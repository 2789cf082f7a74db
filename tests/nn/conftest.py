import pytest

from warpsmith.nn import accelerating
from warpsmith.runtime.device import H100


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(accelerating, "_gpu_of", lambda model: H100)
