"""A layer's sums are fused only if its code does nothing that a graph of its children and sums would lack."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from models import accelerated, batch, tiny
from torch import nn

from warpsmith.nn import residual


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Uncached(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.mlp, self.extras = Norm(), Uncached(16, 16), nn.Linear(16, 16), nn.Sequential()
        self.scale, self.draw = None, random.random

    @property
    def is_dropped(self):
        return random.random() < 0.5


def plain(self, x, gain=None):
    x = x + self.attn(x)[0]
    h = self.mlp(self.norm(x))
    if self.scale is not None:
        h = h * self.scale
    return x + (h if gain is None else h * gain)


def asks_for_a_class(self, x):
    h = self.norm(x + self.mlp(x))
    return h * 0.1 if isinstance(self.mlp, nn.Linear) else h


def asks_whether_a_child_is_empty(self, x):
    h = self.norm(x + self.mlp(x))
    return h * 0.1 if self.extras else h


def branches_on_none(self, x):
    h, cache = self.attn(x)
    h = self.norm(x + h)
    return h if cache is None else (h, cache)


def keeps_whether_it_is_none(self, x, cache=None):
    h, cache = self.attn(x)
    return self.norm(x + h), cache is None


def compares_identities(self, x):
    h = self.norm(x + self.mlp(x))
    return h * 2 if self.extras(h) is h else h


def drops_by_torch(self, x):
    return x if torch.rand(()) < 0.5 else self.norm(x + self.mlp(x))


def drops_by_numpy(self, x):
    return x if np.random.rand() < 0.5 else self.norm(x + self.mlp(x))


def drops_by_an_attribute(self, x):
    return x if self.draw() < 0.5 else self.norm(x + self.mlp(x))


def drops_by_a_property(self, x):
    return x if self.is_dropped else self.norm(x + self.mlp(x))


def drops_by_a_default(self, x, draw=random.random):
    return x if draw() < 0.5 else self.norm(x + self.mlp(x))


def freezes_a_child(self, x):
    with torch.set_grad_enabled(False):
        h = self.mlp(x)
    return self.norm(x + h)


def catches(self, x):
    try:
        h = self.attn(x)[2]
    except IndexError:
        h = self.mlp(x)
    return self.norm(x + h)


def layer_of(forward):
    return type("Layer", (Layer,), {"forward": forward})()


def history(layer):
    """The results of several calls, and which parameters they gave a gradient."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    results = [layer(torch.randn(2, 3, 16)) for _ in range(8)]
    for one in results:
        with contextlib.suppress(AttributeError, RuntimeError):  # a tuple, or a tensor with no gradient
            one.sum().backward()
    return results, [x.grad is None for x in layer.parameters()]


@pytest.mark.parametrize(
    "forward",
    [
        asks_for_a_class,
        asks_whether_a_child_is_empty,
        branches_on_none,
        keeps_whether_it_is_none,
        compares_identities,
        drops_by_torch,
        drops_by_numpy,
        drops_by_an_attribute,
        drops_by_a_property,
        drops_by_a_default,
        freezes_a_child,
        catches,
        pytest.param(torch.no_grad()(plain), id="no_grad"),
        pytest.param(torch.autocast("cpu", torch.bfloat16)(plain), id="autocast"),
    ],
)
def test_a_layer_that_does_more_runs_its_own_code(forward):
    theirs = layer_of(forward)
    ours = copy.deepcopy(theirs)
    ours.draw = theirs.draw
    accelerated(ours, skip="linear")
    assert not isinstance(ours, residual.Residual)
    torch.testing.assert_close(history(ours), history(theirs))


def test_a_fused_layer_follows_its_attributes_and_arguments():
    theirs, x = layer_of(plain), torch.randn(2, 3, 16)
    ours = accelerated(copy.deepcopy(theirs))
    assert isinstance(ours, residual.Residual)
    for scale, gain in [(None, None), (2.0, None), (3.0, 0.5), (None, 0.25)]:
        ours.scale = theirs.scale = scale
        torch.testing.assert_close(ours(x, gain), theirs(x, gain))


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"])
def test_the_common_layers_are_fused(family, monkeypatch):
    model, programs, find = accelerated(tiny(family)), [], residual.program_of
    monkeypatch.setattr(residual, "program_of", lambda *args: programs.append(find(*args)) or programs[-1])
    model(**batch())
    assert len(programs) == len(model.model.layers)
    assert all(map(callable, programs))
