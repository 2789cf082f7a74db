"""`route` and `moe`: against float64, against autograd, and against Hugging Face's blocks."""

import pytest
import torch
from support import BF16, FP32, Target, call_of, captured, compiled, sound_binaries
from torch.nn import functional

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, same_bits, verify
from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, NOWHERE, SMALL_H100
from warpsmith.runtime.dispatch import emulating

MOE = registry.find_spec("moe")
CPU, GPU = Target("cpu", dtype=FP32), Target("cuda")


def parameters(target, count=4, hidden=24, inner=16):
    shapes = [(count, hidden), (count, 2 * inner, hidden), (count, hidden, inner)]
    return [target.randn(*shape) * shape[-1] ** -0.5 for shape in shapes]


def block(x, router, gate_up, down, k=2, renormalize=True):
    return ws.moe(x, *ws.route(ws.linear(x, router), k, renormalize=renormalize), gate_up, down)


def dense_block(x, router, gate_up, down, k=2):
    """Every token through every expert, with most of the weights zero."""
    chosen, experts = (logits := x @ router.T).topk(k)
    gate, up = torch.einsum("...h,eih->...ei", x, gate_up).chunk(2, -1)
    weights = torch.zeros_like(logits).scatter(-1, experts, chosen.softmax(-1))
    return torch.einsum("...e,...ei,ehi->...h", weights, functional.silu(gate) * up, down)


def with_gradients(function, inputs):
    result = function(*(inputs := [x.detach().requires_grad_() for x in inputs]))
    return [result.detach(), *torch.autograd.grad(result.square().sum(), inputs)]


@pytest.mark.races
@pytest.mark.parametrize("index", [1, 2])
def test_uneven_experts_and_hard_calls(target, index):
    call = MOE.make(MOE.variants(MOE.case(MOE.hard_shapes(True)[index], "bf16"))[1], torch.device(target.place))
    for words, one in [("", call), *((words, one) for _, words, one in MOE.stresses(call) if index == 2)]:
        assert check(MOE, one.using(target.kernel)).fault is None, words


@pytest.mark.slow
@pytest.mark.parametrize(("inner", "transposed"), [(88, False), (96, False), (152, False), (72, True)])
def test_hopper_pairs_gates_with_their_values_in_each_tile(inner, transposed):
    call = MOE.make(MOE.case((70, 3, 2, 24, inner), "bf16"), torch.device("cpu"))
    call = call.but(*(one.mT.contiguous().mT for one in call.args)) if transposed else call
    with emulating(SMALL_H100):
        assert check(MOE, call.using("hopper")).fault is None


def test_other_shapes(device):
    for shape, dtype in zip(MOE.hard_shapes(device.place == "cpu")[3:], ("bf16", "fp32", "fp16"), strict=False):
        assert check(MOE, MOE.make(MOE.case(shape, dtype), torch.device(device.place))).fault is None, shape


def test_the_sort_is_stable_over_several_chunks(device):
    experts = torch.randint(-1, 4, (150, 8), device=device.place)
    x, (_, gate_up, down) = device.randn(150, 8), parameters(device, 3, 8, 8)
    _, offsets, tokens, slots = torch.ops.warpsmith.moe(x, experts.float(), experts, gate_up, down, None)
    ordered, order = (experts.flatten() % 4).sort(stable=True)
    assert offsets.tolist() == ordered.bincount().cumsum(0)[:3].tolist()
    assert (tokens.tolist(), slots.tolist()) == ((order // 8).tolist(), order.argsort().tolist())


def test_the_spec_fails_a_dropped_assignment():
    call = MOE.make(MOE.case((20, 4, 2, 64, 64), "bf16"), torch.device("cpu"))
    x, weights, *_ = call.args
    fewer = weights.clone()
    fewer[7, 1] = 0
    assert [verify(MOE, call, one.run()).passed for one in (call, call.but(x, fewer))] == [True, False]


@pytest.mark.parametrize("shape", [(2, 7, 24), (24,), (0, 24)], ids=str)
def test_gradients_for_the_input_the_router_and_the_experts(device, shape):
    inputs = [device.randn(*shape, dtype=FP32), *parameters(device._replace(dtype=FP32))]
    torch.testing.assert_close(*(with_gradients(one, inputs) for one in (block, dense_block)), rtol=1e-4, atol=1e-4)


def test_on_the_cpu_it_is_pytorchs_ops():
    inputs = [x.double() for x in (CPU.randn(9, 24), *parameters(CPU))]
    torch.testing.assert_close(*(with_gradients(one, inputs) for one in (block, dense_block)))


def test_bfloat16_gradients_over_many_tiles(gpu):
    x, (router, gate_up, down) = gpu.randn(3000, 264), parameters(gpu, 8, 264, 136)
    weights, experts = ws.route(x @ router.T, 2)
    ours = with_gradients(
        lambda x, w, *both: ws.moe(x, w, experts, *both, kernel=gpu.kernel), [x, weights, gate_up, down]
    )
    wide = [one.double() for one in (x, weights, gate_up, down)]
    theirs = with_gradients(
        lambda x, w, *both: MOE.request(call_of(ws.moe, x, w, experts, *both)[1]).run_pytorch(), wide
    )
    assert all((one - other).norm() < 0.01 * other.norm() for one, other in zip(ours, theirs, strict=True))


@pytest.mark.heavy
@pytest.mark.parametrize(("family", "renormalize"), [("Mixtral", True), ("Qwen3Moe", True), ("Qwen3Moe", False)])
def test_it_matches_hugging_face(device, family, renormalize):
    transformers = pytest.importorskip("transformers")
    sizes = (
        {"num_local_experts": 4, "intermediate_size": 16}
        if family == "Mixtral"
        else {"num_experts": 6, "moe_intermediate_size": 16}
    )
    config = getattr(transformers, f"{family}Config")(
        hidden_size=32, num_experts_per_tok=2, norm_topk_prob=renormalize, **sizes
    )
    module = pytest.importorskip(config.__module__.replace("configuration", "modeling"))
    theirs = getattr(module, f"{family}SparseMoeBlock")(config).to(device.place)
    weights = [
        torch.nn.init.normal_(one, std=0.2)
        for one in (theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj)
    ]
    x = device.randn(2, 9, 32, dtype=FP32, requires_grad=True)
    results = [block(x, *weights, renormalize=renormalize), theirs(x)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [x, *weights]) for y in results), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_ties_and_rows_that_are_not_finite(device, renormalize):
    logits = torch.zeros(4, 6, dtype=BF16, device=device.place)
    logits[1], logits[2], logits[3, 4] = torch.nan, -torch.inf, 1
    weights, experts = ws.route(logits, 3, renormalize=renormalize)
    assert all(len(set(row) & set(range(6))) == 3 for row in experts.tolist())
    assert (weights.dtype, experts[3, 0]) == (FP32, 4)
    torch.testing.assert_close(weights[0], torch.full_like(weights[0], 1 / (3 if renormalize else 6)))


@pytest.mark.heavy
def test_routing_compiles_whole(device):
    logits = device.randn(5, 4, dtype=FP32)
    fast = compiled(lambda logits: ws.route(logits, 2), device, dynamic=True)
    torch.testing.assert_close(fast(logits), ws.route(logits, 2))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [8, 2000])
def test_one_graph_serves_any_routing_with_the_same_bits_every_time(tokens):
    inputs = [GPU.randn(tokens, 256), *parameters(GPU, 8, 256, 128)]
    graph, results = captured(lambda: with_gradients(block, inputs))
    inputs[1].normal_()[3] *= 10
    graph.replay()
    assert all(all(map(same_bits, results, with_gradients(block, inputs))) for _ in range(100))


def test_bad_arguments():
    x, (router, gate_up, down) = CPU.randn(5, 24), parameters(CPU)
    weights, experts = ws.route(x @ router.T, 2)
    for arguments, error, words in [
        ((x, weights, experts, down, gate_up), ValueError, r"gate_up \(E, 2 \* inner, hidden\)"),
        ((x, weights[:4], experts[:4], gate_up, down), ValueError, r"must both be \(..., k\)"),
        ((x, experts, weights, gate_up, down), TypeError, "experts int32 or int64"),
        ((x.half(), weights, experts, gate_up, down), TypeError, "one floating-point dtype"),
    ]:
        with pytest.raises(error, match=words):
            ws.moe(*arguments)
    with pytest.raises(ValueError, match="k"):
        ws.route(x, 25)


@pytest.mark.parametrize(("tokens", "launches"), [(64, 4), (8192, 5)])
def test_few_tokens_fuse_the_gather(tokens, launches):
    route = MOE.route(MOE.make(MOE.case((tokens,), "bf16"), NOWHERE), H100)
    assert len(sound_binaries(route.choice.plan(route.problem, H100))) == launches
