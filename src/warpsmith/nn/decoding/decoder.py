"""The memory of one batch of sequences, and the CUDA graph that takes them one token further."""

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.decoding.step import Step
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops.decoding.attending import Cache
from warpsmith.ops.decoding.sampling import Sequences

_KEPT_SHARE = 1 / 128  # of the GPU's memory: a cache up to this size stays, with its graph, for the next call
_USUAL_CAPACITY = 4096
_LEAST_GROWTH = 256
_AHEAD = 2  # steps that the GPU has queued while the host reads an earlier one's tokens

capturing = threading.Lock()  # PyTorch lets no thread draw random numbers during a capture


class Graphs:
    """Captures a model's graphs. Those of one stream never overlap, so their temporaries share one pool of memory.

    With a pool each, every capture would reserve more: PyTorch frees a pool only in `empty_cache`, or once the GPU is
    full and no capture is under way.
    """

    def __init__(self) -> None:
        self.newest: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}  # a pool lasts as long as a graph has it

    def capture(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also synchronise, collect garbage and empty PyTorch's cache, which is far slower."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with capturing, torch.cuda.stream(_stream_for_captures(stream)):
            with contextlib.ExitStack() as cleanup:
                if gc.isenabled():  # a collection could destroy another graph, which no capture allows
                    gc.disable()
                    cleanup.callback(gc.enable)
                pool = self.newest[stream].pool() if stream in self.newest else None
                graph.capture_begin(pool, capture_error_mode="thread_local")
                cleanup.callback(graph.capture_end)
                launch()
            self.newest[stream] = graph
        return graph


@functools.cache
def _stream_for_captures(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, which only graphs that never overlap may share."""
    return torch.cuda.Stream(stream.device)


class Decoder:
    def __init__(self, step: Step, batch: int, place: torch.device, graphs: Graphs) -> None:
        self.step, self.batch, self.place, self.graphs = step, batch, place, graphs
        self.capacity = 0
        self.sequences = Sequences.blank(batch, step.vocabulary, 0, place)
        self.padding = torch.ones(batch, 0, dtype=torch.bool, device=place)
        self.caches: dict[int, Cache] = {}
        self.graph: torch.cuda.CUDAGraph | None = None
        token_bytes = batch * sum(2 * one.heads * one.width * one.dtype.itemsize for one in step.layers.values())
        memory = torch.cuda.get_device_properties(place).total_memory if place.type == "cuda" else 0
        self.kept_capacity = int(memory * _KEPT_SHARE) // token_bytes

    @property
    def is_worth_keeping(self) -> bool:
        return self.capacity <= self.kept_capacity

    def reserve(self, length: int, longest: int, held: int) -> Iterator[tuple[int, Cache]]:
        """Makes room for `length` tokens and some more, and keeps the first `held`. No step may be running.

        It yields each layer as it is ready, so that what fills it can be freed before the next is allocated.
        """
        if length <= self.capacity:
            yield from self.caches.items()
            return
        wanted = min(length + max(length // 4, _LEAST_GROWTH), longest)
        unit = max(power_of_two(wanted) // 16, 16)
        self.capacity = max(ceil_div(wanted, unit) * unit, min(self.kept_capacity // 16 * 16, _USUAL_CAPACITY))
        self.graph = None
        self.sequences = self.sequences.with_capacity(self.capacity)
        self.padding = torch.nn.functional.pad(self.padding, (0, self.capacity - self.padding.shape[1]), value=True)
        for index, (heads, width, dtype) in sorted(self.step.layers.items()):
            keys, values = (self.padding.new_empty(self.batch, heads, self.capacity, width, dtype=dtype) for _ in "kv")
            if held:
                keys[:, :, :held] = self.caches[index].keys[:, :, :held]
                values[:, :, :held] = self.caches[index].values[:, :, :held]
            self.caches[index] = Cache(keys, values, self.sequences.lengths, self.step.windows.get(index))
            yield index, self.caches[index]
        self._run = self.step.sized(self.batch, self.capacity)

    def rehearse(self) -> None:
        """Takes one step from an empty cache, which compiles the kernels."""
        collections.deque(self.reserve(1, _LEAST_GROWTH, 0), 0)
        self._launch()
        torch.cuda.current_stream(self.place).synchronize()

    def tokens(self, logits: Tensor, first: int, last: int, safe: int) -> Generator[Any, None, None]:
        """The tokens for each place from `first` to `last`, as NumPy arrays. `logits` are those for the first.

        The GPU runs ahead of what has been yielded, but never for a place beyond `safe`. Close this before going on.
        """
        queued: collections.deque[tuple[int, torch.cuda.Event | None]] = collections.deque()

        def read(pending: int) -> Iterator[Any]:
            while len(queued) > pending:
                place, event = queued.popleft()
                if event:
                    event.synchronize()
                yield self.sequences.history.numpy()[:, place]

        try:
            for place in range(first, last + 1):
                if place > min(self.capacity, safe):
                    yield from read(0)
                if place > self.capacity:
                    collections.deque(self.reserve(place, last, place - 1), 0)
                self.sequences.advance(logits) if place == first else self._advance()
                queued.append((place, torch.cuda.current_stream().record_event() if logits.is_cuda else None))
                yield from read(_AHEAD if logits.is_cuda and place > first else 0)
            yield from read(0)
        finally:
            if queued and queued[-1][1]:  # those steps still write to the host's memory
                queued[-1][1].synchronize()

    def _launch(self) -> None:
        sequences = self.sequences
        logits = self._run(sequences.tokens[:, None], sequences.positions[:, None], self.padding, self.caches)
        sequences.advance(logits[:, -1])

    def _advance(self) -> None:
        """The first step runs as it is, which loads its kernels. A capture runs nothing."""
        if self.graph is not None:
            self.graph.replay()
            return
        self._launch()
        if self.place.type == "cuda":
            self.graph = self.graphs.capture(self._launch)
