"""Inputs that have broken other kernel libraries."""

import pytest
import torch
from support import BF16, FP16, FP32, VIEWS, Target, assert_product

import warpsmith as ws
from warpsmith.lab.correctness.checker import same_bits
from warpsmith.ops.elementwise.activations import ACTIVATIONS


@pytest.mark.parametrize("view", VIEWS)
def test_views(target, view):
    a, b, c = (VIEWS[view](target, *shape) for shape in [(40, 56), (56, 48), (40, 48)])
    bias = VIEWS[view](target, 1, 48)[0]
    assert_product(target.gemm(a, b, c=c, beta=1, bias=bias), a, b, c=c, beta=1, bias=bias)


def test_the_same_shape_at_another_alignment(device):
    buffer, b = device.randn(64 * 256 + 8), device.randn(256, 64)
    for offset in (0, 1, 8, 4):
        device.check(buffer[offset : offset + 64 * 256].view(64, 256), b)


def test_dimensions_of_one_with_odd_strides(target):
    data = target.randn(4096)
    target.check(data.as_strided((1, 1, 64), (7, 13, 1)), data.as_strided((64, 1), (1, 3)))
    target.check(data.as_strided((24, 1), (8, 5)), data.as_strided((1, 32), (3, 1)))


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 8), (8, 5)),
        ((4, 8), (8, 0)),
        ((4, 0), (0, 5)),
        ((0, 4, 8), (8, 5)),
        ((0, 4, 8), (0, 8, 5)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_empty_dimensions(device, shapes):
    ours = [device.randn(*shape, requires_grad=True) for shape in shapes]
    ours.append(device.randn(shapes[1][-1] if len(shapes[1]) > 1 else 1, requires_grad=True))
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    result = ws.gemm(ours[0], ours[1], bias=ours[2])
    expected = theirs[0] @ theirs[1] + theirs[2].squeeze()
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    result.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs], rtol=0, atol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("reach", [2**31, 2**32])
@pytest.mark.huge
def test_offsets_beyond_32_bits(target, reach):
    memory = torch.empty(reach + 2**20, dtype=target.dtype, device=target.place)  # only the pages in use are touched
    a, b, out = (memory.as_strided((17, 32), (reach // 16, 1), 64 * i) for i in range(3))
    a.normal_(), b.normal_()
    target.check(a, b.T)
    target.check(a.T, b)
    target.check(a[:, None], b[:, :, None])
    left, right = target.factors(17, 32, 24)
    target.check(left, right, out=out)


@pytest.mark.heavy
@pytest.mark.huge
def test_dense_matrices_beyond_32_bits(gpu):
    a, b = gpu.randn(2**24 + 200, 256), gpu.randn(256, 256)
    assert_product(gpu.gemm(a, b)[-300:], a[-300:], b)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.huge
def test_a_side_beyond_31_bits():
    a = torch.zeros(2**31 + 100, dtype=FP16, device="cuda")
    a[-3:] = 2
    assert ws.gemm(a, a).item() == 12
    assert ws.gemm(a[:, None], a[-1:])[-4:].tolist() == [0, 4, 4, 4]


def test_a_batch_above_65535(gpu):
    gpu.check(gpu.randn(70000, 3, 8), gpu.randn(70000, 8, 8))


@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_sizes_off_the_tile(target, layout):
    target.check(*target.factors(35, 79, 19, layout))


@pytest.mark.parametrize("width", [896, 2304, 3584, 50257])
def test_real_widths(target, width):
    rows = 3 if target.place == "cpu" else 300
    target = target.using("tile_n=256,tile_k=256") if target.place == "cpu" else target
    target.check(*target.factors(rows, width, 16, "nt"))
    target.check(*target.factors(rows, 16, width, "nn"))


def test_nan_beside_the_operands_is_not_read(target):
    def island(rows, cols):
        sea = torch.full((rows + 16, 96), torch.nan, dtype=target.dtype, device=target.place)
        return sea[8 : 8 + rows, 8 : 8 + cols].normal_()

    assert target.gemm(island(35, 19), island(19, 79)).isfinite().all()


def test_beta_zero_ignores_nan_in_c_and_out(target):
    a, b = target.factors(40, 48, 56)
    nan = torch.full((40, 48), torch.nan, dtype=target.dtype, device=target.place)
    assert_product(target.gemm(a, b, c=nan, beta=0), a, b)
    assert_product(target.gemm(a, b, c=nan, beta=0, out=nan), a, b)


@pytest.mark.parametrize("size", [48, 512])
def test_float32_keeps_every_bit_unless_asked_not_to(device, size):
    size = min(size, 128) if device.place == "cpu" else size
    a = torch.full((size, size), 1 + 2**-12, device=device.place)
    identity = torch.eye(size, device=device.place)
    assert torch.equal(ws.gemm(a, identity), a)
    assert torch.equal(ws.gemm(a, identity, precision="tf32"), a) == (device.arch < 80)  # which has no tf32


def test_out_that_overlaps_an_operand_is_refused(device):
    a, b = device.factors(32, 32, 32)
    before = a.clone()
    ws.gemm(a, b, out=torch.empty_like(a))  # so that the plan is cached
    for options, name in [({"out": a}, "a"), ({"out": b.T}, "b")]:
        with pytest.raises(ValueError, match=f"out shares memory with {name}"):
            ws.gemm(a, b, **options)
    with pytest.raises(ValueError, match="out shares memory with c"):
        ws.gemm(b, b, c=a.T, beta=1, out=a)
    with pytest.raises(ValueError, match="its elements overlap"):
        ws.gemm(a, b, out=device.randn(32).expand(32, 32))
    assert torch.equal(a, before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_activations_of_the_largest_values(target, activation, dtype):
    largest = torch.finfo(dtype).max
    values = [largest, -largest, largest**0.5, -(largest**0.5), 100, -100, 0, 1]
    bias = torch.tensor(values, dtype=dtype, device=target.place, requires_grad=True)
    zeros = torch.zeros(8, 8, dtype=dtype, device=target.place)
    result = target.gemm(zeros, zeros, bias=bias, activation=activation)
    assert_product(result, zeros, zeros, bias=bias, activation=activation)
    result[0].backward(torch.ones_like(bias))
    assert bias.grad[:6].tolist() == [1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("shape", [(300, 520, 264), (24, 40, 8192)], ids=["whole", "split"])
def test_the_same_bits_every_time(gpu, shape):
    a, b = gpu.factors(*shape)
    first = gpu.gemm(a, b)
    assert same_bits(torch.stack([gpu.gemm(a, b) for _ in range(1000)]), first.expand(1000, -1, -1))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (256, 256, 16384), (16, 4096, 512)], ids=str)
def test_an_aligned_product_allocates_only_its_output_and_partial_sums(shape):
    a, b = Target("cuda").factors(*shape, "nt")
    config = ws.explain(ws.gemm, a, b).config
    slices = config["split_k"] if config.get("join", "kernel") == "kernel" else 1  # a cluster needs no workspace
    partial_sums = slices * shape[0] * shape[1] * FP32.itemsize if slices > 1 else 0
    ws.gemm(a, b)  # a first call allocates its output twice, one after the other
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    result = ws.gemm(a, b)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before == result.nbytes + partial_sums
