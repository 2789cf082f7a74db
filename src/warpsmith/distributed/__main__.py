"""Times each layer, forward and backward, beside the whole of its work on one device.

torchrun --nproc-per-node 8 -m warpsmith.distributed
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from warpsmith.distributed import ColumnParallelLinear, ExpertParallelMoE, RowParallelLinear, ring_attention
from warpsmith.distributed.ring import shard_sequence
from warpsmith.ops.attention.api import attention
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.moe.api import moe, route

_RUNS, _WARMUP = 10, 3
_TOLERANCE = 0.02  # of the result's norm; bf16 rounding makes about a fifth of that


class Case(NamedTuple):
    name: str
    spread: Callable[[], Tensor]  # this rank's part of the layer
    whole: Callable[[], Tensor]  # all of it on one device
    own: Callable[[Tensor], Tensor]  # this rank's part of the whole result


def cases(tokens: int, hidden: int, place: torch.device) -> Iterator[Case]:
    """Every rank draws the same whole tensors. `tokens` is what one rank holds."""
    rank, size, inner = dist.get_rank(), dist.get_world_size(), 7 * hidden // 2
    mine = slice(rank * tokens, (rank + 1) * tokens)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, dtype=torch.bfloat16, device=place)).requires_grad_()

    def leaf(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_()

    x = normal(size * tokens, hidden)
    own_x = leaf(x[mine])
    up, down = (torch.nn.Linear(*sides, False, place, x.dtype) for sides in ((hidden, inner), (inner, hidden)))
    for chunks in (1, 2, 4, 8):
        pair = torch.nn.Sequential(ColumnParallelLinear(up, chunks=chunks), RowParallelLinear(down, chunks=chunks))
        name = f"column and row, {hidden} to {inner} and back, chunks={chunks}"
        yield Case(
            name, functools.partial(pair, own_x), lambda: linear(linear(x, up.weight), down.weight), lambda y: y[mine]
        )

    q, k, v = (normal(1, heads, size * tokens, hidden // 32) for heads in (32, 8, 8))
    shards = [leaf(shard_sequence(one)) for one in (q, k, v)]
    yield Case(
        "ring attention, causal, 32 heads on 8",
        lambda: ring_attention(*shards, is_causal=True, enable_gqa=True),
        lambda: attention(q, k, v, is_causal=True, enable_gqa=True),
        shard_sequence,
    )

    count, narrow = 8 * size, hidden // 4
    weights, experts = route(normal(size * tokens, count).detach(), 8)
    gate_up, back = normal(count, 2 * narrow, hidden, scale=hidden**-0.5), normal(count, hidden, narrow, scale=0.03)
    layer = ExpertParallelMoE(gate_up, back)
    yield Case(
        f"top 8 of {count} experts, {hidden} to {narrow}",
        lambda: layer(own_x, weights[mine], experts[mine]),
        lambda: moe(x, weights, experts, gate_up, back),
        lambda y: y[mine],
    )


def milliseconds(work: Callable[[], Tensor], place: torch.device) -> float:
    """The median of the slowest rank."""
    times = []
    for _ in range(_WARMUP + _RUNS):
        dist.all_reduce(token := torch.zeros(1, device=place))  # a barrier
        token.item()
        start = time.perf_counter()
        (result := work()).backward(result.detach())
        token.item()  # waits for the stream
        times.append(1e3 * (time.perf_counter() - start))
    dist.all_reduce(slowest := torch.tensor(statistics.median(times[_WARMUP:]), device=place), dist.ReduceOp.MAX)
    return slowest.item()


def main() -> int:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("torchrun --nproc-per-node N -m warpsmith.distributed", description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096 if has_gpu else 16, help="on each rank; even")
    parser.add_argument("--hidden", type=int, default=4096 if has_gpu else 64, help="a multiple of 32")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if min(options.tokens, options.hidden) < 1 or options.tokens % 2 or options.hidden % 32:
        parser.error("--tokens must be even and --hidden a multiple of 32, both above 0")
    if has_gpu and int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        parser.error(f"each rank needs a GPU of its own, and there are {torch.cuda.device_count()}")
    place = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(place)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    torch.manual_seed(0)
    size, failed = dist.get_world_size(), False
    say = functools.partial(print, flush=True) if dist.get_rank() == 0 else lambda line: None
    machine = torch.cuda.get_device_name(place) if has_gpu else "CPU, with PyTorch's ops"
    say(f"{size} x {machine}; bf16; {options.tokens} tokens a rank; forward and backward, in ms")
    say(f"{'':52}{'spread':>9}{'on one':>9}{'efficiency':>12}  check")
    for name, spread, whole, own in cases(options.tokens, options.hidden, place):
        with torch.no_grad():
            found, expected = spread().float(), own(whole()).float()
        dist.all_reduce(faults := (~((found - expected).norm() <= _TOLERANCE * expected.norm())).float())
        ours, alone = milliseconds(spread, place), milliseconds(whole, place)
        say(f"{name:52}{ours:9.2f}{alone:9.2f}{alone / size / ours:12.0%}  {'FAILED' if faults else 'passed'}")
        failed |= bool(faults)
    dist.destroy_process_group()
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
