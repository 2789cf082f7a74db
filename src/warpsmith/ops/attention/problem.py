"""Any attention problem in one form: tensors as [batch, head, token, channel], and the arguments that kernels share."""

import math
from typing import Any

import torch

from warpsmith.ops._layout.mapping import add_dense_copy
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops._layout.walk import ABSENT, scratch
from warpsmith.ops.attention import dropout, leftovers_kernel, statistics
from warpsmith.ops.attention.choose import has_window
from warpsmith.ops.attention.heads import Heads
from warpsmith.ops.attention.lines import PADDING, line_strides
from warpsmith.ops.attention.order import Order, make_order
from warpsmith.ops.attention.scoring import Mask, Scoring
from warpsmith.ops.attention.statistics import Softmax, Statistics
from warpsmith.primitives.masking import Batch, Pairs
from warpsmith.runtime.arguments import ALIGNMENT, Const, Int, Pointer, Scalar
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_ROWS = ("q", "k", "v", "grad", "out", "q_grad", "k_grad", "v_grad", "peak_and_total")
_NUMBERS = ("lse", "lse_grad")


class Workload:
    """`queries` and `keys` are the most that one sequence has."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.given: dict[str, Any] = {name: x for name, x in problem.tensors + problem.results if x}
        self.is_packed = "q_offsets" in self.given
        for name in self.given.keys() & {*_ROWS, *_NUMBERS}:
            x = self.given[name]
            x = x.unsqueeze(len(x.shape)) if name in _NUMBERS else x
            if self.is_packed:
                (tokens, heads, width), (token, head, channel) = x.shape, x.strides
                x = x._replace(shape=(1, heads, tokens, width), strides=(0, head, token, channel))
            self.given[name] = x

        self.sequences, self.heads, self.queries, self.d = self.given["q"].shape
        _, self.kv_heads, self.keys, self.dv = self.given["v"].shape
        self.dtype, self.group = self.given["q"].dtype, self.heads // max(1, self.kv_heads)
        if table := self.given.get("page_table"):
            self.keys *= table.shape[1]
        self.tokens = (self.queries, self.keys)
        if self.is_packed:
            self.sequences = self.given["q_offsets"].shape[0] - 1
            self.queries, self.keys = min(self.queries, problem.max_q), min(self.keys, problem.max_k)

    @property
    def is_uneven(self) -> bool:
        """Whether its tiles may differ in cost."""
        has_tensors = bool(self.given.keys() & {"q_offsets", "key_range", "mask"})
        return has_tensors or self.problem.is_causal or has_window(self.problem)

    def copy(self, plan: Plan, name: str, why: str) -> None:
        self.given[name] = add_dense_copy(plan, self.given[name], f"{name}, {why}")

    def heads_of(self, plan: Plan, name: str) -> Any:
        if name not in self.given:
            return ABSENT
        if self.given[name].strides[3] != 1 and self.given[name].shape[3] > 1 and 0 not in self.given[name].shape:
            self.copy(plan, name, "to make its channels contiguous")
        x = self.given[name]
        if name in (*_NUMBERS, "peak_and_total"):
            # No load of these is a vector. Their strides follow the length, so a promise would only add compiles.
            strides = [Int(stride, wide=True) for stride in x.strides[:3]]
            padded = x.shape[3]
        else:
            strides = [_stride(x, dim) for dim in range(3)]
            padded = max(16, power_of_two(x.shape[3]))
        return Heads._make((x.pointer, *strides, Const(x.shape[3]), Const(padded)))

    def softmax(self, plan: Plan) -> Softmax:
        sinks: Any = ABSENT
        if (x := self.given.get("sinks")) is not None:
            sinks = Heads(Pointer(x.slot, x.dtype), ABSENT, Int(x.strides[0], wide=True), ABSENT, ABSENT, ABSENT)
        return Softmax(self.heads_of(plan, "lse"), self.heads_of(plan, "peak_and_total"), sinks)

    def pending_scale(self) -> Scalar:
        """As `scoring.pending_scale`, for the kernels that see no scores."""
        return self.problem.scale if self.problem.folds else Scalar(None)

    def batch(self) -> Batch:
        def pairs(name: str) -> Any:
            if (x := self.given.get(name)) is None:
                return ABSENT
            gap = x.strides[-1] if name != "lengths" else 0
            return Pairs(Pointer(x.slot, x.dtype), Int(x.strides[0], wide=True), Int(gap, wide=True))

        far = sum(self.tokens)
        left, right = (far if side is None else min(side, far) for side in (self.problem.left, self.problem.right))
        right = 0 if self.problem.is_causal else right
        return Batch._make((*self.tokens, *map(pairs, ("q_offsets", "k_offsets", "lengths", "key_range")), left, right))

    def mask(self, name: str) -> Any:
        if (x := self.given.get(name)) is None:
            return ABSENT
        queries, keys = x.shape[2:] if name == "mask_grad" else (self.queries, self.keys)
        key = Const(1) if x.strides[3] == 1 else _stride(x, 3)
        return Mask(x.pointer, _stride(x, 0), _stride(x, 1), _stride(x, 2), key, queries, Int(keys, _vector(x, keys)))

    def add_scoring(self, plan: Plan) -> Scoring:
        problem = self.problem
        softcap = problem.softcap if problem.caps else ABSENT
        return Scoring(problem.scale, softcap, self.mask("mask"), self._add_dropout(plan), Const(problem.folds))

    def _add_dropout(self, plan: Plan) -> Any:
        if "seed" not in self.given:
            return ABSENT
        head, batch = self.lines()
        count = self.heads * head + PADDING * ceil_div(self.tokens[1], PADDING)
        words = scratch(plan, torch.int32, (count,)).pointer
        arguments = (self.given["seed"].pointer, words, Int(count, PADDING, wide=True))
        add_launch(plan, dropout.attention_draw, 4, (ceil_div(count, dropout.WORDS.value), 1, 1), arguments)
        offsets = (Int(value, PADDING, wide=True) for value in (self.heads * head, head, batch))
        return dropout.Dropout(self.problem.dropout_p, words, *offsets)

    def query_order(self, device: Device, rows: int) -> Order:
        """Under a window, a key must outlive only the window before it, and the queries and keys that go by."""
        left, right = self.problem.left, 0 if self.problem.is_causal else self.problem.right
        window = self.keys if left is None or right is None else max(0, left + right) + rows
        section = self._fitting(device, min(self.keys, (2 + self.group) * window) * (self.d + self.dv)) * self.group
        return make_order(self.sequences, self.heads, self.group, ceil_div(self.queries, rows), max(1, section))

    def key_order(self, device: Device, keys: int, shares: int = 1, least_section: int = 1) -> Order:
        """Over the heads of the keys, or over `shares` heads for each of those."""
        queries = self.group // shares * self.queries
        section = max(least_section, self._fitting(device, queries * (3 * self.d + self.dv)))  # dQ is float32
        return make_order(self.sequences, self.kv_heads * shares, shares, ceil_div(self.keys, keys), section)

    def _fitting(self, device: Device, elements: int) -> int:
        return max(1, self.is_uneven * device.l2_bytes * 2 // 3 // max(1, elements * self.dtype.itemsize))

    def lines(self) -> tuple[int, int]:
        return line_strides(self.sequences, self.tokens[0], self.is_packed)

    def is_mostly_padding(self, dq_width: int) -> bool:
        """Whether a float32 accumulator for dQ of this width would have more elements than the three gradients."""
        gradients = sum(math.prod(x.shape) for x in self.problem.operands("q k v"))
        return self.heads * self.lines()[0] * dq_width > gradients

    def add_statistics(
        self, plan: Plan, with_flags: bool = False, dq_width: int = 0, with_turns: bool = False
    ) -> tuple[Statistics, Any]:
        """Also returns dQ's float32 accumulator, zeroed, if it has a width. The sinks' gradient is made here too."""
        (head, batch), rows = self.lines(), statistics.ROWS.value
        lines = self.heads * head
        order = make_order(self.sequences, self.heads, self.group, ceil_div(self.queries, PADDING) * PADDING // rows)

        def buffer(count: int, dtype: torch.dtype = torch.float32, is_wanted: bool = True) -> Any:
            return scratch(plan, dtype, (count,)).pointer if is_wanted else ABSENT

        flags, turns = buffer(lines // rows, torch.int8, with_flags), buffer(lines // rows, torch.int32, with_turns)
        strides = (Int(head, PADDING, wide=True), Int(batch, PADDING, wide=True))
        found = Statistics(buffer(lines), buffer(lines), buffer(lines), flags, turns, *strides)
        dq_acc = buffer(lines * dq_width, is_wanted=dq_width > 0)
        sink_grads = buffer(order.count, is_wanted="sinks" in self.given)
        grad, out, lse_grad = (self.heads_of(plan, name) for name in ("grad", "out", "lse_grad"))
        tensors = (grad, out, self.softmax(plan), lse_grad, found, dq_acc, sink_grads)
        arguments = (*tensors, self.batch(), order, self.pending_scale(), Const(dq_width))
        add_launch(plan, statistics.attention_statistics, 8, (order.count, 1, 1), arguments)
        if "sinks" in self.given:
            summing = (sink_grads, self.sequences * order.tiles, self.given["sinks_grad"].pointer)
            add_launch(plan, statistics.attention_sink_grad, 4, (self.heads, 1, 1), summing)
        return found, dq_acc

    def add_leftovers(self, plan: Plan) -> None:
        outputs = self.problem.results[: len(self.problem.op.outputs)]
        for name in (name for name, result in outputs if result and self.is_packed and name != "sinks_grad"):
            of_keys = name in ("k_grad", "v_grad")
            sizes = (self.sequences, self.given[name].shape[1], (self.queries, self.keys))
            arguments = (self.heads_of(plan, name), self.batch(), *sizes, Const(of_keys), Const(name == "lse"))
            blocks = ceil_div(self.tokens[of_keys], leftovers_kernel.ROWS.value)
            add_launch(plan, leftovers_kernel.attention_leftovers, 4, (blocks, 1, 1), arguments)


def _vector(x: Operand, value: int) -> int:
    vector = ALIGNMENT // x.dtype.itemsize
    return 1 if value % vector else vector


def _stride(x: Operand, dim: int) -> Int:
    return Int(x.strides[dim], _vector(x, x.strides[dim]), wide=True)
