"""The copies of latent attention give PyTorch's values, strides and gradients."""

import contextlib

import pytest
import torch
from models import assert_same_step, batch, pair, tiny

from warpsmith.nn import copying


def filled(x, *spans):
    whole = x.new_zeros(*x.shape[:3], 24)
    for start, stop in spans:
        whole[..., start:stop].copy_(x[:, :1, :, : stop - start].expand(-1, 3, -1, -1) * stop)
    return whole


def read_between_writes(x):
    whole = filled(x, (0, 8))
    read = whole + 1
    whole[..., 8:].copy_(x[..., :16])
    return whole * read


def overwritten(x):
    whole = x.contiguous() * 2
    whole[..., :8].copy_(x[..., 8:16])
    return whole


PROGRAMS = {
    "split and joined": lambda x: torch.cat(torch.split(x, [16, 8], dim=-1)[::-1], dim=-1),
    "a part unused": lambda x: x.split([5, 19], -1)[1],
    "joined along the tokens": lambda x: torch.cat((x, x), 2),
    "added to an empty cache": lambda x: torch.cat([x.new_empty(0), x], dim=-2),
    "added to an empty cache of a wider dtype": lambda x: torch.cat([x.new_empty(0), x.half()], dim=-2),
    "joined with another dtype": lambda x: torch.cat((x, x.half()), -1),
    "contiguous": lambda x: x.contiguous(),
    "filled": lambda x: filled(x, (0, 16), (16, 24)),
    "filled twice": lambda x: filled(x, (0, 16), (8, 24)),
    "read between writes": read_between_writes,
    "overwritten": overwritten,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_it_is_pytorchs_copy(device, program):
    x = torch.randn(2, 5, 3, 24, device=device.place, requires_grad=True)
    found = []
    for context in (copying._Copies, contextlib.nullcontext):
        with context():
            y = program(x.transpose(1, 2))
        (slope,) = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append((y, y.stride(), slope, *torch.autograd.grad(again.square().sum(), x)))
    torch.testing.assert_close(*found)


def test_deepseek_moves_each_part_once(device, monkeypatch):
    moves, move = [], copying._move
    monkeypatch.setattr(copying, "_move", lambda source, target: moves.append(source.shape[3]) or move(source, target))
    models = pair(tiny("deepseek_v3", device.place), skip=["linear", "norm", "rope", "mlp", "experts", "loss"])
    assert_same_step(*models, batch(device.place))
    # The queries, the keys, the output, and the gradients of the two splits. The model's own RoPE moves halves of 4.
    assert [width for width in moves if width > 4] == [16, 8, 16, 8, 16, 16, 16, 16, 8]


def test_a_cache_is_filled_as_pytorch_fills_it(device, monkeypatch):
    moves, move = [], copying._move
    monkeypatch.setattr(copying, "_move", lambda source, target: moves.append(target.stride(2)) or move(source, target))
    models = pair(tiny("llama", device.place), skip=["linear", "norm", "rope", "mlp", "loss"])
    assert_same_step(*models, batch(device.place, length=8))
    assert moves == [16, 16, 32, 32]  # the keys and the values, and then their gradients back to the projections' order
    ours, theirs = (one(**batch(device.place, length=8)).past_key_values for one in models)
    assert vars(ours).keys() == vars(theirs).keys()
    torch.testing.assert_close(ours.layers[0].keys, theirs.layers[0].keys, check_stride=True)
