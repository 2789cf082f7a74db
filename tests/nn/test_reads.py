"""A trace stands for a module only while all that the module's code can read is the same."""

import collections
import contextlib
import functools
import os
import sys
import types

import numpy as np
import pytest
import torch
from models import assert_near, outcomes, pair, tiny
from torch import nn
from torch.nn import functional

import warpsmith as ws
from warpsmith.nn.findings import KINDS

SLOPE = 1.0


class Gated(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        for name, x in attributes.items():
            setattr(self, name, x)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def assert_same(ours, theirs):
    x = torch.linspace(-9, 9, 96).sin().view(2, 3, 16)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, y: self.chain(y),
        lambda self, y: sum((one(y) for one in self.several), y) if len(self.several) else y,
        lambda self, y: self.named["a"](y) if "a" in self.named else y,
        lambda self, y: 2 * y if list(self.children()) else y,
        lambda self, y: 2 * y if list(self.parameters()) else y,
        lambda self, y: 2 * y if list(self.buffers()) else y,
        lambda self, y: 2 * y if len(list(self.modules())) > 1 else y,
        lambda self, y: 2 * y if hasattr(self, f"extra_{len(y.shape)}") else y,
        lambda self, y: 2 * y if isinstance(self.down, nn.Linear) else y,
        lambda self, y: 2 * y if hasattr(self.down, "bias") else y,
    ],
)
def test_no_child_is_overlooked(rest):
    class Longer(Gated):
        def forward(self, x):
            return rest(self, self.down(functional.silu(self.gate(x)) * self.up(x)))

    children = {"chain": nn.Sequential(nn.Tanh()), "several": nn.ModuleList([nn.Tanh()])}
    model = Longer(**children, named=nn.ModuleDict({"a": nn.Tanh()}), extra_3=nn.Buffer(torch.ones(1)))
    assert_same(*pair(model, skip="linear"))


def test_a_projection_that_is_wrapped_afterwards_is_called():
    both = pair(Gated(act=nn.SiLU()), skip="linear")
    for model in both:
        model.down = nn.Sequential(model.down, nn.Tanh())
    assert_same(*both)


class Swish:
    def __init__(self):
        self.slope = 1.0

    def __call__(self, x):
        return x * torch.sigmoid(self.slope * x)

    def apply(self, x):
        return self(x)


def swish(x, settings):
    return x * torch.sigmoid(settings.slope * x)


def routes(monkeypatch):
    """By each way of reaching a slope: an activation, and what sets that slope."""
    held, space, module = Swish(), types.SimpleNamespace(slope=1.0), types.ModuleType("settings")
    table, queue, array, nested = {"slope": 1.0}, collections.deque([1.0]), np.ones(1), (space,)
    kind = type("Settings", (), {"slope": 1.0})
    derived = type("Derived", (kind,), {})
    view = type("View", (), {"slope": property(lambda self: space.slope)})()
    monkeypatch.setitem(sys.modules, "some_settings", module)

    def of(slope):
        return lambda x: x * torch.sigmoid(slope() * x)

    def setter(holder):
        return functools.partial(setattr, holder, "slope")

    def imported():
        import some_settings

        return getattr(some_settings, "slope", 1.0)

    def marked():
        return marked.slope

    marked.slope = 1.0
    return {
        "callable": (held, setter(held)),
        "method": (held.apply, setter(held)),
        "partial": (functools.partial(swish, settings=space), setter(space)),
        "default": (lambda x, settings=space: swish(x, settings), setter(space)),
        "tuple": (of(lambda: nested[0].slope), setter(space)),
        "class": (of(lambda: kind.slope), setter(kind)),
        "subclass": (of(lambda: derived.slope), setter(derived)),
        "property": (of(lambda: view.slope), setter(space)),
        "global": (of(lambda: SLOPE), functools.partial(monkeypatch.setitem, globals(), "SLOPE")),
        "import": (of(imported), setter(module)),
        "function": (of(marked), setter(marked)),
        "decorated": (of(torch.no_grad()(lambda: space.slope)), setter(space)),
        "dict": (of(lambda: table["slope"]), functools.partial(table.__setitem__, "slope")),
        "get": (of(functools.partial(table.get, "slope")), functools.partial(table.__setitem__, "slope")),
        "deque": (of(lambda: queue[0]), queue.appendleft),
        "array": (of(lambda: float(array[0])), array.fill),
    }


ROUTES = "callable method partial default tuple class subclass property global import function decorated"
ROUTES += " dict get deque array"


@pytest.mark.parametrize("route", ROUTES.split())
def test_a_setting_that_changes_is_followed(route, monkeypatch):
    act, change = routes(monkeypatch)[route]
    ours, theirs = pair(Gated(act=functional.silu), skip="linear")
    ours.act = theirs.act = act
    assert_same(ours, theirs)
    change(-5.0)
    assert_same(ours, theirs)


def test_modules_of_one_class_share_no_trace_that_differs():
    class First(Gated):
        def forward(self, x):
            return self.down(self.acts[0](self.gate(x)) * self.up(x))

    ours, theirs = pair(nn.Sequential(First(acts=(functional.silu,)), First(acts=(functional.relu,))), skip="linear")
    assert_same(ours, theirs)


@pytest.mark.parametrize("route", ["partial", "class", "global", "dict", "deque"])
def test_generate_follows_a_setting(route, monkeypatch):
    act, change = routes(monkeypatch)[route]

    class Steered(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x) + 30 * act(x.cos())

    ours = tiny("llama", tie_word_embeddings=False).eval()
    ours.model.layers[0].mlp = Steered(ours.model.layers[0].mlp)
    ours, theirs = pair(ours, skip=[kind for kind in KINDS if kind != "generate"])
    options = {"input_ids": torch.tensor([[5, 9, 7]]), "max_new_tokens": 3, "return_dict_in_generate": True}
    with ws.emulate():
        for slope in (5.0, -5.0):
            change(slope)
            assert torch.equal(ours.generate(**options).sequences, theirs.generate(**options).sequences)
    assert (None in outcomes(ours, "generate")) == (route != "deque")


class Scaled(nn.Module):
    """An RMSNorm, and a factor that is 1 when it is first traced."""

    def __init__(self, factor):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 16))
        self.factor = factor

    def forward(self, x, option=None):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight
        return y * self.factor(self, x, y, option)


class Delegating(Scaled):
    def __getattr__(self, name):
        return SLOPE if name == "slope" else super().__getattr__(name)


def _caught(self, x, y, option):
    try:
        return 2 if x.abs().max() > 0 else 1
    except RuntimeError:
        return 1


def _suppressed(self, x, y, option):
    with contextlib.suppress(RuntimeError):
        return 1 + x.detach().numpy().ndim
    return 1


FACTORS = {
    "an argument's attribute": lambda self, x, y, option: getattr(option, "gain", 1),
    "an argument's class": lambda self, x, y, option: 1 + isinstance(option, types.SimpleNamespace),
    "an argument's type": lambda self, x, y, option: 1 + (type(option) is types.SimpleNamespace),
    "a weight's class": lambda self, x, y, option: 1 + isinstance(self.weight, nn.Parameter),
    "a weight's attribute": lambda self, x, y, option: getattr(self.weight, "gain", 1),
    "a result's gradient": lambda self, x, y, option: 1 + y.requires_grad,
    "an input's history": lambda self, x, y, option: 1 + (x.grad_fn is not None),
    "the environment": lambda self, x, y, option: int(os.getenv("SOME_GAIN", "1")),
    "a switch of PyTorch's": lambda self, x, y, option: 1 + torch.is_anomaly_enabled(),
    "a delegated attribute": lambda self, x, y, option: self.slope,
    "an exception": _caught,
    "a suppressed exception": _suppressed,
}


@pytest.mark.parametrize("name", FACTORS)
def test_what_a_trace_would_misread_is_not_traced(name, monkeypatch):
    both = pair((Delegating if "delegated" in name else Scaled)(FACTORS[name]))
    x, option = torch.randn(2, 3, 16, requires_grad=True) * 1, types.SimpleNamespace(gain=2)
    both[0](x, option)
    monkeypatch.setenv("SOME_GAIN", "2")
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    for model in both:
        model.weight.gain = 2
    with torch.autograd.set_detect_anomaly(True):
        torch.testing.assert_close(*(model(x, option) for model in both))


def test_a_write_to_another_object_happens_once_in_each_call():
    store, calls = types.SimpleNamespace(), 0

    def keep(self, x, y, option):
        store.last = x
        return 1

    def count(self, x, y, option):
        nonlocal calls
        calls += 1
        return 1

    for factor in (keep, count):
        model = pair(Scaled(factor))[0]
        model(torch.randn(2, 3, 16))
        model(x := torch.randn(2, 3, 16))
        assert store.last is x if factor is keep else calls == 2


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_norm_lays_out_its_result_as_its_own_code_does(order, is_dense):
    class Dense(Scaled):
        def forward(self, x):
            return functional.layer_norm(x, (16,), self.weight)

    ours, theirs = pair((Dense if is_dense else Scaled)(lambda *_: 1))
    x = torch.empty_permuted((2, 3, 5, 16), order).normal_()
    with ws.emulate():
        torch.testing.assert_close(ours(x), theirs(x), check_stride=True)
    assert (None in outcomes(ours, "norm")) == (is_dense or order[-1] == 3)


def test_a_parent_may_add_to_a_norms_input_in_place():
    class Widening(Scaled):
        def forward(self, x):
            wide = x.float()
            return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.weight

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Widening(None), Widening(None)

        def forward(self, x):
            x = self.first(x)
            x += self.second(x).tanh()
            return x

    ours, theirs = pair(Block().bfloat16())
    x = torch.randn(2, 3, 16, dtype=torch.bfloat16, requires_grad=True)
    with ws.emulate():
        assert_near(*(torch.autograd.grad(model(x).square().sum(), x)[0] for model in (ours, theirs)), 0.05)
        torch.no_grad()(ours)(x)
    assert outcomes(ours, "norm")[None] == 3
