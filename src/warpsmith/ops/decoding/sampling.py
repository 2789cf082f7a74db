"""The state of the sequences that are being generated, and the launch of `sample.cu`, which moves them on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.ops.decoding.launching import TYPES, cuda_program, is_aligned, launch
from warpsmith.runtime.arguments import ALIGNMENT, Int, Pointer, Struct
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch

FAILED = -(2**63)  # in place of a token, where the logits gave nothing to draw from

_SEEN, _END = 1, 2
_THREADS = 1024


class Settings(NamedTuple):
    """They apply in Transformers' order: the penalty, the temperature, top-k, top-p and min-p."""

    temperature: float = 0.0  # which is greedy
    top_k: float = math.inf
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0  # on the tokens that a sequence has already
    shortest: int = 0  # the first place that may hold an end token
    pad: int = 0  # what a sequence gets once it has ended


class Sequences(NamedTuple):
    """All that changes from one step to the next, but for the cache. It stays at fixed addresses."""

    settings: Tensor
    seeds: Tensor
    marks: Tensor  # (batch, vocabulary): which tokens it has had, and which would end it
    tokens: Tensor  # the newest, which is not yet in the cache
    positions: Tensor  # of that token, for the model
    lengths: Tensor  # how many come before it, padding included
    has_ended: Tensor
    history: Tensor  # (batch, capacity + 1): each new token in its place. The GPU writes it to the host's memory

    @classmethod
    def blank(cls, batch: int, vocabulary: int, capacity: int, place: torch.device) -> "Sequences":
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=place)

        return cls(
            settings=zeros(len(Settings._fields), dtype=torch.float64),
            marks=zeros(batch, vocabulary, dtype=torch.uint8),
            **{name: zeros(batch) for name in ("seeds", "tokens", "positions", "lengths", "has_ended", "history")},
        ).with_capacity(capacity)

    def with_capacity(self, capacity: int) -> "Sequences":
        """With a new history."""
        shape = (len(self.tokens), capacity + 1)
        return self._replace(
            history=torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=self.tokens.is_cuda)
        )

    def start(self, settings: Settings, seen: Tensor, end_tokens: list[int], length: int, positions: Tensor) -> None:
        """For the logits of a prompt's last token, which has these positions, and `length` tokens before it."""
        vocabulary = self.marks.shape[1]
        self.settings.copy_(torch.tensor(settings, dtype=torch.float64, device="cpu"))
        if settings.temperature:
            self.seeds.random_()
        marks = self.marks.new_zeros(len(self.marks), vocabulary + 1)  # the last takes what is no token
        if settings.penalty != 1:
            marks.scatter_(1, seen.long().clamp(max=vocabulary), _SEEN)
        for token in end_tokens:
            marks[:, token if 0 <= token < vocabulary else vocabulary] |= _END
        self.marks.copy_(marks[:, :-1])
        self.positions.copy_(positions)
        self.lengths.fill_(length)
        self.has_ended.zero_()

    def advance(self, logits: Tensor) -> None:
        """Appends a token to each, from logits of shape (batch, vocabulary)."""
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        vector = ALIGNMENT // logits.itemsize
        vector = vector if is_aligned(logits) and logits.shape[1] % vector == 0 else 1
        problem = (logits.dtype, *logits.shape, logits.stride(0), self.history.stride(0), vector)
        launch(plan_sampling, problem, (logits, *self))


def plan_sampling(
    device: Device, dtype: torch.dtype, batch: int, vocabulary: int, pitch: int, history_pitch: int, vector: int
) -> Plan:
    plan = Plan(device, 1 + len(Sequences._fields))
    pointers = (Pointer(slot, torch.uint8) for slot in range(plan.operands))
    arguments = Struct((*pointers, Int(pitch, wide=True), Int(history_pitch, wide=True), vocabulary))
    program = cuda_program("sample", f"{TYPES[dtype]}, {vector}")
    plan.launches.append(Launch(program, (batch, 1, 1), (arguments,), device.has_dependent_launch, (_THREADS, 1, 1)))
    return plan
