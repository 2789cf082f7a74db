"""What the tests of attention share."""

import itertools

import torch
from support import call_of

from warpsmith.lab.correctness.checker import check
from warpsmith.ops.attention.spec import backward_after, repeatable
from warpsmith.runtime import registry


def qkv(target, queries, keys, d=64, dv=None, batch=1, heads=2, kv_heads=None, **options):
    shapes = [(heads, queries, d), (kv_heads or heads, keys, d), (kv_heads or heads, keys, dv or d)]
    return [target.randn(batch, *shape, **options) for shape in shapes]


def packed(target, q_lengths, k_lengths, d=64, heads=2, kv_heads=1, before=0, after=0):
    """The arguments of `attention_varlen`. Tokens `before` and `after` the sequences are NaN."""
    offsets = [
        torch.tensor([*itertools.accumulate(x, initial=before)], device=target.place) for x in (q_lengths, k_lengths)
    ]
    tensors = []
    for lengths, count in ((q_lengths, heads), (k_lengths, kv_heads), (k_lengths, kv_heads)):
        x = torch.full((before + sum(lengths) + after, count, d), torch.nan, dtype=target.dtype, device=target.place)
        x[before : len(x) - after].normal_()
        tensors.append(x)
    return [*tensors, offsets[0], offsets[1].int(), max(q_lengths), max(k_lengths)]


def assert_forward(target, function, *args, **options):
    """On poisoned, guarded memory, with every element held to the spec's bound."""
    spec, call = call_of(function, *args, return_lse=True, **options)
    call = call._replace(function=repeatable(function)).using(target.kernel)
    assert check(spec, call).fault is None
    return spec, call


def assert_both_ways(target, function, *args, changes=(), **options):
    spec, call = assert_forward(target, function, *args, **options)
    backward = registry.find_spec(f"{spec.name}_backward")
    call = backward_after(call).but(**dict(changes))
    for kernel in backward_kernels(target, backward, call):
        assert check(backward, call.using(kernel)).fault is None, kernel


def backward_kernels(target, spec, call):
    """After a Hopper forward pass, each Hopper kernel that takes the call. There must be one."""
    if not (target.kernel or "").startswith("hopper"):
        return [target.kernel]
    route = spec.route(call)
    names = ["hopper", "hopper_separate"]
    names = [name for name in names if not registry.find_kernel(spec.name, name).refusal(route.problem, route.device)]
    assert names
    return names
