"""TMA and WMMA, whose work shows only in memory. The emulator and a GPU must each give exactly what PyTorch does."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from warpsmith.runtime.arguments import Pointer, TensorMap
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.cuda.source import Parameter
from warpsmith.runtime.device import SMALL_H100, device_at
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import KernelFault, Launch

WORDS = 1024  # of the tile in shared memory
TMA = f"""#include <warpsmith/cluster.cuh>
#include <warpsmith/tma.cuh>
using namespace warpsmith;
struct alignas(64) Map {{ uint64_t opaque[16]; }};
__global__ void %s kernel(%s x, int* words) {{
  __shared__ alignas(1024) int tile[{WORDS}];
  __shared__ Barrier full;
  const uint32_t at = shared_address(tile), barrier = shared_address(&full);
  words += blockIdx.x * {WORDS};
  for (int i = threadIdx.x; i < {WORDS}; i += 32) tile[i] = words[i];
  if (threadIdx.x == 0) full.init(1);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  %s
  for (int i = threadIdx.x; i < {WORDS}; i += 32) words[i] = tile[i];
}}"""
MAP = "const __grid_constant__ Map"
TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"
REDUCTIONS = {
    "": lambda _, new: new,
    ".add": torch.add,
    ".min": torch.minimum,
    ".max": torch.maximum,
    ".xor": torch.bitwise_xor,
}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and device_at(0).arch != 90:
        pytest.skip("needs sm_90")
    return SMALL_H100 if request.param == "cpu" else device_at(0)


def launch(text, device, tensors, box=None, blocks=1):
    """Runs blocks of one warp on copies of the tensors, and returns those. With a box, the first is a tensor map."""
    arguments = [Pointer(slot, one.dtype) for slot, one in enumerate(tensors)]
    if box:
        arguments[0] = TensorMap(0, tensors[0].dtype, tuple(tensors[0].shape), tensors[0].stride(), box)
    parameters = tuple(Parameter(f"tensor {slot}", "pointer", "int") for slot in range(len(tensors)))
    program = CudaProgram(text, Path("/tiles.cu"), "kernel", parameters)
    plan = Plan(device, len(tensors))
    plan.launches.append(Launch(program, (blocks, 1, 1), tuple(arguments), False, (32, 1, 1), 0))
    copies = tuple(one.to(device.place, copy=True) for one in tensors)
    plan.load()(copies)
    return [one.cpu() for one in copies]


def numbers(*shape, seed=0):
    return torch.randint(1, 2**30, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(seed))


def set_swizzle(swizzle, monkeypatch):
    """Whatever the box's width."""
    monkeypatch.setattr(TensorMap, "swizzle", swizzle)


def places(shape, box, corner, swizzle):
    """For each element of the box: its word of the tile, whether it is inside the tensor, and its index if so."""
    indexes = torch.tensor(list(itertools.product(*map(range, box)))) + torch.tensor(corner)
    is_inside = ((indexes >= 0) & (indexes < torch.tensor(shape))).all(1)
    word = torch.arange(len(indexes))
    return word ^ (word // 32 % 2**swizzle * 4), is_inside, tuple(indexes[is_inside].T)


def coordinates(corner):
    return "{" + ", ".join(map(str, reversed(corner))) + "}"


def load(box, corner, more="", mask=""):
    opcode = f"cp.async.bulk.tensor.{len(box)}d.{TO_SHARED}{more}"
    operands = '"r"(at), "l"(&x), "r"(barrier), "h"(uint16_t(3))'
    return f'asm volatile("{opcode} [%0], [%1, {coordinates(corner)}], [%2]{mask};" :: {operands} : "memory");'


def store(opcode, operands, source):
    finish = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    return f'if (threadIdx.x == 0) asm volatile("{opcode} {operands}; {finish}" :: "l"({source}), "r"(at) : "memory");'


def loaded(x, words, box, corner, swizzle):
    word, is_inside, index = places(x.shape, box, corner, swizzle)
    expected = words.clone()
    expected[..., word] = 0
    expected[..., word[is_inside]] = x[index]
    return expected


@pytest.mark.parametrize(
    ("shape", "box", "corner", "swizzle"),
    [
        ((20, 40), (16, 12), (-3, -4), 0),
        ((20, 40), (16, 8), (9, 36), 1),
        ((20, 40), (16, 16), (9, 28), 2),
        ((20, 40), (16, 32), (-3, 12), 3),
        ((3, 20, 40), (2, 8, 32), (2, 15, 4), 3),
        ((2, 3, 2, 5, 8), (2, 2, 2, 4, 8), (0, 2, -1, 3, 4), 0),
    ],
    ids=str,
)
def test_a_box_is_loaded_swizzled_with_zeros_beyond_the_tensor(shape, box, corner, swizzle, device, monkeypatch):
    set_swizzle(swizzle, monkeypatch)
    body = f"if (threadIdx.x == 0) {{ full.expect({4 * math.prod(box)}); {load(box, corner)} }} full.wait(0);"
    x, words = numbers(*shape), numbers(WORDS, seed=1)
    _, tile = launch(TMA % ("", MAP, body), device, (x, words), box)
    assert torch.equal(tile, loaded(x, words, box, corner, swizzle))


def test_a_multicast_reaches_both_blocks(device):
    box, corner = (16, 32), (9, 4)
    body = f"""if (threadIdx.x == 0) full.expect({4 * math.prod(box)});
    cluster_sync();
    if (threadIdx.x == 0 && blockIdx.x == 0) {load(box, corner, ".multicast::cluster", ", %3")}
    full.wait(0);
    cluster_sync();"""
    x, words = numbers(20, 40), numbers(2, WORDS, seed=1)
    _, tiles = launch(TMA % ("__cluster_dims__(2)", MAP, body), device, (x, words), box, blocks=2)
    assert torch.equal(tiles, loaded(x, words, box, corner, 3))


@pytest.mark.parametrize(("reduction", "swizzle"), [("", 3), ("", 1), (".add", 3), (".min", 2), (".max", 0)])
def test_a_box_is_stored_or_reduced_up_to_the_tensors_edge(reduction, swizzle, device, monkeypatch):
    set_swizzle(swizzle, monkeypatch)
    box, corner = (16, 4 << swizzle), (9, 36)
    opcode = f"cp{'.reduce' if reduction else ''}.async.bulk.tensor.2d.global.shared::cta{reduction}.bulk_group"
    x, words = numbers(20, 40), numbers(WORDS, seed=1)
    body = store(opcode, f"[%0, {coordinates(corner)}], [%1]", "&x")
    stored, _ = launch(TMA % ("", MAP, body), device, (x, words), box)
    word, is_inside, index = places(x.shape, box, corner, swizzle)
    x[index] = REDUCTIONS[reduction](x[index], words[word[is_inside]])
    assert torch.equal(stored, x)


def test_a_store_may_not_begin_before_the_tensor():
    body = store("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group", "[%0, {0, -1}], [%1]", "&x")
    with pytest.raises(KernelFault, match="gives a TMA store a negative coordinate"):
        launch(TMA % ("", MAP, body), SMALL_H100, (numbers(20, 40), numbers(WORDS)), (16, 32))


def test_contiguous_bytes_are_loaded(device):
    body = "if (threadIdx.x == 0) full.expect(sizeof(tile)), bulk_load(tile, x + 4, full); full.wait(0);"
    x = numbers(WORDS + 8)
    _, tile = launch(TMA % ("", "int*", body), device, (x, numbers(WORDS, seed=1)))
    assert torch.equal(tile, x[4:-4])


@pytest.mark.parametrize(("reduction", "kind"), [("", ""), (".add", ".s32"), (".xor", ".b32")])
def test_contiguous_bytes_are_stored_or_reduced(reduction, kind, device):
    opcode = f"cp{'.reduce' if reduction else ''}.async.bulk.global.shared::cta.bulk_group{reduction}{kind}"
    x, words = numbers(64), numbers(WORDS, seed=1)
    stored, _ = launch(TMA % ("", "int*", store(opcode, "[%0], [%1], 208", "x + 4")), device, (x, words))
    x[4:56] = REDUCTIONS[reduction](x[4:56], words[:52])
    assert torch.equal(stored, x)


# Each matrix lies in the corner of one of 32 x 32.
WMMA = """#include <warpsmith/wmma.cuh>
using namespace nvcuda::wmma;
using Factor = %s; using Stored = %s; using Sum = %s;
template <int M, int N, int K, typename LayoutA, typename LayoutB, layout_t LAYOUT>
__device__ void product(const Stored* a, const Stored* b, const Sum* c, Sum* d) {
  fragment<matrix_a, M, N, K, Factor, LayoutA> left;
  fragment<matrix_b, M, N, K, Factor, LayoutB> right;
  fragment<accumulator, M, N, K, Sum> sums;
  load_matrix_sync(left, a, 32), load_matrix_sync(right, b, 32), load_matrix_sync(sums, c, 32, LAYOUT);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(d, sums, 32, LAYOUT);
}
__global__ void kernel(const Stored* a, const Stored* b, const Sum* c, Sum* d) { %s }"""
SHAPES = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]
LAYOUTS = [("row", "col", "row"), ("col", "row", "col"), ("row", "row", "col"), ("col", "col", "row")]
SPELLINGS = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float32: "float", torch.float64: "double"}
SPELLINGS |= {torch.int8: "signed char", torch.uint8: "unsigned char", torch.int32: "int"}


@pytest.mark.parametrize(
    ("dtype", "sum_dtype", "shapes"),
    [
        (torch.float16, torch.float32, SHAPES),
        (torch.float16, torch.float16, SHAPES),
        (torch.bfloat16, torch.float32, SHAPES),
        (torch.int8, torch.int32, SHAPES),
        (torch.uint8, torch.int32, SHAPES),
        (torch.float32, torch.float32, [(16, 16, 8)]),
        (torch.float64, torch.float64, [(8, 8, 4)]),
    ],
    ids=["f16", "f16 sums", "bf16", "s8", "u8", "tf32", "f64"],
)
def test_wmma_in_each_shape_and_layout(dtype, sum_dtype, shapes, device):
    a, b, c = (numbers(3, 32, 32) % 9 - 4).to(dtype)  # small, so that every sum is exact
    cases = list(itertools.product(shapes, LAYOUTS))
    calls = [
        f"product<{m}, {n}, {k}, {of_a}_major, {of_b}_major, mem_{of_c}_major>(a, b, c, d + {1024 * i});"
        for i, ((m, n, k), (of_a, of_b, of_c)) in enumerate(cases)
    ]
    factor = "precision::tf32" if dtype == torch.float32 else SPELLINGS[dtype]
    text = WMMA % (factor, SPELLINGS[dtype], SPELLINGS[sum_dtype], "\n".join(calls))
    *_, results = launch(text, device, (a, b, c.to(sum_dtype), torch.zeros(len(cases), 32, 32, dtype=sum_dtype)))
    for result, ((m, n, k), layouts) in zip(results, cases, strict=True):
        left, right, addend, got = (
            (one if layout == "row" else one.T).double()
            for one, layout in zip((a, b, c, result), (*layouts, layouts[2]), strict=True)
        )
        expected = torch.zeros_like(got)
        expected[:m, :n] = left[:m, :k] @ right[:k, :n] + addend[:m, :n]
        assert torch.equal(got, expected), (m, n, k, layouts)
