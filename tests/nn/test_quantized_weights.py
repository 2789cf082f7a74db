"""`accelerate` with 4-bit weights, and with the originals offloaded. Without a GPU, the meta device stands for one."""

import copy
import io

import pytest
import torch
from models import tiny
from support import BF16, FP16, compiled
from torch import nn

import warpsmith as ws

FORMATS = {"int8": ("int8", "row"), "fp8": ("e4m3", "row"), "int4": ("int4", "group")}
every_format = pytest.mark.parametrize("weights", FORMATS)
elsewhere = pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])


def offloaded(weights="int4"):
    layer = nn.Linear(128, 32).to(BF16).requires_grad_(False)
    return layer, ws.accelerate(layer, weights=weights, offload=True)


@pytest.mark.parametrize(("weights", "offload"), [("int4", False), ("int4", True), ("fp8", True)])
def test_a_layer_multiplies_by_its_quantized_weight(device, weights, offload):
    layer, x = nn.Linear(200, 48).to(device.place, BF16), device.randn(3, 200, requires_grad=True)
    expected = ws.linear(x, ws.quantize(layer.weight.detach(), *FORMATS[weights]), layer.bias)
    ws.accelerate(layer, weights=weights, offload=offload)
    assert layer.weight.device.type == ("cpu" if offload else device.place)
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(x).sum().backward()
    layer.requires_grad_(False)
    assert torch.equal(layer(x), expected)
    assert torch.equal(compiled(layer, device)(x), expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (layer(x), expected)))


@torch.no_grad()
def test_a_4_bit_copy_follows_the_weight():
    layer, x = nn.Linear(128, 16, bias=False), torch.randn(2, 128)
    ws.accelerate(layer, weights="int4")
    layer.weight.data.normal_()
    assert torch.equal(layer(x), ws.linear(x, ws.quantize(layer.weight.clone(), "int4", "group")))


@every_format
@elsewhere
def test_only_the_copy_moves_and_undo_brings_the_original(weights, place):
    layer, report = offloaded(weights)
    weight, values = layer.weight, layer.weight.clone()
    layer.to(place)
    assert layer.weight is weight
    assert (layer._copy[0].device.type, layer.bias.device.type) == (place, place)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert torch.equal(layer.state_dict()["weight"], values)
    report.undo()
    assert (type(layer), type(layer.weight), layer.weight.device.type) == (nn.Linear, nn.Parameter, place)
    layer.weight.zero_()


def step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=1, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.neg_(),
        lambda layer: layer.weight.data.view(-1).zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: layer.state_dict()["weight"].mul_(2),
        lambda layer: torch.neg(layer.weight, out=layer.weight.data),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: setattr(layer.weight, "data", -layer.weight),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}, strict=False),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}, strict=False, assign=True),
        step,
    ],
)
def test_a_write_raises_and_changes_nothing(write):
    layer, _ = offloaded()
    values = layer.weight.clone()
    with pytest.raises(RuntimeError, match=r"offload=True.*undo"):
        write(layer)
    assert torch.equal(layer.weight, values)


def test_a_refused_load_changes_nothing():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    report = ws.accelerate(model, weights="int8", offload=True)
    before = copy.deepcopy(model.state_dict())
    other = {name: x + 1 for name, x in before.items()}
    for one, prefix in ((model, ""), (nn.Sequential(copy.deepcopy(model)), "0.")):
        with pytest.raises(RuntimeError, match=r"offload=True.*undo"):
            one.load_state_dict({prefix + name: x for name, x in other.items()})
        assert all(map(torch.equal, one.state_dict().values(), before.values()))
    model.load_state_dict({"0.bias": other["0.bias"]}, strict=False)
    assert torch.equal(model[0].bias, other["0.bias"])
    report.undo()
    assert not model._load_state_dict_pre_hooks


def test_what_leaves_the_values_alone_is_no_write():
    layer, _ = offloaded()
    layer.weight.requires_grad = True
    layer.requires_grad_(False).zero_grad()
    layer.weight = layer.weight
    assert torch.equal(torch.empty(32, 128, dtype=BF16).copy_(layer.weight), layer.weight.clone().add_(0))


def test_a_view_that_is_older_than_accelerate_is_followed():
    layer, x = nn.Linear(8, 8, bias=False).requires_grad_(False), torch.randn(2, 8)
    view = layer.weight.detach()
    ws.accelerate(layer, weights="int8", offload=True)
    before = layer(x)
    view.neg_()
    assert torch.equal(layer(x), -before)


@elsewhere
def test_a_cast_reaches_the_original_where_it_is(place):
    layer, _ = offloaded()
    layer.to(place, torch.float64).half()
    assert (layer.weight.dtype, layer.weight.device.type) == (FP16, "cpu")
    assert (layer._copy[0].source_dtype, layer._copy[0].device.type) == (FP16, place)


@elsewhere
def test_a_parent_that_reads_the_weight_and_a_layer_that_steps_aside_get_it_uploaded(place):
    class Marked(torch.Tensor):
        pass

    layer, report = offloaded()
    layer.to(place)
    x = torch.randn(2, 128).to(place, BF16)
    assert (x @ layer.weight.T).device == layer(x.as_subclass(Marked)).device == x.device
    assert [one.reason for one in report.calls] == ["it met a tensor subclass"]
    assert layer.weight.is_cpu


def test_a_tied_weight_moves_with_the_model_and_the_report_says_so():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 16))
    model[2].weight = model[0].weight
    report = ws.accelerate(model, weights="int4", offload=True)
    assert [one.reason.partition("; ")[2] for one in report.replaced] == [
        "the original is on the CPU",
        "the original is tied, so it is not offloaded",
    ]
    assert [one.weight.device.type for one in model.to("meta")] == ["meta", "cpu", "meta"]


def test_copies_and_pickles_stay_offloaded():
    layer, _ = offloaded()
    torch.save(layer, stored := io.BytesIO())
    x = torch.randn(2, 128).to(BF16)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
        assert torch.equal(twin(x), layer(x))
        with pytest.raises(RuntimeError, match="offload"):
            twin.weight.zero_()


def test_offload_needs_weights():
    with pytest.raises(ValueError, match="pass weights="):
        ws.accelerate(nn.Linear(8, 8), offload=True)


@pytest.mark.heavy
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_offloaded_model_generates_the_same_text_and_saves_its_originals(name, place, tmp_path):
    stock = tiny(name, "cpu", BF16).eval()
    kept, ours = copy.deepcopy(stock).to(place), copy.deepcopy(stock)
    ws.accelerate(kept, weights="int4")
    ws.accelerate(ours, weights="int4", offload=True)
    prompt = torch.arange(1, 7, device=place)[None]
    texts = [one.generate(prompt, max_new_tokens=4, do_sample=False) for one in (ours.to(place), kept)]
    assert torch.equal(*texts)
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@every_format
def test_the_gpu_holds_little_more_than_the_copies(weights):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8))).to(BF16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ws.accelerate(model, weights=weights, offload=True)
    with torch.no_grad():
        model.cuda()(torch.ones(1, 2048, dtype=BF16, device="cuda"))
    share = (torch.cuda.max_memory_allocated() - before) / sum(x.nbytes for x in model.parameters())
    assert share < (0.3 if weights == "int4" else 0.54)
