"""Rotary embeddings for two samples at different positions."""

import torch

import warpsmith as ws

device = "cuda" if torch.cuda.is_available() else "cpu"
queries = torch.randn(2, 10, 4, 64, device=device).transpose(1, 2)  # (B, H, S, D), with no copy
positions = torch.arange(10, device=device) + torch.tensor([[0], [500]], device=device)
angles = (positions[..., None] * 10000 ** -(torch.arange(32, device=device) / 32)).repeat(1, 1, 2)

turned = ws.rope(queries, angles.cos(), angles.sin())
print("lengths are kept:", torch.allclose(turned.norm(dim=-1), queries.norm(dim=-1)))
