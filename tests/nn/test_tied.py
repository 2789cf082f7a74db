"""A tied embedding adds its gradient into the output layer's, and that gives PyTorch's sum."""

import copy
import pickle

import pytest
import torch
from models import assert_near, assert_same_step, batch, loss_and_gradients, pair, tiny
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from warpsmith.nn.hf import tied


@pytest.fixture
def sums(monkeypatch):
    """The rows of each matrix that the embedding's backward pass writes."""
    counts, function = [], tied._sum_rows
    monkeypatch.setattr(tied, "_sum_rows", lambda *arguments: counts.append(arguments[2]) or function(*arguments))
    return counts


@pytest.mark.parametrize("padding", [None, 3, -1])
@pytest.mark.parametrize("count", [0, 50, 4000])
def test_the_sum_has_pytorchs_bits(device, padding, count):
    weight = torch.randn(37, 40, device=device.place, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.randint(37, (2, count), device=device.place, dtype=torch.int32)
    grads = [torch.randn(shape).to(weight) for shape in ((2, count, 40), (37, 40))]
    grads[0] = grads[0].sign() * (torch.rand_like(grads[0]) < 0.5)  # whose sums are exact in any order
    rows, alias = tied._Lookup.apply(weight, tokens, padding)
    ours = torch.autograd.grad((rows, alias * 1), weight, grads)
    theirs = torch.autograd.grad((functional.embedding(tokens, weight, padding), weight * 1), weight, grads)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_step_writes_only_the_batchs_rows(sums, family):
    ours, theirs = pair(tiny(family))
    inputs = batch()
    inputs["input_ids"][0, :5] = torch.tensor([0, 0, 9, 9, 9])  # of which 0 is the embedding's padding
    assert_same_step(ours, theirs, inputs)
    assert sums == [inputs["input_ids"].numel() + 1]
    assert "forward" not in vars(ours.get_input_embeddings())


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq", "max_norm"])
def test_other_kinds_of_lookup_stay_pytorchs(sums, option):
    models = pair(tiny("llama"))
    for model in models:
        setattr(model.model.embed_tokens, option, 1.0 if option == "max_norm" else True)
    assert_same_step(*models, batch())
    assert not sums


def twice(model):
    loss = model(**batch()).loss
    loss.backward(retain_graph=True)
    (3 * loss).backward()


def by_the_logits_too(model):
    output = model(**batch())
    (output.loss + output.logits.square().mean()).backward()


def from_a_hidden_state(model):
    model(**batch(), output_hidden_states=True).hidden_states[0].square().sum().backward()


def in_two_stages(model):
    stages = []

    def cut(module, args, rows):
        rows.register_hook(lambda grad: 2 * grad)
        stages.extend([rows, rows.detach().requires_grad_()])
        return stages[1]

    model.model.embed_tokens.register_forward_hook(cut)
    model(**batch()).loss.backward()
    stages[0].backward(stages[1].grad)


def with_hooks(model):
    model.model.embed_tokens.register_forward_hook(lambda module, args, rows: rows.mul_(2))
    model.lm_head.weight.register_hook(torch.tanh)
    model(**batch()).loss.backward()


def with_the_weight_replaced_midway(model):
    weight = model.lm_head.weight
    model.model.norm.register_forward_hook(lambda *_: setattr(weight, "data", 2 * weight.data))
    model(**batch()).loss.backward()


def in_a_checkpoint(model):
    checkpoint(lambda: model(**batch(), use_cache=False).loss, use_reentrant=False).backward()


def differentiated_again(model):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        (grad,) = torch.autograd.grad(model(**batch()).loss, model.lm_head.weight, create_graph=True)
    grad.square().sum().backward()


WAYS = [twice, by_the_logits_too, from_a_hidden_state, in_two_stages, with_hooks, with_the_weight_replaced_midway]


@pytest.mark.parametrize("run", [*WAYS, in_a_checkpoint, differentiated_again])
def test_any_way_back_gives_the_stock_gradient(run):
    models = pair(tiny("llama"))
    for model in models:
        run(model)
    assert_near(*(model.lm_head.weight.grad for model in models))


def test_under_autocast(sums):
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(*(loss_and_gradients(model, batch()) for model in pair(tiny("llama"))), 0.06)
    assert sums


def test_a_compiled_backbone_is_one_graph_and_is_compiled_once():
    ours, theirs = pair(tiny("llama", use_cache=False))
    graphs = []
    torch.compiler.reset()
    ours.model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    for _ in range(3):
        assert_same_step(ours, theirs, batch("cpu", None, 4))
    assert len(graphs) == 1


@pytest.mark.parametrize("owner", [functional, torch])
def test_a_replaced_lookup_is_called_as_in_the_stock_model(monkeypatch, owner):
    stock = owner.embedding
    monkeypatch.setattr(owner, "embedding", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    assert_same_step(*pair(tiny("llama")), batch())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_that_is_made_during_a_pass_reads_its_own_weight(duplicate):
    ours, theirs = pair(tiny("llama"))
    copies = []

    def copy_once(*_):
        hook.remove()
        copies.append(duplicate(ours))

    hook = ours.model.norm.register_forward_hook(copy_once)
    ours(**batch())
    ours.lm_head.weight.data.zero_()
    assert_same_step(*copies, theirs, batch())
