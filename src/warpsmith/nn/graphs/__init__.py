"""Recognises what a graph computes. It changes no graph and no model.

A graph is a `torch.fx.Graph` of ATen ops as they are before autograd takes them apart: `aten.matmul`, `aten.linear`,
`aten.softmax`. Each node has a fake tensor in `meta["val"]`. `tracing` makes such graphs, and so does
`make_fx(pre_dispatch=True)`. A match is exact but for rounding, and is returned as plain data.
"""
