"""Layers that span the ranks of a `torch.distributed` group: NCCL on GPUs, gloo on CPUs."""

from warpsmith.distributed.experts import ExpertParallelMoE
from warpsmith.distributed.linear import ColumnParallelLinear, RowParallelLinear
from warpsmith.distributed.ring import gather_sequence, ring_attention, shard_sequence

__all__ = [
    "ColumnParallelLinear",
    "ExpertParallelMoE",
    "RowParallelLinear",
    "gather_sequence",
    "ring_attention",
    "shard_sequence",
]
