"""What the one way from a public function to a launch gives every op."""

import weakref

import pytest
import torch
from support import BF16, FP32, Target, pattern
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpsmith as ws
from warpsmith.lab.correctness.checker import same_bits
from warpsmith.lab.timing.contest import training_step
from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.runtime import registry, shortcut
from warpsmith.runtime.cuda import binding
from warpsmith.runtime.plan_cache import forget_plans

CPU = Target("cpu", dtype=FP32)


def forbid_the_long_way(monkeypatch):
    monkeypatch.setattr("warpsmith.runtime.call._call", lambda *_: pytest.fail("the call missed its shortcut"))


def layers(device):
    """For each, our function, PyTorch's, and float32 operands."""
    device = device._replace(dtype=FP32)
    return {
        "linear": (ws.linear, functional.linear, [device.randn(2, 5, 8), device.randn(6, 8), device.randn(6)]),
        "conv2d": (ws.conv2d, functional.conv2d, [device.randn(1, 8, 5, 5), device.randn(8, 8, 3, 3)]),
        "attention": (ws.attention, functional.scaled_dot_product_attention, list(device.randn(3, 1, 2, 20, 16))),
    }


@pytest.mark.parametrize("name", ["linear", "conv2d", "attention"])
def test_a_training_step_under_autocast_takes_its_shortcuts(device, name, monkeypatch):
    def step(function, tensors, autocast):
        leaves = [x.detach().requires_grad_() for x in tensors]
        with torch.autocast(device.place, BF16, enabled=autocast):
            y = function(*leaves)
        return y, torch.autograd.grad(y, leaves, torch.ones_like(y))

    ours, theirs, tensors = layers(device)[name]
    for autocast in (True, False):
        step(ours, tensors, autocast)
    forbid_the_long_way(monkeypatch)
    tensors = [torch.randn_like(x) for x in tensors]
    for autocast in (True, False):
        torch.testing.assert_close(step(ours, tensors, autocast), step(theirs, tensors, autocast), rtol=0.05, atol=0.2)


def with_gradients(function, tensors, times=1):
    """The result and its gradients; or with `times=2`, the gradients of the sum of the squares of all those."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves)
    found = [y, *torch.autograd.grad(y, leaves, pattern(y), create_graph=times > 1)]
    return found if times == 1 else torch.autograd.grad(sum(x.float().square().sum() for x in found), leaves)


def by_autocast(function, device, dtype=BF16):
    return torch.autocast(device.place, dtype)(function)


def by_hand(function, dtype=BF16):
    return lambda *tensors: function(*(x.to(dtype) for x in tensors))


@pytest.mark.parametrize(("name", "dtype"), [("linear", BF16), ("linear", torch.float16), ("attention", BF16)])
def test_autocasts_casts_are_in_the_ops_node_and_give_pytorchs_bits(device, name, dtype):
    function, _, dense = layers(device)[name]
    stepped = [torch.stack([x, x], -1)[..., 1] for x in dense]
    expanded = [x[:1].mT.contiguous().mT.expand(x.shape) if x.dim() > 1 else x for x in dense]
    forget_plans()
    for tensors in (dense, dense, dense, stepped, expanded, [dense[0].half(), *dense[1:]]):
        found = with_gradients(by_autocast(function, device, dtype), tensors)
        assert {type(node).__name__ for node, _ in found[0].grad_fn.next_functions if node} == {"AccumulateGrad"}
        torch.testing.assert_close(found, with_gradients(by_hand(function, dtype), tensors), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_our_cast_rounds_as_pytorchs_does(device, dtype):
    ties = 1 + torch.arange(64) * torch.finfo(dtype).eps / 2
    ends = torch.tensor([0.0, 1e-40, 3e-8, 6e-6, 65519.0, 65520.0, 3.4e38, torch.inf])
    x = torch.cat([ties, ends, -ties, -ends]).to(device.place)
    square = x.view(12, 12)
    xs = (
        x,
        x.to(dtype),
        x.repeat(15)[1:],
        square.T,
        square[:, ::2],
        x * torch.nan,
    )  # those with no gaps share a launch
    dtypes = (dtype, FP32, *[dtype] * 4)
    *results, nans = shortcut._caster(xs, dtypes)(xs)
    assert all(same_bits(result, one.to(target)) for result, one, target in zip(results, xs, dtypes, strict=False))
    assert nans.isnan().all()


def test_a_shared_weights_gradient_is_summed_in_float32_from_the_first_call_on(device):
    def thrice(linear):
        return lambda x, weight: linear(linear(linear(x, weight), weight), weight)

    tensors = [device.randn(8, 8, dtype=FP32) for _ in range(2)]
    expected = with_gradients(thrice(by_hand(ws.linear)), tensors)
    forget_plans()
    for _ in range(3):
        found = with_gradients(by_autocast(thrice(ws.linear), device), tensors)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_second_derivative_flows_through_autocasts_casts(device):
    function, _, tensors = layers(device)["linear"]
    expected = with_gradients(by_hand(function), tensors, times=2)
    for _ in range(2):
        for ours, theirs in zip(with_gradients(by_autocast(function, device), tensors, times=2), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 * theirs.abs().max().item())


def test_two_losses_that_share_a_cast_weight_have_graphs_of_their_own(device):
    x, weight = (device.randn(8, 8, dtype=FP32, requires_grad=True) for _ in range(2))
    with torch.autocast(device.place, BF16):
        losses = [ws.linear(x.sin(), weight).sum() for _ in range(2)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, (x, weight)) for loss in reversed(losses)), rtol=0, atol=0)


def test_a_call_under_autocast_saves_the_same_when_it_is_recomputed_under_a_mode(device):
    x, weight = (device.randn(8, 8, dtype=FP32, requires_grad=True) for _ in range(2))
    with torch.autocast(device.place, BF16):
        results = [checkpoint(ws.linear, x, weight, use_reentrant=False), ws.linear(x, weight)]
    with FlopCounterMode(display=False):
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), pattern(y)) for y in results), rtol=0, atol=0)


def test_one_tensor_in_several_places_does_not_mislead_the_next_call(device):
    q, k, v = layers(device)["attention"][2]
    with torch.autocast(device.place, BF16):
        ws.attention(q, q, q)
        expected = functional.scaled_dot_product_attention(q, k, v)
        torch.testing.assert_close(ws.attention(q, k, v), expected, rtol=0.05, atol=0.05)


def test_scalars_are_no_part_of_the_key(device, monkeypatch):
    x, c = device.randn(8, 8, dtype=FP32, requires_grad=True), device.randn(8, 8, dtype=FP32)

    def results(gemm, rms_norm, scalar):
        y = rms_norm(gemm(x, alpha=scalar, beta=-scalar), (8,), eps=scalar)
        return y, torch.autograd.grad(y, x, c)

    def ours(scalar):
        return results(lambda x, **scalars: ws.gemm(x, c, c=c, **scalars), ws.rms_norm, scalar)

    ours(0.5)
    forbid_the_long_way(monkeypatch)
    expected = results(lambda x, **scalars: torch.addmm(c, x, c, **scalars), functional.rms_norm, 3.0)
    torch.testing.assert_close(ours(3.0), expected, rtol=1e-4, atol=1e-4)


def test_a_shortcut_is_not_taken_for_an_equal_or_a_changed_argument(device):
    x = device.randn(1, 1, 20, 16)
    ws.topk(x, 1)
    with pytest.raises(TypeError, match="k must be an integer"):
        ws.topk(x, 1.0)
    ws.attention(x, x, x, window=(1, 1))
    with pytest.raises(TypeError, match="must be an integer"):
        ws.attention(x, x, x, window=(1.0, 1))
    flag = torch.tensor(False)
    ws.attention(x, x, x, is_causal=flag)
    assert torch.equal(ws.attention(x, x, x, is_causal=flag.fill_(True)), ws.attention(x, x, x, is_causal=True))


def test_a_checked_float_is_told_from_its_neighbours_and_leaves_the_cache_bounded(device, monkeypatch):
    x, y = -torch.zeros(8, device=device.place), torch.ones(8, device=device.place)
    forget_plans()
    monkeypatch.setattr(shortcut.shortcuts, "capacity", 4)
    ws.add(x, y, alpha=float("nan"))
    assert not shortcut.shortcuts
    for alpha in (0.0, -0.0, 0.5, 0.25, 2.0, 3.0, 0.5):
        assert same_bits(ws.add(x, y, alpha=alpha), x + alpha * y)
    assert len(shortcut.shortcuts) == 4


@pytest.mark.parametrize("name", ["linear", "conv2d", "attention"])
def test_a_repeated_backward_pass_skips_its_derivative(device, name, monkeypatch):
    """It is traced on arguments that share their memory, and before its ops have shortcuts of their own."""

    def gradients(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        y = function(*leaves)
        return torch.autograd.grad(y, leaves, pattern(y))

    ours, theirs, tensors = layers(device)[name]
    tensors = [*tensors, device.randn(8, dtype=FP32)] if name == "conv2d" else tensors
    forget_plans()
    ours(*(x.detach().requires_grad_() for x in tensors))
    gradients(ours, [tensors[0]] * 3 if name == "attention" else tensors)
    monkeypatch.setattr(registry.find_op("gemm" if name == "linear" else name), "derivative", None)
    tensors = [torch.randn_like(x) for x in tensors]
    torch.testing.assert_close(gradients(ours, tensors), gradients(theirs, tensors), rtol=0.02, atol=0.05)


def test_a_repeated_backward_pass_sees_what_has_changed(device):
    """Its gradient's layout, what a hook gives back, a second derivative, a write to a saved tensor."""
    x, weight = (device.randn(8, 8, dtype=FP32, requires_grad=True) for _ in range(2))
    grad = device.randn(8, 8, dtype=FP32)

    def results(linear):
        found = [torch.autograd.grad(linear(x, weight), (x, weight), one) for one in (grad, grad, grad, grad.T)]
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved.T.contiguous().T):
            found.append(torch.autograd.grad(linear(x, weight), (x, weight), grad))
        (x_grad,) = torch.autograd.grad(linear(x, weight), x, grad, create_graph=True)
        return found, torch.autograd.grad(x_grad, weight, grad)

    torch.testing.assert_close(results(ws.linear), results(functional.linear))
    y = ws.linear(x, weight)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


@pytest.mark.parametrize("double", [lambda x: 2 * x, lambda x: x.mul_(2), lambda x: x.view(-1).mul_(2).view(x.shape)])
def test_a_derivative_with_a_step_that_is_not_logged_runs_each_time(device, double, monkeypatch):
    op = registry.find_op("gelu")
    derivative = op.derivative
    monkeypatch.setattr(op, "derivative", lambda *given: (double(*derivative(*given)),))
    forget_plans()
    for _ in range(4):
        x = device.randn(4, 8, dtype=FP32, requires_grad=True)
        found = [torch.autograd.grad(y, x, x) for y in (ws.gelu(x), 2 * functional.gelu(x))]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    forget_plans()


def test_autocast_copies_a_weight_once_in_a_region_and_keeps_it_no_longer(device):
    x, weight = device.randn(4, 8, requires_grad=True), device.randn(8, 8, dtype=FP32, requires_grad=True)
    copies = []

    def note(saved):
        if saved.shape == weight.shape:
            copies.append(saved.untyped_storage())
        return saved.detach()

    with torch.autocast(device.place, BF16), torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        results = [ws.linear(x, weight) for _ in range(5)]
    assert (len(copies), len({one.data_ptr() for one in copies})) == (5, 1)
    weight.data.mul_(2)  # which no version counter sees
    with torch.autocast(device.place, BF16):
        assert torch.equal(ws.linear(x, weight), 2 * results[0])
    copy = weakref.ref(copies[0])
    copies.clear()
    results.clear()
    assert copy() is None


def test_the_cast_weights_are_recomputed_under_checkpointing(device):
    x, weight = (device.randn(8, 8, dtype=FP32, requires_grad=True) for _ in range(2))

    def twice(x):
        return ws.linear(ws.linear(x, weight), weight)

    with torch.autocast(device.place, BF16):
        results = [checkpoint(twice, x, use_reentrant=False), twice(x)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in results))


def test_a_training_loop_inside_one_autocast_region_sees_each_step(device):
    x, weight = device.randn(4, 8), device.randn(8, 8, dtype=FP32, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=1.0, fused=True)
    with torch.autocast(device.place, BF16):
        for _ in range(3):
            y = ws.linear(x, weight)
            assert torch.equal(y, ws.linear(x, weight.detach()))
            y.sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def test_autocast_sees_a_weight_that_was_moved_or_is_a_view(device):
    x, flat = device.randn(4, 8), device.randn(64, dtype=FP32)
    view, moved = flat.view(8, 8).requires_grad_(), device.randn(8, 8, dtype=FP32, requires_grad=True)
    with torch.autocast(device.place, BF16):
        doubled = [2 * ws.linear(x, weight) for weight in (view, moved)]
        flat.data.mul_(2)
        moved.data = 2 * moved.data
        torch.testing.assert_close([ws.linear(x, weight) for weight in (view, moved)], doubled, rtol=0, atol=0)


def test_autocast_names_a_weight_on_another_device():
    weight = torch.ones(8, 8, device="meta", requires_grad=True)
    with torch.autocast("cpu", BF16), pytest.raises(ValueError, match="weight is on meta"):
        ws.linear(torch.ones(4, 8), weight)


def test_autocast_works_where_saved_tensor_hooks_are_forbidden(device):
    x, weight = device.randn(4, 8), device.randn(8, 8, dtype=FP32, requires_grad=True)
    with torch.autocast(device.place, BF16), torch.autograd.graph.disable_saved_tensors_hooks("forbidden"):
        assert torch.equal(ws.linear(x, weight), ws.linear(x, weight.detach()))


@pytest.mark.gpu
def test_a_cuda_graph_casts_the_weight_at_each_replay():
    x, weight = torch.randn(64, 64, device="cuda"), torch.randn(64, 64, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.autocast("cuda", BF16):
            before = ws.linear(x, weight)
            with torch.cuda.graph(graph):
                y = ws.linear(x, weight)
        weight.mul_(2)
    graph.replay()
    assert torch.equal(y, 2 * before)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function in (functional.linear, functional.gelu) else result


@pytest.mark.filterwarnings("ignore::warpsmith.FallbackWarning")
def test_a_subclass_gets_pytorchs_function(place, fallback_allowed):
    ones = torch.ones(2, 8, device=place)
    assert ws.linear(ones, ones.as_subclass(Doubling)).unique().tolist() == [16]
    assert torch.equal(ws.gelu(ones.as_subclass(Doubling)), 2 * functional.gelu(ones))
    with ws.emulate(), pytest.raises(NotImplementedError, match="tensor subclass Doubling"):
        ws.linear(ones, ones.as_subclass(Doubling))


@pytest.mark.filterwarnings("ignore::warpsmith.FallbackWarning")
def test_a_dtensor_gets_its_result(fallback_allowed, monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setattr("warpsmith.runtime.dispatch.mode.emulating", True)  # as on a GPU, the kernels are asked first
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        x, weight = CPU.randn(4, 8), CPU.randn(8, 8)
        mesh = init_device_mesh("cpu", (1,))
        y = ws.linear(distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(weight, mesh))
        y = ws.gelu(ws.rms_norm(y, (8,))).full_tensor()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(y, functional.gelu(functional.rms_norm(x @ weight.T, (8,))))


def counted(function, *tensors):
    leaves = [
        x.detach().requires_grad_() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in tensors
    ]
    with FlopCounterMode(display=False) as counter:
        y = function(*leaves)
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops() - forward


def test_flop_counter_sees_every_product(device):
    assert counted(ws.linear, device.randn(8, 32), device.randn(16, 32)) == (8192, 2 * 8192)
    ours, theirs, tensors = layers(device)["conv2d"]
    assert counted(ours, *tensors) == counted(theirs, *tensors)
    one = 2 * 2 * 20 * 20 * 16
    assert counted(ws.attention, *layers(device)["attention"][2]) == (2 * one, 5 * one)
    x, weight, labels = device.randn(8, 32), device.randn(16, 32), torch.arange(8, device=device.place)
    assert counted(ws.linear_cross_entropy, x, weight, labels) == (8192, 2 * 8192)
    assert counted(ws.grouped_gemm, x, weight.T[None], labels[-1:] + 1) == (8192, 2 * 8192)
    for packed in (ws.quantize(weight, "int8"), ws.sparsify(weight, prune=True)):
        assert counted(ws.linear, x, packed) == (8192, 8192)


def test_explain_lists_the_copies_that_come_before_the_plan(device):
    for name, argument in (("attention", "query"), ("conv2d", "input")):
        function, _, tensors = layers(device)[name]
        with torch.autocast(device.place, BF16):
            assert f"{argument}, to torch.bfloat16 for autocast" in ws.explain(function, *tensors).copies
    weight, x = ws.quantize(device.randn(16, 32), "int8"), device.randn(3, 4, 32)
    assert "x, to space its rows evenly" in ws.explain(ws.linear, x.transpose(0, 1), weight).copies
    assert not ws.explain(ws.linear, x, weight).copies


def test_any_kernel_that_writes_all_the_results_has_a_gradient(device):
    x = device.randn(4, 64, dtype=FP32, requires_grad=True)
    results = [ws.softmax(x, -1, kernel="lesson/online"), x.softmax(-1)]
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in results))
    image, weight = device.randn(1, 3, 8, 8, requires_grad=True), device.randn(8, 3, 3, 3)
    results = [ws.conv2d(image, weight, kernel="stem"), ws.conv2d(image, weight)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), image) for y in results))
    q = device.randn(1, 1, 64, 64, dtype=torch.float16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="does not keep what the backward pass needs"):
        ws.attention(q, q, q, kernel="lesson/naive")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activations_record_agrees_with_itself_and_the_kernels(device, name):
    activation, x = ACTIVATIONS[name], device.randn(8, 8, dtype=FP32, requires_grad=True)
    y = activation.in_pytorch(x)
    for ours in (activation.unfused(x), ws.linear(x, torch.eye(8, device=device.place), activation=name)):
        torch.testing.assert_close(ours, y)
    derivative = activation.derivative(x, y if activation.reads_output else x)
    torch.testing.assert_close(derivative, torch.autograd.grad(y, x, x)[0])
    assert name in binding.ACTIVATIONS


@pytest.mark.parametrize("op", ["gemm", "rms_norm", "attention", "conv2d"])
def test_the_timed_training_steps_do_pytorchs_work(op):
    spec = registry.find_spec(op)
    (case,) = spec.suites["call-training"].cases
    layer, function = spec.as_layer(spec.make(spec.shrink(case), torch.device("cpu")))
    for autocast in (False, True):
        found = []
        for call in (layer, layer._replace(function=function)):
            torch.manual_seed(0)
            found.append(training_step(call, autocast)())
        torch.testing.assert_close(*found, rtol=0.05, atol=0.2)


def test_an_operator_repeats_its_plan_with_new_tensors_and_scalars(device):
    """As a compiled graph calls it. A result that is absent is an empty tensor each time."""
    for eps, wants_weight in ((1e-6, True), (0.5, True), (0.5, False), (2.0, False)):
        grad, x, weight = (torch.randn(shape, device=device.place) for shape in ((5, 24), (5, 24), (24,)))
        found = torch.ops.warpsmith.rms_norm_backward(grad, None, x, weight, eps, 1, wants_weight, False, None)
        leaves = (x.requires_grad_(), weight.requires_grad_())
        expected = torch.autograd.grad(torch.nn.functional.rms_norm(x, (24,), weight, eps), leaves, grad)
        torch.testing.assert_close(found, (expected[0], expected[1] if wants_weight else x.new_empty(0)))
