"""`warpsmith.nn`, and `accelerate` on plain PyTorch."""

import copy
import dataclasses
import gc
import io
import itertools
import weakref

import pytest
import torch
from models import assert_near, pair, reason, replaced
from support import BF16, compiled
from torch import nn
from torch.nn.utils import prune

import warpsmith as ws
from warpsmith.nn import accelerating, trial
from warpsmith.runtime import calibration
from warpsmith.runtime.device import H100, KNOWN_GPUS

MODULES = [
    ("Linear", (9, 5), {}),
    ("Linear", (9, 5), {"bias": False}),
    ("Conv2d", (4, 6, 3), {"padding": 1, "stride": 2}),
    ("Conv2d", (4, 4, (3, 2)), {"padding": "same", "padding_mode": "reflect", "groups": 2}),
    ("LayerNorm", ((7, 9),), {"eps": 0.1}),
    ("LayerNorm", (9,), {"elementwise_affine": False}),
    ("RMSNorm", (9,), {}),
    ("ReLU", (), {"inplace": True}),
    ("Sigmoid", (), {}),
    ("GELU", ("tanh",), {}),
    ("SiLU", (), {}),
    ("Softmax", (1,), {}),
    ("LogSoftmax", (-1,), {}),
]


@pytest.fixture
def on_gpu(monkeypatch):
    return lambda gpu: monkeypatch.setattr(accelerating, "_gpu_of", lambda model: gpu)


def mlp(place="cpu"):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16), nn.Tanh()).to(place)


def results(model, x, run=None):
    x = x.clone().requires_grad_()
    out = (model if run is None else run)(x * 1)
    grads = torch.autograd.grad(out, [x, *model.parameters()], torch.arange(out.numel()).view(out.shape).to(out).cos())
    return dict(enumerate((out.detach(), *grads)))


@pytest.mark.parametrize(("name", "args", "kwargs"), MODULES)
def test_each_module_equals_its_namesake_made_directly_or_by_accelerate(device, launches, name, args, kwargs):
    theirs, direct = (getattr(one, name)(*args, **kwargs).to(device.place) for one in (nn, ws.nn))
    direct.load_state_dict(theirs.state_dict())
    patched, x = pair(theirs)[0], torch.randn(2, 4, 7, 9, device=device.place)
    assert type(patched) is type(direct)
    assert repr(direct) == repr(theirs)
    assert_near(results(patched, x), results(theirs, x), 2e-3 if name == "Conv2d" else 1e-5)
    assert torch.equal(direct(x.clone()), patched(x.clone()))
    assert launches or device.place == "cuda"


def test_every_module_is_tested():
    assert {name for name, _, _ in MODULES} == set(ws.nn.__all__) - {"Report"}


def test_parameters_ties_and_hooks_stay_and_undo_leaves_no_trace():
    model, other, seen = mlp(), mlp(), []
    model.append(nn.Linear(16, 32))[-1].weight = model[0].weight
    model[1].register_forward_hook(lambda *_: seen.append(1))
    before = [(one, type(one), set(vars(one))) for one in model.modules()]
    parameters, keys = list(model.parameters()), list(model.state_dict())

    report = ws.accelerate(model, force=True, precision="ieee")
    model(torch.randn(2, 16))
    assert replaced(report) == {"0": "linear", "1": "activation", "2": "norm", "3": "linear", "5": "linear"}
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (list(map(id, parameters)), keys)
    assert model[5].weight is model[0].weight
    assert (seen, type(other[0]), model[0].precision) == ([1], nn.Linear, "ieee")
    assert "no kernel" in reason(report, "4")

    for _ in range(2):
        report.undo()
        assert [(one, type(one), set(vars(one))) for one in model.modules()] == before
    assert "Replaced: nothing" in str(report)


def test_a_second_call_changes_nothing_and_its_undo_neither():
    ws.accelerate(model := mlp(), force=True)
    second = ws.accelerate(model, force=True)
    second.undo()
    assert (type(model[0]), reason(second, "2")) == (ws.nn.Linear, "it runs our kernels already")


def test_undo_refuses_whole_if_a_class_has_changed_since():
    report = ws.accelerate(model := mlp(), force=True)
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.raises(RuntimeError, match="nothing was undone, because of 0"):
        report.undo()
    assert type(model[3]) is ws.nn.Linear


def test_a_dropped_model_is_freed_at_once():
    ws.accelerate(model := mlp(), force=True)
    gc.disable()
    try:
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_what_only_looks_like_ours_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(4, 4), nn.Linear(4, 4), nn.LayerNorm(4).double(), nn.Linear(4, 4), nn.GELU())
    model[1].forward = torch.relu
    nn.utils.parametrizations.weight_norm(model[3])
    report = ws.accelerate(model, force=True, skip="activation")
    assert not report.replaced
    words = {"0": "exactly", "1": "replaced its forward", "2": "float64", "4": "skip="}
    assert all(word in reason(report, name) for name, word in words.items())


@pytest.mark.parametrize(
    ("gpu", "dtype", "expected"),
    [
        (H100, BF16, "norm gelu ragged conv"),
        (H100, torch.float32, "norm gelu"),
        (dataclasses.replace(H100, name="NVIDIA H200"), BF16, "norm gelu ragged conv"),
        (KNOWN_GPUS[80], BF16, "norm gelu"),
        (None, BF16, "norm gelu"),
    ],
)
def test_the_default_follows_our_measurements(on_gpu, gpu, dtype, expected):
    on_gpu(gpu)
    with torch.device("meta"):
        layers = {"norm": nn.RMSNorm(8), "gelu": nn.GELU(), "relu": nn.ReLU()}
        layers |= {"square": nn.Linear(512, 512), "ragged": nn.Linear(768, 50257), "conv": nn.Conv2d(64, 64, 3)}
        layers |= {"strided": nn.Conv2d(64, 64, 3, 2), "depthwise": nn.Conv2d(64, 64, 3, groups=64)}
    assert list(replaced(ws.accelerate(nn.ModuleDict(layers).to(dtype)))) == expected.split()


@pytest.mark.parametrize(
    ("arch", "dtype", "speedups", "expected"),
    [
        (89, BF16, {"gemm": 0.97, "conv2d": 1.2}, "ragged"),
        (
            89,
            BF16,
            {"gemm": 1.1, "conv2d": 1.2, "conv2d_backward": 1.1, "conv2d_weight_backward": 1},
            "square ragged conv",
        ),
        (90, BF16, {"gemm": 0.5}, "conv"),
        (75, torch.float16, {"gemm": 1.1}, "square ragged"),
        (75, BF16, {"gemm": 1.1}, ""),
    ],
)
def test_the_default_follows_a_calibration(on_gpu, arch, dtype, speedups, expected):
    on_gpu(KNOWN_GPUS[arch])
    calibration.keep(KNOWN_GPUS[arch], speedups)
    calibration.keep(KNOWN_GPUS[86], dict.fromkeys(speedups, 0.5))
    with torch.device("meta"):
        layers = {"square": nn.Linear(512, 512), "ragged": nn.Linear(768, 50257), "conv": nn.Conv2d(64, 64, 3)}
    assert list(replaced(ws.accelerate(nn.ModuleDict(layers).to(dtype)))) == expected.split()


def test_after_a_wrong_result_in_calibration_only_force_replaces_anything(on_gpu):
    on_gpu(KNOWN_GPUS[86])
    calibration.keep(KNOWN_GPUS[86], {"gemm": 1.2, "rms_norm_backward": 0.0})
    model = nn.Sequential(nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 8)).to(BF16)
    report = ws.accelerate(model)
    assert not report.replaced
    assert "wrong result from rms_norm_backward" in reason(report, "0")
    assert len(replaced(ws.accelerate(model, force=True))) == 3


def test_with_example_inputs_the_clock_decides_and_a_tie_leaves_the_default(on_gpu, monkeypatch):
    on_gpu(None)
    model, noise = mlp(), itertools.cycle([0.0, 0.01, 0.0, 0.01])

    def seconds(step, calls):
        return 1 - 0.25 * (type(model[0]) is ws.nn.Linear) + 0.5 * (type(model[1]) is ws.nn.GELU) + next(noise)

    monkeypatch.setattr(trial.Step, "seconds", seconds)
    report = ws.accelerate(model, example_inputs=torch.randn(2, 16))
    assert list(replaced(report)) == ["0", "2", "3"]
    assert [type(one) for one in model[:3]] == [ws.nn.Linear, nn.GELU, ws.nn.LayerNorm]
    assert reason(report, "1").startswith("measured: a step takes 125")
    assert report.seconds == pytest.approx((1.005, 0.755))
    assert "1.33x" in str(report)


def test_measuring_leaves_gradients_statistics_inputs_and_the_generator_alone(place):
    model = nn.Sequential(nn.ReLU(True), nn.BatchNorm1d(16), nn.Dropout(), nn.LayerNorm(16)).to(place)
    x = torch.randn(4, 16, device=place)
    model(x.clone()).sum().backward()

    def state():
        generator = torch.cuda.get_rng_state() if place == "cuda" else torch.get_rng_state()
        return copy.deepcopy([x, generator, *model.state_dict().values(), *(one.grad for one in model.parameters())])

    before = state()
    assert min(ws.accelerate(model, example_inputs=(x,)).seconds) > 0
    assert all(map(torch.equal, before, state()))


class Codebook(nn.Module):
    """Its forward pass writes one parameter, replaces another, and resizes a buffer."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(4, 16))
        self.usage = nn.Parameter(torch.zeros(4))
        self.peaks = nn.Buffer(torch.zeros(0))
        self.positions = nn.Buffer(torch.arange(16).expand(4, 16))

    def forward(self, x):
        self.codes.data.lerp_(x.detach(), 0.1)
        self.usage = nn.Parameter(self.usage + 1)
        self.peaks.resize_(16).copy_(x.detach().amax(0))
        return x + self.positions


def test_measuring_puts_back_the_parameters_that_a_forward_pass_writes(place):
    model = nn.Sequential(nn.LayerNorm(16), Codebook()).to(place)
    parameters = list(model.parameters())
    before = copy.deepcopy(model.state_dict())
    ws.accelerate(model, example_inputs=torch.randn(4, 16, device=place))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_measuring_refuses_a_model_that_it_would_change():
    (model := mlp())[0].weight.register_post_accumulate_grad_hook(lambda weight: weight.data.sub_(weight.grad))
    for one, words in ((model, "step an optimiser"), (nn.LazyLinear(4), "lazy")):
        with pytest.raises(ValueError, match=words):
            ws.accelerate(one, example_inputs=torch.randn(2, 16))


def test_a_failing_example_leaves_the_model_as_it_was():
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        ws.accelerate(model := mlp(), force=True, weights="int8", example_inputs=torch.randn(2, 3))
    assert all(type(one) is type(fresh) for one, fresh in zip(model, mlp(), strict=True))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "gpt2"}, TypeError, "torch.nn.Module, got str"),
        ({"weights": "int3"}, ValueError, "'int4' or None, got 'int3'"),
        ({"precision": "high"}, ValueError, "precision"),
        ({"skip": ["norms"]}, ValueError, "'norms', and the kinds are"),
        ({"skip": "linear", "weights": "fp8"}, ValueError, "which skip leaves alone"),
        ({"example_inputs": 3}, TypeError, "example_inputs must be"),
        ({"model": mlp("meta"), "weights": "int8"}, ValueError, "meta device"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        ws.accelerate(**{"model": mlp(), **options})


def test_autocast_and_compile(device):
    (ours, theirs), x = pair(mlp(device.place)), torch.randn(5, 16, device=device.place)
    assert_near(results(ours, x, compiled(ours, device)), results(theirs, x))
    with torch.autocast(device.place, BF16):
        assert_near(results(ours, x), results(theirs, x), 0.03)


def test_precision_reaches_the_kernel(launches):
    ws.accelerate(model := mlp(), precision="split")
    with ws.emulate():
        model(torch.randn(4, 16))
    assert sum(count for name, count in launches.items() if name == "gemm_split") == 2


@pytest.mark.parametrize(("weights", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_eight_bit_weights(device, weights, dtype):
    layer, x = nn.Linear(128, 48).to(device.place, BF16), device.randn(3, 128, requires_grad=True)
    ws.accelerate(layer, weights=weights)
    assert list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(RuntimeError, match="gradient"):
        layer(x).sum().backward()
    expected = ws.linear(x, ws.quantize(layer.requires_grad_(False).weight, dtype), layer.bias)
    assert torch.equal(layer(x), expected)
    assert torch.equal(compiled(layer, device)(x), expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (layer(x), expected)))


def step_to_the_negative(layer):
    layer.weight.grad = 2 * layer.weight.detach()
    torch.optim.SGD(layer.parameters(), lr=1, fused=True).step()


def captured(layer, x):
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    return lambda _: graph.replay() or y.clone()


@pytest.mark.parametrize("way", ["eager", "compiled", pytest.param("captured", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.neg_(),
        lambda layer: next(layer.parameters()).data.mul_(-1),
        lambda layer: layer.state_dict()["weight"].view(-1).neg_(),
        lambda layer: torch._foreach_neg_([layer.weight.data]),
        lambda layer: torch.neg(layer.weight, out=layer.weight.data),
        lambda layer: setattr(layer.weight, "data", -layer.weight),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}, assign=True),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight).requires_grad_(False).neg_()),
        step_to_the_negative,
        lambda layer: next(layer.parameters()).neg_(),
        lambda layer: layer.load_state_dict({"weight": -layer.state_dict()["weight"]}),
        lambda layer: setattr(layer, "weight", nn.Parameter(-next(layer.parameters()))),
    ],
)
@torch.no_grad()
def test_the_eight_bit_copy_follows_the_weight(change, way):
    place, dtype = ("cuda", BF16) if way == "captured" else ("cpu", torch.float32)
    ws.accelerate(layer := nn.Linear(128, 16, bias=False).to(place, dtype), weights="int8")
    x, run = torch.randn(2, 128).to(place, dtype), layer
    if way != "eager":
        run = captured(layer, x) if way == "captured" else torch.compile(layer, fullgraph=True, backend="eager")
    before = run(x)
    change(layer)
    assert torch.equal(run(x), -before)
    assert layer.half()(x.half()).dtype == torch.float16


@torch.no_grad()
def test_the_eight_bit_copy_follows_an_alias_of_another_class():
    layer = nn.Linear(8, 8, bias=False)
    ws.accelerate(layer, weights="int8")
    alias = layer.weight.as_subclass(torch.Tensor)
    x = torch.randn(2, 8)
    before = layer(x)
    alias.data.neg_()
    assert torch.equal(layer(x), -before)


@torch.no_grad()
def test_the_eight_bit_copy_follows_pruning():
    layer = nn.Linear(8, 8, bias=False)
    ws.accelerate(layer, weights="int8")
    prune.l1_unstructured(layer, "weight", 0.5)
    prune.remove(layer, "weight")
    x = torch.randn(2, 8)
    assert layer.weight.count_nonzero() == 32
    assert torch.equal(layer(x), ws.linear(x, ws.quantize(layer.weight.clone(), torch.int8)))


@torch.no_grad()
def test_the_eight_bit_copy_follows_a_fused_adam_step():
    ws.accelerate(layer := nn.Linear(8, 8, bias=False), weights="int8")
    layer(x := torch.randn(2, 8))
    layer.weight.grad = torch.randn(8, 8)
    torch.optim.Adam(layer.parameters(), lr=0.5, fused=True).step()
    assert torch.equal(layer(x), ws.linear(x, ws.quantize(layer.weight.clone(), torch.int8)))


@pytest.mark.parametrize("is_older", [False, True])
@torch.no_grad()
def test_the_eight_bit_copy_follows_an_array_that_shares_the_weight_and_then_rests(is_older, monkeypatch):
    layer, x = nn.Linear(8, 8, bias=False), torch.randn(2, 8)
    array = layer.weight.detach().numpy() if is_older else None
    ws.accelerate(layer, weights="int8")
    array = array if is_older else layer.weight.detach().numpy()
    before = layer(x)
    array *= -1
    assert torch.equal(layer(x), -before)
    del array
    layer(x)
    monkeypatch.setattr("warpsmith.nn.eight_bit.quantize", None)
    assert (layer.weight.dtype, list(layer.state_dict())) == (torch.float32, ["weight"])
    with torch.enable_grad():
        assert all(torch.equal(layer(x), -before) for _ in range(2))


def test_an_eight_bit_layer_keeps_its_parameter():
    weight = (layer := nn.Linear(8, 8)).weight
    report = ws.accelerate(layer, weights="int8")
    assert layer.weight is weight
    assert isinstance(weight, nn.Parameter)
    torch.save(layer.state_dict(), stored := io.BytesIO())
    assert type(torch.load(io.BytesIO(stored.getvalue()))["weight"]) is torch.Tensor
    report.undo()
    assert (type(weight), vars(weight)) == (nn.Parameter, {})


def test_a_tensor_subclass_or_a_mode_gets_pytorchs_module():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * 2 if func is nn.functional.gelu else func(*args, **kwargs or {})

    class Marked(torch.Tensor):
        pass

    theirs, x = mlp(), torch.randn(2, 16)
    report = ws.accelerate(ours := copy.deepcopy(theirs), force=True)
    with Doubling():
        assert torch.equal(ours(x), theirs(x))
    assert type(ours(x.as_subclass(Marked))) is Marked
    with torch.device("cpu"):
        ours(x)
    reasons = ["a TorchFunctionMode is active", "it met a tensor subclass", None]
    assert [(one.reason, one.times) for one in report.calls if one.name == "1"] == [(one, 1) for one in reasons]


@torch.no_grad()
def test_copies_and_pickles_are_accelerated_and_independent():
    ws.accelerate(model := mlp(), force=True, weights="int8")
    torch.save(model, stored := io.BytesIO())
    expected = model(x := torch.randn(2, 16))
    twins = copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    model[0].weight.zero_()
    for twin in twins:
        assert list(map(type, twin)) == list(map(type, model))
        assert torch.equal(twin(x), expected)
