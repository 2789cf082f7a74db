"""The checker passes honest results and fails each kind of wrong one."""

import pytest
import torch
from support import BF16, FP16, FP32, GEMM, Target

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, compare
from warpsmith.ops.gemm import reference
from warpsmith.runtime.spec import Call

CPU = Target("cpu")


def fault_of(function, dtype, k=4096, scale=1.0):
    torch.manual_seed(0)
    a, b = CPU.factors(24, 40, k, dtype=dtype)
    a *= scale
    return compare(function(a, b).to(dtype), GEMM.expected(Call(ws.gemm, (a, b), {}))).fault


def loop(a, b, accumulator=FP32, step=1):
    total = torch.zeros(len(a), b.shape[1], dtype=accumulator)
    for k in range(0, len(b), step):
        total += a[:, k : k + step].float() @ b[k : k + step].float()
    return total


def exact(a, b):
    return a.double() @ b.double()


def with_corner(value):
    def function(a, b):
        result = exact(a, b)
        result[-1, -1] = value(result[-1, -1])
        return result

    return function


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("scale", [1e-3, 1, 50])
class TestAtAnyScale:
    def test_a_plain_loop_passes(self, dtype, scale):
        assert fault_of(loop, dtype, scale=scale) is None

    @pytest.mark.parametrize(
        "function",
        [
            lambda a, b: 0 * exact(a, b),
            lambda a, b: exact(a[:, :-1], b[:-1]),
            lambda a, b: loop(a, b, FP16, step=16),
        ],
        ids=["zeros", "last term dropped", "fp16 accumulator"],
    )
    def test_wrong_sums_fail(self, dtype, scale, function):
        assert fault_of(function, dtype, scale=scale).startswith("gave")

    @pytest.mark.parametrize("value", [lambda x: torch.nan, lambda x: torch.inf, lambda x: 1.05 * x])
    def test_one_wrong_element_fails_and_is_named(self, dtype, scale, value):
        assert fault_of(with_corner(value), dtype, scale=scale).partition(" for ")[2].startswith("element (23, 39),")


def test_tf32_fails_where_fp32_was_asked_for():
    assert fault_of(lambda a, b: exact(a.half(), b.half()), FP32)  # fp16 has tf32's ten bits


def test_a_fault_is_placed_across_the_references_chunks(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 200)
    assert "for element (23, 39)" in fault_of(with_corner(lambda x: x + 1), FP32, k=8)


class Given:
    """A spec whose answer is its input."""

    observe = staticmethod(GEMM.observe)
    harness, scales_output = None, False

    def expected(self, call):
        return GEMM.expected(Call(ws.gemm, (call.args[0], torch.eye(8)), {}))


def writes_nothing(x):
    return torch.empty(8, 8)


def clears_its_input(x):
    result = x.clone()
    x.zero_()
    return result


def writes_past_the_end(x):
    out = torch.empty(8, 8).copy_(x)
    out.as_strided((65,), (1,))[64] = 1
    return out


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (writes_nothing, "gave nan for element (0, 0)"),
        (clears_its_input, "changed its input"),
        (writes_past_the_end, "wrote out of bounds, just after a buffer of 256 bytes"),
        (lambda x: x[:, :7], "gave shape"),
    ],
)
def test_memory_faults(kernel, fault):
    assert check(Given(), Call(kernel, (torch.ones(8, 8),), {})).fault.startswith(fault)
