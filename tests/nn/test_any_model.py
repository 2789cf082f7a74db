"""`accelerate` on code that it has never met, and on the other ways in which a model can be loaded."""

import copy
import itertools
import json
import types
from pathlib import Path

import pytest
import torch
import transformers
from models import accelerated, assert_near, assert_same_step, batch, outcomes, pair, tiny
from support import BF16
from torch import nn
from torch.nn import functional
from transformers import modeling_flash_attention_utils as flash_utilities

import warpsmith as ws

ROOT = Path(__file__).parents[2]
IS_CAUSAL = True


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(32))
        self.floor = 1e-3

    def forward(self, x):
        return (self.gain + 1) * x / (self.floor + (x * x).sum(-1, keepdim=True) / 32).sqrt()


class Widen(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(32, 96)
        self.back = nn.Linear(48, 32)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.back(value * functional.gelu(gate))


def turn(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * torch.linspace(0.1, 1, 8, device=x.device)
        q, k = (turn(one, angles.cos(), angles.sin()) for one in (q, k))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=IS_CAUSAL).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix, self.second, self.widen, self.drop = Scale(), Mix(), Scale(), Widen(), nn.Dropout(0)

    def forward(self, x):
        x = x + self.drop(self.mix(self.first(x)))
        return x + self.widen(self.second(x))


def results(model, place="cpu"):
    x = torch.linspace(-9, 9, 320, device=place).sin().view(2, 5, 32).requires_grad_()
    y = model(x)
    return dict(enumerate((y, *torch.autograd.grad(y.square().sum(), (x, *model.parameters())))))


def test_a_model_written_by_hand(device):
    ours, theirs = pair(Block().to(device.place), skip="linear")
    assert_near(results(ours, device.place), results(theirs, device.place))
    found = {kind: outcomes(ours, kind) for kind in ("norm", "mlp", "rope", "attention")}
    assert found == {"norm": {None: 2}, "mlp": {None: 1}, "rope": {None: 2}, "attention": {None: 1}}


def test_a_constant_that_changes_afterwards_is_followed():
    ours, theirs = pair(Block())
    results(ours)
    ours.first.floor = theirs.first.floor = 0.7
    assert_near(results(ours), results(theirs))
    assert outcomes(ours, "norm").keys() == {None}


def test_a_global_that_changes_afterwards_is_followed(monkeypatch):
    ours, theirs = pair(Block())
    results(ours)
    monkeypatch.setitem(globals(), "IS_CAUSAL", False)
    assert_near(results(ours), results(theirs))


class NormedMix(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].split(32, -1)
        return functional.scaled_dot_product_attention(functional.normalize(q, dim=-1), k, v)


@pytest.mark.parametrize(("owner", "name"), [(functional, "normalize"), (torch.Tensor, "split")])
def test_a_wrapper_of_one_of_pytorchs_functions_runs_once(owner, name, monkeypatch):
    ours, theirs = pair(NormedMix())
    results(ours)
    stock, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda x, *rest, **named: calls.append(name) or stock(x + 1, *rest, **named))
    assert_near(results(ours), results(theirs))
    assert len(calls) == 2
    assert outcomes(ours, "attention") == {None: 1, f"something else has replaced PyTorch's {name}": 1}


def test_the_report_fits_a_screen_and_names_nothing_idle(h100):
    report = ws.accelerate(model := tiny("gpt2", dtype=BF16, n_layer=24))
    model(**batch())
    assert len(str(report).splitlines()) <= 12
    assert "attention     24  24 of 24 calls ran ours" in str(report)
    assert not {one.type for one in (*report.replaced, *report.left_alone)} & {"Dropout", "Embedding"}


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@torch.no_grad()
def test_a_device_map_with_layers_on_the_disk(tmp_path, place, family):
    (theirs := tiny(family, place, num_hidden_layers=2, tie_word_embeddings=False).eval()).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], place)
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "x")
    before = [(type(one), vars(one).get("_old_forward")) for one in ours.modules()]
    report = ws.accelerate(ours, force=True)
    for _ in range(2):
        assert_near(*(dict(enumerate(model(**batch(place))[:2])) for model in (ours, theirs)))
    for kind in ("norm", "rope", "attention", "mlp" if family == "llama" else "experts"):
        assert any(x.reason is None for x in report.calls if x.kind == kind and ".1." in x.name), kind
    assert all(x.is_meta for x in ours.model.layers[1].parameters())
    report.undo()
    assert [(type(one), vars(one).get("_old_forward")) for one in ours.modules()] == before


# FlashAttention's two functions, in PyTorch's ops.


def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * softmax_scale
    ahead = torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    left, right = (k.shape[2] if side < 0 else side for side in window_size)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def packed(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    spans = zip(*(itertools.pairwise(one.tolist()) for one in (cu_seqlens_q, cu_seqlens_k)), strict=True)
    options = (dropout_p, softmax_scale, causal, window_size, softcap)
    return torch.cat([dense(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans])


@pytest.fixture
def flash(monkeypatch):
    functions = (dense, packed, None, flash_utilities._pad_input, flash_utilities._unpad_input)
    monkeypatch.setattr(flash_utilities, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(flash_utilities, "_loaded_implementation", None)

    def load(family):
        model = tiny(family)
        model.config._attn_implementation = "flash_attention_2"
        return accelerated(copy.deepcopy(model)), model

    return load


@pytest.mark.parametrize("way", ["whole", "padded", "packed"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "modernbert"])
def test_a_model_that_was_loaded_with_flash_attention(flash, family, way):
    ours, theirs = flash(family)
    inputs = batch(padding="left" if way == "padded" else None)
    if way == "packed":
        inputs = {name: x[:1] for name, x in inputs.items()}
        inputs["position_ids"] = torch.cat((torch.arange(5), torch.arange(7)))[None]
    assert_same_step(ours, theirs, inputs)
    assert outcomes(ours, "attention").keys() == {None}


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generate_with_flash_attention(flash, family, padding):
    inputs = {name: x for name, x in batch(padding=padding).items() if name != "labels"}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_near(*(torch.stack(model.eval().generate(**inputs, **options).logits) for model in flash(family)))


@pytest.mark.parametrize("name", ["cohere", "gemma4_text", "glm4", "granitemoeshared", "qwen3_next", "starcoder2"])
def test_the_record_of_coverage_is_current(name, monkeypatch):
    """scripts/record_coverage.py --check does this for every model."""
    if transformers.__version__ not in (ROOT / "requirements-dev.txt").read_text():
        pytest.skip("the record is of the pinned Transformers")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from record_coverage import PATH, compare

    assert compare("causal", name)[0] in json.loads(PATH.read_text())


def test_a_rotation_that_kernelize_has_replaced_is_left_alone():
    pytest.importorskip("kernels")
    ours, theirs = pair(tiny("llama"))
    for model in (ours, theirs):
        (wrapper,) = model.model.layers[0].self_attn._kernel_funcs.values()
        wrapper.forward = types.MethodType(lambda _, q, k, cos, sin: (q, k), wrapper)
    assert_same_step(ours, theirs, batch())
    assert None not in outcomes(ours, "rope")


def test_tracing_installs_no_device_guard(monkeypatch):
    """In a CUDA build of PyTorch with no GPU, that guard would be freed with the tracer's thread, and then be used."""
    calls = []
    monkeypatch.setattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: calls.append(1))
    (model := Scale()).floor = 0.123  # which no earlier trace has had
    assert ws.accelerate(model).replaced
    assert not calls
