"""A loss whose logits are too many to keep is paid for by the layers, and the gradients stay the same."""

import contextlib
import weakref

import pytest
import torch
from models import assert_near, batch, loss_and_gradients, pair, tiny

from warpsmith.nn import sparing
from warpsmith.nn.hf import loss
from warpsmith.ops.loss.api import cost_of_any_size
from warpsmith.runtime.plan_cache import forget_plans


@pytest.fixture
def results(monkeypatch):
    """Weak references to the memory of the norms' results. The loss costs as much as three of them."""
    offered, offer = [], sparing.offer
    monkeypatch.setattr(
        sparing, "offer", lambda x, *more: offered.append(weakref.ref(x.untyped_storage())) or offer(x, *more)
    )
    monkeypatch.setattr(loss, "cost_of_any_size", lambda tokens, weight, dtype: 3 * tokens * 64 * dtype.itemsize)
    forget_plans()
    yield offered
    forget_plans()


def models(device):
    return pair(tiny("llama", device.place, use_cache=False))


@pytest.mark.parametrize("autocast", [False, True])
def test_norms_that_are_computed_again_give_the_same_gradients(device, results, autocast):
    with torch.autocast(device.place, torch.bfloat16, enabled=autocast):
        found = [loss_and_gradients(model, batch(device.place, None, 4)) for model in models(device)]
    assert_near(*found, 0.1 if autocast else 1e-4)


def test_only_as_many_are_freed_as_it_takes(device, results):
    ours, _ = pair(tiny("llama", device.place, num_hidden_layers=2, use_cache=False))
    output = ours(**batch(device.place, None, 2))
    assert output.loss.requires_grad
    assert [one() is None for one in results] == [True, True, True, False]


@pytest.mark.parametrize(("tokens", "hidden", "is_freed"), [(8192, 896, True), (8192, 1024, True), (512, 2048, False)])
def test_a_narrow_model_frees_them_too(tokens, hidden, is_freed):
    x, debt = torch.empty(tokens, hidden, device="meta", requires_grad=True), sparing.Debt(2**31, always=False)
    token = sparing.current.set(debt)
    sparing.offer(x, torch.rms_norm, x, None)
    sparing.current.reset(token)
    assert (debt.result() is x) == is_freed


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype", "gib"),
    [
        (8192, 2048, torch.bfloat16, 0),
        (16384, 2048, torch.bfloat16, 2),
        (16384, 8192, torch.bfloat16, 4),
        (1024, 2048, torch.float16, 1.25),
        (8192, 2048, torch.float16, 2),
        (1024, 8192, torch.float16, 4),
    ],
)
def test_the_cost_is_that_of_the_float32_gradient_and_a_chunk(tokens, hidden, dtype, gib):
    assert cost_of_any_size(tokens, torch.empty(2**17, hidden, device="meta"), dtype) == gib * 2**30


def test_an_input_that_a_hook_may_write_to_is_kept(device, results):
    def double(module, args, kwargs):
        kwargs["hidden_states"].data *= 2

    twins = models(device)
    for model in twins:
        model.model.layers[0].self_attn.register_forward_pre_hook(double, with_kwargs=True)
    assert_near(*(loss_and_gradients(model, batch(device.place, None, 4)) for model in twins))


def query_gradient(model, place, write):
    """After a write between the passes. The way back to this weight ends before the norm that feeds it."""
    inputs, layer = batch(place, None, 4), model.model.layers[0]
    x = model.model.embed_tokens(inputs["input_ids"])
    found = model(inputs_embeds=x, labels=inputs["labels"]).loss
    write(x, layer.input_layernorm.weight)
    return torch.autograd.grad(found, layer.self_attn.q_proj.weight)[0]


def test_a_norm_is_computed_again_with_the_weight_that_it_had(device, results):
    assert_near(*(query_gradient(model, device.place, lambda _, w: w.data.mul_(2)) for model in models(device)))


def test_a_norm_is_not_computed_again_from_an_input_that_was_written_to(device, results):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        query_gradient(models(device)[0], device.place, lambda x, _: x.detach().add_(1))


@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "offload"])
def test_layers_that_keep_nothing_leave_the_loss_its_fourth_product(results, monkeypatch, way):
    kept, request = [], loss._fused_request
    monkeypatch.setattr(loss, "_fused_request", lambda *given: kept.append(request(*given)) or kept[-1])
    ours, theirs = pair(tiny("llama", use_cache=False))
    if way in ("checkpoint", "reentrant"):
        ours.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    with torch.autograd.graph.save_on_cpu() if way == "offload" else contextlib.nullcontext():
        found = loss_and_gradients(ours, batch())
    assert_near(found, loss_and_gradients(theirs, batch()))
    assert [one.modes["keeps"] for one in kept] == ["logits" if way == "plain" else None]
