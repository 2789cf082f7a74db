"""An MLP and an attention over several ranks: torchrun --nproc-per-node 2 examples/distributed/layers.py"""

import os

import torch
from torch import distributed as dist
from torch import nn

import warpsmith as ws
from warpsmith.distributed import ColumnParallelLinear, RowParallelLinear, ring_attention, shard_sequence

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if has_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, size, device = dist.get_rank(), dist.get_world_size(), "cuda" if has_gpus else "cpu"
torch.manual_seed(0)  # every rank makes the same whole tensors

up, down = nn.Linear(64, 256, device=device), nn.Linear(256, 64, device=device)
x = torch.randn(size, 32, 64, device=device)
mlp = nn.Sequential(ColumnParallelLinear(up), ws.nn.GELU(), RowParallelLinear(down))
(y := mlp(x[rank])).sum().backward()
print(f"rank {rank}: the MLP is off by {(y - down(ws.gelu(up(x[rank])))).abs().max():.1e}")

q, k, v = torch.randn(3, 1, 4, 32 * size, 64, device=device)
out = ring_attention(*map(shard_sequence, (q, k, v)), is_causal=True)
whole = ws.attention(q, k, v, is_causal=True)
print(f"rank {rank}: attention is off by {(out - shard_sequence(whole)).abs().max():.1e}")
dist.destroy_process_group()
