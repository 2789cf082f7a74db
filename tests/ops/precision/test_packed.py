"""What a Quantized or Sparse promises: storage, gradients, the compiler, graphs, and clear errors."""

import copy
import io
import json

import pytest
import torch
from support import FP16, FP32, Target, captured, compiled, needs

import warpsmith as ws
from warpsmith.lab.correctness.checker import same_bits

PACKERS = {
    "int8": lambda weight: ws.quantize(weight, torch.int8),
    "e4m3": lambda weight: ws.quantize(weight, torch.float8_e4m3fn, "block"),
    "sparse": lambda weight: ws.sparsify(weight, prune=True),
    "int4": lambda weight: ws.quantize(weight, "int4", "group"),
}
every_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
every_product = pytest.mark.parametrize(
    "pack",
    [
        pytest.param(pack, id=name, marks=needs("sparse tensor cores") if name == "sparse" else ())
        for name, pack in PACKERS.items()
    ],
)
CPU, GPU = Target("cpu"), Target("cuda")


def dense(packed):
    return packed.to_dense() if isinstance(packed, ws.Sparse) else packed.dequantize()


def holding(packed):
    model = torch.nn.Module()
    model.weight = packed
    return model


@every_packer
def test_it_saves_and_loads_in_a_model(pack):
    saved, other = (holding(pack(CPU.randn(130, 200))) for _ in range(2))
    torch.save(saved.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    other.load_state_dict(state)
    for loaded in (other.weight, type(saved.weight).from_state_dict(state, "weight."), copy.deepcopy(saved).weight):
        assert same_bits(dense(loaded), dense(saved.weight))


@every_packer
def test_a_pickle_names_the_module_that_it_always_has_and_opens_from_an_allow_list(pack):
    packed = pack(CPU.randn(8, 16))
    assert type(packed).__module__ in ("warpsmith.ops.quantized.tensor", "warpsmith.ops.sparse.api")
    torch.save(packed, file := io.BytesIO())
    with torch.serialization.safe_globals([type(packed)]):
        assert same_bits(dense(torch.load(io.BytesIO(file.getvalue()))), dense(packed))


def test_format_1_stays_readable():
    def facts(**named):
        return torch.tensor(list(json.dumps({"format": 1, **named}).encode()), dtype=torch.uint8)

    state = {"data": torch.tensor([[2, -4]], dtype=torch.int8), "scale": torch.tensor([[0.5]])}
    state["_extra_state"] = facts(granularity="row", source_dtype="float16", transposed=False)
    assert ws.Quantized.from_state_dict(state).dequantize().tolist() == [[1, -2]]

    values, metadata = torch.zeros(256, 64, dtype=FP16), torch.full((2, 16, 32), 0x44444444, dtype=torch.int32)
    values[8, :2], metadata[0, 0, 0] = torch.tensor([3, 5]), 0x444D4444
    state = {"values": values, "metadata": metadata, "_extra_state": facts(shape=[2, 4])}
    assert ws.Sparse.from_state_dict(state).to_dense().tolist() == [[0, 0, 0, 0], [0, 3, 0, 5]]
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        ws.Sparse.from_state_dict(state | {"_extra_state": facts(format=2)})


def test_another_format_is_not_loaded_and_nothing_changes():
    target, source = (holding(ws.quantize(CPU.randn(8, 8), name)) for name in ("e4m3", "int8"))
    before = target.weight.dequantize()
    with pytest.raises(RuntimeError, match=r"weight: it holds int8 by row.*is e4m3 by row"):
        target.load_state_dict(source.state_dict())
    assert same_bits(target.weight.dequantize(), before)


@every_packer
@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_moves_alone_and_with_its_model(pack, place):
    packed = pack(CPU.randn(8, 16))
    assert (packed.to(place).device.type, packed.device.type) == (place, "cpu")
    assert {buffer.device.type for buffer in holding(copy.deepcopy(packed)).to(place).buffers()} == {place}
    assert place == "meta" or same_bits(dense(packed.cuda().cpu()), dense(packed))


def test_casting_a_model_leaves_the_data_and_the_scales():
    packed = ws.quantize(CPU.randn(8, 16), "e4m3")
    before = packed.dequantize(FP32)
    assert holding(packed).half().weight.dequantize().dtype == FP16
    assert same_bits(packed.dequantize(FP32), before)


@every_product
@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
def test_the_inputs_gradient_flows(device, pack, activation):
    weight, grad = pack(device.randn(24, 136) / 8), device.randn(2, 5, 24)
    inputs = [device.randn(*shape, requires_grad=True) for shape in [(2, 5, 136), (24,)]]
    ours, theirs = (ws.linear(inputs[0], one, inputs[1], activation=activation) for one in (weight, dense(weight)))
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)), rtol=0.02, atol=0.05)


def assert_straight_through(target):
    x, weight = target.randn(5, 136, requires_grad=True), ws.quantize(target.randn(24, 136), "int8")
    grad = target.randn(5, 24)
    ws.linear(ws.quantize(x, "int8"), weight).backward(grad)
    torch.testing.assert_close(x.grad.float(), grad.float() @ weight.dequantize(FP32), rtol=0.02, atol=0.05)
    assert (torch.autograd.grad(ws.quantize(x, "e4m3").T.dequantize().sum(), x)[0] == 1).all()


def test_a_quantized_input_passes_its_gradient_straight_through(device):
    assert_straight_through(device)


def test_so_it_does_in_the_cpus_op():
    assert_straight_through(CPU)


@every_product
def test_asking_for_the_weights_gradient_is_an_error(device, pack):
    x, packed = device.randn(5, 16, requires_grad=True), pack(device.randn(8, 16, requires_grad=True))
    assert torch.autograd.grad(ws.linear(x, packed).sum(), x)[0].any()
    with pytest.raises(RuntimeError, match=r"no gradient.*detach"):
        ws.linear(x, packed).sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        packed.requires_grad_()


@pytest.mark.heavy
@needs("sparse tensor cores")
def test_operands_that_are_quantized_inside_a_compiled_model(device):
    first, second, third, fourth = (pack(device.randn(16, 16)) for pack in PACKERS.values())

    def model(x):
        x = ws.gemm(ws.quantize(ws.linear(x, first, activation="relu"), "e4m3", "group"), second.T)
        return ws.quantize(ws.linear(ws.linear(x, third), fourth), "int8").dequantize()

    fast = compiled(model, device, dynamic=True)
    for i, rows in enumerate((5, 9, 33)):
        x = device.randn(rows, 16, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = [function(x) for function in (fast, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.heavy
def test_compiled_with_a_weight_that_needs_a_gradient_only_the_backward_pass_raises():
    weight = ws.quantize(CPU.randn(8, 16, requires_grad=True), "int8")
    y = compiled(lambda x: ws.linear(x, weight), CPU)(CPU.randn(2, 16))
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


@pytest.mark.gpu
@pytest.mark.heavy
@needs("sparse tensor cores")
def test_one_graph_serves_any_values_with_the_same_bits_every_time():
    x, weights = GPU.randn(1100, 1024), [pack(GPU.randn(1024, 1024)) for pack in PACKERS.values()]

    def results():
        products = [ws.linear(ws.quantize(x, weight.dtype), weight) for weight in weights[:2]]
        split = ws.linear(x.float(), x.float(), precision="split")
        return [*products, split, *(ws.linear(one, weight) for weight in weights for one in (x, x[:3]))]

    graph, replayed = captured(results)
    x.normal_()[5, :2] = torch.tensor([1e15, 0])  # now a tile must be recomputed
    x[6:, 0] = 0
    graph.replay()
    assert all(all(map(same_bits, replayed, results())) for _ in range(200))


def test_buffers_that_were_changed_behind_its_back_are_refused():
    x, model = CPU.randn(2, 160), holding(ws.quantize(CPU.randn(40, 160), "int8"))
    with pytest.raises(TypeError, match="use to"):
        model.type(FP32)
    scale = model.weight.scale
    for changed, error in ((scale.flatten(), ValueError), (scale.bfloat16(), TypeError)):
        model.weight.scale = changed
        with pytest.raises(error, match="scale"):
            ws.linear(x, model.weight)


@every_packer
def test_a_skeleton_with_no_memory_runs_and_loads(fallback_allowed, pack):
    skeleton, saved = (holding(pack(Target(place).randn(8, 16))) for place in ("meta", "cpu"))
    with pytest.warns(ws.FallbackWarning):
        assert ws.linear(Target("meta").randn(2, 16), skeleton.weight).shape == (2, 8)
    skeleton.load_state_dict(saved.state_dict(), assign=True)
    assert same_bits(dense(skeleton.weight), dense(saved.weight))


def test_float32_goes_to_pytorch_and_says_so():
    with ws.emulate(), pytest.raises(NotImplementedError, match="float16, bfloat16 or a Quantized"):
        ws.linear(torch.ones(2, 8), ws.quantize(torch.ones(4, 8), "int8"))


def test_bad_products_name_their_cause():
    x, weight = CPU.randn(4, 8), CPU.randn(8, 8)
    int8, fp8, sparse = ws.quantize(weight, "int8"), ws.quantize(weight, "e4m3"), ws.sparsify(weight, prune=True)
    for call, error, words in [
        (lambda: ws.gemm(x, int8), ValueError, "run across K"),
        (lambda: ws.linear(int8, weight), TypeError, "quantize the weight too"),
        (lambda: ws.linear(int8, fp8), TypeError, "int8 and e4m3"),
        (lambda: ws.linear(x[:, :4], int8), ValueError, r"K = 8 cannot take shape \(4, 4\)"),
        (lambda: ws.linear(x, int8, CPU.randn(3)), ValueError, r"bias must have shape \(8,\)"),
        (lambda: ws.linear(x.to("meta"), int8), ValueError, "the weight is on cpu"),
        (lambda: ws.linear(int8.data, int8), TypeError, "tensor of torch.int8"),
        (lambda: ws.gemm(x, int8.T, out_dtype=torch.int32), ValueError, "bare sums"),
        (lambda: ws.gemm(x, sparse), TypeError, "weight of linear"),
        (lambda: ws.linear(x.half(), sparse), TypeError, "one dtype"),
        (lambda: ws.sparsify(weight.float()), TypeError, "float16 or bfloat16"),
        (lambda: ws.sparsify(weight[0]), ValueError, r"\(N, K\)"),
    ]:
        with pytest.raises(error, match=words):
            call()
