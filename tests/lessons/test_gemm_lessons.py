"""Every GEMM lesson, on the emulator and on a GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, GEMM, GPU_ARCH, Target, assert_product, lessons, route_of

import warpsmith as ws
from warpsmith.runtime import registry
from warpsmith.runtime.device import KNOWN_GPUS
from warpsmith.runtime.spec import Call

HOPPER = lessons("gemm", "gemm_hopper")
# What M, and N and K, must be multiples of. The other lessons take any size.
MULTIPLES = (
    dict.fromkeys(["lesson/vector", "lesson/warp_tiles", "lesson/double_buffer"], (1, 4))
    | dict.fromkeys([*lessons("gemm", "gemm_tensor_cores"), *HOPPER], (1, 8))
    | {"lesson/wmma": (16, 16), "lesson/fp8": (1, 16)}
)


class Lesson:
    def __init__(self, place, name, dtype):
        self.target, self.dtype = Target(place, name), GEMM.dtypes[dtype]
        self.out_dtype = FP16 if dtype == "fp8" else self.dtype
        self.options = {"out_dtype": self.out_dtype, "precision": "tf32" if dtype == "tf32" else "ieee"}
        self.multiples = MULTIPLES.get(name, (1, 1))

    def factors(self, m, n, k):
        """Of the least sizes from these up that it takes."""
        for_m, other = self.multiples
        fp8 = self.dtype.itemsize == 1
        pair = self.target.factors(m + -m % for_m, n + -n % other, k + -k % other, "nt" if fp8 else "nn", FP32)
        return [x.to(self.dtype) for x in pair]

    def check(self, a, b, **options):
        self.target.check(a, b, **self.options, **options)


def every_way(names, places=("cpu", "cuda"), bf16=True):
    return [
        pytest.param(
            Lesson(place, name, dtype), id=f"{place}-{name}-{dtype}", marks=[pytest.mark.gpu] * (place == "cuda")
        )
        for place in places
        for name in names
        for dtype in GEMM.dtypes
        if registry.find_kernel("gemm", name).suits(dtype) and (bf16 or dtype != "bf16")
    ]


@pytest.fixture(autouse=True)
def _prepare(request):
    torch.manual_seed(0)
    lesson = getattr(request.node, "callspec", None) and request.node.callspec.params.get("lesson")
    needs_hopper = lesson and lesson.target.place == "cuda" and lesson.target.kernel in HOPPER
    if needs_hopper and GPU_ARCH != 90:
        pytest.skip("needs sm_90")


@pytest.mark.races
@pytest.mark.parametrize("lesson", every_way(lessons("gemm")))
def test_off_every_tile_with_alpha_and_beta(lesson):
    a, b = lesson.factors(131, 261, 395 if lesson.target.place == "cuda" else 173)
    lesson.check(a, b, alpha=0.5, beta=-2.0, c=lesson.target.randn(len(a), b.shape[1], dtype=lesson.out_dtype))


@pytest.mark.parametrize("lesson", every_way(lessons("gemm"), bf16=False))
@settings(max_examples=6)
@given(m=st.integers(1, 140), n=st.integers(1, 140), k=st.integers(1, 70))
def test_any_size(lesson, m, n, k):
    lesson.check(*lesson.factors(m, n, k))  # onto NaN, which beta = 0 must not read


@pytest.mark.parametrize("lesson", every_way(lessons("gemm"), bf16=False))
def test_an_empty_k_gives_zeros_or_is_refused(lesson):
    if lesson.target.kernel in HOPPER:
        with pytest.raises(NotImplementedError, match=r"TMA|grid"):
            lesson.check(*lesson.factors(16, 16, 0))
    else:
        lesson.check(*lesson.factors(16, 16, 0))
    assert lesson.target.gemm(*lesson.factors(0, 16, 16), **lesson.options).shape == (0, 16)


@pytest.mark.parametrize("lesson", every_way(HOPPER, places=["cuda"], bf16=False))
@pytest.mark.parametrize("shape", [(2304, 2048, 1032), (4480, 3000, 136), (128, 256, 16392), (640, 520, 4104)], ids=str)
def test_many_tiles_for_each_block_and_many_blocks_for_each_tile(lesson, shape):
    a, b = lesson.factors(*shape)
    lesson.check(a, b)
    first, *again = (lesson.target.gemm(a, b, **lesson.options) for _ in range(5))
    assert all(torch.equal(first, one) for one in again)


@pytest.mark.parametrize("name", MULTIPLES)
def test_a_size_that_a_lesson_cannot_take_is_refused_with_the_reason(name):
    dtype = next(dtype for dtype in GEMM.dtypes if registry.find_kernel("gemm", name).suits(dtype))
    call = GEMM.make(GEMM.case((32, 35, 19), dtype), torch.device("meta")).using(name)
    with pytest.raises(NotImplementedError, match=r"multiples? of \d+.*n = 35, k = 19"):
        GEMM.route(call, KNOWN_GPUS[90])


@pytest.mark.parametrize(
    ("name", "dtype", "arch", "reason"),
    [
        ("lesson/cp_async", FP16, 75, r"cp.async needs sm_80 \(T4 is sm_75\)"),
        ("lesson/wmma", BF16, 75, "need sm_80"),
        ("lesson/persistent", FP16, 100, "wgmma needs sm_90"),
        ("lesson/pipeline:tile_n=256,tile_k=64,stages=3", FP16, 86, "147456 bytes of shared memory"),
        ("lesson/naive", FP16, 90, "its a is torch.float32, not torch.float16"),
        ("lesson/wmma", FP32, 90, "precision='tf32'"),
    ],
)
def test_a_gpu_or_dtype_that_a_lesson_cannot_take(name, dtype, arch, reason):
    with pytest.raises(NotImplementedError, match=reason):
        route_of(*Target("meta").factors(64, 64, 64, dtype=dtype), KNOWN_GPUS[arch], kernel=name)


def test_what_lessons_do_not_do_is_refused(device):
    a = device.randn(8, 8, dtype=FP32)
    calls = {
        "no bias or activation": ((a, a), {"activation": "relu"}),
        "not a batch of 2": ((a, a.expand(2, 8, 8).clone()), {}),
        "out must be contiguous": ((a, a), {"out": torch.empty_like(a).T}),
        "the result's dtype": ((a, a), {"c": a.half(), "beta": 1}),
    }
    for reason, (factors, options) in calls.items():
        with pytest.raises(NotImplementedError, match=reason):
            ws.gemm(*factors, kernel="lesson/naive", **options)


def test_a_matrix_beyond_int_indexes_is_refused():
    call = Call(ws.gemm, Target("meta").factors(2**16, 16, 2**15, dtype=FP32), {"kernel": "lesson/naive"})
    with pytest.raises(NotImplementedError, match="a has 2147483648 elements"):
        GEMM.route(call, KNOWN_GPUS[90])


def test_operands_that_are_not_dense_are_copied_and_explain_says_so(device):
    lesson = device._replace(kernel="lesson/vector")
    a, b = lesson.randn(1 + 20 * 12, dtype=FP32)[1:].view(20, 12), lesson.randn(8, 12, dtype=FP32).T
    lesson.check(a, b, c=lesson.randn(8, dtype=FP32), beta=1)
    assert [note[0] for note in ws.explain(ws.gemm, a, b, kernel=lesson.kernel).copies] == ["a", "b"]
    assert ws.explain(ws.gemm, a.clone(), b.contiguous(), kernel=lesson.kernel).copies == ()


def test_accumulating_in_place(device):
    a, b = device.factors(20, 12, 7, dtype=FP32)
    before = device.randn(20, 12, dtype=FP32)
    total = before.clone()
    ws.gemm(a, b, c=total, beta=1, out=total, kernel="lesson/coalesced")
    assert_product(total, a, b, c=before, beta=1)


def test_a_lesson_in_a_model_has_gradients(device):
    x, weight = device.randn(2, 5, 8, dtype=FP32), device.randn(6, 8, dtype=FP32, requires_grad=True)
    ws.linear(x, weight, kernel="lesson/naive").sum().backward()
    torch.testing.assert_close(weight.grad, x.sum((0, 1)).expand(6, 8))
