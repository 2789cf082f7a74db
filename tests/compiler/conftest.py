import pytest
import torch

from warpsmith.compiler import reporting


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    reporting.forget()
    yield
    torch.compiler.reset()
